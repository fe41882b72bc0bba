"""From raw rewards to the scores that are trained on, on a scale that is fixed for the run."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kleash.errors import InputError
from kleash.rollouts.trajectory import Sample
from kleash.settings.ppo import PPOSettings
from kleash.terminal import warn


@dataclass(frozen=True)
class RewardNormalizer:
    reward_mean: float
    reward_deviation: float
    unfinished_penalty: float

    def scores(self, samples: Sequence[Sample], rewards: NDArray[np.float64]) -> Tensor:
        """A reply that the reward abstained on gets the mean of the others: neither praise nor blame."""
        scaled = (rewards - self.reward_mean) / self.reward_deviation
        known = scaled[~np.isnan(scaled)]
        scaled = np.nan_to_num(scaled, nan=known.mean() if len(known) else 0.0)
        penalties = self.unfinished_penalty * np.array([not sample.finished for sample in samples])
        return torch.from_numpy((scaled - penalties).astype(np.float32)).to(samples[0].logprobs.device)


def calibrate(
    samples: Sequence[Sample], rewards: NDArray[np.float64], settings: PPOSettings
) -> RewardNormalizer:
    """Set the scale on the reference's replies, and say at once if they give training nothing to go on."""
    known = rewards[~np.isnan(rewards)]
    if not len(known):
        raise InputError(f"--reward abstained on all of the first {len(samples)} replies. Check its columns.")
    is_flat = known.std() <= 1e-9 * np.abs(known).max()
    if is_flat:
        warn(
            f"Every one of the first {len(known)} replies got the same reward, {known[0]:g}. Until rewards "
            "differ there is nothing to learn: check the reward, or give partial credit."
        )
    finished = np.mean([sample.finished for sample in samples])
    if finished < 0.1:
        warn(
            f"{1 - finished:.0%} of the first replies hit the length cap. If they should end by themselves, "
            "raise --max-new-tokens or pass --stop."
        )
    # Where most replies run to the cap, a penalty for it would mainly teach the policy to say nothing.
    penalty = float(finished >= 0.5) if settings.unfinished_penalty is None else settings.unfinished_penalty
    if not settings.normalize_reward:
        return RewardNormalizer(0.0, 1.0, penalty)
    return RewardNormalizer(float(known.mean()), 1.0 if is_flat else float(known.std()), penalty)
