"""Rubrics: yes-or-no criteria with points, from a file, a list, or a column of the data."""

import os
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import astuple
from pathlib import Path
from typing import Any

from kleash.data.layouts.cells import shown
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.data.records import Prompt
from kleash.errors import InputError, suggest
from kleash.runs.folder import digest
from kleash.scoring.criteria import Criterion, distinct, in_file, in_value
from kleash.settings.base import is_rubric_file
from kleash.terminal import excerpt, note, warn

_SHOWN = 12
_COMMON_SHARE = 0.1


def rubric_score(met: Mapping[Criterion, bool]) -> float:
    """HealthBench's score: the points that are met, over all positive points. It can be negative.

    A rubric that has only faults gives 0 to -1.
    """
    points = [criterion.points for criterion in met]
    most = sum(one for one in points if one > 0) or -sum(points)
    return sum(criterion.points for criterion, is_met in met.items() if is_met) / most


class Rubric:
    """The same criteria for every prompt, or the name of a column that holds each prompt's own."""

    def __init__(self, source: Any, flag: str) -> None:
        self._flag, self._is_checked = flag, False
        self.column: str | None = None
        self.common: set[str] = set()
        """After `check`, the labels that many rows have. A column may hold thousands that one row has."""
        self._shared: tuple[Criterion, ...] = ()
        if isinstance(source, os.PathLike) or (isinstance(source, str) and is_rubric_file(source)):
            self._shared = distinct(in_file(Path(source).expanduser(), flag))
        elif isinstance(source, str):
            self.column = source
        else:
            self._shared = distinct(in_value(source, flag))
        if self.column is None and not self._shared:
            raise InputError(f"{flag} has no criteria. Write one on each line of a text file.")
        self.fingerprint = digest([self.column, *map(astuple, self._shared)])

    def criteria(self, prompt: Prompt) -> tuple[Criterion, ...]:
        """There are none for a row whose cell is empty."""
        if self.column is None:
            return self._shared
        place = f'{self._flag}: {prompt.place or "a row"}, "{self.column}"'
        try:
            return distinct(in_value(value_at(prompt.columns, self.column), place))
        except BadRow as problem:
            raise InputError(f"{place}: {problem}. Fix the row.") from None

    def check(self, prompts: Iterable[Prompt]) -> None:
        """On the first prompts that it is given: find any bad cell, and show how the rubric is read."""
        if self._is_checked:
            return
        first: tuple[Criterion, ...] = ()
        columns: dict[str, None] = {}
        labels: Counter[str] = Counter()
        rows = missing = 0
        for prompt in prompts:
            criteria = self.criteria(prompt)
            first, rows, missing = first or criteria, rows + 1, missing + (not criteria)
            labels.update(one.label for one in criteria)
            columns |= dict.fromkeys(map(str, prompt.columns))
        if not rows:
            return
        if not first:
            raise self._no_such_column(list(columns))
        if missing:
            warn(f'{self._flag}: {missing:,} of {rows:,} rows have no criteria in "{self.column}".')
        lines = [f"  {one.points:+g}  {excerpt(one.text, 100)}" for one in first[:_SHOWN]]
        lines += [f"  and {len(first) - _SHOWN} more"] * (len(first) > _SHOWN)
        note("\n".join([f"{self._flag}{' for the first row' * bool(self.column)}:", *lines]))
        self.common = {label for label, count in labels.items() if count >= _COMMON_SHARE * rows}
        self._is_checked = True

    def _no_such_column(self, names: Sequence[str]) -> InputError:
        others = f" The data's other columns are: {excerpt(', '.join(names), 200)}." if names else ""
        return InputError(
            f"{self._flag} {shown(self.column)} is neither a file nor a column that holds criteria."
            f"{suggest(self.column or '', set(names) - {self.column or ''}) or others} "
            "To give the criteria themselves, save them in a file or, in Python, pass a list."
        )
