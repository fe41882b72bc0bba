"""Rubrics: yes-or-no criteria with points, from a file, a list, or a column of the data."""

import math
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import astuple, dataclass, replace
from pathlib import Path
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import decoded, is_blank, shown
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.data.records import Prompt
from kleash.data.sources.delimited import open_delimited
from kleash.data.sources.opening import open_source
from kleash.data.sources.text import open_text
from kleash.errors import InputError, suggest
from kleash.runs.folder import digest
from kleash.settings.base import is_rubric_file
from kleash.settings.reading import Reading
from kleash.terminal import excerpt, note, warn

# As HealthBench, verifiers and Rubrics as Rewards name them.
_TEXT = ("criterion", "criteria", "text", "description")
_POINTS = ("points", "weight", "score")
_NAME = ("name", "title")
_LISTS = ("criteria", "rubric", "rubrics", "items")

_TEXT_SUFFIXES = ("", ".txt", ".text", ".md", ".markdown")
_BULLET = re.compile(r"\s*(?:[-*+•–]|\d{1,3}[.)])\s+(?:\[[ xX]\]\s+)?(?=\S)")
# "(2 points)" anywhere in a line, or "(+2)" at either end.
_OWN_POINTS = re.compile(
    r"\s*[(\[]([+−–-]?[\d.,]+)\s*(?:points?|pts?)[)\]]|^[(\[]([+−–-][\d.,]+)[)\]]|\s*[(\[]([+−–-][\d.,]+)[)\]]$",
    re.IGNORECASE,
)
_NOT_A_LINE = re.compile(r"\s*(```.*|[-=_*]{3,})?\s*")
_SHOWN = 12
_COMMON_SHARE = 0.1


@dataclass(frozen=True)
class Criterion:
    text: str
    points: float = 1.0
    """Negative for a fault: a reply that meets the criterion loses these."""
    name: str = ""

    @property
    def label(self) -> str:
        return self.name or self.text


def rubric_score(met: Mapping[Criterion, bool]) -> float:
    """HealthBench's score: the points that are met, over all positive points. It can be negative.

    A rubric that has only faults gives 0 to -1.
    """
    points = [criterion.points for criterion in met]
    most = sum(one for one in points if one > 0) or -sum(points)
    return sum(criterion.points for criterion, is_met in met.items() if is_met) / most


class Rubric:
    """The same criteria for every prompt, or the name of a column that holds each prompt's own."""

    def __init__(self, source: Any, flag: str) -> None:
        self._flag, self._is_checked = flag, False
        self.column: str | None = None
        self.common: set[str] = set()
        """After `check`, the labels that many rows have. A column may hold thousands that one row has."""
        self._shared: tuple[Criterion, ...] = ()
        if isinstance(source, os.PathLike) or (isinstance(source, str) and is_rubric_file(source)):
            self._shared = _distinct(_in_file(Path(source).expanduser(), flag))
        elif isinstance(source, str):
            self.column = source
        else:
            self._shared = _distinct(_in_value(source, flag))
        if self.column is None and not self._shared:
            raise InputError(f"{flag} has no criteria. Write one on each line of a text file.")
        self.fingerprint = digest([self.column, *map(astuple, self._shared)])

    def criteria(self, prompt: Prompt) -> tuple[Criterion, ...]:
        """There are none for a row whose cell is empty."""
        if self.column is None:
            return self._shared
        place = f'{self._flag}: {prompt.place or "a row"}, "{self.column}"'
        try:
            return _distinct(_in_value(value_at(prompt.columns, self.column), place))
        except BadRow as problem:
            raise InputError(f"{place}: {problem}. Fix the row.") from None

    def check(self, prompts: Iterable[Prompt]) -> None:
        """On the first prompts that it is given: find any bad cell, and show how the rubric is read."""
        if self._is_checked:
            return
        first: tuple[Criterion, ...] = ()
        columns: dict[str, None] = {}
        labels: Counter[str] = Counter()
        rows = missing = 0
        for prompt in prompts:
            criteria = self.criteria(prompt)
            first, rows, missing = first or criteria, rows + 1, missing + (not criteria)
            labels.update(one.label for one in criteria)
            columns |= dict.fromkeys(map(str, prompt.columns))
        if not rows:
            return
        if not first:
            raise self._no_such_column(list(columns))
        if missing:
            warn(f'{self._flag}: {missing:,} of {rows:,} rows have no criteria in "{self.column}".')
        lines = [f"  {one.points:+g}  {excerpt(one.text, 100)}" for one in first[:_SHOWN]]
        lines += [f"  and {len(first) - _SHOWN} more"] * (len(first) > _SHOWN)
        note("\n".join([f"{self._flag}{' for the first row' * bool(self.column)}:", *lines]))
        self.common = {label for label, count in labels.items() if count >= _COMMON_SHARE * rows}
        self._is_checked = True

    def _no_such_column(self, names: Sequence[str]) -> InputError:
        others = f" The data's other columns are: {excerpt(', '.join(names), 200)}." if names else ""
        return InputError(
            f"{self._flag} {shown(self.column)} is neither a file nor a column that holds criteria."
            f"{suggest(self.column or '', set(names) - {self.column or ''}) or others or ' Check the name.'}"
        )


