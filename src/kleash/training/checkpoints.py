"""Checkpoints: written whole or not at all, bounded in number, and enough to resume exactly."""

import pickle
import shutil
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, Protocol, TypeVar

from safetensors import SafetensorError
from torch import Tensor
from torch.distributed.tensor import DTensor

from kleash.errors import InputError, KleashError, brief
from kleash.models.export import saving
from kleash.models.stored_tensors import SHARDS, WHOLE, load_into, save_shards, save_whole, stored_names
from kleash.runs.checksums import checksums, find_damage
from kleash.runs.files import PARTIAL, DamagedFile, read_json, write_json, writing
from kleash.runs.folder import Run, digest
from kleash.runs.interrupts import uninterrupted
from kleash.runs.layout import CHECKPOINT_STATE, CHECKPOINTS, LOGS, RESULT, SAMPLES
from kleash.runs.logs import LogPositions
from kleash.settings.shared import Training
from kleash.terminal import note, warn
from kleash.training.optimizer import Optimizer
from kleash.world import rank0_only, run_on_rank0, world

S = TypeVar("S")


class DamagedCheckpoint(KleashError):
    """Its message completes a sentence that begins with the checkpoint's path."""


class TrainerState(Protocol):
    """What a resume needs besides the parameters and the optimizer."""

    def to_dict(self) -> dict[str, Any]: ...


