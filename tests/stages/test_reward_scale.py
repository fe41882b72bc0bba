import numpy as np
import pytest

from kleash.rl.reward_normalizer import RewardNormalizer, standardizing

USUAL = np.tile([0.0, 2.0], 32)


@pytest.mark.parametrize(("outlier", "floor"), [(-1000, -3), (1e6, None)])
def test_an_outlier_does_not_set_the_scale(outlier, floor, capsys):
    normalizer = standardizing(np.append(USUAL, outlier), 1.0)
    assert normalizer == RewardNormalizer(1, 1, 1, floor) == RewardNormalizer.from_dict(normalizer.to_dict())
    assert "1 of the first 65 replies" in capsys.readouterr().err


@pytest.mark.parametrize(
    "rewards",
    [
        np.append(np.zeros(63), 1),
        np.append(np.linspace(0, 0.1, 63), 1),
        *(np.random.default_rng(seed).standard_t(3, 64) for seed in range(5)),
    ],
)
def test_a_rare_success_or_a_long_tail_is_no_outlier(rewards, capsys):
    assert standardizing(rewards, 0.0) == RewardNormalizer(rewards.mean(), rewards.std(), 0.0)
    assert not capsys.readouterr().err
