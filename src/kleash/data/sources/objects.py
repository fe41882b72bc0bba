"""Rows that are already in Python."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from typing import Any

from kleash.data.padding import without_padding
from kleash.data.sources.hugging_face import open_loaded_dataset
from kleash.data.sources.json_files import rows_of
from kleash.data.sources.row_source import RowSource
from kleash.errors import InputError


def open_object(rows: Any, name: str, mapping: Mapping[str, Any]) -> RowSource:
    if type(rows).__module__.startswith("datasets."):
        return open_loaded_dataset(rows, name, split=None)
    # Iterating over any of these tables would give its columns.
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_dicts"):
        rows = list(map(without_padding, rows.to_dicts()))
    elif hasattr(rows, "to_pylist"):
        rows = list(map(without_padding, rows.to_pylist()))
    elif isinstance(rows, Mapping):
        rows = rows_of(rows, mapping)
    if not isinstance(rows, Iterable) or isinstance(rows, bytes | set | frozenset):
        raise InputError(f"{name} is a {type(rows).__name__}. Give a path, a list of rows or a dataset.")
    every = _CachedIterator(rows) if isinstance(rows, Iterator) else rows
    return RowSource("Python rows", lambda: enumerate(every, 1))


class _CachedIterator:
    """A generator gives each row once, and commands make several passes. So what it has given is kept."""

    def __init__(self, rows: Iterator[Any]) -> None:
        self._rows = rows
        self._given: list[Any] = []

    def __iter__(self) -> Iterator[Any]:
        for index in count():
            if index == len(self._given):
                self._given += islice(self._rows, 1)
            if index == len(self._given):
                return
            yield self._given[index]
