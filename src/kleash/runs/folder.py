"""One run's folder: who may write to it, whether it is this run's, and its record."""

import hashlib
import platform
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from datetime import date
from enum import IntEnum
from functools import cached_property
from importlib.metadata import version
from pathlib import Path
from typing import Any, NoReturn

from kleash import __version__
from kleash.data.first_rules import reading_rules
from kleash.errors import InputError
from kleash.runs.checksums import checksums
from kleash.runs.files import (
    PARTIAL,
    STAGED,
    append_jsonl,
    as_plain,
    move_in_staged,
    read_json,
    read_jsonl,
    to_json,
    write_json,
)
from kleash.runs.interrupts import interruptible
from kleash.runs.layout import (
    CHECKPOINTS,
    EXPORTS,
    GRADER_ANSWERS,
    LOGS,
    RECORD,
    REPORT,
    RESULT,
    damage_in,
    lost_export,
)
from kleash.runs.locks import LOCK, locked, require_one_folder
from kleash.runs.refusals import Refusal
from kleash.settings.base import changed_from_default, flag_name, recorded
from kleash.settings.shared import Training
from kleash.terminal import warn
from kleash.world import rank0_only, run_on_rank0, world

# These change where or how fast a run goes, but not where it ends.
FREE_TO_CHANGE = (
    "out",
    "device",
    "parallel",
    "stall_timeout",
    "micro_batch_tokens",
    "gradient_checkpointing",
    "checkpoint_every",
    "keep_checkpoints",
    "server_timeout",
    "tool_timeout",
    "tool_threads",
    "sampler",
    "max_staleness",
    "trust_remote_code",
    "trackers",
    "callbacks",
)


class Rules(IntEnum):
    """How data is read, how text is built, what LoRA adapts, and how values are estimated.

    A run keeps the rules that it began with.
    """

    FIRST = 1
    """Those of a run whose record names none."""
    CURRENT = 2


@dataclass(frozen=True)
class Conventions:
    """What a run fixes when it begins, so that a resume builds the same text and the same model."""

    rules: Rules = Rules.CURRENT
    today: date = field(default_factory=date.today)
    """The date, for chat templates that print it."""


def _read_record(folder: Path) -> dict[str, Any]:
    return read_json(folder / RECORD, command=str, settings=dict, resolved=dict, inputs=dict)


def digest(items: Iterable[Any]) -> str:
    """A fingerprint of data, by which a resumed run knows that it is the same."""
    summary = hashlib.sha256()
    for item in items:
        summary.update(to_json(item).encode("utf-8", "backslashreplace"))
    return summary.hexdigest()[:16]


