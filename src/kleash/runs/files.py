"""Atomic writes, and JSON files. A file appears under its final name either complete or not at all."""

import hashlib
import json
import math
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TextIO

from kleash.errors import InputError, KleashError, brief

FORMAT = 1
PARTIAL = ".partial"
STAGED = ".staged"


class DamagedFile(InputError):
    """One of kleash's own files is not as it was written."""


def to_json(value: Any, indent: int | None = None) -> str:
    """Strict JSON: NumPy's and torch's numbers become plain ones, and NaN becomes null."""
    return json.dumps(as_plain(value), indent=indent, ensure_ascii=False, allow_nan=False)


def as_plain(value: Any) -> Any:
    """The value as it would be read back from JSON."""
    if hasattr(value, "tolist"):
        value = value.tolist()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    if isinstance(value, Mapping):
        return {str(key): as_plain(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_plain(item) for item in value]
    return value if value is None or isinstance(value, str | int) else str(value)


def _open(path: Path, mode: str) -> TextIO:
    # A lone surrogate has no UTF-8 form; written with a backslash it is still valid JSON.
    return path.open(mode, encoding="utf-8", errors="backslashreplace", newline="\n")  # type: ignore[return-value]


def _flush_to_disk(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def _remove(path: Path) -> None:
    if path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Explain a failure to write, such as a full disk."""
    try:
        yield
    except OSError as error:
        raise KleashError(
            f"{path} could not be written ({brief(error)}). Free some disk space or check the folder's "
            "permissions, then run the same command again."
        ) from error


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to build a file or folder. It replaces `path` once it is complete."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    with writing(path):
        path.parent.mkdir(parents=True, exist_ok=True)
        _remove(partial)
        try:
            yield partial
            for file in partial.rglob("*") if partial.is_dir() else [partial]:
                if file.is_file():
                    _flush_to_disk(file)
            if partial.is_dir():
                _remove(path)
            partial.replace(path)
        finally:
            _remove(partial)


@contextmanager
def replacing_together(folder: Path) -> Iterator[Path]:
    """Yield a temporary folder whose files replace those of `folder`: all of them, or none.

    Once it is complete it is renamed. If a kill comes after that, the next `move_in_staged` does the rest.
    """
    with atomic(folder / STAGED) as partial:
        partial.mkdir()
        yield partial
    move_in_staged(folder)


def move_in_staged(folder: Path) -> None:
    staged = folder / STAGED
    with writing(folder):
        for file in sorted(filter(Path.is_file, staged.rglob("*"))):
            if (target := folder / file.relative_to(staged)).parent.is_dir():
                file.replace(target)
        _remove(staged)


@contextmanager
def atomic_text(path: Path) -> Iterator[TextIO]:
    with atomic(path) as partial, _open(partial, "w") as file:
        yield file


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a document, stamped with the format number."""
    with atomic_text(path) as file:
        file.write(to_json({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path, **kinds: type) -> dict[str, Any]:
    """`kinds` gives the type of each key that the document must have."""
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content.pop("format"))
        wrong = [key for key, kind in kinds.items() if not isinstance(content.get(key), kind)]
        if wrong and version <= FORMAT:
            raise TypeError(f'"{wrong[0]}" is missing or has the wrong type')
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise DamagedFile(
            f"{path} is damaged or was not written by kleash ({brief(error)}). "
            "Restore it, or start again in a new folder."
        ) from error
    if version > FORMAT:
        raise InputError(f"{path} has format {version}; this kleash reads up to {FORMAT}. Upgrade kleash.")
    return content


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic_text(path) as file:
        file.writelines(to_json(row) + "\n" for row in rows)


def append_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    """Add all of the rows or none, so that a full disk leaves no half line for the next row to join."""
    with writing(path):
        path.touch()
        size = path.stat().st_size
        try:
            with _open(path, "a") as file:
                file.write("".join(to_json(row) + "\n" for row in rows))
            _flush_to_disk(path)
        except OSError:
            os.truncate(path, size)
            raise


def _row(line: bytes) -> dict[str, Any] | None:
    try:
        row = json.loads(line)
    except ValueError:
        return None
    return row if isinstance(row, dict) else None


def intact_rows(log: bytes) -> list[dict[str, Any]]:
    """What can be saved of a log that may be damaged."""
    return [row for row in map(_row, log.split(b"\n")[:-1]) if row is not None]


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a log. A live or killed run may have written only half of its last line."""
    rows = []
    for number, line in enumerate(path.read_bytes().split(b"\n")[:-1] if path.exists() else (), 1):
        if (row := _row(line)) is None:
            raise DamagedFile(f"{path} is damaged at line {number}. Restore it or remove that line.")
        rows.append(row)
    return rows


def file_digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()[:16]
    except OSError as error:
        raise InputError(f"{path} cannot be read ({brief(error)}). Check its permissions.") from None
