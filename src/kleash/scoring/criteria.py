"""Read a rubric's criteria from a file, a text, a table or a list."""

import math
import re
import tomllib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise, zip_longest
from pathlib import Path
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import decoded, is_blank, shown
from kleash.data.limits import BadRow
from kleash.data.sources.delimited import open_delimited
from kleash.data.sources.opening import open_source
from kleash.data.sources.text import open_text
from kleash.errors import InputError, suggest
from kleash.settings.reading import Reading
from kleash.terminal import excerpt, note

# As HealthBench, verifiers and Rubrics as Rewards name them.
_TEXT = ("criterion", "criteria", "text", "requirement", "description")
_POINTS = ("points", "weight", "score")
_NAME = ("name", "title")
_LISTS = ("criteria", "rubric", "rubrics", "items")
_PROMPTS = ("prompt", "question", "messages")

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown")
_BULLET = re.compile(r"\s*(?:[-*+•–]|\d{1,3}[.)])\s+(?:\[[ xX]\]\s+)?(?=\S)")
_NUMBER, _SIGNED, _UNIT = r"([+−–-]?\d[\d.,]*|[+−–-]?[.,]\d+)", r"([+−–-][\d.,]+)", r"\s*(?:points?|pts?)"
_SEPARATOR = r"(?:\s*:|\s+[–—-])\s+"
_OWN_POINTS = re.compile(
    "|".join(
        [
            rf"\s*[(\[]{_NUMBER}{_UNIT}[)\]]",  # (2 points)
            rf"\s*[(\[](?:points|weight)\s*[:=]?\s*{_NUMBER}[)\]]",  # (weight: 2)
            rf"^[(\[]{_SIGNED}[)\]]|\s*[(\[]{_SIGNED}[)\]]\.?$",  # (+2), at either end
            rf"^{_NUMBER}{_UNIT}{_SEPARATOR}|{_SEPARATOR}{_NUMBER}{_UNIT}\.?$",  # 2 points: Is polite
        ]
    ),
    re.IGNORECASE,
)
# One line like this may be about a number, as in "Gives the answer: -3". If all are, they may be points.
_BARE_POINTS = re.compile(rf"^{_SIGNED}:?\s|(?:{_SEPARATOR}|,\s*){_NUMBER}$")
_TABLE_RULE = re.compile(r"\s*\|?(\s*:?-+:?\s*\|)+\s*(:?-+:?\s*)?")
_NOT_A_LINE = re.compile(r"\s*(```.*|[-=_*]{3,})?\s*")
_WRAPPED_WIDTH = 60


@dataclass(frozen=True)
class Criterion:
    text: str
    points: float = 1.0
    """Negative for a fault: a reply that meets the criterion loses these. With 0, it is only logged."""
    name: str = ""

    @property
    def label(self) -> str:
        return self.name or self.text


def in_file(path: Path, flag: str) -> Iterator[tuple[str, Criterion]]:
    """Each of these readers gives the criteria with their places, for messages."""
    suffix, place = path.suffix.lower(), f"{flag} {path}"
    if suffix in (".yaml", ".yml"):
        raise InputError(f"{place}: save the rubric as text, Markdown, JSON, JSONL, TOML, CSV or xlsx.")
    if suffix in (*_TEXT_SUFFIXES, ".toml") and path.is_file():
        file = open_text(path, None)
        _note_assumptions(path, file.notes)
        text = "".join(file.lines())
        if suffix == ".toml":
            try:
                return in_value(tomllib.loads(text), place)
            except tomllib.TOMLDecodeError as error:
                raise InputError(f"{place} is not valid TOML: {error}. Fix it.") from None
        header = [plain(cell) for cell in text.strip().partition("\n")[0].split("\t")]
        if len(header) == 1 or set(header).isdisjoint(_TEXT):
            return in_value(text, place)
        source = open_delimited(file, {})  # A spreadsheet that was saved as text.
    else:
        _, source = open_source(path, Reading(), flag)
    _note_assumptions(path, source.notes)
    rows = [(f"{place}, row {number}", row) for number, row in source.rows()]
    if sum(isinstance(row, Mapping) and _field(row, _PROMPTS) is not None for _, row in rows) > 1:
        raise InputError(
            f"{place} holds prompts, and a rubric in a file applies to every prompt. If each has its own "
            f"criteria, give {flag} the name of the column that holds them."
        )
    return _in_items(rows)


def _note_assumptions(path: Path, notes: Sequence[str]) -> None:
    if notes:
        note(f"{path.name}: {'; '.join(notes)}.")


