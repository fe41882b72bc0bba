"""From raw rewards to the scores that are trained on. The scale is set once, before the first step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mode
from typing import Self

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kleash.data.records import LIMIT_FLAGS, EpisodeRecord
from kleash.diagnosis.outliers import dominant, outliers
from kleash.errors import InputError
from kleash.randomness import Purpose, cycle_shuffled
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.trajectory import Trajectory
from kleash.scoring.reward import Reward
from kleash.settings.ppo import PPOSettings
from kleash.terminal import note, warn
from kleash.tokenization.prompts import EncodedPrompt

_STORED_KEYS = ("reward_mean", "reward_deviation", "unfinished_penalty")
_FLOOR_KEY = "reward_floor"
_STDS_TO_FLOOR = 3
# In replies that are trained on.
_SHORT_RUN = 256
_FEWEST_THAT_DIFFER = 8


@dataclass(frozen=True)
class RewardNormalizer:
    mean: float
    std: float
    unfinished_penalty: float
    floor: float | None = None
    """For a reward with low outliers: a reward below this counts as this."""

    def __call__(self, rewards: NDArray[np.float64], trajectories: Sequence[Trajectory]) -> Tensor:
        """score = (reward - mean) / std, less the penalty if the reply hit `max_new_tokens`. [replies].

        A NaN means that the reward abstained. That reply gets the mean score of the others.
        """
        if self.floor is not None:
            rewards = np.maximum(rewards, self.floor)
        scaled = (rewards - self.mean) / self.std
        known = scaled[~np.isnan(scaled)]
        scaled = np.nan_to_num(scaled, nan=known.mean() if len(known) else 0.0)
        penalties = self.unfinished_penalty * np.array([not one.finished for one in trajectories])
        return torch.from_numpy((scaled - penalties).astype(np.float32))

    def to_dict(self) -> dict[str, float]:
        stored = dict(zip(_STORED_KEYS, (self.mean, self.std, self.unfinished_penalty), strict=True))
        return stored if self.floor is None else {**stored, _FLOOR_KEY: self.floor}

    @classmethod
    def from_dict(cls, stored: Mapping[str, float]) -> Self:
        mean, std, penalty = (float(stored[key]) for key in _STORED_KEYS)
        return cls(mean, std, penalty, stored.get(_FLOOR_KEY))


def fit_reward_normalizer(
    trajectories: Sequence[Trajectory], rewards: NDArray[np.float64], settings: PPOSettings
) -> RewardNormalizer:
    """Measure the reward on the reference's replies, and warn if they give training nothing to learn from."""
    known = rewards[~np.isnan(rewards)]
    if not len(known):
        raise InputError(f"--reward abstained on all of the first {len(rewards)} replies. Check its columns.")
    is_flat = known.std() <= 1e-9 * np.abs(known).max()
    if is_flat:
        warn(
            f"Every one of the first {len(known)} replies got the same reward, {known[0]:g}. Until rewards "
            "differ there is nothing to learn: check the reward, or give partial credit."
        )
    finished = np.mean([one.finished for one in trajectories])
    if episodes := [one.reply.episode for one in trajectories if one.reply.episode]:
        _check_episodes(episodes, has_tools=bool(trajectories[0].reply.prompt.tools))
    elif finished < 0.1:
        warn(
            f"{1 - finished:.0%} of the first replies hit the length limit. If they should end by "
            "themselves, raise --max-new-tokens or pass --stop."
        )
    # Where most replies run to the limit, a penalty for it would mainly teach the policy to say nothing.
    penalty = float(finished >= 0.5) if settings.unfinished_penalty is None else settings.unfinished_penalty
    if not settings.normalize_reward:
        return RewardNormalizer(0.0, 1.0, penalty)
    return RewardNormalizer(float(known.mean()), 1.0, penalty) if is_flat else standardizing(known, penalty)


def _check_episodes(episodes: Sequence[EpisodeRecord], has_tools: bool) -> None:
    limits = [episode.limit for episode in episodes if episode.limit]
    if len(limits) > len(episodes) / 2:
        flag = LIMIT_FLAGS[mode(limits)]
        warn(f"{len(limits)} of the first {len(episodes)} episodes were cut off, most of them by {flag}.")
    if has_tools and all(episode.tool_calls == episode.tool_errors for episode in episodes):
        warn(
            f"No tool call succeeded in the first {len(episodes)} episodes, so there may be nothing to learn "
            "from. Read some with kleash generate. If the model cannot make calls, run kleash sft on a few "
            "demonstrations first."
        )


def calibration_sample(
    reference: RolloutGenerator, prompts: Sequence[EncodedPrompt], reward: Reward, settings: PPOSettings
) -> tuple[list[Trajectory], NDArray[np.float64]]:
    """64 to 512 scored replies. A short run stops at 32, unless few of their rewards differ from the rest."""
    trained = settings.steps * settings.batch_size
    trajectories: list[Trajectory] = []
    rewards = np.empty(0)
    for count in (32, 32) if trained <= _SHORT_RUN else (max(64, min(trained // 16, 512)),):
        first = len(rewards)
        note(f"Scoring {count}{' more' * bool(first)} of the reference's replies, to set the reward's scale.")
        batch = cycle_shuffled(prompts, settings.seed, first, count)
        rollout = reference.sample(batch, (settings.seed, Purpose.CALIBRATION), first_index=first)
        trajectories += rollout.trajectories
        rewards = np.append(
            rewards, reward.score(rollout.replies, 0, settings.steps, phase="calibration").total
        )
        _, ties = np.unique(rewards[~np.isnan(rewards)], return_counts=True)
        if ties.sum() - ties.max(initial=0) >= _FEWEST_THAT_DIFFER:
            break
    return trajectories, rewards


def standardizing(rewards: NDArray[np.float64], penalty: float) -> RewardNormalizer:
    """The mean and standard deviation, without outliers: those would make all other differences vanish."""
    is_outlier = outliers(rewards)
    usual, floor = rewards[~is_outlier], None
    mean, std = float(usual.mean()), float(usual.std())
    if rewards.min() < usual.min():
        # During training, an outlier would also dwarf the other advantages of its batch.
        floor = float(usual.min()) - _STDS_TO_FLOOR * std
    if is_outlier.any():
        floored = "" if floor is None else f", and a reward below {floor:.3g} counts as {floor:.3g}"
        warn(
            f"{_compare(rewards, is_outlier)} Those outliers are left out of the reward's scale{floored}. "
            "If they mean that scoring failed, return None instead."
        )
    elif (is_dominant := dominant(rewards)).any():
        warn(
            f"{_compare(rewards, is_dominant)} Those few set the reward's scale, so little is learned from "
            "smaller differences. If they mean that scoring failed, return None instead."
        )
    return RewardNormalizer(mean, std, penalty, floor)


def _compare(rewards: NDArray[np.float64], is_far: NDArray[np.bool_]) -> str:
    far, rest = rewards[is_far], rewards[~is_far]
    return (
        f"{len(far)} of the first {len(rewards)} replies got a reward such as {far[0]:g}, while the others "
        f"got {rest.min():g} to {rest.max():g}."
    )
