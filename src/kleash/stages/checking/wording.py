"""What `check` found, as lines for a terminal."""

from collections.abc import Iterator, Mapping
from typing import Any

from kleash.data.columns import listed
from kleash.data.reader import counted
from kleash.data.records import text_with_reasoning
from kleash.labelling.tally import Tally
from kleash.terminal import excerpt, printable

Lines = Iterator[tuple[str, str]]


def describe(found: Mapping[str, Any], labels: Tally | None) -> str:
    """`found` is what --json prints."""
    lines = [*_reading(found), *(labels.lines() if labels else ()), (found["kind"], f"{found['records']:,}")]
    if found["records"]:
        lines += _content(found)
    if found["tokens"] is not None:
        lines += _tokens(found["tokens"])
    if found["export"] is not None:
        lines.append(("exported to", found["export"]))
    return "\n".join(printable(f"{label:<19}{text}") for label, text in lines)


def _reading(found: Mapping[str, Any]) -> Lines:
    yield "file", f"{found['name']} ({found['format']})"
    yield "layout", found["layout"]
    yield "columns", ", ".join(f"{role}={name}" for role, name in found["columns"].items())
    if found["other_columns"]:
        yield "other columns", listed(found["other_columns"])
    yield from (("note", note) for note in found["notes"])
    yield "rows", f"{found['rows']:,} in the file, {found['used']:,} used"
    for reason, count in found["skipped"].items():
        yield "skipped", f"{count:,} ({reason}), the first at {found['first_skipped'][reason]}"
    if found["cut"]:
        yield "cut", counted(found["cut"])


def _content(found: Mapping[str, Any]) -> Lines:
    yield "distinct prompts", f"{found['prompts']:,}"
    yield "duplicates", _kept(found["duplicates"])
    if found["contradictions"] is not None:
        yield "contradictions", _kept(found["contradictions"])
        yield "ties", f"{found['ties']:,}"
    if found["odd_text"]:
        yield "odd text", f"{counted(found['odd_text'])}, kept as written"
    if (share := found["longer_wins"]) is not None:
        yield "longer wins", f"{share:.1%} of the pairs that have a winner and differ in length"
    for part, lengths in found["characters"].items():
        yield f"{part} length", f"{_length_range(lengths)} characters"
    for part in found["characters"]:
        text = found["example"][part]
        if isinstance(text, list):
            text = " | ".join(f"{turn['role']}: {text_with_reasoning(turn)}" for turn in text)
        yield f"first {part}", excerpt(text, 200)


def _tokens(tokens: Mapping[str, Any]) -> Lines:
    too_long, context = tokens["over_context"], tokens["context"]
    yield "tokens", f"{_length_range(tokens['lengths'])}, in {tokens['encoded']:,} records"
    yield "over context", f"{too_long:,} of those are longer than the model's {context:,}"
    if tokens["unusable"]:
        yield "unusable", counted(tokens["unusable"])
    for sequence in tokens["first"]:
        ids, trained = sequence["ids"], sequence["trained"]
        yield sequence["title"], f"{len(ids):,} tokens, {len(trained):,} of them trained"
        for is_trained, text in sequence["spans"]:
            yield "  trained" if is_trained else "  given", repr(text)
        yield "  trained ids", " ".join(str(ids[position]) for position in trained) or "none"


def _kept(count: int) -> str:
    return f"{count:,} (kept)" if count else "0"


def _length_range(lengths: Mapping[str, int]) -> str:
    return "{shortest:,} to {longest:,}; median {median:,}, 95% within {p95:,}".format_map(lengths)
