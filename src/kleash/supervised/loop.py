"""The one loop under `sft`, `reward` and `dpo`. They differ only in their objective."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Generic, Protocol, TypeVar

from torch import Tensor, nn

from kleash.devices.placement import Placement
from kleash.models.trainable import TrainableModel
from kleash.randomness import cycle_shuffled
from kleash.runs.folder import Run
from kleash.runs.interrupts import uninterrupted
from kleash.settings.supervised import Supervised
from kleash.terminal import progress
from kleash.tokenization.sequences import Tokens
from kleash.training.checkpoints import Checkpoints
from kleash.training.micro_batches import make_passes
from kleash.training.optimizer import Optimizer, ParamGroup
from kleash.training.trackers import recording

_WARMUP = 0.05


T = TypeVar("T")

Item = TypeVar("Item", contravariant=True)


class Objective(Protocol[Item]):
    @property
    def placement(self) -> Placement: ...

    @property
    def networks(self) -> Sequence[nn.Module]: ...

    def sequences(self, item: Item) -> Sequence[Tokens]:
        """What the model must read for an item."""

    def terms(self, item: Item) -> int:
        """How many terms an item adds to the mean that is the loss: its tokens, or 1."""

    def sums(self, items: Sequence[Item]) -> Mapping[str, Tensor]:
        """For one micro-batch: "loss" and any other figures, each summed over the terms."""


def means(objective: Objective[T], items: Sequence[T], learn: bool) -> dict[str, float]:
    """Each figure's mean over all the items' terms. To learn is also to add that mean loss's gradient."""
    terms = sum(map(objective.terms, items))
    figures = make_passes(
        [objective.sequences(item) for item in items],
        lambda group: objective.sums([items[index] for index in group]),
        objective.networks,
        objective.placement,
        terms if learn else None,
    )
    return {name: sum(sums) / terms for name, sums in figures.items()}


class SupervisedLoop(Generic[T]):
    def __init__(
        self,
        run: Run,
        objective: Objective[T],
        items: Sequence[T],
        tuned: TrainableModel,
        lr: float,
        settings: Supervised,
    ) -> None:
        self._run, self._objective, self._items, self._settings = run, objective, items, settings
        # Once an epoch has a few hundred steps, quieter gradients are worth more than further steps.
        usual = min(max(len(items) // 256, 16), 128)
        batch_size = settings.batch_size or run.resolved.get("batch_size", usual)
        run.resolve(batch_size=batch_size)
        self._steps_in_epoch = math.ceil(len(items) / batch_size)
        self.steps = settings.epochs * self._steps_in_epoch
        self._optimizer = Optimizer([ParamGroup(tuned.weights.values(), lr)], settings.max_grad_norm)
        self.checkpoints = Checkpoints(run, tuned.weights, self._optimizer, settings, self.steps)
        self.checkpoints.resume()

    def train(
        self, after_step: Callable[[int, Mapping[str, float]], Mapping[str, float]] | None = None
    ) -> None:
        """`after_step` gets each step's number and figures, and may add to them."""
        checkpoints = self.checkpoints
        with (
            checkpoints.saved_on_failure(),
            recording(self._run, self._settings.trackers, checkpoints.step) as record,
            progress("step", self.steps, checkpoints.step) as bar,
        ):

            def log_last_step() -> None:
                # The row waits in the state, so a checkpoint taken while `after_step` is at work has it too.
                if (row := checkpoints.state.get("unlogged")) is not None:
                    row = {**row, **(after_step(row["step"], row) if after_step else {})}
                    with uninterrupted():
                        record(row)
                        checkpoints.state.clear()

            log_last_step()
            for step in range(checkpoints.step + 1, self.steps + 1):
                started = time.perf_counter()
                epoch, batch = self._batch(step)
                figures = means(self._objective, batch, learn=True)
                with checkpoints.advancing():
                    lr = self._optimizer.anneal(step, self.steps, warmup=int(_WARMUP * self.steps))
                    update = {
                        "lr": lr,
                        "grad_norm": self._optimizer.step(),
                        "seconds": time.perf_counter() - started,
                    }
                    checkpoints.state["unlogged"] = {"step": step, "epoch": epoch + 1, **figures, **update}
                log_last_step()
                checkpoints.save_if_due()
                shown = (f"{name} {figures[name]:.3f}" for name in ("loss", "accuracy") if name in figures)
                bar.advance(1, "  ".join(shown))

    def _batch(self, step: int) -> tuple[int, list[T]]:
        """Batches differ in size by at most one, so that no step rests on a few left-over items."""
        epoch, index = divmod(step - 1, self._steps_in_epoch)
        start, end = (len(self._items) * edge // self._steps_in_epoch for edge in (index, index + 1))
        return epoch, cycle_shuffled(
            self._items, self._settings.seed, epoch * len(self._items) + start, end - start
        )
