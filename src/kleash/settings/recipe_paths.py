"""A recipe's paths are relative to its file, wherever the command is run."""

import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from kleash.settings.base import RUBRIC, is_rubric_file
from kleash.settings.flags import metavars

_HUB_NAME = re.compile(r"\w[\w.-]*(/\w[\w.-]*)?(@[\w./-]+)?")
_FILE_NAME = re.compile(r"\.(py|jsonl?|ndjson|csv|tsv|txt|xlsx?|parquet|gz|md|jinja)$", re.IGNORECASE)
# What may follow a path: a sheet or split, or a label or function.
_SEPARATORS = {"FILE": "#", "SPEC": ":", "MODEL": "", "JINJA": "", RUBRIC: ""}


def anchored(values: Mapping[str, Any], declaration: type, folder: Path) -> dict[str, Any]:
    """The settings, with each file, model and SPEC that is a path made absolute."""
    kinds = metavars(declaration)
    return {
        key: _anchored(value, kind, folder) if (kind := kinds.get(key)) in _SEPARATORS else value
        for key, value in values.items()
    }


def _anchored(value: Any, kind: str, folder: Path) -> Any:
    if isinstance(value, os.PathLike):
        return absolute(value, folder)
    if kind == RUBRIC and not (isinstance(value, str) and is_rubric_file(value, folder)):
        return value
    if not isinstance(value, str) or not value.strip() or value.startswith(("http://", "https://", "llm:")):
        return value
    for place, rest in _readings(value, _SEPARATORS[kind]):
        if os.path.lexists(absolute(place, folder)):
            return absolute(place, folder) + rest
    # A name that is a path from the working folder alone must not be taken from there.
    is_name = _HUB_NAME.fullmatch(place) and not _FILE_NAME.search(place) and not os.path.lexists(place)
    return value if is_name else absolute(place, folder) + rest


def _readings(value: str, separator: str) -> Iterator[tuple[str, str]]:
    yield value, ""
    place = value
    while separator and (place := place.rpartition(separator)[0]):
        yield place, value[len(place) :]
        if separator != "#":  # Only data takes several suffixes, and a Windows path holds a colon.
            break


def absolute(path: str | os.PathLike[str], folder: Path) -> str:
    return os.path.normpath(folder / os.path.expanduser(path))  # noqa: PTH111 (Path's raises on ~nobody.)
