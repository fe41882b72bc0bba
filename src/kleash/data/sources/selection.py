"""Selecting a source's rows by a column's value: `answers.jsonl#model=m`."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from kleash.data.columns import listed
from kleash.data.layouts.cells import as_number
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.data.sources.row_source import NumberedRows, RowSource
from kleash.errors import InputError

_VALUES_REMEMBERED = 1000


def select_rows(source: RowSource, name: str, conditions: Sequence[str]) -> RowSource:
    """Keep the rows that meet a condition on each column. Several on one column are alternatives."""
    wanted: dict[str, list[str]] = {}
    for condition in conditions:
        column, _, value = condition.partition("=")
        wanted.setdefault(column.strip(), []).append(value.strip())
    for column, values in wanted.items():
        source = _select(source, name, column, values)
    return source


def _select(source: RowSource, name: str, column: str, values: list[str]) -> RowSource:
    def rows() -> NumberedRows:
        others: dict[str, None] = {}
        found = False
        for number, row in source.rows():
            # A row that cannot be parsed may be a wanted one, so it is not hidden.
            cell = None if isinstance(row, BadRow) else value_at(row, column)
            if isinstance(row, BadRow) or any(_equals(cell, value) for value in values):
                found = True
                yield number, row
            elif cell is not None and len(others) < _VALUES_REMEMBERED:
                others[str(cell)] = None
        if not found:
            cure = (
                f"Its values are {listed(others)}." if others else "No row has that column. Check its name."
            )
            raise InputError(f'{name} has no row whose "{column}" is {listed(values)}. {cure}')

    note = f'only the rows whose "{column}" is {listed(values)} were read'
    return replace(source, rows=rows, notes=(*source.notes, note))


def _equals(cell: Any, value: str) -> bool:
    text = "" if cell is None else str(cell).strip()
    if value.lower() in ("true", "false"):
        return text.lower() == value.lower()
    return text == value or (isinstance(cell, int | float) and cell == as_number(value))
