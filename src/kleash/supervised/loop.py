"""The one loop under `sft`, `reward` and `dpo`. They differ only in their objective."""

import math
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Generic, Protocol, Self, TypeVar

from torch import Tensor

from kleash.models.classifier import Classifier
from kleash.models.language_model import LanguageModel
from kleash.models.trainable import TrainableModel
from kleash.randomness import cycle_shuffled
from kleash.runs.folder import Run
from kleash.runs.interrupts import uninterrupted
from kleash.settings.supervised import Supervised
from kleash.terminal import progress
from kleash.tokenization.sequences import Tokens
from kleash.training.checkpoints import Checkpoints
from kleash.training.micro_batches import forward_backward, forward_only, summed
from kleash.training.optimizer import Optimizer, ParamGroup
from kleash.training.trackers import recording

_WARMUP = 0.05


T = TypeVar("T")

R = TypeVar("R", bound=tuple[Tensor, ...])
Item = TypeVar("Item", contravariant=True)
Losses = TypeVar("Losses", covariant=True)


class Objective(Protocol[Item, Losses]):
    @property
    def models(self) -> Sequence[LanguageModel | Classifier]: ...

    def sequences(self, item: Item) -> Sequence[Tokens]:
        """What the model must read for an item."""

    def loss_denominator(self, item: Item) -> int:
        """How many terms an item adds to the mean loss: its trained tokens, or 1."""

    def losses(self, items: Sequence[Item]) -> Losses:
        """For one micro-batch: a `NamedTuple` of `loss` and any other metrics, summed over the terms."""


def mean_losses(objective: Objective[T, R], items: Sequence[T], backward: bool = False) -> R:
    """The mean of each metric over all the items. With `backward`, also the mean loss's gradient."""
    denominator = sum(map(objective.loss_denominator, items))
    networks, placement = [model.network for model in objective.models], objective.models[0].placement
    batch = items, objective.sequences, objective.losses, networks, placement
    total = summed(forward_backward(*batch, denominator) if backward else forward_only(*batch))
    return type(total)(*(value / denominator for value in total))


def _as_row(losses: Any) -> dict[str, float]:
    """A field such as `member_loss` has a value for each member of an ensemble: `loss/1`, `loss/2`."""
    row: dict[str, float] = {}
    for name, value in losses._asdict().items():
        if value.ndim:
            row |= {f"{name.removeprefix('member_')}/{i}": one for i, one in enumerate(value.tolist(), 1)}
        else:
            row[name] = value.item()
    return row


@dataclass
class SupervisedState:
    unlogged: dict[str, Any] | None = None
    """The last step's metrics until they are logged, so that a checkpoint taken meanwhile keeps them."""

    def to_dict(self) -> dict[str, Any]:
        return {} if self.unlogged is None else {"unlogged": self.unlogged}

    @classmethod
    def from_dict(cls, stored: Mapping[str, Any]) -> Self:
        return cls(stored.get("unlogged"))


class SupervisedLoop(Generic[T]):
    def __init__(
        self,
        run: Run,
        objective: Objective[T, Any],
        items: Sequence[T],
        trainable: TrainableModel,
        lr: float,
        settings: Supervised,
    ) -> None:
        self._run, self._objective, self._items, self._settings = run, objective, items, settings
        # Once an epoch has a few hundred steps, less noisy gradients are worth more than further steps.
        usual = min(max(len(items) // 256, 16), 128)
        batch_size = settings.batch_size or run.resolved.get("batch_size", usual)
        run.resolve(batch_size=batch_size)
        self._steps_in_epoch = math.ceil(len(items) / batch_size)
        self.steps = settings.epochs * self._steps_in_epoch
        self._warmup = int(_WARMUP * self.steps) if settings.warmup_steps is None else settings.warmup_steps
        settings.require_steps_after_warmup(self.steps)
        self._optimizer = Optimizer([ParamGroup(trainable.parameters.values(), lr)], settings)
        self.checkpoints = Checkpoints(run, trainable.parameters, self._optimizer, settings, self.steps)
        self._state = self.checkpoints.resume(SupervisedState.from_dict) or SupervisedState()

    def train(
        self, after_step: Callable[[int, Mapping[str, float]], Mapping[str, float]] | None = None
    ) -> None:
        """`after_step` gets each step's number and metrics, and may add to them."""
        checkpoints, state = self.checkpoints, self._state
        with (
            checkpoints.saved_on_failure(state),
            recording(self._run, self._settings.trackers, checkpoints.step) as record,
            progress("step", self.steps, checkpoints.step) as bar,
        ):

            def log_last_step() -> None:
                if (row := state.unlogged) is not None:
                    row = {**row, **(after_step(row["step"], row) if after_step else {})}
                    with uninterrupted():
                        record(row)
                        state.unlogged = None

            log_last_step()
            for step in range(checkpoints.step + 1, self.steps + 1):
                started = time.perf_counter()
                epoch, batch = self._batch(step)
                metrics = _as_row(mean_losses(self._objective, batch, backward=True))
                with checkpoints.advancing():
                    lr = self._optimizer.schedule_lr(step, self.steps, self._warmup)
                    update = {
                        "lr": lr,
                        "grad_norm": self._optimizer.step(),
                        "seconds": time.perf_counter() - started,
                    }
                    state.unlogged = {"step": step, "epoch": epoch + 1, **metrics, **update}
                log_last_step()
                checkpoints.save_if_due(state)
                shown = (f"{name} {metrics[name]:.3f}" for name in ("loss", "accuracy") if name in metrics)
                bar.advance(1, "  ".join(shown))

    def _batch(self, step: int) -> tuple[int, list[T]]:
        """Batches differ in size by at most one, so that no step rests on a few left-over items."""
        epoch, index = divmod(step - 1, self._steps_in_epoch)
        start, end = (len(self._items) * edge // self._steps_in_epoch for edge in (index, index + 1))
        return epoch, cycle_shuffled(
            self._items, self._settings.seed, epoch * len(self._items) + start, end - start
        )
