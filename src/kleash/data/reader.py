"""The one reader: any source of rows becomes prompts, replies or comparisons."""

import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Generic, TypeVar

from kleash.data.columns import ROLES, listed, plain
from kleash.data.layouts.cells import as_number, is_missing
from kleash.data.layouts.chats import is_empty_reply
from kleash.data.layouts.labelled import LAYOUT as LABEL_FILE
from kleash.data.layouts.lists import compare_all
from kleash.data.layouts.pairs import UNLABELLED, unfit
from kleash.data.layouts.replies import EMPTY
from kleash.data.limits import MAX_LISTED_REPLIES, PREVIEW_ROWS
from kleash.data.paths import value_at
from kleash.data.records import Comparison, Prompt, Reply
from kleash.data.stream import Row, RowStream, open_rows
from kleash.errors import InputError
from kleash.settings.base import DataSource
from kleash.settings.reading import Reading

T = TypeVar("T")

_MODEL_COLUMN = re.compile(
    r"(?:source|response|answer|generation|generator)?(?:model|llm|generator|policy|checkpoint|engine)"
    r"(?:id|name|path|nameorpath|version|used)?"
)


@dataclass(frozen=True)
class Read(Generic[T]):
    """The usable records of a source, and counts of the rows that were skipped or cut."""

    records: tuple[T, ...] = field(repr=False)
    name: str
    layout: str
    rows: int
    skipped: Mapping[str, int]
    """Rows that gave no record, by reason."""
    cut: Mapping[str, int] = field(default_factory=dict)
    """Rows of which a part was left out, by reason."""
    first_skipped: Mapping[str, str] = field(default_factory=dict)
    """The place of the first row for each reason."""
    notes: tuple[str, ...] = ()

    @property
    def used(self) -> int:
        return self.rows - sum(self.skipped.values())

    def summary(self) -> str:
        giving = f", giving {len(self.records):,}" if len(self.records) != self.used else ""
        parts = [f"{self.name}: {self.layout}; {self.used:,} of {self.rows:,} rows used{giving}"]
        parts += [
            f"{verb} {counted(counts)}"
            for verb, counts in (("skipped", self.skipped), ("cut", self.cut))
            if counts
        ]
        return "; ".join([*parts, *self.notes])


