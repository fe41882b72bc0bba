"""Rows that are already in Python, and Hugging Face datasets."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import count, islice
from pathlib import Path
from typing import Any

from kleash.data.columns import listed
from kleash.data.sources.json_files import rows_of
from kleash.data.sources.row_source import RowSource
from kleash.errors import InputError, brief


def open_object(rows: Any, name: str, mapping: Mapping[str, Any]) -> RowSource:
    if type(rows).__module__.startswith("datasets."):
        return _dataset(rows, name, split=None)
    # Iterating over any of these tables would give its columns.
    if hasattr(rows, "iterrows"):
        rows = rows.to_dict("records")
    elif hasattr(rows, "to_dicts"):
        rows = rows.to_dicts()
    elif hasattr(rows, "to_pylist"):
        rows = rows.to_pylist()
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


def _dataset(dataset: Any, name: str, split: str | None) -> RowSource:
    format = "Hugging Face dataset"
    notes: tuple[str, ...] = ()
    if isinstance(dataset, Mapping):
        if split is None and len(dataset) > 1 and "train" in dataset:
            notes = (f'of the splits {listed(dataset)}, "train" was read',)
        split = split or (next(iter(dataset)) if len(dataset) == 1 else "train")
        if split not in dataset:
            raise InputError(
                f'{name} has no split "{split}". Name one of {listed(dataset)} after a #, as in '
                f'"NAME#{next(iter(dataset), "test")}", or in Python pass that split itself.'
            )
        dataset, format = dataset[split], f'{format}, split "{split}"'
    elif split is not None:
        raise InputError(f'{name} has no splits. Leave out "#{split}".')
    rows = dataset.with_format(None)
    return RowSource(format, lambda: enumerate(rows, 1), notes)


def open_dataset(location: Path | str, split: str | None) -> RowSource:
    """A folder from `save_to_disk`, or a name on the hub."""
    what = (
        "is a saved dataset" if isinstance(location, Path) else "is not a file. If it is a dataset on the hub"
    )
    try:
        import datasets
    except ImportError:
        raise InputError(f"{location} {what}, install its reader: pip install datasets") from None
    try:
        if isinstance(location, Path):
            dataset = datasets.load_from_disk(str(location))
        else:
            dataset = datasets.load_dataset(location)
    except Exception as error:  # The hub, the network and Arrow each raise their own kinds.
        raise InputError(
            f"{location} {what}, it could not be loaded ({brief(error)}). Check the name."
        ) from None
    return _dataset(dataset, str(location), split)