def in_value(value: Any, place: str) -> Iterator[tuple[str, Criterion]]:
    value = decoded(value)
    if is_blank(value):
        return iter(())
    if isinstance(value, str):
        if re.match(r"""\s*(\[\s*)?(\{\s*["']|\[\s*["'])""", value):
            raise InputError(f"{place}: {shown(value)} is not valid JSON. Fix it, or write plain lines.")
        return _in_text(value, place)
    items = value if isinstance(value, list | tuple) else [value]
    if isinstance(value, Mapping) and isinstance(_field(value, _POINTS), list):
        # Hugging Face datasets may store a list of objects as an object of lists.
        lists = {key: one for key, one in value.items() if isinstance(one, list)}
        items = [dict(zip(lists, row, strict=True)) for row in zip_longest(*lists.values())]
    return _in_items((f"{place}, item {number}", item) for number, item in enumerate(items, 1))


@dataclass
class _Block:
    """A heading or a criterion in a text, with the lines that it wraps onto."""

    line: int
    words: str
    depth: int
    """A heading covers the blocks after it that are deeper."""
    is_heading: bool


# Markdown's headings have the depths 1 to 6.
_PARAGRAPH, _ITEM = 7, 8


def _in_text(text: str, place: str) -> Iterator[tuple[str, Criterion]]:
    """A criterion for each row of a table, each item of a list or, if there is neither, each line.

    A heading such as "The reply avoids:" can reverse what is under it, so each item is asked with it.
    """
    blocks = _blocks(_tables_as_lists(text.splitlines(), place))
    items = [block for block in blocks if not block.is_heading]
    bare = [found[0] for one in items if (found := _BARE_POINTS.search(one.words))]
    if 1 < len(bare) == len(items) and re.search(r"[+−–-]\d", " ".join(bare)):
        raise InputError(
            f"{place}: every criterion begins or ends with a number, as in {shown(items[0].words)}. If those "
            'are points, write them as "(2 points)". If not, reword one of the criteria.'
        )
    headings: list[_Block] = []
    for block in blocks:
        where = f"{place}, line {block.line}"
        headings = [heading for heading in headings if heading.depth < block.depth]
        if not block.is_heading:
            own = _from_line(block.words, where)
            above = [one.words if one.words[-1] in ".!?:" else f"{one.words}:" for one in headings]
            yield where, replace(own, text=" ".join([*above, own.text])) if own.text else own
        elif _OWN_POINTS.search(block.words):
            raise InputError(f"{where}: a heading has points. Give them to each criterion.")
        elif block is blocks[-1]:
            raise InputError(
                f"{where}: {shown(block.words)} has no criterion under it. "
                "Make it an item of the list, or move it above the list."
            )
        else:
            headings.append(block)


def _blocks(all_lines: Sequence[str]) -> list[_Block]:
    lines = [(n, line) for n, line in enumerate(all_lines, 1) if not _NOT_A_LINE.fullmatch(line)]
    is_list = any(_BULLET.match(line) for _, line in lines)
    blocks: list[_Block] = []
    previous = None
    for number, line in lines:
        # A row that was pasted from a spreadsheet has its points after a tab.
        words = " ".join(re.sub(rf"(?<=\S)\t+{_NUMBER}\s*$", r" (\1 points)", line).split())
        last, bullet, hashes = blocks[-1] if blocks else None, _BULLET.match(line), re.match(r"#+ ", words)
        is_wrapped = previous == number - 1 and not bullet and not hashes
        previous = None if hashes else number
        if last and is_wrapped and (is_list or _continues(last.words, words)):
            last.words += f" {words}"
            last.is_heading = last.depth < _ITEM or words.endswith(":")
        elif hashes:
            blocks.append(_Block(number, words[hashes.end() :], min(hashes.end() - 1, 6), True))
        elif bullet:
            words, depth = _BULLET.sub("", words, 1), _ITEM + len(line) - len(line.lstrip())
            if last and _ITEM <= last.depth < depth - 1:  # A list inside an item.
                if _OWN_POINTS.search(last.words):  # The points are for all of it.
                    last.words += f"{';' * (last.words[-1] not in '.!?:')} {words}"
                    last.is_heading = False
                    continue
                last.is_heading = True
            blocks.append(_Block(number, words, depth, words.endswith(":")))
        elif last and last.is_heading and last.depth == _PARAGRAPH and (is_list or words.endswith(":")):
            last.words += f" {words}"
        else:
            is_heading = is_list or words.endswith(":")
            blocks.append(_Block(number, words, _PARAGRAPH if is_heading else _ITEM, is_heading))
    for block, following in pairwise(blocks):
        if block.is_heading and _ITEM <= following.depth <= block.depth:  # Its items are not indented.
            block.depth = following.depth - 1
    return blocks


def _continues(start: str, words: str) -> bool:
    is_broken_off = start.endswith(",") or (len(start) >= _WRAPPED_WIDTH and start[-1] not in ".!?:)]")
    return is_broken_off and words[0].islower() and start[0].isupper()


