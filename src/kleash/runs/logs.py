"""Where a run's logs stood at a checkpoint, and how to go back there."""

import hashlib
import os
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from kleash.runs.files import intact_rows, write_jsonl, writing
from kleash.terminal import warn


@dataclass(frozen=True)
class LogPositions:
    sizes: dict[str, int]
    checksums: dict[str, str]
    """Of each log up to its size. A checkpoint need not have them."""

    @classmethod
    def current(cls, folder: Path, names: Iterable[str]) -> Self:
        logs = {name: (folder / name).read_bytes() for name in names if (folder / name).exists()}
        return cls(
            {name: len(log) for name, log in logs.items()},
            {name: _checksum(log) for name, log in logs.items()},
        )

    def rows(self, path: Path) -> list[dict[str, Any]]:
        """What the log held then."""
        return intact_rows(self._start(path))

    def moved_to(self, path: Path, rewritten: Path) -> Self:
        """The positions once this log is replaced by another version of the same rows."""
        lines = rewritten.read_bytes().split(b"\n")[: len(self.rows(path))]
        start = b"".join(line + b"\n" for line in lines)
        return type(self)(
            {**self.sizes, path.name: len(start)}, {**self.checksums, path.name: _checksum(start)}
        )

    def is_intact(self, path: Path) -> bool:
        """Whether the log still begins with all that it held then."""
        start = self._start(path)
        if path.name in self.checksums:
            return _checksum(start) == self.checksums[path.name]
        return len(start) == self.sizes.get(path.name, 0) and len(intact_rows(start)) == start.count(b"\n")

    def rewind(self, path: Path, step: int) -> None:
        """Drop what was logged after the checkpoint of this step, so that no step appears twice."""
        if not self.is_intact(path):
            rows = intact_rows(self._start(path))
            kept = [row for row in rows if isinstance(row.get("step"), int) and row["step"] <= step]
            warn(f"{path} is damaged or missing. {len(kept)} of its rows are kept. Training is not affected.")
            write_jsonl(path, kept)
        elif path.exists():
            with writing(path):
                os.truncate(path, self.sizes.get(path.name, 0))

    def _start(self, path: Path) -> bytes:
        return path.read_bytes()[: self.sizes.get(path.name, 0)] if path.is_file() else b""


def _checksum(content: bytes) -> str:
    return hashlib.sha256(content).hexdigest()[:16]