class Checkpoints:
    def __init__(
        self, run: Run, tensors: Mapping[str, Tensor], optimizer: Optimizer, settings: Training, steps: int
    ) -> None:
        self.step = 0
        """How many steps have been taken."""
        self.pinned: frozenset[int] = frozenset()
        """Steps whose checkpoints stay, however old."""
        self._run, self._tensors, self._optimizer = run, tensors, optimizer
        self._folder = run.path / CHECKPOINTS
        self._steps = steps
        self._every = settings.checkpoint_every or max(steps // 10, 1)
        self._keep = settings.keep_checkpoints
        self._saved = 0
        self._is_consistent = True

    def resume(self, read_state: Callable[[Mapping[str, Any]], S]) -> S | None:
        """Load the newest checkpoint that is whole, and return its state, or None if there is none."""
        self._remove_leftovers()
        for step in reversed(steps := self._run.saved_steps):
            try:
                record = _verified_record(self._path(step), step)
                state, logs = _parse(record, read_state)
                self._require_evaluations(logs)
                self._load(step, with_optimizer=True)
            except DamagedCheckpoint as damage:
                problem = f"{self._path(step)} {damage}."
                if step == steps[0]:
                    raise InputError(
                        f"{problem} There is no whole checkpoint before it. Restore the file, or delete "
                        f"{self._folder} to train from the start."
                    ) from None
                warn(f"{problem} Trying the checkpoint before it.")
                continue
            self.step = self._saved = step
            note(f"Resuming {self._run.path} after step {step}.")
            self._rewind(logs)
            return state
        self._rewind(LogPositions({}, {}))
        return None

    @rank0_only
    def _require_evaluations(self, logs: LogPositions) -> None:
        """They are part of a run's state: the guard and the verdict compare later ones with them."""
        if not logs.is_intact(path := self._run.path / SAMPLES):
            raise DamagedCheckpoint(f"needs the evaluations in {path}, which is damaged or missing")

    def _load(self, step: int, with_optimizer: bool) -> None:
        def failure() -> str | None:
            try:
                names = stored_names(self._path(step))
                moments = self._optimizer.moments(self._tensors, names) if with_optimizer else {}
                load_into({**self._tensors, **moments}, self._path(step))
            except (OSError, SafetensorError, RuntimeError, EOFError, pickle.UnpicklingError) as error:
                return brief(error)
            return None

        if cause := next(filter(None, world().all_gather(failure)), None):
            raise DamagedCheckpoint(f"is damaged ({cause})")

    @rank0_only
    def _rewind(self, logs: LogPositions) -> None:
        """From here on the run is unfinished, even if it had finished once."""
        (self._run.path / RESULT).unlink(missing_ok=True)
        for name in LOGS:
            logs.rewind(self._run.path / name, self.step)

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
        if self.step % self._every == 0 or self.step in (self._steps, *self.pinned):
            self.save(state)

    def save(self, state: TrainerState) -> None:
        if self.step == self._saved:
            return
        tensors = {**self._tensors, **self._optimizer.moments(self._tensors)}
        is_sharded = any(isinstance(tensor, DTensor) for tensor in tensors.values())
        shards = self._folder / f".{SHARDS}{PARTIAL}"

        def write() -> None:
            logs = LogPositions.current(self._run.path, LOGS)
            with saving(self._path(self.step)) as folder:
                if is_sharded:
                    shards.rename(folder / SHARDS)
                else:
                    save_whole(tensors, folder)
                record = {
                    "step": self.step,
                    "state": state.to_dict(),
                    "log_sizes": logs.sizes,
                    "log_checksums": logs.checksums,
                    "checksums": checksums(folder, (WHOLE, SHARDS)),
                }
                _write_record(folder, record)

        with uninterrupted():
            self._is_consistent = False  # A save that fails is not tried again on the way out.
            if is_sharded:
                save_shards(tensors, shards)
            run_on_rank0(write)
            self._saved, self._is_consistent = self.step, True
            self._remove_old()

    def load_weights(self, step: int) -> None:
        """Go back to a pinned step's parameters."""
        try:
            _verified_record(self._path(step), step)
            self._load(step, with_optimizer=False)
        except DamagedCheckpoint as damage:
            raise InputError(
                f"The guard chose step {step}, but {self._path(step)} {damage}. Restore it, or delete "
                f"{self._folder} to train from the start."
            ) from None

    @rank0_only
    def _remove_leftovers(self) -> None:
        for leftover in self._folder.glob(f".*{PARTIAL}"):
            shutil.rmtree(leftover)

    @rank0_only
    def _remove_old(self) -> None:
        steps = self._run.saved_steps
        kept = [step for step in steps if step <= self.step][-self._keep :]
        for step in set(steps) - {*kept, *self.pinned, self._run.resolved.get("extended_from")}:
            # Renamed first, so that a kill cannot leave half a checkpoint under a real name.
            with writing(self._folder):
                shutil.rmtree(self._path(step).rename(self._folder / f".old-{step}{PARTIAL}"))

    def _path(self, step: int) -> Path:
        return _path(self._run.path, step)


def _path(run: Path, step: int) -> Path:
    return run / CHECKPOINTS / f"step-{step:06d}"


def _write_record(folder: Path, record: Mapping[str, Any]) -> None:
    write_json(folder / CHECKPOINT_STATE, {**record, "checksum": digest([record])})


@rank0_only
def _verified_record(folder: Path, step: int) -> dict[str, Any]:
    """Its `state.json`. The checksums there are optional."""
    try:
        record = read_json(folder / CHECKPOINT_STATE, step=int, state=dict, log_sizes=dict)
    except DamagedFile:
        raise DamagedCheckpoint(f"is damaged ({CHECKPOINT_STATE} cannot be read)") from None
    own = record.pop("checksum", None)
    if record["step"] != step or own not in (None, digest([record])):
        raise DamagedCheckpoint(f"is damaged ({CHECKPOINT_STATE} has been changed)")
    if damage := find_damage(folder, record.get("checksums", {})):
        raise DamagedCheckpoint(f"is damaged ({damage})")
    return record


def _parse(record: Mapping[str, Any], read_state: Callable[[Mapping[str, Any]], S]) -> tuple[S, LogPositions]:
    try:
        sizes = {name: int(size) for name, size in record["log_sizes"].items()}
        return read_state(record["state"]), LogPositions(sizes, record.get("log_checksums", {}))
    except (KeyError, TypeError, ValueError) as error:
        raise DamagedCheckpoint(f"is damaged ({CHECKPOINT_STATE}: {brief(error)})") from None


def _resumable(run: Run) -> Iterator[tuple[dict[str, Any], LogPositions]]:
    """Each whole checkpoint whose evaluations are intact, newest first."""
    for step in reversed(run.saved_steps):
        with suppress(DamagedCheckpoint):
            record = _verified_record(_path(run.path, step), step)
            if (logs := _parse(record, dict)[1]).is_intact(run.path / SAMPLES):
                yield record, logs


@rank0_only
def last_state(run: Run) -> dict[str, Any] | None:
    return next((record["state"] for record, _ in _resumable(run)), None)


def evaluated_up_to(run: Run) -> tuple[int, list[dict[str, Any]]] | None:
    """The step from which the run would resume, and the rows of `samples.jsonl` that it would keep."""
    return next(((record["step"], logs.rows(run.path / SAMPLES)) for record, logs in _resumable(run)), None)


def restate_checkpoints(run: Run, staged: Path) -> None:
    """`staged` has a new version of `samples.jsonl`. Add each checkpoint's state, with its position there."""
    for record, logs in _resumable(run):
        moved = logs.moved_to(run.path / SAMPLES, staged / SAMPLES)
        positions = {"log_sizes": moved.sizes, "log_checksums": moved.checksums}
        _write_record(_path(staged, record["step"]), {**record, **positions})
