"""On a language small enough to enumerate, the exported model is reference * exp(r / beta) / Z."""

import pytest
import tiny
from enumerable import distance, log_probabilities, optimum, order_reward, table

from kleash.rl import experience

PROMPTS = ["a b", "c d", "e f", "b a"]


@pytest.fixture
def distances(train):
    """From the optimum: the reference's, and the trained model's."""

    def measure(beta, steps=300, **settings):
        pair = tiny.language_model(initializer_range=0.02)
        reference = log_probabilities(pair[0], PROMPTS)
        best = optimum(reference, table(order_reward, PROMPTS), beta)
        plain = {"normalize_reward": False, "unfinished_penalty": 0, "checkpoint_every": steps}
        result = train(
            policy=pair, prompts=PROMPTS, beta=beta, steps=steps, batch_size=128, lr=1e-3, **plain, **settings
        )
        return distance(reference, best), distance(log_probabilities(result.model, PROMPTS), best)

    return measure


@pytest.mark.parametrize(
    ("beta", "steps", "start", "end", "settings"),
    [
        (0.3, 300, 2.0, 0.005, {"critic": "head"}),
        pytest.param(0.3, 300, 2.0, 0.005, {"advantage": "rloo"}, marks=pytest.mark.long),
        pytest.param(1.0, 100, 0.15, 0.02, {"critic": "head"}, marks=pytest.mark.long),
        pytest.param(1.0, 100, 0.15, 0.02, {"critic": "separate"}, marks=pytest.mark.long),
        (1.0, 100, 0.15, 0.02, {"advantage": "rloo"}),
    ],
    ids=str,
)
def test_it_reaches_the_known_optimum(distances, beta, steps, start, end, settings):
    before, after = distances(beta, steps, **settings)
    print(f"{after:.4f} nats from the optimum")
    assert before > start
    assert after < end


@pytest.mark.long
@pytest.mark.parametrize("seed", range(6))
@pytest.mark.parametrize("critic", ["head", "separate"])
def test_either_critic_ends_within_two_thousandths_of_a_nat(distances, critic, seed):
    after = distances(0.3, critic=critic, seed=seed)[1]
    print(f"{after:.4f} nats from the optimum")
    assert after < 0.002


@pytest.mark.long
def test_grpo_holds_the_same_leash(distances):
    assert distances(1.0, 100, advantage="grpo")[1] < 0.02


@pytest.mark.parametrize(
    "penalty",
    [lambda d: 0 * d, pytest.param(lambda d: (-d).expm1() + d, marks=pytest.mark.long)],
    ids=["k1 as a loss, whose gradient averages to nothing", "k3 in the reward"],
)
def test_a_misplaced_kl_term_misses_it(distances, monkeypatch, penalty):
    right = experience.kl_penalized_rewards
    monkeypatch.setattr(
        experience, "kl_penalized_rewards", lambda s, d, lengths, beta: right(s, penalty(d), lengths, beta)
    )
    before, after = distances(1.0, 100, guard="watch")
    assert after > before > 0.02
