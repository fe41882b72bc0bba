"""One run's folder: who may write to it, whether it is this run's, and what it holds."""

import hashlib
import os
import platform
from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from enum import IntEnum
from importlib.metadata import version
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kleash.errors import InputError, brief
from kleash.runs.files import PARTIAL, append_jsonl, as_plain, read_json, read_jsonl, to_json, write_json
from kleash.runs.interrupts import interruptible
from kleash.settings.base import changed_from_default, flag_name, recorded
from kleash.world import rank0_only, run_on_rank0, world

RECORD = "run.json"

RESULT = "result.json"

METRICS = "metrics.jsonl"

SAMPLES = "samples.jsonl"
TIMINGS = "timings.jsonl"

VERDICT = "verdict.json"

TRAINED_PROMPTS = "trained-prompts.json"

REPORT = "report.html"

CHECKPOINTS = "checkpoints"

MODEL = "model"

ADAPTER = "adapter"

_LOGS = (METRICS, SAMPLES, TIMINGS)

_LOCK = ".lock"

# These change where or how fast a run goes, but not where it ends.
FREE_TO_CHANGE = (
    "out",
    "device",
    "parallel",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "checkpoint_every",
    "keep_checkpoints",
    "server_timeout",
    "trust_remote_code",
    "trackers",
)


class Rules(IntEnum):
    """How text is built for models and rewards, and what LoRA adapts. A run keeps the rules it began with."""

    FIRST = 1
    """Those of a run whose record names none."""
    CURRENT = 2


def exported_model(folder: Path) -> Path:
    """The model of a run's folder. Any other folder is taken to be a model itself."""
    if not (folder / RECORD).exists():
        return folder
    if not (folder / MODEL).is_dir():
        raise InputError(f"{folder} is a run with no model yet. Finish it by running its command again.")
    return folder / MODEL


def digest(items: Iterable[Any]) -> str:
    """A fingerprint of data, by which a resumed run knows that it is the same."""
    summary = hashlib.sha256()
    for item in items:
        summary.update(to_json(item).encode("utf-8", "backslashreplace"))
    return summary.hexdigest()[:16]


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Check its permissions.") from None


