"""CSV and its relatives. Every cell stays text."""

import csv
from collections.abc import Iterator, Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

from kleash.data.limits import HEADER_ROWS, MAX_COLUMNS, MAX_ROW_CHARACTERS
from kleash.data.sources.row_source import RowSource
from kleash.data.sources.tables import Header, check_columns, find_header, table_rows
from kleash.data.sources.text import TextFile
from kleash.errors import InputError

_FORMATS = {",": "CSV", "\t": "TSV", ";": "CSV with semicolons", "|": "CSV with bars"}
_NO_SEPARATOR = "\x1f"


def open_delimited(file: TextFile, mapping: Mapping[str, Any]) -> RowSource:
    """The separator is the one that gives the best header."""
    headers = {separator: header_under(file, separator, mapping) for separator in _FORMATS}
    separator = max(headers, key=lambda one: _fit(headers[one]))
    header, format = headers[separator], _FORMATS[separator]
    check_columns(file.path, len(header.cells))
    spaced = len(header.cells) > 1 and all(cell.startswith(" ") for cell in header.cells[1:])
    options: dict[str, Any] = {"delimiter": separator, "skipinitialspace": spaced}
    if spaced:
        header = find_header(_top(file, **options), mapping)
    if len(header.cells) == 1:
        # With one column, a comma in a row can only be part of its text.
        options["delimiter"] = _NO_SEPARATOR
    elif separator == "\t" and _quotes_are_text(file, header):
        options["quoting"] = csv.QUOTE_NONE
    return RowSource(format, lambda: table_rows(_grid(file, header, options), header), notes=header.notes)


def _fit(header: Header) -> tuple[int, int, int]:
    # Known names outrank width. Without any, a header high in the file outranks a wide row further down.
    return (
        header.known,
        -header.index if header.width > 1 and not header.known else -HEADER_ROWS,
        header.width,
    )


def header_under(file: TextFile, separator: str, mapping: Mapping[str, Any]) -> Header:
    return find_header(_top(file, delimiter=separator), mapping)


def _reader(file: TextFile, **options: Any) -> Iterator[list[str]]:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_ROW_CHARACTERS))
    return csv.reader(file.lines(), **options)


def _top(file: TextFile, **options: Any) -> list[list[str]]:
    top: list[list[str]] = []
    # A wrong separator may fail at any row. The right one's failure is reported when the rows are read.
    with suppress(csv.Error):
        for cells in islice(_reader(file, **options), HEADER_ROWS):
            top.append(cells[: MAX_COLUMNS + 1])
            if len(cells) > MAX_COLUMNS:  # The cells that are kept show that it is over the limit.
                break
    return top


def _quotes_are_text(file: TextFile, header: Header) -> bool:
    """Programs often write TSV with no quoting: it then fails as CSV, and every line has all its tabs."""
    try:
        for _ in _reader(file, delimiter="\t", strict=True):
            pass
    except csv.Error:
        lines = islice(file.lines(), header.index, None)
        return all(line.count("\t") == len(header.cells) - 1 for line in lines if line.strip())
    return False


def _grid(file: TextFile, header: Header, options: dict[str, Any]) -> Iterator[list[str]]:
    # Strict, because a quote that is never closed would otherwise swallow the rows after it.
    reader, number = _reader(file, strict=True, **options), 0
    while True:
        number += 1
        try:
            yield next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise InputError(
                    f"{file.path}, row {number}: one row may hold at most {MAX_ROW_CHARACTERS:,} characters. "
                    "Check that its quotes are closed."
                ) from None
            if number > header.index:
                raise InputError(
                    f"{file.path}, row {number}: a quoted cell is not closed properly ({error}). Put the "
                    'whole cell in double quotes, and write each quote inside it twice: "say ""hi""".'
                ) from None
            yield []
