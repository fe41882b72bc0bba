"""The rows of a label file, which `collect`, `label` and `audit` write: to a `Pair`, and back."""

from collections.abc import Mapping
from dataclasses import asdict, replace
from typing import Any, get_args

from kleash.data.columns import plain
from kleash.data.labels import Answer, Kind, Label, Pair
from kleash.data.layouts.cells import (
    Cells,
    Layout,
    Parsed,
    as_list,
    as_number,
    as_text,
    decoded,
    is_blank,
    shown,
)
from kleash.data.layouts.chats import as_chat, as_completion, as_tools
from kleash.data.layouts.pairs import UNLABELLED, unfit
from kleash.data.layouts.preview import Preview
from kleash.data.limits import BadRow
from kleash.data.records import Chat, Comparison, Prompt
from kleash.errors import InputError

FORMAT = 1
LAYOUT = "pairs and their labels"
SKIPPED = "skipped by its labeller"
FAILED = "the judge failed"

_MARKS = ("format", "pair_id", "labels")
_TEXTS = ("prompt", "reply_a", "reply_b")
_NOTES = ("source_a", "source_b", "selected")
_OWN = {*_MARKS, *_TEXTS, *_NOTES, "tools", "details", "columns"}
_TAKEN = set(map(plain, _OWN))


def is_pair_row(row: Any) -> bool:
    # pandas may write the format as 1.0, and a table holds it as text.
    return isinstance(row, Mapping) and all(key in row for key in _MARKS) and bool(as_number(row["format"]))


def label_rows(labels: tuple[Label, ...]) -> list[dict[str, Any]]:
    return [{key: value for key, value in asdict(label).items() if value is not None} for label in labels]


def pair_row(pair: Pair) -> dict[str, Any]:
    """The prompt's columns stand beside it, but for those whose names are taken."""
    columns = pair.prompt.columns
    optional = {
        **{name: getattr(pair, name) for name in _NOTES},
        "tools": list(pair.prompt.tools),
        "details": dict(pair.details),
        "columns": {name: value for name, value in columns.items() if plain(name) in _TAKEN},
    }
    return {
        "format": FORMAT,
        "pair_id": pair.id,
        "prompt": pair.prompt.plain,
        "reply_a": pair.reply_a,
        "reply_b": pair.reply_b,
        "labels": label_rows(pair.labels),
        **{name: value for name, value in optional.items() if value},
        **{name: value for name, value in columns.items() if plain(name) not in _TAKEN},
    }


def _content(value: Any, column: str) -> str | Chat:
    # A reply that spells out a list of messages is still text.
    return as_text(value, column) if isinstance(value, str | None) else as_chat(value, column)


def _label(value: Any) -> Label:
    found = dict(value) if isinstance(value, Mapping) else {}
    found |= {
        key: found[key].strip().lower() for key in ("kind", "answer") if isinstance(found.get(key), str)
    }
    by, kind, answer, probability = map(found.get, ("by", "kind", "answer", "probability"))
    is_soft = isinstance(probability, int | float) and 0 <= probability <= 1
    if (
        not isinstance(by, str)
        or kind not in get_args(Kind)
        or answer not in get_args(Answer)
        or not (is_soft or is_blank(probability))
    ):
        raise BadRow(
            "bad label",
            f'"labels" holds {shown(value)}; expected by (a name), kind (person or model), answer '
            f"({', '.join(get_args(Answer))}) and, if any, a probability from 0 to 1",
        )
    time = str(found["time"]) if found.get("time") else None
    return Label(by, found["kind"], found["answer"], probability if is_soft else None, time)


def _mapping(value: Any) -> Mapping[str, Any]:
    return found if isinstance(found := decoded(value), Mapping) else {}


def read_pair(row: Any, place: str) -> Pair:
    if not is_pair_row(row):
        raise BadRow("missing column", 'it lacks the "format", "pair_id" and "labels" of a label file')
    if (as_number(row["format"]) or 0) > FORMAT:
        raise InputError(
            f"{place} has format {row['format']}; this kleash reads up to {FORMAT}. Upgrade kleash."
        )
    if missing := [name for name in _TEXTS if name not in row]:
        raise BadRow("missing column", f'it has no "{missing[0]}"')
    prompt, a, b = (_content(row[name], name) for name in _TEXTS)
    columns = {name: value for name, value in row.items() if name not in _OWN}
    tools = as_tools(None if is_blank(row.get("tools")) else row["tools"], "tools")
    source_a, source_b, selected = (as_text(row.get(name), name) or None for name in _NOTES)
    return Pair(
        as_text(row["pair_id"], "pair_id"),
        Prompt(prompt, tools, {**columns, **_mapping(row.get("columns"))}, place),
        as_completion(a),
        as_completion(b),
        source_a,
        source_b,
        selected,
        tuple(map(_label, as_list(row["labels"], "labels"))),
        _mapping(row.get("details")),
    )


def _parse(cells: Cells) -> Parsed:
    pair = read_pair(cells.row, cells.place)
    if votes := pair.comparisons():
        return Parsed(tuple(votes), unfit(votes[0]))
    reason = UNLABELLED if not pair.labels else FAILED if pair.is_waiting else SKIPPED
    return Parsed((Comparison(pair.prompt, pair.reply_a, pair.reply_b, 0.5),), reason)


def prompts_of_label_file(preview: Preview) -> Layout | None:
    """Ids, replies and labels are the file's own. As columns they would follow a prompt into other files."""

    def parse(cells: Cells) -> Parsed:
        return Parsed((read_pair(cells.row, cells.place).prompt,))

    layout = label_file(preview)
    return layout and replace(layout, kind="prompts", description="the prompts of a label file", parse=parse)


def label_file(preview: Preview) -> Layout | None:
    if not any(map(is_pair_row, preview.rows)):
        return None
    return Layout("pairs", LAYOUT, {name: name for name in (*_TEXTS, "labels")}, _parse)
