"""A source's rows, one at a time, each with the records that it holds."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Cells, Record, RecordKind
from kleash.data.layouts.nested import Flat, flatten
from kleash.data.layouts.recognition import recognise
from kleash.data.limits import PREVIEW_ROWS, BadRow
from kleash.data.sources.opening import open_source
from kleash.errors import InputError
from kleash.settings.base import DataSource
from kleash.settings.reading import Comparisons, Reading


@dataclass(frozen=True, slots=True)
class Row:
    raw: Any
    """As it is in the file. A row that could not be parsed is its text."""
    place: str
    records: tuple[Record, ...]
    """Several for a ranked list, and none for a row that could not be read."""
    skipped: str | None = None
    """Why it is not for training. It may still have records, which can be scored."""
    cut: str | None = None
    """What part of it was left out."""


class RowStream:
    """Recognises the layout when it is opened. Each iteration is a new pass over the source."""

    def __init__(self, source: DataSource, reading: Reading, name: str, prompts_only: bool) -> None:
        self.name, self._source = open_source(source, reading, name)
        self._skip_bad_rows = reading.skip_bad_rows
        start = list(islice(self._source.rows(), PREVIEW_ROWS))
        # Among bare strings, a bare conversation is one more prompt.
        self._chat_column = "prompt" if any(isinstance(raw, str) for _, raw in start) else "messages"
        preview = self._flattened(start)
        self._layout = recognise(self.name, preview, reading, prompts_only)
        self.kind: RecordKind = self._layout.kind
        self.layout, self.format, self.notes = (
            self._layout.description,
            self._source.format,
            self._source.notes,
        )
        if isinstance(reading, Comparisons) and reading.winners and "winner" not in self._layout.roles:
            self.notes += ("--winners does not apply, as it has no winner column",)
        self.roles: Mapping[str, str] = self._layout.roles
        """The column that was taken for each role."""
        used = {plain(column) for column in self.roles.values()}
        self.other_columns = tuple(
            {str(key): None for row in preview for key in row if plain(key) not in used}
        )

    def _flattened(self, start: list[tuple[int, Any]]) -> list[Flat]:
        if not start:
            raise InputError(
                f"{self.name} holds no rows. Check that it is the right file, and that it was saved."
            )
        preview: list[Flat] = []
        for _, raw in start:
            with suppress(BadRow):
                preview += flatten(raw, self._chat_column)
        if not preview:
            number, raw = start[0]
            try:
                flatten(raw, self._chat_column)
            except BadRow as problem:
                raise InputError(
                    f"{self.name}, row {number}: {problem.detail}. No row could be read; fix the file."
                ) from None
        return preview

    def __iter__(self) -> Iterator[Row]:
        for number, raw in self._source.rows():
            place = f"{self.name}, row {number}"
            try:
                row = self._read(raw, place)
            except BadRow as problem:
                if not self._skip_bad_rows:
                    raise InputError(
                        f"{place}: {problem.detail}. Fix the row, or pass --skip-bad-rows."
                    ) from None
                row = Row(raw.text if raw is problem else raw, place, (), problem.reason)
            yield row

    def _read(self, raw: Any, place: str) -> Row:
        parts = [
            self._layout.parse(Cells(flat, self.roles, place)) for flat in flatten(raw, self._chat_column)
        ]
        if len(parts) == 1:
            return Row(raw, place, *parts[0])
        kept = [part for part in parts if not part.skipped] or parts
        records = [record for part in kept for record in part.records]
        if self.kind == "prompts":
            records = [record for index, record in enumerate(records) if record not in records[:index]]
        cut = next((part.skipped or part.cut for part in parts if part.skipped or part.cut), None)
        return Row(raw, place, tuple(records), kept[0].skipped, None if kept[0].skipped else cut)


def open_rows(
    source: DataSource, reading: Reading, *, name: str = "data", prompts_only: bool = False
) -> RowStream:
    """With `prompts_only`, any layout gives prompts, and its replies are among their other columns."""
    return RowStream(source, reading, name, prompts_only)
