"""The label file: a pair on each line, with its labels. Any number of processes may share one."""

import hashlib
import json
import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from kleash.data.labels import Kind, Label, Pair, identity
from kleash.data.layouts.labelled import is_pair_row, label_rows, pair_row, read_pair
from kleash.data.limits import BadRow
from kleash.errors import InputError, KleashError, brief
from kleash.runs.files import atomic, to_json

_LOCK_SECONDS = 60


def pair_id(*parts: Any) -> str:
    """A stable hash of the parts. Its first letter keeps a spreadsheet from taking it for a number."""
    return "p" + hashlib.sha256(json.dumps(parts, default=str).encode()).hexdigest()[:15]


def labellers(pairs: Iterable[Pair]) -> Counter[tuple[Kind, str]]:
    """How many pairs each person and each model has compared. Skips and failures do not count."""
    labels = (label for pair in with_one_spelling(pairs) for label in pair.labels)
    return Counter((label.kind, label.by) for label in labels if label.a_wins is not None)


def with_one_spelling(pairs: Iterable[Pair]) -> list[Pair]:
    """Each person under the first spelling of their name, and with only their last label of a pair."""
    names: dict[tuple[Kind, str], str] = {}
    found = []
    for pair in pairs:
        labels = {}
        for label in pair.labels:
            name = names.setdefault(who := label.labeller, label.by)
            labels[who] = label if name == label.by else replace(label, by=name)
        respelled = tuple(labels.values())
        found.append(pair if respelled == pair.labels else replace(pair, labels=respelled))
    return found


def _line(row: Mapping[str, Any]) -> bytes:
    return to_json(row).encode("utf-8", "backslashreplace")


class LabelFile:
    """Each change replaces the whole file, under a lock, and is on disk when its method returns."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self.path = Path(path).expanduser()
        self._last_read: tuple[bytes, dict[str, tuple[bytes, Pair]]] = b"", {}

    def pairs(self) -> list[Pair]:
        """As they are on disk now. A file that does not exist yet has none."""
        return with_one_spelling(pair for _, pair in self._read().values())

    def required_pairs(self) -> list[Pair]:
        """The same, for a file that is known to have had some."""
        if pairs := self.pairs():
            return pairs
        problem = "holds no pairs" if self.path.exists() else "has been moved or deleted"
        raise InputError(f"{self.path} {problem}. Put it back, or run kleash label on it where it is.")

    def add(self, pairs: Iterable[Pair]) -> int:
        """Append the pairs whose ids are new, and say how many those were."""
        with self.locked():
            lines = {id_: line for id_, (line, _) in self._read().items()}
            before = len(lines)
            for pair in pairs:
                lines.setdefault(pair.id, _line(pair_row(pair)))
            if len(lines) > before or not self.path.exists():
                self._write(lines.values())
        return len(lines) - before

    def convert(self, pairs: Iterable[Pair]) -> bool:
        """Put these in place of a plain file's rows, unless another process has just done so."""
        with self.locked():
            if is_plain := not self.is_label_file():
                self._write(_line(pair_row(pair)) for pair in pairs)
        return is_plain

    def record(self, labels: Iterable[tuple[str, Label]]) -> None:
        """Put labels on the pairs with these ids. One replaces its labeller's earlier label of that pair."""
        new: dict[str, dict[tuple[Kind, str], Label]] = {}
        for id_, label in labels:
            new.setdefault(id_, {})[label.labeller] = label
        self._relabel(
            list(new), lambda pair: ({one.labeller: one for one in pair.labels} | new[pair.id]).values()
        )

    def withdraw(self, id_: str, kind: Kind, by: str) -> None:
        self._relabel([id_], lambda pair: (one for one in pair.labels if one.labeller != identity(kind, by)))

    def _relabel(self, ids: Sequence[str], labels_for: Callable[[Pair], Iterable[Label]]) -> None:
        with self.locked():
            found = self._read()
            changed: dict[str, bytes] = {}
            for id_ in ids:
                if id_ not in found:
                    raise InputError(
                        f"{self.path} holds no pair {id_}. It was changed or replaced meanwhile."
                    )
                line, pair = found[id_]
                if (labels := tuple(labels_for(pair))) != pair.labels:
                    changed[id_] = _line({**json.loads(line), "labels": label_rows(labels)})
            if changed:
                self._write(changed.get(id_, line) for id_, (line, _) in found.items())

    def _read(self) -> dict[str, tuple[bytes, Pair]]:
        try:
            content = self.path.read_bytes()
        except FileNotFoundError:
            return {}
        except OSError as error:
            raise InputError(f"{self.path} could not be read ({brief(error)}). Check the path.") from None
        # Compare the bytes: a modification time cannot prove that the file or a line is unchanged.
        earlier, found = self._last_read
        if content == earlier:
            return found
        parsed, found = dict(found.values()), {}
        for number, line in enumerate(content.splitlines(), 1):
            if line.strip():
                pair = parsed.get(line) or self._parse(line, f"{self.path.name}, row {number}")
                if pair.id in found:
                    raise InputError(
                        f"{self.path}, row {number}: an earlier row has the pair_id {pair.id} too. "
                        "Keep one of the two, with the labels of both."
                    )
                found[pair.id] = line, pair
        self._last_read = content, found
        return found

    def _parse(self, line: bytes, place: str) -> Pair:
        try:
            return read_pair(json.loads(line), place)
        except BadRow as problem:
            detail = problem.detail
        except InputError:
            raise
        except (ValueError, RecursionError):
            detail = "it is not valid JSON in UTF-8"
        raise InputError(f"{place}: {detail}. Fix the row, or name a file that kleash wrote or a new one.")

    def is_label_file(self) -> bool:
        """Whether the first row is in the label file's format."""
        with suppress(OSError, ValueError, RecursionError), self.path.open("rb") as file:
            return is_pair_row(json.loads(next((line for line in file if line.strip()), b"")))
        return False

    @contextmanager
    def locked(self) -> Iterator[None]:
        real = self.path.resolve()
        # A new lock object for each change makes threads exclude each other too.
        lock = FileLock(real.with_name(f".{real.name}.lock"), timeout=_LOCK_SECONDS)
        try:
            real.parent.mkdir(parents=True, exist_ok=True)
            lock.acquire(poll_interval=0.01)
        except Timeout:
            raise KleashError(
                f"Another process has held {self.path} for a minute. End it, and retry."
            ) from None
        except OSError as error:
            raise InputError(
                f"Nothing can be written beside {self.path} ({brief(error)}). Use a folder of your own."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def _write(self, lines: Iterable[bytes]) -> None:
        real = self.path.resolve()
        with atomic(real) as partial:
            partial.write_bytes(b"".join(line + b"\n" for line in lines))
            if real.exists():
                shutil.copymode(real, partial)
        # The new name is durable once its folder is. Windows cannot open a folder, and need not.
        with suppress(OSError):
            folder = os.open(real.parent, os.O_RDONLY)
            try:
                os.fsync(folder)
            finally:
                os.close(folder)
