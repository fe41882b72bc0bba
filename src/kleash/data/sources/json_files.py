"""JSON in its three shapes: a value on each line, one array, or whole documents. All are streamed."""

import json
import re
from collections.abc import Iterator, Mapping
from itertools import islice
from typing import Any, TextIO

from kleash.data.columns import count_known
from kleash.data.limits import MAX_COLUMNS, MAX_DEPTH, MAX_ROW_CHARACTERS, BadRow, too_deep
from kleash.data.sources.row_source import NumberedRows, RowSource
from kleash.data.sources.text import TextFile, too_long
from kleash.errors import InputError

# Not strict: a tab typed into a string can only mean a tab.
_DECODER = json.JSONDecoder(strict=False)
# Space, comment lines, and the fence that comes along with text copied from a chat.
_FILLER = re.compile(r"(?:\s+|(?://|```)[^\n]*)*+")
# A list of messages is one row, and any other list holds the rows.
_ARRAY_START = re.compile(_FILLER.pattern + r'\[(?!\s*\{\s*"(?:role|content|from|value)")')
_CHUNK = 1 << 18


def open_json(file: TextFile, named_as_lines: bool, mapping: Mapping[str, Any]) -> RowSource:
    with file.open() as text:
        # An array may be one line of any length, which is not read just to learn that it is an array.
        is_array = _ARRAY_START.match(text.read(4096))
    lines = (line for line in file.lines() if not _FILLER.fullmatch(line))
    if not is_array and _is_one_a_line(list(islice(lines, 2)), named_as_lines):
        return RowSource("JSONL", lambda: _lines(file))
    return RowSource("JSON", lambda: enumerate(_values(file, mapping), 1))


def _is_one_a_line(start: list[str], named_as_lines: bool) -> bool:
    if not start:
        return False
    first = _parse(start[0])
    if not isinstance(first, BadRow):
        return len(start) > 1 or (named_as_lines and (not isinstance(first, list) or is_chat(first)))
    if start[0].lstrip().startswith("[") or start[0].strip() == "{":
        return False
    return named_as_lines or (start[-1].startswith("{") and isinstance(_parse(start[-1]), dict))


def _parse(line: str) -> Any:
    try:
        return _DECODER.decode(line.strip().removesuffix(","))
    except RecursionError:
        return too_deep()
    except json.JSONDecodeError as error:
        problem = f"{error.msg.removesuffix(' at')} at character {error.pos + 1}"
    except ValueError:
        problem = "a number is too long"
    return BadRow("not valid JSON", f"it is not valid JSON ({problem})", line.rstrip("\n"))


def _lines(file: TextFile) -> NumberedRows:
    for number, line in enumerate(file.lines(), 1):
        if not _FILLER.fullmatch(line):
            yield number, _parse(line)


class _Scanner:
    """Takes one JSON value at a time from a file, holding little more than that value."""

    def __init__(self, file: TextFile, text: TextIO) -> None:
        self._path, self._text = file.path, text
        self._buffer, self._at, self._lines_before = "", 0, 0

    def _refill(self) -> bool:
        held = len(self._buffer) - self._at
        if held > MAX_ROW_CHARACTERS:
            raise too_long(self._path, self._line(self._at))
        # Growing by a factor keeps the repeated attempts at one long value linear in its length.
        more = self._text.read(min(max(_CHUNK, 7 * held), MAX_ROW_CHARACTERS + 1 - held))
        if more:
            self._lines_before += self._buffer.count("\n", 0, self._at)
            self._buffer, self._at = self._buffer[self._at :] + more, 0
        return bool(more)

    def _line(self, position: int) -> int:
        return self._lines_before + self._buffer.count("\n", 0, position) + 1

    def invalid(self, problem: str, position: int | None = None) -> InputError:
        line = self._line(self._at if position is None else position)
        return InputError(f"{self._path}, line {line}: this is not valid JSON ({problem}). Fix it there.")

    def peek(self) -> str:
        """The next character that means something, or nothing at the end of the file."""
        while True:
            filler = _FILLER.match(self._buffer, self._at)
            end = filler.end() if filler else self._at
            if end + 3 < len(self._buffer) or not self._refill():
                self._at = end
                return self._buffer[end : end + 1]

    def take(self, character: str) -> bool:
        found = self.peek() == character
        self._at += found
        return found

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._buffer, self._at)
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._buffer) - 16
                if not (cut_off and self._refill()):
                    raise self.invalid(error.msg.removesuffix(" at"), error.pos) from None
            except RecursionError:
                raise self.invalid(f"nested more than {MAX_DEPTH} levels deep") from None
            except ValueError:
                raise self.invalid("a number is too long") from None
            else:
                if end < len(self._buffer) or not self._refill():
                    self._at = end
                    return value


def _values(file: TextFile, mapping: Mapping[str, Any]) -> Iterator[Any]:
    with file.open() as text:
        scanner = _Scanner(file, text)
        while scanner.peek():
            if scanner.take("["):
                yield from _items(scanner)
            else:
                document = scanner.value()
                yield from rows_of(document, mapping) if isinstance(document, dict) else [document]
            scanner.take(",")


def _items(scanner: _Scanner) -> Iterator[Any]:
    while not scanner.take("]"):
        if not scanner.peek():
            raise scanner.invalid("the file ends before its closing ]")
        yield scanner.value()
        if not scanner.take(",") and scanner.peek() not in ("]", ""):
            raise scanner.invalid("a comma is missing")


def is_chat(value: Any) -> bool:
    first = value[0] if isinstance(value, list | tuple) and value else None
    return isinstance(first, Mapping) and (
        {"role", "content"} <= first.keys() or {"from", "value"} <= first.keys()
    )


def rows_of(document: Mapping[Any, Any], mapping: Mapping[str, Any]) -> list[Any]:
    """The rows in one object: it wraps a list of them, holds them by column or by id, or is one row."""
    values = list(document.values())
    if len(values) > MAX_COLUMNS:  # These are rows by their ids, or one row that is over the limit.
        return values if all(isinstance(value, Mapping) for value in values) else [document]
    lists = [value for value in values if isinstance(value, list | tuple)]
    tables = [value for value in values if isinstance(value, Mapping)]
    if len(lists) == 1 and "annotations" not in document and not is_chat(lists[0]):
        named = count_known(document, mapping)
        if not named or (len(values) == 1 and all(isinstance(item, Mapping) for item in lists[0])):
            return list(lists[0])
    if (
        values
        and len(lists) == len(values)
        and len(set(map(len, lists))) == 1
        and not any(map(is_chat, lists))
    ):
        return [dict(zip(document, cells, strict=True)) for cells in zip(*lists, strict=True)]
    if values and len(tables) == len(values):
        if not count_known(document, mapping):
            return tables
        if all(table.keys() == tables[0].keys() for table in tables) and all(
            str(key).isdigit() for key in tables[0]
        ):
            return [{name: column[key] for name, column in document.items()} for key in tables[0]]
    return [document]
