"""The loop around PPO's step: evaluation and the guard, checkpoints, logs, callbacks and --max-kl."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, Literal

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor

from kleash.errors import InputError
from kleash.evaluation.periodic import PeriodicEval
from kleash.rl.state import RLState, StepMetrics
from kleash.rl.step import MaxKLExceeded, PPOTrainer
from kleash.rollouts.token_stats import compute_token_stats
from kleash.runs.folder import Run
from kleash.runs.layout import TIMINGS
from kleash.runs.rollout_log import RolloutLog
from kleash.stages.callbacks import run_callbacks
from kleash.terminal import Progress, progress
from kleash.training.checkpoints import Checkpoints
from kleash.training.trackers import recording

EndedBy = Literal["steps", "guard", "max-kl", "callback"]


class PreviousParameters:
    """A copy from before each update, since only the next rollout shows that it went past --max-kl."""

    def __init__(self, parameters: Mapping[str, Tensor]) -> None:
        self._parameters = parameters
        self.tensors = {
            name: one.detach().clone() if isinstance(one, DTensor) else one.detach().to("cpu", copy=True)
            for name, one in parameters.items()
        }

    @torch.no_grad()
    def remember(self) -> None:
        for name, kept in self.tensors.items():
            kept.copy_(self._parameters[name])

    @torch.no_grad()
    def restore(self) -> None:
        for name, kept in self.tensors.items():
            self._parameters[name].copy_(kept)


@dataclass(frozen=True)
class PPOLoop:
    run: Run
    trainer: PPOTrainer
    state: RLState
    checkpoints: Checkpoints
    previous: PreviousParameters
    evaluation: PeriodicEval

    def train(self) -> EndedBy:
        """Take the steps that remain after the last checkpoint."""
        settings, checkpoints = self.trainer.settings, self.checkpoints
        rollout_log = RolloutLog(self.run, settings.rollouts_mb)
        rollout_log.rewind(checkpoints.step)
        with (
            checkpoints.saved_on_failure(self.state),
            recording(self.run, settings.trackers, checkpoints.step) as record,
            progress("step", settings.steps, checkpoints.step) as bar,
        ):
            try:
                ended_by = self._take_steps(record, rollout_log, bar)
            except MaxKLExceeded as exceeded:
                if checkpoints.step == 0:
                    message = f"--policy starts {exceeded.kl:.3g} nats from --reference. Raise --max-kl."
                    raise InputError(message) from None
                ended_by = "max-kl"
            checkpoints.save(self.state)
        return ended_by

    def _take_steps(
        self, record: Callable[[Mapping[str, Any]], None], rollout_log: RolloutLog, bar: Progress
    ) -> EndedBy:
        trainer, steps = self.trainer, self.trainer.settings.steps
        while not self._guard_stops():
            is_ended = self.state.ended_early_of == steps
            if self.checkpoints.step < steps and not is_ended:
                bar.advance(1, *_display(self._step(record, rollout_log)))
                continue
            if trainer.settings.max_kl is not None:  # No further step will measure the last update's KL.
                rollout = trainer.sample_rollout(self.checkpoints.step + 1)
                trainer.check_max_kl(compute_token_stats(rollout, trainer.policy, trainer.reference))
            return "callback" if is_ended else "steps"
        return "guard"

    def _step(self, record: Callable[[Mapping[str, Any]], None], rollout_log: RolloutLog) -> StepMetrics:
        """Sampling and scoring can be interrupted at once. The update, its logs and the callbacks cannot."""
        settings = self.trainer.settings
        with ExitStack() as update:

            def before_update() -> None:
                update.enter_context(self.checkpoints.advancing())
                self.previous.remember()

            metrics = self.trainer.ppo_step(self.checkpoints.step + 1, self.state, before_update)
            row, rollouts = metrics.to_row(), metrics.rollout_rows()
            record(row)
            rollout_log.append(rollouts)
            self.run.log(TIMINGS, [{"step": metrics.step, **metrics.seconds}])
            outcome = run_callbacks(settings.callbacks, row, rollouts)
            self.state.ended_early_of = settings.steps if outcome.ends_run else None
        if outcome.error is not None:
            self.checkpoints.save(self.state)
            raise outcome.error
        return metrics

    def _guard_stops(self) -> bool:
        """Between steps: evaluate and save when those are due, and keep the best checkpoints so far."""
        self.evaluation.evaluate_if_due(self.checkpoints.step, self.state.kl)
        is_on = self.trainer.settings.guard == "stop"
        if is_on:
            self.checkpoints.pinned = self.evaluation.decision.finalists
        self.checkpoints.save_if_due(self.state)
        return is_on and self.evaluation.decision.stop


def _display(metrics: StepMetrics) -> tuple[str, str]:
    """The step's main metrics, and one of its replies."""
    row, reply = metrics.to_row(), metrics.trajectories[0].reply
    reward = "none" if row["reward"] is None else f"{row['reward']:.3g}"
    line = f"reward {reward}  KL {row['kl']:.2f}  beta {row['beta']:.3g}  length {row['length']:.1f}"
    return line, f"{reply.prompt.text[-60:]} | {reply.text}"