class Run:
    def __init__(self, path: Path, command: str, settings: Mapping[str, Any]) -> None:
        self.path = path
        self.settings = settings
        self._command = command

    @property
    @rank0_only
    def result(self) -> dict[str, Any] | None:
        """What a finished run left for its caller. It is written last."""
        return read_json(self.path / RESULT) if (self.path / RESULT).exists() else None

    @property
    @rank0_only
    def has_progress(self) -> bool:
        return self.result is not None or any((self.path / CHECKPOINTS).glob("step-*"))

    @property
    @rank0_only
    def rules(self) -> Rules:
        if not self.has_progress:
            return Rules.CURRENT
        rules = read_json(self.path / RECORD).get("rules", Rules.FIRST)
        if rules > Rules.CURRENT:
            raise InputError(f"{self.path} was begun by a newer kleash. Upgrade kleash.")
        return Rules(rules)

    @rank0_only
    def require_same_settings(self, fingerprinted: Collection[str], chosen: Collection[str]) -> None:
        """Refuse to go on with work that was begun under other settings.

        Inputs that `begin` compares by fingerprint are left out here, so that their files may move.
        A setting that the record lacks was added by a later release, and is refused only if it is `chosen`.
        """
        if not self.has_progress:
            return
        stored = read_json(self.path / RECORD)["settings"]
        changes = [
            f"{flag_name(name)} was {to_json(stored[name]) if name in stored else 'not set'} "
            f"and is now {to_json(value)}"
            for name, value in as_plain(self.settings).items()
            if name not in (*FREE_TO_CHANGE, *fingerprinted)
            and (stored[name] != value if name in stored else name in chosen)
        ]
        self._refuse(changes)

    def begin(self, resolved: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
        """Record a new run, or check that the data and models of an old one still have their fingerprints."""
        require_agreement(self.settings, inputs)
        self._record(resolved, inputs)

    @rank0_only
    def _record(self, resolved: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
        if self.has_progress:
            stored = read_json(self.path / RECORD)["inputs"]
            changed = [name for name in {*stored, *inputs} if stored.get(name) != inputs.get(name)]
            self._refuse([f"{flag_name(name)} has changed" for name in sorted(changed)])
            return
        packages = {name: version(name) for name in ("kleash", "torch", "transformers", "peft")}
        record = {
            "command": self._command,
            "rules": Rules.CURRENT.value,
            "settings": self.settings,
            "resolved": resolved,
            "inputs": inputs,
            "versions": {**packages, "python": platform.python_version()},
        }
        write_json(self.path / RECORD, record)

    @property
    @rank0_only
    def resolved(self) -> dict[str, Any]:
        """What the run settled for itself when it began. A resume keeps to it, whatever is usual by then."""
        return read_json(self.path / RECORD)["resolved"]

    @rank0_only
    def resolve(self, **values: Any) -> None:
        """Add to the record what could be settled only once the run had begun."""
        record = read_json(self.path / RECORD)
        write_json(self.path / RECORD, {**record, "resolved": {**record["resolved"], **values}})

    @rank0_only
    def log(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        append_jsonl(self.path / name, rows)

    @rank0_only
    def read(self, name: str) -> list[dict[str, Any]]:
        return read_jsonl(self.path / name)

    @rank0_only
    def log_sizes(self) -> dict[str, int]:
        return {name: (self.path / name).stat().st_size for name in _LOGS if (self.path / name).exists()}

    @rank0_only
    def rewind_logs(self, sizes: Mapping[str, int]) -> None:
        """Drop what was logged after a checkpoint, so that no step appears twice."""
        for name, size in self.log_sizes().items():
            os.truncate(self.path / name, min(sizes.get(name, 0), size))

    @rank0_only
    def finish(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / RESULT, result)

    def _refuse(self, changes: list[str]) -> None:
        if changes:
            raise InputError(
                f"{self.path} holds a different run: {'; '.join(changes)}. "
                "Go back to what it was started with, or choose another --out."
            )


def require_agreement(settings: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
    """Processes share work by position, so all must have the same settings and fingerprints."""
    shared = {name: value for name, value in settings.items() if name not in FREE_TO_CHANGE}
    first, *others = world().all_gather(lambda: as_plain({**shared, **inputs}))
    for rank, other in enumerate(others, 1):
        if name := next((name for name in first if other.get(name) != first[name]), None):
            raise InputError(
                f"{flag_name(name)} differs between processes 0 and {rank}. "
                "Give every machine the same command, data and models."
            )


@contextmanager
def open_run(command: str, settings: Any, fingerprinted: Collection[str] = ()) -> Iterator[Run]:
    """Take `settings.out` for this command alone. If nothing is written, it is left as it was found."""
    path = Path(settings.out).expanduser()
    run_on_rank0(lambda: _require_ours(path, command))
    run = Run(path, command, recorded(settings))
    run.require_same_settings(fingerprinted, changed_from_default(settings))
    if run.result is not None:
        yield run
        return
    with ExitStack() as stack:
        run_on_rank0(lambda: stack.enter_context(_locked(path)))
        if not all(world().all_gather((path / _LOCK).exists)):
            raise InputError(f"--out {path} is not one folder for all processes. Put it on a shared disk.")
        with interruptible():
            yield run


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    created = [folder for folder in (path, *path.parents) if not folder.exists()]
    lock = FileLock(path / _LOCK, timeout=0)
    try:
        path.mkdir(parents=True, exist_ok=True)
        lock.acquire()
    except Timeout:
        raise InputError(
            f"Another run is using {path}. Wait for it to end, or choose another --out."
        ) from None
    except OSError as error:
        raise InputError(f"--out {path} cannot be written ({brief(error)}). Choose another folder.") from None
    try:
        yield
    finally:
        with suppress(OSError):
            if not (path / RECORD).exists():
                (path / _LOCK).unlink()
                for folder in created:
                    folder.rmdir()
        lock.release()


def _require_ours(path: Path, command: str) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"--out {path} is a file. Give a new or empty folder.")
    if (path / RECORD).exists():
        if (other := read_json(path / RECORD).get("command")) != command:
            raise InputError(f"--out {path} holds a `kleash {other}` run. Choose another folder.")
        return
    for entry in sorted(path.iterdir()):
        if entry.name not in (_LOCK, ".DS_Store", f".{RECORD}{PARTIAL}"):
            raise InputError(
                f"--out {path} holds other files, such as {entry.name}. Give a new or empty folder."
            )


@contextmanager
def open_rerunnable(command: str, settings: Any) -> Iterator[Run]:
    """Like `open_run`, but a finished run is reopened: a reward's code or a server may have changed unseen.

    The earlier files stay until the caller replaces them, so it calls `begin` only when it has its result.
    """
    path = Path(settings.out).expanduser()
    earlier = None
    if (path / RECORD).is_file() and read_json(path / RECORD).get("command") == command:
        with suppress(OSError):  # If the folder cannot be written, `open_run` is about to say so.
            earlier = (path / RESULT).read_bytes()
            (path / RESULT).unlink()
    try:
        with open_run(command, settings) as run:
            yield run
    except InputError:
        if earlier is not None:
            (path / RESULT).write_bytes(earlier)
        raise


def claim(run: Run) -> None:
    """Mark a new folder as this command's before anything else is kept there, such as a judge's answers."""
    if not (run.path / RECORD).exists():
        run.begin({}, {})
