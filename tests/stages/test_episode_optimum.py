"""On a two-turn language small enough to enumerate, PPO finds the policy that dynamic programming does.

There are three words, and a turn is up to three tokens. If the first turn opens with the prompt's last word,
the model has placed a bet, and the user says whether it won, by a coin that the model cannot see. The second
turn should repeat the user. A learner that takes the user's word for its own acts as if it chose the coin.
"""

import itertools
from dataclasses import replace

import pytest
import tiny
import torch
from transformers import AutoModelForCausalLM

from kleash.rl.step import PPOTrainer
from kleash.rollouts.trajectory import Trajectory

WORDS, CAP, EOS, BETA = ["a", "b", "c"], 3, 0, 1.0
PROMPTS, COINS = ["a b", "c a"], ["won", "lost"]
TEMPLATE = (
    "{% for turn in messages %}{{ turn.content }} {{ '<eos> ' if turn.role == 'assistant' }}{% endfor %}"
)
# Each turn ends with the end token, or runs to the cap, which ends the episode.
TURNS = [(*words, EOS)[:CAP] for n in range(CAP + 1) for words in itertools.product(range(1, 4), repeat=n)]
ENDED = [index for index, turn in enumerate(TURNS) if turn[-1] == EOS]
OPENINGS = ["" if turn[0] == EOS else WORDS[turn[0] - 1] for turn in TURNS]
STAKES = {"a": 3.0, "b": -3.0, "c": 0.0}


def user_says(prompt, opening, coin):
    return "c" if opening != prompt.split()[-1] else "a" if coin == "won" else "b"


def payoff(said, opening):
    return 1 + STAKES[said] + (opening == said)


class Bet:
    def reset(self, coin):
        self.coin = coin

    def respond(self, messages):
        if len(messages) == 2:
            return user_says(messages[0]["content"], messages[1]["content"][:1], self.coin)
        return None


def reward(completions):
    return [payoff(one[1]["content"], one[2]["content"][:1]) if one[1:] else 0.0 for one in completions]


def ids(text):
    return tuple(WORDS.index(word) + 1 for word in text.split())


@torch.no_grad()
def turn_logprobs(model, history):
    """[turns], through plain transformers."""
    padded = torch.tensor([turn + (EOS,) * (CAP - len(turn)) for turn in TURNS])
    beginnings, which = padded[:, :-1].unique(dim=0, return_inverse=True)
    logits = model(torch.cat([torch.tensor(history).expand(len(beginnings), -1), beginnings], 1)).logits
    each = logits[:, -CAP:].double().log_softmax(-1)[which].gather(2, padded[..., None])[..., 0]
    return (each * (torch.arange(CAP) < torch.tensor(list(map(len, TURNS)))[:, None])).sum(1)


def value(reference, policy=None):
    """E[reward - beta * KL] of a policy, or of the best one, by backward induction over the turns."""

    def backed_up(history, q):
        """The value of a state, from that of each turn that could follow."""
        prior = turn_logprobs(reference, history)
        if policy is None:
            return BETA * (prior + q / BETA).logsumexp(0)
        chosen = turn_logprobs(policy, history)
        return (chosen.exp() * (q - BETA * (chosen - prior))).sum()

    def from_the_start(prompt):
        q = torch.zeros(len(TURNS), dtype=torch.float64)
        for first in ENDED:
            answers = {user_says(prompt, OPENINGS[first], coin) for coin in COINS}
            for said in answers:
                payoffs = torch.tensor([payoff(said, opening) for opening in OPENINGS])
                q[first] += backed_up(ids(prompt) + TURNS[first] + ids(said), payoffs) / len(answers)
        return backed_up(ids(prompt), q).item()

    return sum(map(from_the_start, PROMPTS)) / len(PROMPTS)


@pytest.fixture
def distances(train):
    """KL(policy || best policy) for an episode, which is the value lost over beta: before, and after."""

    def measure(**settings):
        model, tokenizer = tiny.language_model(tokenizer=tiny.word_tokenizer(WORDS), initializer_range=0.02)
        tokenizer.chat_template = TEMPLATE
        result = train(
            policy=(model, tokenizer),
            prompts=[{"prompt": prompt, "coin": coin} for prompt in PROMPTS for coin in COINS],
            reward=reward,
            environment=Bet,
            max_new_tokens=CAP,
            tool_threads=0,
            **{"beta": BETA, "steps": 150, "batch_size": 128, "lr": 2e-3, "checkpoint_every": 1000}
            | settings,
            **{"normalize_reward": False, "unfinished_penalty": 0, "guard": "watch", "rollouts_mb": 0},
        )
        best, trained = value(model), AutoModelForCausalLM.from_pretrained(result.model)
        before, after = ((best - value(model, policy)) / BETA for policy in (model, trained))
        print(f"{before:.4f} nats from the optimum before, and {after:.4f} after")
        return before, after

    return measure


@pytest.mark.parametrize(
    "settings",
    [
        {},
        pytest.param({"critic": "separate"}, marks=pytest.mark.long),
        pytest.param({"advantage": "rloo", "steps": 400, "batch_size": 256}, marks=pytest.mark.long),
        pytest.param({"advantage": "grpo", "steps": 400}, marks=pytest.mark.long),
    ],
    ids=str,
)
def test_it_reaches_the_optimum_of_a_two_turn_game(distances, settings):
    before, after = distances(**settings)
    assert before > 0.15
    assert 0 <= after < 0.02


@pytest.mark.long
def test_training_on_the_environments_tokens_misses_it(distances, monkeypatch):
    """The usual mistake: everything after the prompt is taken for one reply that the policy wrote."""
    sample = PPOTrainer.sample_rollout

    def as_one_reply(trainer, step):
        rollout = sample(trainer, step)
        merged = []
        for one in rollout.trajectories:
            prompt, first = one.turns[0]
            tokens = one.example.tokens[len(prompt) :]
            merged.append(Trajectory(((prompt, replace(first, tokens=tokens)),), one.reply))
        logprobs = trainer.policy.for_each([one.example for one in merged], trainer.policy.logprobs)
        merged = [
            replace(one, turns=((one.turns[0][0], replace(one.turns[0][1], logprobs=tuple(own.tolist()))),))
            for one, own in zip(merged, logprobs, strict=True)
        ]
        return replace(rollout, trajectories=merged, hidden_states=None)

    monkeypatch.setattr(PPOTrainer, "sample_rollout", as_one_reply)
    assert distances()[1] > 0.04
