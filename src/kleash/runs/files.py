"""Atomic writes, and JSON files. A file appears under its final name either complete or not at all."""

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


def _cannot_write(path: Path, error: Exception) -> KleashError:
    return KleashError(
        f"{path} could not be written ({brief(error)}). Free some disk space or check the folder's "
        "permissions, then run the same command again."
    )


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path at which to build a file or folder. It replaces `path` once it is complete."""
    partial = path.with_name(f".{path.name}{PARTIAL}")
    try:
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
    except OSError as error:
        raise _cannot_write(path, error) from error


@contextmanager
def atomic_text(path: Path) -> Iterator[TextIO]:
    with atomic(path) as partial, _open(partial, "w") as file:
        yield file


def write_json(path: Path, content: Mapping[str, Any]) -> None:
    """Write a document, stamped with the format number."""
    with atomic_text(path) as file:
        file.write(to_json({"format": FORMAT, **content}, indent=2) + "\n")


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
        version = int(content.pop("format"))
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"{path} is damaged or was not written by kleash ({brief(error)}).") from error
    if version > FORMAT:
        raise InputError(f"{path} has format {version}; this kleash reads up to {FORMAT}. Upgrade kleash.")
    return content


def write_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    with atomic_text(path) as file:
        file.writelines(to_json(row) + "\n" for row in rows)


def append_jsonl(path: Path, rows: Iterable[Mapping[str, Any]]) -> None:
    try:
        with _open(path, "a") as file:
            file.write("".join(to_json(row) + "\n" for row in rows))
        _flush_to_disk(path)
    except OSError as error:
        raise _cannot_write(path, error) from error


def read_jsonl(path: Path) -> list[dict[str, Any]]:
    """The complete lines of a log. A live or killed run may have written only half of its last line."""
    if not path.exists():
        return []
    try:
        return [json.loads(line) for line in path.read_bytes().split(b"\n")[:-1]]
    except ValueError as error:
        raise InputError(f"{path} is damaged ({brief(error)}). Restore it or remove the bad line.") from error
