"""`kleash check`: how a file is read, what is in it, and which tokens would be trained."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, fields
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kleash.data.columns import listed
from kleash.data.export import trl_row
from kleash.data.layouts.cells import Record
from kleash.data.layouts.labelled import LAYOUT as LABEL_FILE
from kleash.data.layouts.labelled import read_pair
from kleash.data.reader import Read, comparisons_in, counted, open_rows, prompts_in, replies_in
from kleash.data.records import Comparison, Prompt, Reply
from kleash.data.survey import Spread, Survey, odd_text, survey_pairs, survey_prompts, survey_replies
from kleash.errors import InputError
from kleash.labelling.tally import Tally, tally
from kleash.runs.files import to_json, write_jsonl
from kleash.settings.base import command
from kleash.settings.check import CheckSettings
from kleash.terminal import excerpt, printable

if TYPE_CHECKING:
    from kleash.models.encoding import Encoder
    from kleash.models.packing import Example

_RECORDS_ENCODED = 1000


@dataclass(frozen=True)
class TokenSequence:
    """What a model is given for one reply, or for a prompt alone."""

    title: str
    ids: tuple[int, ...]
    trained: tuple[int, ...]
    """The positions in `ids` that the loss is taken on."""
    spans: tuple[tuple[bool, str], ...]
    """The text, in stretches that are trained or not."""


@dataclass(frozen=True)
class Tokens:
    first: tuple[TokenSequence, ...]
    """The sequences of the first record."""
    encoded: int
    """How many records, spread evenly over the file, the figures come from."""
    lengths: Spread
    context: int
    over_context: int
    unusable: Mapping[str, int]


@dataclass(frozen=True)
class CheckResult:
    name: str
    format: str
    kind: str
    layout: str
    columns: Mapping[str, str]
    """The column that was taken for each role."""
    other_columns: tuple[str, ...]
    rows: int
    used: int
    """Rows that gave at least one record."""
    skipped: Mapping[str, int]
    first_skipped: Mapping[str, str]
    cut: Mapping[str, int]
    notes: tuple[str, ...]
    records: int
    survey: Survey | None
    """None for a label file that has no usable label yet."""
    labels: Tally | None
    odd_text: Mapping[str, int]
    example: Mapping[str, Any]
    tokens: Tokens | None
    export: Path | None
    as_json: bool = field(repr=False)

    def __str__(self) -> str:
        if not self.as_json:
            return "\n".join(printable(f"{label:<19}{text}") for label, text in _describe(self))
        found = {each.name: getattr(self, each.name) for each in fields(self) if each.name != "as_json"}
        found |= {name: asdict(found[name]) for name in ("survey", "labels", "tokens") if found[name]}
        found |= found.pop("survey") or {}
        return to_json(found, indent=2)


@command(CheckSettings)
def check(settings: CheckSettings) -> CheckResult:
    """Say how a data file is read, and show which tokens would be trained."""
    _refuse_unfit_settings(settings)
    stream = open_rows(settings.file, settings)
    read: Read[Any]
    labels = None
    if stream.layout == LABEL_FILE:
        labels = tally([read_pair(row.raw, row.place) for row in stream if row.records])
    if stream.kind == "pairs":
        needs_records = settings.policy is not None or settings.export is not None
        read = comparisons_in(stream, may_be_none=labels is not None and not needs_records)
        survey = survey_pairs(read.records) if read.records else None
    elif stream.kind == "replies":
        read = replies_in(stream)
        survey = survey_replies(read.records)
    else:
        read = prompts_in(stream)
        survey = survey_prompts(read.records)
    tokens = None if settings.policy is None else _encode(read.records, settings)
    export = None if settings.export is None else Path(settings.export)
    if export is not None:
        write_jsonl(export, map(trl_row, read.records))
    return CheckResult(
        name=read.name,
        format=stream.format,
        kind=stream.kind,
        layout=read.layout,
        columns=stream.roles,
        other_columns=stream.other_columns,
        rows=read.rows,
        used=read.used,
        skipped=read.skipped,
        first_skipped=read.first_skipped,
        cut=read.cut,
        notes=read.notes,
        records=len(read.records),
        survey=survey,
        labels=labels,
        odd_text=odd_text(read.records),
        example=trl_row(read.records[0]) if read.records else {},
        tokens=tokens,
        export=export,
        as_json=settings.json,
    )


def _refuse_unfit_settings(settings: CheckSettings) -> None:
    is_for_model = settings.prompt_format != "auto" or settings.template_options or settings.trust_remote_code
    if settings.policy is None and (is_for_model or settings.tokenizer is not None):
        raise InputError(
            "--prompt-format, --template-options and the like describe a model. Pass --policy too."
        )
    if settings.export is None:
        return
    export = Path(settings.export)
    if export.is_dir() or export.suffix.lower() not in (".jsonl", ".ndjson"):
        raise InputError(f"--export is {export}; it writes one JSONL file. Give a name that ends in .jsonl.")
    source = Path(settings.file).expanduser() if isinstance(settings.file, str | os.PathLike) else None
    if source is not None and source.resolve() == export.resolve():
        raise InputError(
            f"--export would overwrite {source}, the file that is being read. Give another name."
        )


def _encode(records: Sequence[Record], settings: CheckSettings) -> Tokens:
    # Imported here, so that checking a file alone starts without torch.
    from kleash.models.loading import load_encoder
    from kleash.models.templates import Unusable

    encoder = load_encoder(settings.policy, settings, settings.trust_remote_code)
    count = min(len(records), _RECORDS_ENCODED)
    first: tuple[TokenSequence, ...] = ()
    lengths: list[int] = []
    failures: list[Unusable] = []
    for record in (records[index * len(records) // count] for index in range(count)):
        try:
            examples = list(_examples(encoder, record))
        except Unusable as failure:
            failures.append(failure)
            continue
        first = first or tuple(_spell_out(encoder, title, example) for title, example in examples)
        lengths.append(max(len(example.tokens) for _, example in examples))
    if not lengths:
        raise failures[0]
    too_long = sum(length > encoder.context for length in lengths)
    unusable = dict(Counter(failure.reason for failure in failures))
    return Tokens(first, count, Spread.of(lengths), encoder.context, too_long, unusable)


def _examples(encoder: "Encoder", record: Record) -> Iterator[tuple[str, "Example"]]:
    from kleash.models.packing import Example

    if isinstance(record, Prompt):
        yield "prompt", Example(encoder.prompt(record), ())
    elif isinstance(record, Reply):
        yield from (("completion", example) for example in encoder.examples(record))
    elif isinstance(record, Comparison):
        for title, reply in zip(("chosen", "rejected"), record.replies, strict=True):
            yield from ((title, example) for example in encoder.examples(reply))


def _spell_out(encoder: "Encoder", title: str, example: "Example") -> TokenSequence:
    trained = set(example.trained)
    spans: list[tuple[bool, str]] = []
    before = ""
    for is_trained, positions in groupby(range(len(example.tokens)), key=trained.__contains__):
        # Decoded from the start, since a stretch on its own may lose the space in front of it.
        ids = list(example.tokens[: max(positions) + 1])
        text = encoder.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
        spans.append((is_trained, text[len(before) :]))
        before = text
    return TokenSequence(title, example.tokens, tuple(example.trained), tuple(spans))


def _spread(spread: Spread) -> str:
    return f"{spread.shortest:,} to {spread.longest:,}; median {spread.median:,}, 95% within {spread.p95:,}"


def _describe(result: CheckResult) -> Iterator[tuple[str, str]]:
    survey = result.survey
    yield "file", f"{result.name} ({result.format})"
    yield "layout", result.layout
    yield "columns", ", ".join(f"{role}={name}" for role, name in result.columns.items())
    if result.other_columns:
        yield "other columns", listed(result.other_columns)
    yield from (("note", note) for note in result.notes)
    yield "rows", f"{result.rows:,} in the file, {result.used:,} used"
    for reason, count in result.skipped.items():
        yield "skipped", f"{count:,} ({reason}), the first at {result.first_skipped[reason]}"
    if result.cut:
        yield "cut", counted(result.cut)
    if result.labels is not None:
        yield from result.labels.lines()
    yield result.kind, f"{result.records:,}"
    if survey is None:
        return
    yield "distinct prompts", f"{survey.prompts:,}"
    yield "duplicates", f"{survey.duplicates:,}" + (" (kept)" if survey.duplicates else "")
    if survey.contradictions is not None:
        yield "contradictions", f"{survey.contradictions:,}" + (" (kept)" if survey.contradictions else "")
        yield "ties", f"{survey.ties:,}"
    if result.odd_text:
        yield "odd text", f"{counted(result.odd_text)}, kept as written"
    if survey.longer_wins is not None:
        yield "longer wins", f"{survey.longer_wins:.1%} of the pairs that have a winner and differ in length"
    yield from (
        (f"{part} length", f"{_spread(spread)} characters") for part, spread in survey.characters.items()
    )
    for part in survey.characters:
        content = result.example[part]
        turns = content if isinstance(content, list) else []
        text = " | ".join(f"{turn['role']}: {turn['content']}" for turn in turns) if turns else content
        yield f"first {part}", excerpt(text, 200)
    if result.tokens is not None:
        yield from _describe_tokens(result.tokens)
    if result.export is not None:
        yield "exported to", str(result.export)


def _describe_tokens(tokens: Tokens) -> Iterator[tuple[str, str]]:
    yield "tokens", f"{_spread(tokens.lengths)}, in {tokens.encoded:,} records"
    yield "over context", f"{tokens.over_context:,} of those are longer than the model's {tokens.context:,}"
    if tokens.unusable:
        yield "unusable", counted(tokens.unusable)
    for sequence in tokens.first:
        yield sequence.title, f"{len(sequence.ids):,} tokens, {len(sequence.trained):,} of them trained"
        yield from (("  trained" if trained else "  given", repr(text)) for trained, text in sequence.spans)
        yield (
            "  trained ids",
            " ".join(str(sequence.ids[position]) for position in sequence.trained) or "none",
        )
