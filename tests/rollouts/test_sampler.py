import json
from collections import Counter
from dataclasses import astuple

import enumerable
import opened
import pytest
import tiny
import torch
from scipy.stats import chisquare
from transformers import GenerationConfig

from kleash import InputError
from kleash.data.records import Prompt, Reply
from kleash.rl.critic import Critic
from kleash.rollouts.drawing import sample_tokens
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.token_stats import compute_token_stats
from kleash.rollouts.trajectory import Completion, Trajectory
from kleash.tokenization.prompts import encode_prompt, encode_prompts
from kleash.tokenization.sequences import Example


def sample(model, texts, max_new_tokens=4, stop=(), **options):
    return opened.rollout(model, texts, max_new_tokens, stop, **options).trajectories


def test_replies_follow_the_whole_tempered_softmax_whatever_the_generation_config_says(tmp_path):
    pair = tiny.language_model()
    pair[0].generation_config = GenerationConfig(
        do_sample=True, top_k=2, min_p=0.3, temperature=0.1, repetition_penalty=1.3, eos_token_id=0
    )
    model = opened.language_model(tiny.save(pair, tmp_path), temperature=0.7)
    expected = Counter()
    for reply, logprob in zip(
        enumerable.REPLIES, enumerable.log_probabilities(pair[0], ["a b"], 0.7)[0], strict=True
    ):
        expected[reply[:2]] += 6000 * logprob.exp().item()
    seen = Counter(one.tokens[:2] for one in sample(model, ["a b"] * 6000))
    assert chisquare([seen[start] for start in expected], list(expected.values())).pvalue > 1e-3


def test_a_token_of_probability_zero_is_never_drawn():
    distribution = torch.tensor([[0.0, 0.5, 0.0, 0.5, 0.0]] * 3).log()
    assert sample_tokens(distribution, torch.tensor([0.0, 0.5, 1 - 2**-24])).tolist() == [3, 1, 1]


def test_neighbours_and_micro_batches_do_not_change_a_reply():
    pair = tiny.language_model("gpt2")
    texts = ["a b", "c d e f " * 5, "b a"] * 3
    together = sample(opened.language_model(pair), texts, 10)
    small = opened.language_model(pair, micro_batch_tokens=1)
    alone = [sample(small, [t], 10, first_index=i)[0] for i, t in enumerate(texts)]
    assert [one.tokens for one in together] == [one.tokens for one in alone]


def test_finished_rows_are_dropped():
    model = opened.language_model(tiny.language_model())
    fed = []
    model.network.get_input_embeddings().register_forward_hook(lambda _, ids, __: fed.append(ids[0].numel()))
    samples = sample(model, ["a b"] * 20, 30)
    assert sum(fed) == 2 + sum(len(one.tokens) - 1 for one in samples)


def test_any_stop_id_ends_a_reply_but_not_a_prompt():
    pair = tiny.language_model()
    pair[0].generation_config.eos_token_id = [0, 6]
    samples = sample(opened.language_model(pair), ["a f <eos> b"] * 60, 5)
    assert {one.tokens[-1] for one in samples if one.finished} == {0, 6}
    for one in samples:
        assert not {0, 6} & set(one.tokens[:-1])
        assert "f" not in one.reply.text
        assert one.finished or len(one.tokens) == 5


def test_a_sampled_pad_token_is_a_token_like_any_other():
    network, tokenizer = tiny.language_model()
    tokenizer.pad_token = "a"
    model = opened.language_model((network, tokenizer))
    rollout = opened.rollout(model, ["b c"] * 40, 4)
    assert any(1 in one.tokens[:-1] for one in rollout.trajectories)
    logprobs = compute_token_stats(rollout, model, model).old_logprobs
    for row, one in zip(logprobs, rollout.trajectories, strict=True):
        torch.testing.assert_close(row[: len(one.tokens)], opened.plain_logprobs(network, one.example))


def test_ids_beyond_the_tokenizer_are_never_drawn():
    model = opened.language_model(tiny.language_model(vocab_size=64))
    assert max(token for one in sample(model, ["a b"] * 50) for token in one.tokens) == 6


