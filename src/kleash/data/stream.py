"""A source's rows, one at a time, each with the records that it holds."""

import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from typing import Any

from kleash.data.columns import listed, plain
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts.cells import Cells, Flat, Record, RecordKind, Wanted
from kleash.data.layouts.message_tables import MessageTable, find_message_columns
from kleash.data.layouts.nested import flatten
from kleash.data.layouts.presets import ColumnMapping
from kleash.data.layouts.recognition import recognise
from kleash.data.limits import PREVIEW_ROWS, BadRow
from kleash.data.sources.opening import open_source
from kleash.data.sources.questions import lacks_question, with_questions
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
    is_joined: bool = False
    """It is one message of a conversation, whose records another row holds."""


class RowStream:
    """Recognises the layout when it is opened. Each iteration is a new pass over the source."""

    def __init__(
        self, source: DataSource, reading: Reading, name: str, wanted: Wanted, has_environment: bool = False
    ) -> None:
        self.name, self._source = open_source(source, reading, name)
        self.is_named = isinstance(source, str | os.PathLike)
        """It was given by a name, after which `#COLUMN=VALUE` can select rows."""
        self._skip_bad_rows, self._wanted = reading.skip_bad_rows, wanted
        start = list(islice(self._source.rows(), PREVIEW_ROWS))
        if start and lacks_question(start[0][1]) and not reading.columns.get("prompt"):
            self._source = with_questions(self._source, self.name, reading)
            start = list(islice(self._source.rows(), PREVIEW_ROWS))
        # Among bare strings, a bare conversation is one more prompt.
        self._chat_column = "prompt" if any(isinstance(raw, str) for _, raw in start) else "messages"
        self._messages: MessageTable | None = None
        preview, given = self._preview(start), reading.columns
        message_columns = None if first_rules_apply() else find_message_columns(self.name, preview, given)
        if message_columns:
            self._messages = MessageTable(self._source.rows(), message_columns, wanted)
            preview, given = self._joined_preview(self._messages), {}
        self._mapping = ColumnMapping(preview, reading, given, wanted)
        preview = list(map(self._mapping.with_paths, preview))
        self._layout = recognise(self.name, preview, self._mapping.reading, wanted, has_environment)
        self.kind: RecordKind = self._layout.kind
        self.layout, self.format = self._layout.description, self._source.format
        self.notes = (*self._source.notes, *self._mapping.notes)
        if isinstance(reading, Comparisons) and reading.winners and "winner" not in self._layout.roles:
            self.notes += ("--winners does not apply, as it has no winner column",)
        self.mapped: Mapping[str, Any] = self._mapping.reading.columns
        """The roles that `--columns` or a preset gave."""
        self.roles: Mapping[str, str] = message_columns or self._layout.roles
        """The column that was taken for each role."""
        used = {plain(column) for column in (*self.roles.values(), *self._layout.roles.values())}
        self.other_columns = tuple(
            {str(key): None for row in preview for key in row if plain(key) not in used}
        )
        if self._messages is not None:
            self.layout += ", joined from one message in each row"
            self.notes += tuple(self._messages.notes)

    def _preview(self, start: list[tuple[int, Any]]) -> list[Flat]:
        if not start:
            raise InputError(
                f"{self.name} holds no rows. Check that it is the right file, and that it was saved."
            )
        preview: list[Flat] = []
        problems = []
        for number, raw in start:
            try:
                preview += flatten(raw, self._chat_column, self._wanted)
            except BadRow as problem:
                problems.append(f"row {number}: {problem.detail}")
        if not preview:
            raise InputError(f"{self.name}, {problems[0]}. No row could be read; fix the file.")
        return preview

    def _joined_preview(self, table: MessageTable) -> list[Flat]:
        if not table.joined:
            problems = {**table.skipped, **{number: problem.detail for number, problem in table.bad.items()}}
            number = min(table.bad or problems)
            raise InputError(
                f"{self.name} has one message in each row, and they form no conversation. Row {number}: "
                f"{problems[number]}. Check the columns {listed(table.columns.values())}."
            )
        return list(islice(chain.from_iterable(table.joined.values()), PREVIEW_ROWS))

    def __iter__(self) -> Iterator[Row]:
        for number, raw in self._source.rows():
            place = f"{self.name}, row {number}"
            try:
                row = self._read(number, raw, place)
            except BadRow as problem:
                if not self._skip_bad_rows:
                    raise InputError(
                        f"{place}: {problem.detail}. Fix the row, or pass --skip-bad-rows."
                    ) from None
                row = Row(raw.text if raw is problem else raw, place, (), problem.reason)
            yield row

    def _read(self, number: int, raw: Any, place: str) -> Row:
        flats = flatten(raw, self._chat_column, self._wanted)
        if (table := self._messages) is not None:
            if number in table.bad:
                raise table.bad[number]
            if number not in table.joined:
                return Row(raw, place, (), table.skipped.get(number), is_joined=number not in table.skipped)
            flats = table.joined[number]
        roles = self._layout.roles
        parts = [self._layout.parse(Cells(self._mapping.with_paths(flat), roles, place)) for flat in flats]
        if len(parts) == 1:
            return Row(raw, place, *parts[0])
        kept = [part for part in parts if not part.skipped] or parts
        records = [record for part in kept for record in part.records]
        if self.kind == "prompts":
            records = [record for index, record in enumerate(records) if record not in records[:index]]
        cut = next((part.skipped or part.cut for part in parts if part.skipped or part.cut), None)
        return Row(raw, place, tuple(records), kept[0].skipped, None if kept[0].skipped else cut)


def open_rows(
    source: DataSource,
    reading: Reading,
    *,
    name: str = "data",
    prompts_only: bool = False,
    has_environment: bool = False,
) -> RowStream:
    """With `prompts_only`, any layout gives prompts, and its replies are among their other columns.

    With `has_environment` too, a row needs no prompt, since the environment's `reset` may give one.
    """
    return RowStream(source, reading, name, "prompts" if prompts_only else None, has_environment)
