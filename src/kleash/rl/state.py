"""What one step hands to the next, and what it reports."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Self, cast

import numpy as np
from torch import Tensor

from kleash.diagnosis.statistics import Values
from kleash.objectives.kl_controller import KLController, controller_from_dict, controller_to_dict
from kleash.rl.reward_normalizer import RewardNormalizer
from kleash.rl.update import UpdateMetrics
from kleash.rollouts.token_stats import TokenStats
from kleash.rollouts.trajectory import Trajectory
from kleash.runs.rollout_log import RolloutRecord
from kleash.scoring.reward import Scores, nanmean_or_none


@dataclass
class RLState:
    beta: float
    """The KL coefficient of the next step."""
    kl: float
    """The mean KL of the latest rollout, in nats per reply."""
    reward_normalizer: RewardNormalizer
    member_scales: list[dict[str, Any]]
    """How the members of reward ensembles were put on one scale when the run began."""
    kl_controller: KLController | None
    """None if beta is fixed."""
    ended_early_of: int | None = None
    """The --steps of a run that a callback ended. So a resume stops there too, but an extension goes on."""

    def to_dict(self) -> dict[str, Any]:
        """The keys are part of the checkpoint format."""
        return {
            "beta": self.beta,
            "kl": self.kl,
            "calibration": self.reward_normalizer.to_dict(),
            "member_scales": self.member_scales,
            "kl_controller": self.kl_controller and controller_to_dict(self.kl_controller),
            **({} if self.ended_early_of is None else {"ended_early_of": self.ended_early_of}),
        }

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        normalizer = RewardNormalizer.from_dict(stored["calibration"])
        scales, ended_early_of = stored.get("member_scales", []), stored.get("ended_early_of")
        controller = controller_from_dict(stored["kl_controller"]) if stored.get("kl_controller") else None
        return cls(float(stored["beta"]), float(stored["kl"]), normalizer, scales, controller, ended_early_of)


@dataclass(frozen=True)
class StepMetrics:
    step: int
    trajectories: list[Trajectory]
    group_size: int
    """How many adjacent trajectories answer one prompt."""
    raw_scores: Scores
    """Raw, before normalization and the KL penalty."""
    stats: TokenStats
    advantages: Tensor
    """One for each reply."""
    beta: float
    lr: float
    update: UpdateMetrics
    seconds: dict[str, float]
    """For each phase of the step."""
    staleness: int | None
    """Under --max-staleness 1: how many updates the policy that sampled the rollout was behind."""

    def to_row(self) -> dict[str, Any]:
        """A line of `metrics.jsonl`."""
        tokens, rewards = sum(len(one.tokens) for one in self.trajectories), self.raw_scores
        groups = rewards.total.reshape(-1, self.group_size)
        row = {
            "step": self.step,
            "reward": nanmean_or_none(rewards.total),
            "kl": self.stats.mean_kl,
            "entropy": self.stats.entropy.sum().item() / tokens,
            "length": tokens / len(self.trajectories),
            "finished": fmean(one.finished for one in self.trajectories),
            **self._episode_means(),
            **({} if rewards.spread is None else {"reward_spread": nanmean_or_none(rewards.spread)}),
            **{f"reward/{name}": nanmean_or_none(part) for name, part in rewards.parts.items()},
            **({} if len(groups[0]) == 1 else {"equal_groups": equal_share(groups)}),
            "beta": self.beta,
            "lr": self.lr,
            **{name: v for name, v in asdict(self.update).items() if name != "sft_loss" or v is not None},
            **({} if self.staleness is None else {"staleness": self.staleness}),
            "seconds": sum(self.seconds.values()),
        }
        # What a reward function logged must not replace one of our own metrics.
        return row | {f"logged/{name}" if name in row else name: v for name, v in rewards.metrics.items()}

    def rollout_rows(self) -> list[RolloutRecord]:
        """The lines of `rollouts.jsonl`."""
        rewards, count = self.raw_scores, len(self.trajectories)
        columns: dict[str, list[Any]] = {
            "step": [self.step] * count,
            "group": [((self.step - 1) * count + at) // self.group_size + 1 for at in range(count)],
            "prompt": [one.reply.prompt.plain for one in self.trajectories],
            "completion": [one.reply.plain for one in self.trajectories],
            "reward": rewards.total.tolist(),
            **{f"reward/{name}": part.tolist() for name, part in rewards.parts.items()},
            "advantage": self.advantages.tolist(),
            "kl": self.stats.kl.sum(1).tolist(),
            "length": [len(one.tokens) for one in self.trajectories],
            "finished": [one.finished for one in self.trajectories],
            **self._episode_columns(),
        }
        columns |= {f"logged/{name}" if name in columns else name: v for name, v in rewards.extras.items()}
        rows = (dict(zip(columns, values, strict=True)) for values in zip(*columns.values(), strict=True))
        return cast(list[RolloutRecord], list(rows))

    def _episode_columns(self) -> dict[str, list[Any]]:
        counts = [one.reply.episode.counts for one in self.trajectories if one.reply.episode]
        return {name: [one[name] for one in counts] for name in (counts[0] if counts else ())}

    def _episode_means(self) -> dict[str, float]:
        if not (columns := self._episode_columns()):
            return {}
        limits = columns.pop("limit")
        return {
            **{name: fmean(values) for name, values in columns.items()},
            "hit_turn_limit": limits.count("turns") / len(limits),
            "hit_context_limit": limits.count("context") / len(limits),
        }


def equal_share(groups: Values) -> float:
    """The share of [prompts, samples] in which no two rewards differ. Abstentions are left out."""
    differs = np.fmax.reduce(groups, axis=1) > np.fmin.reduce(groups, axis=1)
    return float((~differs).mean())
