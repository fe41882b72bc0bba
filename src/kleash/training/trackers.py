"""Each step's metrics and timings: in the run's folder, and in TensorBoard and Weights & Biases."""

import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from typing import Any
from uuid import uuid4

from kleash.errors import InputError, brief
from kleash.runs.files import intact_rows, writing
from kleash.runs.folder import Run
from kleash.runs.layout import METRICS
from kleash.world import PROCESS_STATE, rank0_only, run_on_rank0

Sink = Callable[[int, Mapping[str, float]], None]


class PhaseTimer:
    """The wall time of a step's phases. Each ends by reading a result, so no device is still at work."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._since = time.perf_counter()

    def lap(self, phase: str) -> None:
        """Count the time since the last lap toward this phase."""
        now = time.perf_counter()
        self.seconds[phase], self._since = now - self._since, now


@contextmanager
def _tensorboard(run: Run, steps_done: int) -> Iterator[Sink]:
    from torch.utils.tensorboard import SummaryWriter

    # Steps that a killed run logged after its last checkpoint are about to be taken again.
    folder = run.path / "tensorboard"
    with writing(folder):
        writer = SummaryWriter(folder, purge_step=steps_done + 1)

    def write(step: int, figures: Mapping[str, float]) -> None:
        with writing(folder):
            for name, value in figures.items():
                writer.add_scalar(name, value, step)

    try:
        yield write
    finally:
        with writing(folder):
            writer.close()


@contextmanager
def _wandb(run: Run, steps_done: int) -> Iterator[Sink]:
    """Project, entity, key and mode come from the usual WANDB_* variables."""
    import wandb

    if "wandb_id" not in run.resolved:
        run.resolve(wandb_id=uuid4().hex[:12])
    config = {**run.settings, **run.resolved}
    try:
        with PROCESS_STATE:
            # A caller's active run stays theirs. Otherwise ours is active, for `wandb.log` in a reward.
            tracked = wandb.init(
                id=config["wandb_id"],
                name=run.path.name,
                dir=run.path,
                config=config,
                resume="allow",
                reinit="default" if wandb.run is None else "create_new",
            )
    except wandb.Error as error:
        raise InputError(
            f"--trackers wandb could not start ({brief(error)}). Log in, or set WANDB_MODE=offline."
        ) from None
    with tracked:
        yield lambda step, figures: tracked.log(dict(figures), step=step)


_TRACKERS: dict[str, Callable[[Run, int], AbstractContextManager[Sink]]] = {
    "tensorboard": _tensorboard,
    "wandb": _wandb,
}


@contextmanager
def recording(
    run: Run, trackers: Sequence[str], steps_done: int
) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """A function that writes a step's row to `metrics.jsonl`, and its numbers to each tracker."""
    with ExitStack() as stack:
        sinks: list[Sink] = []
        opened = (stack.enter_context(_TRACKERS[name](run, steps_done)) for name in dict.fromkeys(trackers))
        run_on_rank0(lambda: sinks.extend(opened))

        @rank0_only
        def record(row: Mapping[str, Any]) -> None:
            run.log(METRICS, [row])
            for sink in sinks:
                sink(
                    row["step"],
                    {name: value for name, value in row.items() if name != "step" and value is not None},
                )

        yield record


@rank0_only
def read_metrics(run: Run) -> list[dict[str, Any]]:
    """For a result. A damaged log has been warned of, and must not keep the caller from a whole model."""
    path = run.path / METRICS
    return intact_rows(path.read_bytes()) if path.is_file() else []
