"""A command's output file. It is written as rows arrive, and gets its final name once it is complete."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar

from kleash.data.sources.location import parse_location
from kleash.errors import InputError
from kleash.runs.files import atomic_text, to_json
from kleash.runs.folder import digest, require_agreement
from kleash.runs.interrupts import interruptible
from kleash.settings.base import recorded
from kleash.world import rank0_only, run_on_rank0, world

T = TypeVar("T")

_OTHER_FORMATS = (".csv", ".tsv", ".xlsx", ".xls", ".parquet", ".gz")


@rank0_only
def checked_output(out: str | os.PathLike[str], source: Any) -> Path:
    """Refuse, before any work, a name that cannot or must not be written."""
    path = Path(out).expanduser()
    if path.is_dir():
        raise InputError(f"--out {path} is a folder. Name a file, such as {path / 'rows.jsonl'}.")
    if path.suffix.lower() in _OTHER_FORMATS:
        raise InputError(f"--out {path}: the rows are written as JSON. Name it {path.stem}.jsonl.")
    if (
        isinstance(source, str | os.PathLike)
        and path.exists()
        and (given := parse_location(source).path).exists()
        and path.samefile(given)
    ):
        raise InputError(f"--out {path} is the input itself. Give another name.")
    folder = next(parent for parent in path.absolute().parents if parent.exists())
    if not folder.is_dir() or not os.access(folder, os.W_OK):
        raise InputError(
            f"--out {path} cannot be written, as {folder} is not a writable folder. Give another name."
        )
    return path


def require_same_rows(settings: Any, name: str, rows: Iterable[Any]) -> None:
    if world().size > 1:
        require_agreement(recorded(settings), {name: digest(rows)})


@contextmanager
def row_writer(path: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    """Yield a function that writes a row, as JSONL or into a .json list. Only rank 0's rows are written."""
    samplers: list[Callable[[Mapping[str, Any]], None]] = [lambda row: None]
    with ExitStack() as stack:
        run_on_rank0(lambda: samplers.append(stack.enter_context(_local_row_writer(path))))
        yield samplers[-1]
        run_on_rank0(stack.close)


@contextmanager
def _local_row_writer(path: Path) -> Iterator[Callable[[Mapping[str, Any]], None]]:
    is_list = path.suffix.lower() == ".json"
    written = 0
    with interruptible(), atomic_text(path) as file:

        def write(row: Mapping[str, Any]) -> None:
            nonlocal written
            file.write((",\n" if written else "") + to_json(row) if is_list else to_json(row) + "\n")
            written += 1

        file.write("[\n" if is_list else "")
        yield write
        file.write("\n]\n" if is_list else "")


def batches(items: Iterable[T], size: int) -> Iterator[list[T]]:
    remaining = iter(items)
    while batch := list(islice(remaining, size)):
        yield batch
