"""The caller's own functions, which see each step of a PPO run and may end it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from kleash.errors import KleashError, brief
from kleash.runs.files import as_plain
from kleash.runs.rollout_log import RolloutRecord
from kleash.world import run_on_rank0


@dataclass(frozen=True, kw_only=True)
class StepRecord:
    """What a callback is given. Each gets its own copy."""

    step: int
    metrics: Mapping[str, Any]
    """The step's row of `metrics.jsonl`."""
    rollouts: Sequence[RolloutRecord] = field(repr=False)
    """Every reply of the step, even if `rollouts.jsonl` is thinned."""


@dataclass(frozen=True)
class CallbackOutcome:
    ends_run: bool = False
    error: BaseException | None = None
    """What a callback raised. It is for the loop to raise, once it has saved the step."""


def run_callbacks(
    callbacks: Sequence[Callable[[StepRecord], object]],
    metrics: Mapping[str, Any],
    rollouts: Sequence[RolloutRecord],
) -> CallbackOutcome:
    """Call them in order, on rank 0 alone, so that each acts once and all ranks stop at the same step."""
    if not callbacks:
        return CallbackOutcome()
    raised: list[BaseException] = []

    def call() -> tuple[bool, str | None]:
        ends_run = False
        for callback in callbacks:
            record = StepRecord(
                step=metrics["step"], metrics=as_plain(metrics), rollouts=tuple(as_plain(rollouts))
            )
            try:
                ends_run |= _is_true(callback(record))
            except BaseException as error:
                raised.append(error)  # It may not survive pickling, so other ranks get only its words.
                return ends_run, f"A callback raised {brief(error)} after step {record.step}, on process 0."
        return ends_run, None

    ends_run, failure = run_on_rank0(call)
    return CallbackOutcome(ends_run, next(iter(raised), KleashError(failure)) if failure else None)


def _is_true(answer: Any) -> bool:
    """NumPy's and torch's True count. A lambda that returns `file.write(...)` must not end a run."""
    return (answer.tolist() if hasattr(answer, "tolist") else answer) is True
