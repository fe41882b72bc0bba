"""Grids of cells to rows: finding the header, under whatever people typed above it."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

from kleash.data.columns import count_known
from kleash.data.limits import MAX_COLUMNS, BadRow, too_wide
from kleash.data.sources.row_source import NumberedRows
from kleash.errors import InputError


@dataclass(frozen=True)
class Header:
    index: int
    cells: Sequence[Any]
    known: int
    """How many of its names mean something."""
    notes: tuple[str, ...]

    @property
    def width(self) -> int:
        return _filled(self.cells)


def check_columns(path: Path, count: int) -> None:
    if count > MAX_COLUMNS:
        raise InputError(f"{path} has more than {MAX_COLUMNS:,} columns. Keep those that you need.")


def _is_blank(cell: Any) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def _filled(cells: Sequence[Any]) -> int:
    return sum(not _is_blank(cell) for cell in cells)


def find_header(top: Sequence[Sequence[Any]], mapping: Mapping[str, Any]) -> Header:
    """The row with the most known names, or else the first of the widest."""
    filled = [(index, cells) for index, cells in enumerate(top) if _filled(cells)]
    best, best_fit, above, widest = 0, (0, 0), 0, 0
    for rank, (index, cells) in enumerate(filled):
        known, width = count_known(cells, mapping), _filled(cells)
        # One known word, under a row that is just as wide, is a value such as "question".
        if known == 1 and 1 < width <= widest:
            known = 0
        # A title may be a known word too: "Prompts", above a wider row or an empty one.
        is_under_title = rank == 1 and widest == 1 and (width > 1 or index > best + 1)
        is_wider = width > best_fit[1]
        if best_fit[0]:
            is_better = (known > best_fit[0] and is_wider) or (known > 0 and is_under_title)
        else:
            is_better = known > 0 or is_wider
        if is_better:
            best, best_fit, above = index, (known, width), rank
        widest = max(widest, width)
    notes = (f"the header is in row {best + 1}, and what is above it was passed over",) if above else ()
    return Header(best, top[best] if top else (), best_fit[0], notes)


def _names(header: Header) -> list[str]:
    names: dict[str, None] = {}
    for position, cell in enumerate(header.cells, 1):
        name = f"column {position}" if _is_blank(cell) else str(cell).strip()
        # A repeated name is kept apart by a mark that leaves it the same name to `plain`.
        while name in names:
            name += f" {'_' * position}"
        names[name] = None
    return list(names)


def table_rows(grid: Iterable[Sequence[Any]], header: Header) -> NumberedRows:
    names = _names(header)
    unnamed = [name for name, cell in zip(names, header.cells, strict=True) if _is_blank(cell)]
    for number, cells in islice(enumerate(grid, 1), header.index + 1, None):
        if len(cells) > MAX_COLUMNS:
            yield number, too_wide()
        elif all(map(_is_blank, cells)) or _is_fence(cells):
            continue
        elif len(cells) > len(names) and _filled(cells[len(names) :]):
            detail = f"it has {len(cells)} cells under a header of {len(names)}"
            cure = "a text that holds the separator must be in double quotes"
            yield number, BadRow("too many cells", f"{detail}; {cure}", ",".join(map(str, cells)))
        elif len(names) == 1 or cells != header.cells:
            row = dict(zip(names, cells, strict=False))
            for name in unnamed:
                if _is_blank(row.get(name)):
                    row.pop(name, None)
            yield number, row


def _is_fence(cells: Sequence[Any]) -> bool:
    return len(cells) == 1 and cells[0] == "```"