def test_a_stop_text_of_several_tokens_ends_the_reply_and_is_left_out():
    model = opened.language_model(tiny.language_model())
    free, stopped = (sample(model, ["a b"] * 200, 8, stop) for stop in ((), ("c d", "e e")))
    assert sum(one.turns[0][1].finish_reason == "stop text" for one in stopped) > 5
    for whole, one in zip(free, stopped, strict=True):
        assert one.reply.text == min(
            whole.reply.text.partition("c d")[0], whole.reply.text.partition("e e")[0], key=len
        )
        assert (one.turns[0][1].finish_reason == "stop text") == (one.reply.text != whole.reply.text)
        assert one.turns[0][1].finish_reason != "stop text" or one.tokens[-2:] in ((3, 4), (5, 5))


def test_the_default_cap_shrinks_to_fit_and_a_given_one_must_fit():
    tokenizer = opened.language_model(tiny.language_model()).tokenizer
    long = Prompt("a b " * 60, place="prompts.txt, row 7")
    assert [encode_prompt(prompt, tokenizer, None).max_new_tokens for prompt in (Prompt("a b"), long)] == [
        64,
        8,
    ]
    with pytest.raises(InputError, match=r"row 7.*Lower --max-new-tokens to 8"):
        encode_prompt(long, tokenizer, 9)


def test_a_prompt_that_fills_the_context_is_named_or_counted(capsys):
    tokenizer = opened.language_model(tiny.language_model()).tokenizer
    prompts = [Prompt("a b"), Prompt("a b " * 64, place="prompts.txt, row 2")]
    with pytest.raises(InputError, match=r"row 2.*no room"):
        encode_prompts(prompts, tokenizer, None, skip_bad_rows=False)
    assert len(encode_prompts(prompts, tokenizer, None, skip_bad_rows=True)) == 1
    assert "1 because the prompt leaves no room" in capsys.readouterr().err
    with pytest.raises(InputError, match="No prompt is left"):
        encode_prompts(prompts[1:], tokenizer, None, skip_bad_rows=True)


def test_exact_kl_agrees_with_enumeration():
    first, second = tiny.language_model(seed=0), tiny.language_model(seed=1)
    policy, reference = opened.language_model(first), opened.language_model(second)
    exact = enumerable.distance(*(enumerable.log_probabilities(pair[0], ["a b"]) for pair in (first, second)))
    stats = compute_token_stats(opened.rollout(policy, ["a b"] * 3000, 4), policy, reference)
    assert stats.mean_kl == pytest.approx(exact, rel=0.05)
    assert stats.kl.min() >= 0


class Replay:
    """A sampler that has no model and offers no hidden states, as a server would be."""

    def __init__(self, completions):
        self.completions = json.loads(json.dumps([astuple(one) for one in completions]))

    def sync_weights(self, step):
        self.step = step

    def generate(self, requests):
        return [Completion(tuple(ids), tuple(lp), why, self.step) for ids, lp, why, _ in self.completions]

    def take_hidden_states(self):
        return None


def test_any_sampler_that_returns_plain_data_gives_the_same_trajectories_and_statistics():
    policy, reference = (opened.language_model(tiny.language_model(seed=seed)) for seed in (0, 1))
    critic, texts = Critic(policy, None), ["a b", "c d e"] * 4
    torch.nn.init.ones_(critic.head.weight)
    local = opened.rollout(policy, texts, 6, policy_step=3)
    completions = [one.turns[0][1] for one in local.trajectories]
    assert {one.policy_step for one in completions} == {3}
    rollouts = RolloutGenerator(policy, sampler=Replay(completions))
    replayed = rollouts.sample(opened.prompts(policy, texts, 6), (0,), policy_step=3)
    assert replayed.trajectories == local.trajectories
    expected, found = (compute_token_stats(one, policy, reference, critic) for one in (local, replayed))
    assert expected.values.abs().sum() > 0
    torch.testing.assert_close(astuple(found), astuple(expected), atol=1e-4, rtol=1e-4)


def test_only_the_policys_own_tokens_of_a_trajectory_are_trained():
    first, second = Completion((5, 0), (-1.0, -2.0), "stop token", 0), Completion((6,), (-3.0,), "length", 0)
    trajectory = Trajectory((((1, 2), first), ((3,), second)), Reply(Prompt("a b"), "e f"))
    assert trajectory.example == Example((1, 2, 5, 0, 3, 6), [2, 3, 5])
    assert (trajectory.tokens, trajectory.logprobs, trajectory.finished) == ((5, 0, 6), [-1, -2, -3], False)