def counted(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{count:,} ({reason})" for reason, count in counts.items())


def _collect(
    stream: RowStream, rows: Iterable[Row], take: Callable[[Row], list[T | str]], wanted: str | None
) -> Read[T]:
    """`take` gives, for each record of a row, either what to keep or the reason for leaving it.

    `wanted` names the records in the error for keeping none. If it is None, keeping none is allowed.
    """
    records: list[T] = []
    skipped: Counter[str] = Counter()
    cut: Counter[str] = Counter()
    first: dict[str, str] = {}
    count = 0
    for row in rows:
        count += 1
        if row.is_joined:
            continue
        taken = take(row)
        reasons = [each for each in taken if isinstance(each, str)]
        if len(reasons) < len(taken):
            records += [each for each in taken if not isinstance(each, str)]
            cut.update(filter(None, [row.cut or next(iter(reasons), None)]))
        else:
            reason = next(iter(reasons), row.skipped or EMPTY)
            skipped[reason] += 1
            first.setdefault(reason, row.place)
    if wanted and not records:
        cure = "Fix the rows, or give another file."
        if stream.layout == LABEL_FILE:
            cure = "Label its pairs with kleash label, or with kleash collect --judge."
        elif UNLABELLED in skipped:
            cure = "Fill in a winner column with A, B or tie, or name yours with --columns winner=NAME."
        raise InputError(
            f"{stream.name} was read as {stream.layout}, and holds no usable {wanted}: skipped "
            f"{counted(skipped)}, starting at {next(iter(first.values()))}. {cure}"
        )
    return Read(
        tuple(records), stream.name, stream.layout, count, dict(skipped), dict(cut), first, stream.notes
    )


def _wrong_kind(stream: RowStream, wanted: str, cure: str) -> InputError:
    next(iter(stream))  # If the first row cannot be read, that is the likelier cause, and is raised.
    columns = listed([*stream.roles.values(), *stream.other_columns])
    notes = f" ({'; '.join(stream.notes)})" if stream.notes else ""
    return InputError(
        f"{stream.name} holds {stream.layout}, not {wanted}: its columns are {columns}{notes}. {cure}"
    )


def prompts_in(stream: RowStream) -> Read[Prompt]:
    return _collect(
        stream, stream, lambda row: [one for one in row.records if isinstance(one, Prompt)], "prompts"
    )


def _every_reply(row: Row) -> list[Reply | str]:
    replies: list[Reply | str] = [record for record in row.records if isinstance(record, Reply)]
    pairs = [record for record in row.records if isinstance(record, Comparison)]
    if len(pairs) == 1:
        return list(pairs[0].replies)
    # A listed reply is in many pairs.
    return replies + list(
        {repr(reply.completion): reply for pair in pairs for reply in pair.replies}.values()
    )


def _training_replies(row: Row) -> list[Reply | str]:
    pairs = [record for record in row.records if isinstance(record, Comparison)]
    if pairs and row.skipped != UNLABELLED:
        decided = [pair for pair in pairs if pair.probability > 0.5]
        beaten = {repr(pair.rejected) for pair in decided if pair.rejected != pair.chosen}
        unbeaten = {repr(pair.chosen): pair.replies[0] for pair in decided if repr(pair.chosen) not in beaten}
        return [EMPTY if is_empty_reply(reply.completion) else reply for reply in unbeaten.values()] or [
            "tie"
        ]
    if row.skipped:
        return [row.skipped]
    return [EMPTY if is_empty_reply(one.completion) else one for one in row.records if isinstance(one, Reply)]


def replies_in(stream: RowStream, for_training: bool = True) -> Read[Reply]:
    if stream.kind == "prompts":
        raise _wrong_kind(
            stream,
            "replies",
            "A reply needs a column beside its prompt; name yours with --columns completion=NAME.",
        )
    read = _collect(stream, stream, _training_replies if for_training else _every_reply, "replies")
    return replace(read, notes=(*read.notes, *_pooled_models(stream, read.records)))


def _pooled_models(stream: RowStream, replies: Sequence[Reply]) -> list[str]:
    """A note, if the replies are by several models, whose rows say which."""
    rows = [reply.prompt.columns for reply in replies]
    for path in dict.fromkeys(path for row in rows[:PREVIEW_ROWS] for path in _model_paths(row)):
        names = (value_at(row, path) for row in rows)
        models = list(dict.fromkeys(name for name in names if isinstance(name, str) and name.strip()))
        if len(models) > 1:
            note = f"the replies of {len(models):,} models are pooled ({listed(models)})"
            if stream.is_named and path.partition(".")[0] in stream.other_columns:
                note += f'; to read one, put "#{path}={models[0]}" after the file\'s name'
            return [note]
    return []


def _model_paths(row: Mapping[str, Any]) -> Iterator[str]:
    for name, value in row.items():
        if _MODEL_COLUMN.fullmatch(plain(name)):
            yield name
        if isinstance(value, Mapping):
            yield from (f"{name}.{key}" for key in value if _MODEL_COLUMN.fullmatch(plain(key)))


def _usable_pairs(row: Row) -> list[Comparison | str]:
    if row.skipped:
        return [row.skipped]
    return [unfit(pair) or pair for pair in row.records if isinstance(pair, Comparison)]


def _rows_compared(stream: RowStream, column: str, is_rank: bool) -> Read[Comparison]:
    """A table with a row for each scored reply: those that share a prompt are compared."""
    groups: dict[str, list[tuple[Reply, float]]] = {}

    def join_group(reply: Reply) -> Reply | str:
        cell = value_at(reply.prompt.columns, column)
        if (score := as_number(cell)) is None:
            return "no score" if is_missing(cell) else "the score is not a number"
        groups.setdefault(reply.prompt.key, []).append((reply, -score if is_rank else score))
        return reply

    def take(row: Row) -> list[Reply | str]:
        return [one if isinstance(one, str) else join_group(one) for one in _training_replies(row)]

    read = _collect(stream, stream, take, "scored replies")
    records: list[Comparison] = []
    skipped, first = Counter(read.skipped), dict(read.first_skipped)
    for group in groups.values():
        replies, scores = zip(*group, strict=True)
        if len(group) > MAX_LISTED_REPLIES:
            raise InputError(
                f"{replies[0].prompt.place}: {len(group):,} rows share this prompt; the most that are "
                f"compared with each other is {MAX_LISTED_REPLIES}. Keep fewer, or write the pairs out."
            )
        compared = compare_all(replies, scores)
        if compared.skipped:
            skipped[compared.skipped] += len(group)
            first.setdefault(compared.skipped, replies[0].prompt.place)
        records += [pair for pair in compared.records if isinstance(pair, Comparison) and not unfit(pair)]
    if not records:
        cure = f"No prompt in it has two different replies to compare: skipped {counted(skipped)}."
        raise _wrong_kind(stream, "pairs", cure)
    layout = f'replies compared by "{column}"'
    return Read(tuple(records), read.name, layout, read.rows, dict(skipped), read.cut, first, read.notes)


def comparisons_in(stream: RowStream, may_be_none: bool = False) -> Read[Comparison]:
    if stream.kind == "pairs":
        read = _collect(stream, stream, _usable_pairs, None if may_be_none else "pairs")
        unprompted = sum(not pair.prompt.content for pair in read.records)
        notes = (f"{unprompted:,} of the pairs have no prompt",) if unprompted else ()
        return replace(read, notes=read.notes + notes)
    cure = (
        "Pairs need chosen and rejected, or reply_a, reply_b and winner. If it has these under other names, "
        "say which with --columns chosen=NAME rejected=NAME."
    )
    if "liked" in stream.roles:
        cure = "A thumb compares a reply with no other. It suits sft, which takes the liked rows."
    elif "replies" in stream.roles:
        cure = f"If each list is in order, best first, pass --columns ranked={stream.roles['replies']}."
    raise _wrong_kind(stream, "pairs", cure)


def read_prompts(
    source: DataSource, reading: Reading, *, name: str = "data", has_environment: bool = False
) -> Read[Prompt]:
    """The prompts of any layout that has them, each with the other columns of its row."""
    if isinstance(source, Read):  # A chain of stages has read them already.
        return source
    return prompts_in(
        open_rows(source, reading, name=name, prompts_only=True, has_environment=has_environment)
    )


def read_replies(
    source: DataSource, reading: Reading, *, name: str = "data", for_training: bool = True
) -> Read[Reply]:
    """Replies to learn from: chosen, liked and not empty. Without `for_training`, every reply."""
    if isinstance(source, Read):
        return source
    return replies_in(RowStream(source, reading, name, "replies" if for_training else None), for_training)


def read_comparisons(source: DataSource, reading: Reading, *, name: str = "data") -> Read[Comparison]:
    """Pairs, with the preferred reply first. Repeated and contradictory ones are kept."""
    if isinstance(source, Read):
        return source
    stream = open_rows(source, reading, name=name)
    if stream.kind == "replies" and "replies" not in stream.roles:
        for role in ("scores", "ranks"):
            names = [plain(stream.mapped[role])] if role in stream.mapped else ROLES[role]
            if column := next((one for one in stream.other_columns if plain(one) in names), None):
                return _rows_compared(stream, column, is_rank=role == "ranks")
    return comparisons_in(stream)
