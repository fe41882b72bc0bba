"""`kleash check`: how a file is read, what is in it, and which tokens would be trained."""

import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from kleash.data.export import trl_row
from kleash.data.layouts.labelled import LAYOUT as LABEL_FILE
from kleash.data.layouts.labelled import read_pair
from kleash.data.reader import Read, comparisons_in, prompts_in, replies_in
from kleash.data.sources.location import parse_location
from kleash.data.stream import RowStream, open_rows
from kleash.data.survey import Survey, odd_text, survey_pairs, survey_prompts, survey_replies
from kleash.errors import InputError
from kleash.labelling.tally import tally
from kleash.runs.files import as_plain, to_json, write_jsonl
from kleash.settings.base import command
from kleash.settings.inspection import CheckSettings
from kleash.stages.checking.wording import describe


@dataclass(frozen=True, kw_only=True, repr=False)
class CheckResult:
    """What `kleash check --json` prints."""

    name: str
    format: str
    kind: str
    layout: str
    columns: dict[str, str]
    """The column that was taken for each role."""
    other_columns: list[str]
    rows: int
    used: int
    """Rows that gave at least one record."""
    skipped: dict[str, int]
    first_skipped: dict[str, str]
    cut: dict[str, int]
    notes: list[str]
    records: int
    prompts: int
    """Distinct prompts."""
    duplicates: int
    characters: dict[str, dict[str, int]]
    ties: int | None
    contradictions: int | None
    longer_wins: float | None
    odd_text: dict[str, int]
    example: dict[str, Any]
    labels: dict[str, Any] | None
    """Of a label file: who has labelled it, and how far they agree."""
    tokens: dict[str, Any] | None
    """With `policy`: the lengths in tokens, and the first record's tokens."""
    export: Path | None
    _text: str

    def __repr__(self) -> str:
        return f"CheckResult(name={self.name!r}, kind={self.kind!r}, rows={self.rows}, used={self.used})"

    def __str__(self) -> str:
        return self._text


@command(CheckSettings)
def check(settings: CheckSettings) -> CheckResult:
    """Say how a data file is read, and show which tokens would be trained."""
    export = _export_path(settings)
    stream = open_rows(settings.file, settings)
    read: Read[Any]
    labels = None
    if stream.layout == LABEL_FILE:
        labels = tally([read_pair(row.raw, row.place) for row in stream if row.records])
    if stream.kind == "pairs":
        needs_records = settings.policy is not None or export is not None
        read = comparisons_in(stream, may_be_none=labels is not None and not needs_records)
        survey = survey_pairs(read.records) if read.records else Survey(0, 0, {})
    elif stream.kind == "replies":
        read = replies_in(stream)
        survey = survey_replies(read.records)
    else:
        read = prompts_in(stream)
        survey = survey_prompts(read.records)
    tokens = None
    if settings.policy is not None:
        from kleash.stages.checking.tokens import survey_tokens  # Imported late: it needs torch.

        tokens = survey_tokens(read.records, settings)
    if export is not None:
        write_jsonl(export, map(trl_row, read.records))
    found = as_plain(
        {
            **_reading_summary(stream, read),
            **asdict(survey),
            "odd_text": odd_text(read.records),
            "example": trl_row(read.records[0]) if read.records else {},
            "labels": asdict(labels) if labels else None,
            "tokens": asdict(tokens) if tokens else None,
            "export": export,
        }
    )
    text = to_json(found, indent=2) if settings.json else describe(found, labels)
    return CheckResult(**{**found, "export": export}, _text=text)


def _reading_summary(stream: RowStream, read: Read[Any]) -> dict[str, Any]:
    return {
        "name": read.name,
        "format": stream.format,
        "kind": stream.kind,
        "layout": read.layout,
        "columns": stream.roles,
        "other_columns": stream.other_columns,
        "rows": read.rows,
        "used": read.used,
        "skipped": read.skipped,
        "first_skipped": read.first_skipped,
        "cut": read.cut,
        "notes": read.notes,
        "records": len(read.records),
    }


def _export_path(settings: CheckSettings) -> Path | None:
    if settings.export is None:
        return None
    export = Path(settings.export).expanduser()
    if export.is_dir() or export.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"--export is {export}; it writes one JSONL file. Give a name that ends in .jsonl.")
    source = parse_location(settings.file).path if isinstance(settings.file, str | os.PathLike) else None
    if source is not None and source.resolve() == export.resolve():
        raise InputError(
            f"--export would overwrite {source}, the file that is being read. Give another name."
        )
    return export
