"""Excel workbooks and Parquet files."""

import datetime
import gzip
import tempfile
import warnings
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager
from itertools import islice
from pathlib import Path
from typing import Any, BinaryIO

from kleash.data.columns import listed
from kleash.data.limits import HEADER_ROWS, MAX_UNPACKED_BYTES
from kleash.data.padding import without_padding
from kleash.data.sources.row_source import NumberedRows, RowSource
from kleash.data.sources.tables import check_columns, find_header, table_rows
from kleash.data.sources.text import open_bytes
from kleash.errors import InputError, brief

_ROWS_AT_A_TIME = 512


def _too_large(path: Path) -> InputError:
    return InputError(f"{path} unpacks to more than {MAX_UNPACKED_BYTES:,} bytes. Save it as JSONL or CSV.")


@contextmanager
def _seekable(path: Path, format: str) -> Iterator[BinaryIO]:
    """Both formats are read from their end, so gzip is unpacked to a temporary file first."""
    with open_bytes(path) as file, tempfile.SpooledTemporaryFile(1 << 24) as copy:
        unpacked: Any = file
        if isinstance(file, gzip.GzipFile):
            while chunk := file.read(1 << 20):
                copy.write(chunk)
                if copy.tell() > MAX_UNPACKED_BYTES:
                    raise _too_large(path)
            copy.seek(0)
            unpacked = copy
        try:
            yield unpacked
        except InputError:
            raise
        except Exception as error:  # A damaged file raises almost anything inside these libraries.
            raise InputError(
                f"{path} is not a readable {format} ({brief(error)}). Save or copy it again."
            ) from None


def open_parquet(path: Path) -> RowSource:
    import pyarrow.parquet

    def rows() -> NumberedRows:
        with _seekable(path, "Parquet file") as file:
            table = pyarrow.parquet.ParquetFile(file, buffer_size=1 << 20, pre_buffer=False)
            check_columns(path, len(table.schema_arrow))
            batches = table.iter_batches(_ROWS_AT_A_TIME, use_threads=False)
            yield from enumerate((without_padding(row) for batch in batches for row in batch.to_pylist()), 1)

    return RowSource("Parquet", rows)


@contextmanager
def _workbook(path: Path) -> Iterator[Any]:
    import openpyxl

    with _seekable(path, "Excel workbook") as file:
        members = zipfile.ZipFile(file).infolist()
        if not any(member.filename.startswith("xl/") for member in members):
            raise InputError(
                f"{path} is a zip archive but not an Excel workbook. Unpack it, or save it as xlsx."
            )
        if sum(member.file_size for member in members) > MAX_UNPACKED_BYTES:
            raise _too_large(path)
        with warnings.catch_warnings(action="ignore"):  # They are about styles.
            book = openpyxl.load_workbook(file, read_only=True, data_only=True)
        with closing(book):
            yield book


def _grid(sheet: Any) -> Iterator[list[Any]]:
    from openpyxl.utils.escape import unescape

    def value(cell: Any) -> Any:
        if isinstance(cell, str):
            return unescape(cell).replace("\r\n", "\n")
        if isinstance(cell, datetime.date | datetime.time | datetime.timedelta):
            return str(cell).removesuffix(" 00:00:00")
        return "" if cell is None else cell

    # Some programs record a wrong size, which would end the sheet early.
    sheet.reset_dimensions()
    return ([value(cell) for cell in row] for row in sheet.iter_rows(values_only=True))


def sheet_names(path: Path) -> list[str]:
    with _workbook(path) as book:
        return book.sheetnames


def open_workbook(path: Path, sheet: str | None, mapping: Mapping[str, Any]) -> RowSource:
    with _workbook(path) as book:
        headers = {
            each.title: find_header(list(islice(_grid(each), HEADER_ROWS)), mapping)
            for each in book.worksheets
            if each.title == sheet or each.sheet_state == "visible"
        }
    if sheet is not None and sheet not in headers:
        raise InputError(f'{path} has no sheet "{sheet}". Its sheets are {listed(headers)}.')
    # A sheet of notes may be headed "Instructions", so one known name gives way to several.
    fit = {title: (min(header.known, 2), header.width > 0) for title, header in headers.items()}
    titles = [sheet] if sheet else [title for title in fit if fit[title] == max(fit.values())]
    if len(titles) > 1 and headers[titles[0]].known:
        raise InputError(f'{path} has data on the sheets {listed(titles)}. Name one: "{path}#{titles[0]}".')
    title, header = titles[0], headers[titles[0]]
    check_columns(path, len(header.cells))

    def rows() -> NumberedRows:
        with _workbook(path) as book:
            # A workbook does not store the empty cells at the end of a row.
            width = len(header.cells)
            padded = (cells + [""] * (width - len(cells)) for cells in _grid(book[title]))
            yield from table_rows(padded, header)

    return RowSource(f'Excel, sheet "{title}"', rows, notes=header.notes)
