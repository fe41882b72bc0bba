"""Nested column paths, such as `info.post`, `summaries.0.text` and `answers.*.votes`."""

from collections.abc import Mapping, Sequence
from typing import Any

from kleash.data.columns import plain, split_path
from kleash.data.layouts.cells import decoded


def value_at(row: Any, path: str) -> Any:
    """The row's column of that name, or else the value at that path. None if there is neither."""
    whole = _child(row, path) if isinstance(row, Mapping) else None
    return _follow(row, split_path(path)) if whole is None and split_path(path) else whole


def _follow(value: Any, steps: Sequence[str]) -> Any:
    for position, step in enumerate(steps):
        value = decoded(value)
        if step == "*" and isinstance(value, list | tuple):
            found = [_follow(item, steps[position + 1 :]) for item in value]
            return found if any(item is not None for item in found) else None
        value = _child(value, step)
    return value


def _child(value: Any, step: str) -> Any:
    if isinstance(value, Mapping):
        if step in value:
            return value[step]
        return next((item for key, item in value.items() if plain(key) == plain(step)), None)
    if isinstance(value, list | tuple) and step.removeprefix("-").isdecimal():
        return value[int(step)] if -len(value) <= int(step) < len(value) else None
    return None