class Run:
    def __init__(self, path: Path, command: str, settings: Mapping[str, Any]) -> None:
        self.path = path
        self.settings = settings
        self._command = command
        self.is_reopened = False
        """The folder may hold an earlier result, which this command is about to replace."""
        self._held = ExitStack()
        self._is_locked = False

    def lock(self) -> None:
        """Take the folder until the command ends. A finished run is only read, unless this is called."""
        if self._is_locked:
            return
        self._is_locked = True
        run_on_rank0(lambda: self._held.enter_context(locked(self.path, RECORD)))
        require_one_folder(self.path)
        self._held.enter_context(interruptible())

    @property
    @rank0_only
    def result(self) -> dict[str, Any] | None:
        """What a finished run left for its caller. It marks the run as finished."""
        is_finished = (self.path / RESULT).exists() and not self.is_reopened
        return read_json(self.path / RESULT) if is_finished else None

    @property
    @rank0_only
    def has_progress(self) -> bool:
        return self.result is not None or bool(self.saved_steps)

    @property
    @rank0_only
    def saved_steps(self) -> list[int]:
        """The steps that have a checkpoint."""
        numbers = (path.name.removeprefix("step-") for path in (self.path / CHECKPOINTS).glob("step-*"))
        return sorted(int(number) for number in numbers if number.isdigit())

    @property
    @rank0_only
    def stored_settings(self) -> dict[str, Any]:
        return _read_record(self.path)["settings"]

    @cached_property
    @rank0_only
    def conventions(self) -> Conventions:
        if not self.has_progress:
            return Conventions()
        record = _read_record(self.path)
        if "rules" not in record:
            written = date.fromtimestamp((self.path / RECORD).stat().st_mtime)
            return Conventions(Rules.FIRST, date.fromisoformat(record.get("started", written.isoformat())))
        if record["rules"] > Rules.CURRENT:
            raise InputError(f"{self.path} was begun by a newer kleash. Upgrade kleash.")
        return Conventions(Rules(record["rules"]), date.fromisoformat(record["started"]))

    @rank0_only
    def require_same_settings(self, fingerprinted: Collection[str], chosen: Collection[str]) -> None:
        """Refuse to go on with work that was begun under other settings.

        Inputs that `begin` compares by fingerprint are left out here, so that their files may move.
        A setting that the record lacks was added by a later release, and is refused only if it is `chosen`.
        """
        if not self.has_progress:
            return
        compared = [name for name in self.settings if name not in (*FREE_TO_CHANGE, *fingerprinted)]
        self.require_unchanged(compared, chosen)

    @rank0_only
    def require_unchanged(self, names: Iterable[str], chosen: Collection[str] = ()) -> None:
        stored, now = self.stored_settings, as_plain(self.settings)
        changed = [
            name for name in names if (stored[name] != now[name] if name in stored else name in chosen)
        ]
        if changed:
            raise InputError(self._refusal().of_settings(changed))

    def begin(self, resolved: Mapping[str, Any], inputs: Mapping[str, str]) -> None:
        """Record a new run, or check that the data and models of an old one still have their fingerprints."""
        require_agreement(self.settings, inputs)
        self._record(resolved, inputs, self.conventions.today)

    @rank0_only
    def _record(self, resolved: Mapping[str, Any], inputs: Mapping[str, str], today: date) -> None:
        if self.has_progress:
            stored = _read_record(self.path)["inputs"]
            if changed := sorted(name for name in {*stored, *inputs} if stored.get(name) != inputs.get(name)):
                self.refuse_contents(changed)
            return
        packages = {name: version(name) for name in ("torch", "transformers", "peft")}
        record = {
            "command": self._command,
            "rules": Rules.CURRENT.value,
            "started": today.isoformat(),
            "settings": self.settings,
            "resolved": resolved,
            "inputs": inputs,
            "versions": {"kleash": __version__, **packages, "python": platform.python_version()},
        }
        write_json(self.path / RECORD, record)

    @property
    @rank0_only
    def resolved(self) -> dict[str, Any]:
        """What the run settled for itself when it began. A resume keeps to it, whatever is usual by then."""
        return _read_record(self.path)["resolved"]

    def resolve(self, **values: Any) -> None:
        """Add to the record what could be settled only once the run had begun."""
        self.amend({}, values)

    @rank0_only
    def amend(
        self,
        settings: Mapping[str, Any],
        resolved: Mapping[str, Any],
        rewritten: Collection[str] = (),
        into: Path | None = None,
    ) -> None:
        """Change the record, and forget the checksums of files that are about to be `rewritten`."""
        record = self._record_to_rewrite()
        record["settings"] |= settings
        record["resolved"] |= resolved
        for name in rewritten:
            record.get("checksums", {}).pop(name, None)
        write_json((into or self.path) / RECORD, record)

    def _record_to_rewrite(self) -> dict[str, Any]:
        """The first release's records have their date only as that of their file, which a write changes."""
        record = _read_record(self.path)
        return record if "started" in record else {**record, "started": self.conventions.today.isoformat()}

    @rank0_only
    def log(self, name: str, rows: Iterable[Mapping[str, Any]]) -> None:
        append_jsonl(self.path / name, rows)

    @rank0_only
    def read(self, name: str) -> list[dict[str, Any]]:
        return read_jsonl(self.path / name)

    @rank0_only
    def keep_checksums(self, names: Collection[str]) -> None:
        """Record the checksums of these files and folders, in place of their earlier ones."""
        record = self._record_to_rewrite()
        earlier = record.get("checksums", {})
        kept = {path: one for path, one in earlier.items() if path.partition("/")[0] not in names}
        write_json(self.path / RECORD, {**record, "checksums": kept | checksums(self.path, names)})

    @rank0_only
    def finish(self, result: Mapping[str, Any]) -> None:
        write_json(self.path / RESULT, result)
        self.is_reopened = False  # Only rank 0 reads it.
        if (self.path / CHECKPOINTS).exists():
            self.keep_checksums((*EXPORTS, REPORT, *LOGS))

    @rank0_only
    def must_export_again(self) -> bool:
        """Whether a finished training run has lost something that its last checkpoint can give again."""
        if not (self.path / RESULT).exists():
            return False
        if not (lost := lost_export(self.path)):
            if damage := damage_in(self.path, LOGS):
                warn(f"In {self.path}, {damage}. A log cannot be rebuilt, but the model is whole.")
            return False
        if not self.saved_steps:
            raise InputError(
                f"In {self.path}, {lost}, and there is no checkpoint to make it from. "
                "Restore it, or choose another --out to train again."
            )
        warn(f"In {self.path}, {lost}. It will be made again from the last checkpoint.")
        return True

    def refuse_contents(self, names: Sequence[str]) -> NoReturn:
        """For inputs that no longer have the fingerprints that the run began with."""
        raise InputError(self._refusal().of_contents(names))

    def _refusal(self) -> Refusal:
        stored, now = self.stored_settings, as_plain(self.settings)
        return Refusal(self.path, self._command, stored, now, self.result is not None, self.saved_steps)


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
def open_run(
    command: str, settings: Any, fingerprinted: Collection[str] = (), reopen: bool = False
) -> Iterator[Run]:
    """Take `settings.out` for this command alone. If nothing is written, it is left as it was found.

    The `fingerprinted` settings are not compared with the record here: the caller checks them in its own way.
    """
    path = Path(settings.out).expanduser()
    run_on_rank0(lambda: require_ours(path, command))
    run_on_rank0(lambda: _finish_replacing(path))
    run = Run(path, command, recorded(settings))
    run.is_reopened = reopen or (isinstance(settings, Training) and run.must_export_again())
    run.require_same_settings(fingerprinted, changed_from_default(settings))
    with reading_rules(are_first=run.conventions.rules is Rules.FIRST), run._held:
        if run.result is None:
            run.lock()
        yield run


def _finish_replacing(path: Path) -> None:
    """A command may have been killed while it replaced several files as one."""
    if (path / STAGED).is_dir():
        with locked(path, RECORD):
            move_in_staged(path)


def require_ours(path: Path, command: str) -> None:
    if not path.exists():
        return
    if not path.is_dir():
        raise InputError(f"--out {path} is a file. Give a new or empty folder.")
    if (path / RECORD).exists():
        if (other := read_json(path / RECORD).get("command")) != command:
            raise InputError(f"--out {path} holds a `kleash {other}` run. Choose another folder.")
        return
    if any((path / CHECKPOINTS).glob("step-*/state.json")):
        raise InputError(
            f"--out {path} is a run that has lost its {RECORD}. Restore it, or use another --out."
        )
    for entry in sorted(path.iterdir()):
        # A command may have failed after its first grades, and before it wrote its record.
        if entry.name not in (LOCK, ".DS_Store", GRADER_ANSWERS, f".{RECORD}{PARTIAL}"):
            raise InputError(
                f"--out {path} holds other files, such as {entry.name}. Give a new or empty folder."
            )
