"""Convert a user's own file of pairs into a label file, in place or as a copy."""

import os
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from kleash.data.labels import Pair
from kleash.data.layouts.labelled import LAYOUT, pair_row, read_pair
from kleash.data.layouts.pairs import UNLABELLED
from kleash.data.reader import counted
from kleash.data.records import Chat, Comparison, Prompt, Reply
from kleash.data.stream import Row, RowStream, open_rows
from kleash.errors import InputError
from kleash.labelling.store import LabelFile, pair_id
from kleash.settings.base import DataSource
from kleash.settings.reading import Reading
from kleash.terminal import note, warn

_USE_OUT_HINT = (
    "Pass --out labels.jsonl: the pairs and their labels go there, and the original stays as it is."
)


def _sides(row: Row) -> list[tuple[Prompt, str | Chat, str | Chat]]:
    replies = [one for one in row.records if isinstance(one, Reply)]
    if len(replies) == 2 and replies[0].prompt == replies[1].prompt:
        return [(replies[0].prompt, replies[0].completion, replies[1].completion)]
    return [(one.prompt, one.chosen, one.rejected) for one in row.records if isinstance(one, Comparison)]


def _has_winner(row: Row) -> bool:
    return row.skipped != UNLABELLED and any(isinstance(one, Comparison) for one in row.records)


def _pairs_by_row(stream: RowStream) -> Iterator[tuple[Row, list[Pair]]]:
    """An id comes from the texts, so it survives rows being added or moved."""
    seen: Counter[str] = Counter()
    for row in stream:
        if stream.layout == LAYOUT and row.records:
            yield row, [read_pair(row.raw, row.place)]
            continue
        pairs = []
        for prompt, a, b in _sides(row):
            seen[same := pair_id(prompt.key, a, b)] += 1
            pairs.append(Pair(pair_id(same, seen[same]), prompt, a, b))
        yield row, pairs


def _read(source: DataSource, reading: Reading) -> tuple[RowStream, list[tuple[Row, list[Pair]]]]:
    stream = open_rows(source, reading)
    found = list(_pairs_by_row(stream))
    if not any(pairs for _, pairs in found):
        raise InputError(
            f"{stream.name} holds {stream.layout}, with no pair to label. Each row needs prompt, reply_a and "
            "reply_b; name yours with --columns reply_a=NAME reply_b=NAME, or make pairs with kleash collect."
        )
    return stream, found


def copy_pairs(source: DataSource, reading: Reading, file: LabelFile) -> None:
    """Add to `file` the pairs that it lacks."""
    stream, found = _read(source, reading)
    if stream.notes:
        note(f"{stream.name}: {'; '.join(stream.notes)}")
    if left_out := Counter(
        row.skipped or "no pair" for row, pairs in found if not pairs and not row.is_joined
    ):
        warn(f"Rows of {stream.name} that are left out: {counted(left_out)}.")
    if stream.layout != LAYOUT and any(_has_winner(row) for row, _ in found):
        warn(f"The winners in {stream.name} are not copied, since it does not say who gave them.")
    added = file.add(pair for _, pairs in found for pair in pairs)
    note(f"{added:,} pairs of {stream.name} were added to {file.path}.")


def _with_original_columns(pair: Pair, raw: Mapping[str, Any]) -> Pair:
    """Keep as extra columns whatever the row has that a label file would not store as it is."""
    own = pair_row(replace(pair, prompt=replace(pair.prompt, columns={})))
    same = [name for name in ("prompt", "reply_a", "reply_b") if raw.get(name) == own[name]]
    columns = {name: value for name, value in raw.items() if name not in same}
    return replace(pair, prompt=replace(pair.prompt, columns=columns))


def _converted(path: Path, reading: Reading) -> list[Pair]:
    stream, found = _read(path, reading)
    is_jsonl = stream.format == "JSONL" and path.suffix.lower() in (".jsonl", ".ndjson")
    # A line that is no row, such as a comment, would be lost.
    if not is_jsonl or sum(bool(line.strip()) for line in path.read_bytes().splitlines()) != len(found):
        raise InputError(
            f"Labels are kept in a .jsonl file of rows alone, which {path} is not. {_USE_OUT_HINT}"
        )
    for row, pairs in found:
        if stream.layout != LAYOUT and _has_winner(row):
            raise InputError(
                f"{row.place} has a winner already, and does not say who gave it. {_USE_OUT_HINT}"
            )
        if len(pairs) != 1:
            raise InputError(f"{row.place} does not hold one pair, and would be lost. {_USE_OUT_HINT}")
    if stream.layout == LAYOUT:
        return [pair for _, (pair,) in found]
    return [_with_original_columns(pair, row.raw) for row, (pair,) in found]


def open_in_place(source: DataSource, reading: Reading, to_write: bool) -> LabelFile:
    """The label file at that path. A plain JSONL file of unlabelled pairs is first made into one."""
    if not isinstance(source, str | os.PathLike) or not os.path.isfile(Path(source).expanduser()):  # noqa: PTH113
        name = open_rows(source, reading).name
        raise InputError(f"Labels are kept in a .jsonl file, which {name} is not. {_USE_OUT_HINT}")
    file = LabelFile(source)
    pairs = None if file.is_label_file() else _converted(file.path, reading)
    if (to_write or pairs) and not all(
        os.access(p, os.W_OK) for p in (file.path, file.path.resolve().parent)
    ):
        raise InputError(f"{file.path}, or its folder, is read-only. {_USE_OUT_HINT}")
    if pairs and file.convert(pairs):
        note(f"{file.path} is now a label file: each row keeps what it had, and gains an id and labels.")
    return file