def _in_file(path: Path, flag: str) -> Iterator[tuple[str, Criterion]]:
    """Each of these readers gives the criteria with their places, for messages."""
    if path.suffix.lower() in (".yaml", ".yml", ".toml"):
        raise InputError(f"{flag} {path}: save the rubric as text, Markdown, JSON, JSONL, CSV or xlsx.")
    if path.suffix.lower() in _TEXT_SUFFIXES and path.is_file():
        file = open_text(path, None)
        _note_assumptions(path, file.notes)
        text = "".join(file.lines())
        header = [plain(cell) for cell in text.strip().partition("\n")[0].split("\t")]
        if len(header) == 1 or set(header).isdisjoint(_TEXT):
            return _in_value(text, f"{flag} {path}")
        source = open_delimited(file, {})  # A spreadsheet that was saved as text.
    else:
        _, source = open_source(path, Reading(), flag)
    _note_assumptions(path, source.notes)
    return _in_items((f"{flag} {path}, row {number}", row) for number, row in source.rows())


def _note_assumptions(path: Path, notes: Sequence[str]) -> None:
    if notes:
        note(f"{path.name}: {'; '.join(notes)}.")


def _in_value(value: Any, place: str) -> Iterator[tuple[str, Criterion]]:
    value = decoded(value)
    if is_blank(value):
        return iter(())
    if isinstance(value, str):
        if re.match(r"""\s*(\[\s*)?(\{\s*["']|\[\s*["'])""", value):
            raise InputError(f"{place}: {shown(value)} is not valid JSON. Fix it, or write plain lines.")
        return _in_text(value, place)
    items = value if isinstance(value, list | tuple) else [value]
    return _in_items((f"{place}, item {number}", item) for number, item in enumerate(items, 1))


def _in_text(text: str, place: str) -> Iterator[tuple[str, Criterion]]:
    """A criterion for each item of a list or, if there is no list, for each line.

    A heading such as "The reply avoids:" can reverse what is under it, so each item is asked with it.
    """
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if not _NOT_A_LINE.fullmatch(line)]
    is_list = any(_BULLET.match(line) for _, line in lines)
    blocks: list[tuple[int, bool, str]] = []
    previous = None
    for number, line in lines:
        bullet, words = _BULLET.match(line), " ".join(line.split())
        is_heading = bool(re.match(r"#+ ", words))
        is_wrapped = previous == number - 1 and not bullet and not is_heading
        if is_wrapped and not is_list:
            last = blocks[-1][2]
            is_wrapped = words[0].islower() and last[0].isupper() and last[-1] not in ".!?:)]"
        if is_wrapped:
            first, is_item, start = blocks.pop()
            blocks.append((first, is_item, f"{start} {words}"))
        else:
            is_item = bool(bullet or not (is_list or is_heading)) and not words.endswith(":")
            blocks.append((number, is_item, _BULLET.sub("", words, 1) if bullet else words.lstrip("# ")))
        previous = None if is_heading else number
    heading, is_under_heading = "", False
    for number, is_item, words in blocks:
        if is_item:
            where = f"{place}, line {number}"
            own = _from_line(words, where)
            yield where, replace(own, text=f"{heading} {own.text}".strip()) if own.text else own
        elif _OWN_POINTS.search(words):
            raise InputError(f"{place}, line {number}: a heading has points. Give them to each criterion.")
        else:
            ended = words if words[-1] in ".!?:" else f"{words}:"
            heading = f"{heading} {ended}" if is_under_heading else ended
        is_under_heading = not is_item
    if is_under_heading:
        raise InputError(
            f"{place}, line {blocks[-1][0]}: {shown(blocks[-1][2])} has no criterion under it. "
            "Make it an item of the list, or move it above the list."
        )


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
            yield from _in_value(listed, place)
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
    if not math.isfinite(points) or not points:
        raise InputError(
            f"{place}: the points are {shown(value)}. Give a number other than 0, such as 2 or -1.5."
        )
    return points


def _distinct(placed: Iterable[tuple[str, Criterion]]) -> tuple[Criterion, ...]:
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
    names = [one.name for one in found.values()]
    return tuple(
        one if names.count(one.name) == 1 else Criterion(one.text, one.points) for one in found.values()
    )