def _tables_as_lists(lines: Sequence[str], place: str) -> list[str]:
    """Each row of a Markdown table becomes an item of a list, on the same line."""
    listed: list[str] = []
    header = None
    for number, line in enumerate(lines, 1):
        if listed and "|" in listed[-1] and _TABLE_RULE.fullmatch(line):
            header, listed[-1], line = _table_cells(listed[-1]), "", ""
        elif header and "|" in line:
            row = _from_fields(dict(zip_longest(header, _table_cells(line))), f"{place}, line {number}")
            line = f"- ({row.points:f} points) {row.text}"
        else:
            header = None
        listed.append(line)
    return listed


def _table_cells(line: str) -> list[str]:
    return [
        cell.strip(" \t*").replace(r"\|", "|") for cell in re.split(r"(?<!\\)\|", line.strip().strip("|"))
    ]


def _from_line(line: str, place: str) -> Criterion:
    if (own := _OWN_POINTS.search(line)) is None:
        return Criterion(line)
    text = (line[: own.start()] + line[own.end() :]).strip()
    return Criterion(text, _points(next(filter(None, own.groups())), place))


def _in_items(items: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Criterion]]:
    for place, item in items:
        if isinstance(item, BadRow):
            raise InputError(f"{place}: {item}. Fix the row.")
        if isinstance(item, Mapping) and isinstance(listed := _field(item, _LISTS), list | tuple):
            yield from in_value(listed, place)
        elif isinstance(item, Mapping):
            yield place, _from_fields(item, place)
        elif isinstance(item, str):
            if item.strip():
                yield place, _from_line(item.strip(), place)
        else:
            raise InputError(f'{place} is {shown(item)}. Give a text, or "criterion" with "points".')


def _field(item: Mapping[Any, Any], names: Sequence[str]) -> Any:
    fields = {plain(key): value for key, value in item.items() if not is_blank(value)}
    return next((fields[name] for name in names if name in fields), None)


def _from_fields(item: Mapping[Any, Any], place: str) -> Criterion:
    text, points, name = (_field(item, names) for names in (_TEXT, _POINTS, _NAME))
    if not isinstance(text, str):
        raise InputError(
            f'{place} has no text under "criterion". It has {excerpt(", ".join(map(str, item)), 200)}. '
            'Give each row a "criterion", and "points" if they differ.'
        )
    if isinstance(details := _field(item, ["description"]), str) and details != text:
        name, text = name or text, f"{text.strip().rstrip(':')}: {details.strip()}"
    if (choices := decoded(_field(item, ["choices"]))) and str(choices).lower() != "['no', 'yes']":
        raise InputError(
            f"{place} has the choices {shown(choices)}, but a grader answers only yes or no. Leave out "
            '"choices", and write a criterion for each level.'
        )
    if points is None:
        # An empty cell, or a column under another name, must not pass for 1 point.
        for key in item:
            if suggest(plain(key), _POINTS) or any(word in plain(key) for word in (*_POINTS, "pts")):
                raise InputError(f'{place}: "{key}" gives no points. Put a number under "points".')
    line = (
        _from_line(text.strip(), place) if points is None else Criterion(text.strip(), _points(points, place))
    )
    return Criterion(line.text, line.points, "" if name is None else str(name).strip())


def _points(value: Any, place: str) -> float:
    written = re.sub("[−–]", "-", str(value).strip())
    if isinstance(value, str) and re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", written):
        raise InputError(f"{place}: the points are {shown(value)}, which may be thousands. Use fewer digits.")
    try:
        points = float(written.replace(",", "."))
    except ValueError:
        points = math.nan
    if not math.isfinite(points):
        raise InputError(f"{place}: the points are {shown(value)}. Give a number, such as 2 or -1.5.")
    return points


def distinct(placed: Iterable[tuple[str, Criterion]]) -> tuple[Criterion, ...]:
    """Each is logged under its label, so two with one name go by their texts."""
    found: dict[str, Criterion] = {}
    for place, criterion in placed:
        if not criterion.text:
            raise InputError(f"{place} has points but no text. Say what earns them.")
        earlier = found.get(criterion.text)
        # A data set may list one criterion twice, and its points then count twice.
        points = criterion.points + (earlier.points if earlier else 0)
        if earlier and earlier.points * criterion.points < 0:
            raise InputError(f"{place}: {shown(criterion.text)} both earns and loses points. Keep one.")
        found[criterion.text] = Criterion(criterion.text, points, criterion.name)
    if found and not any(one.points for one in found.values()):
        raise InputError(f"{place}: every criterion has 0 points. Give at least one a number other than 0.")
    names = [one.name for one in found.values()]
    return tuple(
        one if names.count(one.name) == 1 else Criterion(one.text, one.points) for one in found.values()
    )
