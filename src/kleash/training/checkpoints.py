"""Checkpoints: written whole or not at all, bounded in number, and enough to resume exactly."""

import pickle
import shutil
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, Protocol

from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

from kleash.errors import InputError, KleashError, brief
from kleash.models.export import saving
from kleash.runs.files import PARTIAL, read_json, write_json
from kleash.runs.folder import CHECKPOINTS, Run
from kleash.runs.interrupts import uninterrupted
from kleash.settings.shared import Training
from kleash.terminal import note, warn
from kleash.training.optimizer import Optimizer
from kleash.training.stored_tensors import SHARDS, load_into, save_shards, save_whole, stored_names
from kleash.world import rank0_only, run_on_rank0, world


class TrainerState(Protocol):
    """What a resume needs besides the parameters and the optimizer."""

    def to_dict(self) -> dict[str, Any]: ...


class Checkpoints:
    def __init__(
        self, run: Run, tensors: Mapping[str, Tensor], optimizer: Optimizer, settings: Training, steps: int
    ) -> None:
        self.step = 0
        """How many steps have been taken."""
        self.pinned: int | None = None
        """A step whose checkpoint stays, however old."""
        self._run, self._tensors, self._optimizer = run, tensors, optimizer
        self._folder = run.path / CHECKPOINTS
        self._steps = steps
        self._every = settings.checkpoint_every or max(steps // 10, 1)
        self._keep = settings.keep_checkpoints
        self._saved = 0
        self._is_consistent = True

    def resume(self) -> dict[str, Any] | None:
        """Load the newest checkpoint that opens, and return its `TrainerState`, or None if there is none."""
        state, sizes = None, {}
        self._remove_leftovers()
        for step in reversed(steps := self._on_disk()):
            record = run_on_rank0(partial(read_json, self._path(step) / "state.json"))
            if damage := next(filter(None, world().all_gather(partial(self._damage_in_loading, step))), None):
                if step == steps[0]:
                    raise InputError(
                        f"{self._path(step)} is damaged ({damage}). Restore it, or use another --out."
                    )
                warn(f"{self._path(step)} is damaged ({damage}). Trying the checkpoint before it.")
                continue
            self.step = self._saved = step
            state, sizes = record["state"], record["log_sizes"]
            note(f"Resuming {self._run.path} after step {step}.")
            break
        self._run.rewind_logs(sizes)
        return state

    def _damage_in_loading(self, step: int) -> str | None:
        try:
            moments = self._optimizer.moments(self._tensors, stored_names(self._path(step)))
            load_into({**self._tensors, **moments}, self._path(step))
        except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
            return brief(error)
        return None

    @contextmanager
    def advancing(self) -> Iterator[None]:
        """Take one step. Inside, parameters, state and logs disagree, so interrupts and saves wait."""
        with uninterrupted():
            self._is_consistent = False
            yield
            self.step += 1
            self._is_consistent = True

    @contextmanager
    def saved_on_failure(self, state: TrainerState) -> Iterator[None]:
        try:
            yield
        except (KeyboardInterrupt, KleashError) as error:
            if self._is_consistent and world().all_ranks_raised(error):
                self.save(state)
            if self._saved:
                note(f"Stopped. The same command resumes after step {self._saved}.")
            raise

    def save_if_due(self, state: TrainerState) -> None:
        if self.step % self._every == 0 or self.step in (self._steps, self.pinned):
            self.save(state)

    def save(self, state: TrainerState) -> None:
        if self.step == self._saved:
            return
        tensors = {**self._tensors, **self._optimizer.moments(self._tensors)}
        is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
        shards = self._folder / f".{SHARDS}{PARTIAL}"

        def write() -> None:
            record = {"step": self.step, "state": state.to_dict(), "log_sizes": self._run.log_sizes()}
            with saving(self._path(self.step)) as folder:
                if is_sharded:
                    shards.rename(folder / SHARDS)
                else:
                    save_whole(tensors, folder)
                write_json(folder / "state.json", record)

        with uninterrupted():
            self._is_consistent = False  # A save that fails is not tried again on the way out.
            if is_sharded:
                save_shards(tensors, shards)
            run_on_rank0(write)
            self._saved, self._is_consistent = self.step, True
            self._remove_old()

    def load_weights(self, step: int) -> None:
        load_into(self._tensors, self._path(step))

    @rank0_only
    def _remove_leftovers(self) -> None:
        for leftover in self._folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover)

    @rank0_only
    def _remove_old(self) -> None:
        steps = self._on_disk()
        kept = [step for step in steps if step <= self.step][-self._keep :]
        for step in set(steps) - {*kept, self.pinned}:
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            shutil.rmtree(self._path(step).rename(self._folder / f".old-{step}{PARTIAL}"))

    def _path(self, step: int) -> Path:
        return self._folder / f"step-{step:06d}"

    @rank0_only
    def _on_disk(self) -> list[int]:
        numbers = (path.name.removeprefix("step-") for path in self._folder.glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())
