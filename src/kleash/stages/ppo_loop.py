"""PPO on a KL leash: one step after another, from wherever the last checkpoint left off."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, dataclass
from statistics import fmean
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from kleash.errors import InputError
from kleash.evaluation.periodic import PeriodicEval
from kleash.models.policies import Policies
from kleash.objectives.kl import adaptive_kl_beta
from kleash.randomness import Purpose, cycle_shuffled, generator
from kleash.rl.critic import Critic
from kleash.rl.experience import build_experience
from kleash.rl.reward_normalizer import RewardNormalizer
from kleash.rl.update import ppo_update
from kleash.rollouts.local_sampler import Sampler
from kleash.rollouts.token_stats import TokenStats, compute_token_stats
from kleash.rollouts.trajectory import Sample
from kleash.runs.folder import Run
from kleash.scoring.reward import Reward, Scores, known_mean
from kleash.settings.ppo import PPOSettings
from kleash.terminal import Progress, progress
from kleash.tokenization.prompts import EncodedPrompt
from kleash.training.checkpoints import Checkpoints
from kleash.training.optimizer import Optimizer
from kleash.training.trackers import recording

EndedBy = Literal["steps", "guard", "max-kl"]


def _copy(weight: Tensor) -> Tensor:
    return weight.clone() if isinstance(weight, DTensor) else weight.to("cpu", copy=True)


class MaxKL:
    """Keeps the weights from before each update, since only the next rollout shows where it led."""

    def __init__(self, limit: float | None, weights: Mapping[str, Tensor]) -> None:
        self.limit = limit
        self._weights = weights
        self.previous = {} if limit is None else {name: _copy(w.detach()) for name, w in weights.items()}

    def is_passed(self, kl: float) -> bool:
        return self.limit is not None and kl > self.limit

    @torch.no_grad()
    def remember(self) -> None:
        for name, kept in self.previous.items():
            kept.copy_(self._weights[name])

    @torch.no_grad()
    def step_back(self) -> None:
        for name, kept in self.previous.items():
            self._weights[name].copy_(kept)


@dataclass(frozen=True)
class Loop:
    settings: PPOSettings
    run: Run
    prompts: Sequence[EncodedPrompt]
    policies: Policies
    critic: Critic | None
    reward: Reward
    calibration: RewardNormalizer
    optimizer: Optimizer
    checkpoints: Checkpoints
    max_kl: MaxKL
    watch: PeriodicEval

    def train(self) -> EndedBy:
        settings, checkpoints = self.settings, self.checkpoints
        with (
            checkpoints.saved_on_failure(),
            recording(self.run, settings.trackers, checkpoints.step) as record,
            progress("step", settings.steps, checkpoints.step) as bar,
        ):
            ending = self._take_steps(record, bar)
            checkpoints.save()
        return ending

    def _take_steps(self, record: Callable[[Mapping[str, Any]], None], bar: Progress) -> EndedBy:
        settings, checkpoints = self.settings, self.checkpoints
        policy, reference = self.policies.policy, self.policies.reference
        for step in range(checkpoints.step + 1, settings.steps + 1):
            if self._guard_objects():
                return "guard"
            started = time.perf_counter()
            beta = checkpoints.state["beta"]

            samples = self._sample(step)
            drift = compute_token_stats(samples, policy, reference)
            kl = drift.kl_per_reply
            if self.max_kl.is_passed(kl):
                if step == 1:
                    raise InputError(f"--policy starts {kl:.3g} nats from --reference. Raise --max-kl.")
                return "max-kl"
            replies = [sample.reply for sample in samples]
            rewards = self.reward.score(replies, step - 1, settings.steps, settings.group_size)
            scores = self.calibration.scores(samples, rewards.total)
            experience = build_experience(samples, scores, drift, self.critic, beta, settings)

            with checkpoints.advancing():
                self.max_kl.remember()
                lr = self.optimizer.anneal(step, settings.steps)
                order = generator(settings.seed, Purpose.MINIBATCHES, step)
                update = ppo_update(policy, self.critic, self.optimizer, experience, settings, order)
                checkpoints.state.update(beta=self._next_beta(beta, kl), kl=kl)
                row = {"step": step, **_describe(samples, rewards, drift), "beta": beta, "lr": lr}
                record({**row, **asdict(update), "seconds": time.perf_counter() - started})
            bar.advance(1, _headline(row), f"{samples[0].source.prompt.text[-60:]} | {samples[0].text}")
        return self._last_checks()

    def _sample(self, step: int) -> list[Sample]:
        settings = self.settings
        count = settings.batch_size // settings.group_size
        prompts = cycle_shuffled(self.prompts, settings.seed, (step - 1) * count, count)
        rows = [prompt for prompt in prompts for _ in range(settings.group_size)]
        return Sampler(self.policies.policy, settings.stop).sample(
            rows, (settings.seed, Purpose.ROLLOUT, step), group=settings.group_size
        )

    def _next_beta(self, beta: float, kl: float) -> float:
        if (target := self.settings.steered_kl) is None:
            return beta
        return adaptive_kl_beta(beta, self.settings.start_beta, kl, target, self.settings.steps)

    def _guard_objects(self) -> bool:
        """Between steps: evaluate and save when those are due, keeping the best checkpoint so far."""
        self.watch.evaluate_if_due(self.checkpoints.step, self.checkpoints.state["kl"])
        is_on = self.settings.guard == "stop"
        if is_on:
            self.checkpoints.pinned = self.watch.review.best_step
        self.checkpoints.save_if_due()
        return is_on and self.watch.review.stop

    def _last_checks(self) -> EndedBy:
        if self._guard_objects():
            return "guard"
        if self.max_kl.limit is not None:
            drift = compute_token_stats(
                self._sample(self.settings.steps + 1), self.policies.policy, self.policies.reference
            )
            if self.max_kl.is_passed(drift.kl_per_reply):
                return "max-kl"
        return "steps"


def _describe(samples: Sequence[Sample], rewards: Scores, drift: TokenStats) -> dict[str, Any]:
    tokens = sum(len(sample.tokens) for sample in samples)
    own = {
        "reward": known_mean(rewards.total),
        "kl": drift.kl_per_reply,
        "entropy": drift.entropy.sum().item() / tokens,
        "length": tokens / len(samples),
        "finished": fmean(sample.finished for sample in samples),
    }
    parts = {f"reward/{name}": known_mean(part) for name, part in rewards.parts.items()}
    if rewards.spread is not None:
        own["reward_spread"] = known_mean(rewards.spread)
    logged = {
        f"logged/{name}" if name in (*own, "step") else name: value for name, value in rewards.metrics.items()
    }
    return {**own, **parts, **logged}


def _headline(row: Mapping[str, Any]) -> str:
    reward = "none" if row["reward"] is None else f"{row['reward']:.3g}"
    return f"reward {reward}  KL {row['kl']:.2f}  beta {row['beta']:.3g}  length {row['length']:.1f}"
