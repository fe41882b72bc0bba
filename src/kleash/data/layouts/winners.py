"""What a label says, as the probability that the first of two replies wins."""

import re
from collections.abc import Iterable, Mapping
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Cells, as_number, decoded, is_blank, shown
from kleash.data.limits import BadRow
from kleash.errors import InputError

_SIDES = {"a": 1.0, "b": 0.0, "tie": 0.5, "skip": None}
WORDS: dict[str, float | None] = {
    **dict.fromkeys(["a", "left", "first"], 1.0),
    **dict.fromkeys(["b", "right", "second"], 0.0),
    **dict.fromkeys(["tie", "tied", "draw", "equal", "same", "both", "neither", "=", "bothgood"], 0.5),
    **dict.fromkeys(
        ["bothbad", "tiebothbad", "tiebothgood", "equallygood", "equallybad", "nopreference"], 0.5
    ),
    **dict.fromkeys(["skip", "skipped", "unsure", "unknown", "none", "null", "na", "nan", "?", "-"], None),
}
_PHRASE = re.compile(
    r"(?:model|reply|response|output|answer|option|completion|text|assistant)?"
    r"(a|b|1|2|left|right|first|second)(?:is)?(?:better|wins|won|preferred)?"
)
_COMPARED = {"a>b": 1.0, "a>>b": 1.0, "b<a": 1.0, "b>a": 0.0, "b>>a": 0.0, "a<b": 0.0, "a=b": 0.5}


def selection(value: Any) -> Any:
    """The label inside what Label Studio's flat exports hold: `[{"selected": "left"}]`."""
    found = decoded(value)
    if isinstance(found, list) and len(found) == 1:
        found = value = found[0]
    return found["selected"] if isinstance(found, Mapping) and "selected" in found else value


def _key(label: Any) -> float | str:
    """One key for all spellings of a label. True and false are 1 and 0."""
    number = as_number({"true": 1, "false": 0}.get(plain(label), label) if isinstance(label, str) else label)
    return " ".join(str(label).casefold().split()) if number is None else number


class Winners:
    """Reads one file's winner column. A number is accepted only where it can mean just one thing."""

    def __init__(
        self, roles: Mapping[str, str], preview: Iterable[Cells], given: Mapping[Any, Any], source: str
    ) -> None:
        self._column = roles["winner"]
        self._sides = plain(roles["reply_a"]), plain(roles["reply_b"])
        self._given = {_key(label): _SIDES[side] for label, side in given.items()}
        self._numbers = {key: side for key, side in self._given.items() if isinstance(key, float)}
        if not self._numbers:
            labels = [selection(cells.get("winner")) for cells in preview]
            seen = {key for label in labels if isinstance(key := _key(label), float)}
            self._numbers = self._convention(seen)
            if seen and not self._numbers:
                raise self._ambiguous(source, seen)
        self._assumed = not any(isinstance(key, float) for key in self._given)

    def _convention(self, seen: set[float]) -> dict[float, float | None]:
        ends = self._sides[0][-1], self._sides[1][-1]
        if self._sides == ("humanrefa", "humanrefb"):  # Stanford Human Preferences
            return {1.0: 1.0, 0.0: 0.0}
        is_alpaca_eval = self._sides == ("output1", "output2") and plain(self._column) == "preference"
        if is_alpaca_eval and (0 not in seen or max(seen) > 1):
            return {1.0: 1.0, 2.0: 0.0, 0.0: 0.5}
        if ends == ("0", "1"):
            return {0.0: 1.0, 1.0: 0.0} if seen <= {0, 1} else {}
        # One number above 2 is a slip in its row. Several are a scale, on which 2 need not mean B.
        if any(number < 1 for number in seen) or sum(number > 2 for number in seen) > 1:
            return {}
        return {1.0: 1.0, 2.0: 0.0} if ends == ("1", "2") or 2 in seen or not seen else {}

    def _ambiguous(self, where: str, seen: set[float]) -> InputError:
        numbers = ", ".join(f"{number:g}" for number in sorted(seen)[:8])
        if all(0 <= number <= 1 for number in seen):
            cure = (
                "--winners 0=A 1=B if it is the winner's position, or --winners 1=A 0=B if 1 means that A won"
            )
        elif min(seen) < 0:
            cure = "--winners and the side that each number means, such as --winners -2=A -1=A 0=tie 1=B 2=B"
        else:
            cure = "--winners and the side that each number means, such as --winners 1=A 2=B 0=tie"
        return InputError(
            f'{where}: "{self._column}" holds {numbers}, which is ambiguous: a number may name a position '
            f"or a win. Pass {cure}."
        )

    def __call__(self, cells: Cells) -> float | None:
        label = selection(cells.get("winner"))
        if is_blank(label) or (isinstance(label, list) and not label):
            return None
        key = _key(label)
        if key in self._given:
            return self._given[key]
        if isinstance(key, float):
            return self._number(key, cells)
        if isinstance(label, str):
            return self._word(label, cells)
        raise self._unknown(label)

    def _number(self, number: float, cells: Cells) -> float | None:
        if number in self._numbers:
            return self._numbers[number]
        # Between the number for A and the number for B lies a soft label.
        ends = [[key for key, side in self._numbers.items() if side == end] for end in (1.0, 0.0)]
        if len(ends[0]) == len(ends[1]) == 1 and not number.is_integer():
            share = (number - ends[1][0]) / (ends[0][0] - ends[1][0])
            if 0 < share < 1:
                return round(share, 12)
        if self._assumed and number == 0:
            raise self._ambiguous(cells.place, {number, *self._numbers})
        raise self._unknown(f"{number:g}")

    def _word(self, label: str, cells: Cells) -> float | None:
        if (compared := "".join(label.lower().split()).strip("[]")) in _COMPARED:
            return _COMPARED[compared]
        word = plain(label)
        if word in self._sides:
            return 1.0 if word == self._sides[0] else 0.0
        if word in WORDS:
            return WORDS[word]
        if (phrase := _PHRASE.fullmatch(word)) and not (phrase[1] in "12" and self._sides[0].endswith("0")):
            return WORDS[{"1": "a", "2": "b"}.get(phrase[1], phrase[1])]
        # The label may be the winning model's name, or the winning reply itself.
        names = cells.column("model_a"), cells.column("model_b")
        for first, second in (names, (cells.get("reply_a"), cells.get("reply_b"))):
            wins = [isinstance(side, str) and side.strip() == label.strip() for side in (first, second)]
            if any(wins):
                return 0.5 if all(wins) else float(wins[0])
        raise self._unknown(label)

    def _unknown(self, label: Any) -> BadRow:
        return BadRow(
            "unknown winner",
            f'"{self._column}" is {shown(label)}; expected A, B or tie (--winners LABEL=A adds a label)',
        )


def probability_column(cells: Cells) -> float | None:
    probability = cells.number("probability")
    if probability is not None and not 0 <= probability <= 1:
        raise BadRow("bad probability", f'"{cells.name("probability")}" is {probability:g}; expected 0 to 1')
    return probability


def one_hot(cells: Cells) -> float | None:
    """Chatbot Arena's three columns, which may also hold shares of the vote."""
    values = [cells.get(role) for role in ("wins_a", "wins_b", "ties")]
    a, b, tie = shares = [0.0 if value is None else _key(value) for value in values]
    if not (isinstance(a, float) and isinstance(b, float) and isinstance(tie, float)) or min(a, b, tie) < 0:
        raise BadRow("unknown winner", f"the winner columns hold {shown(values)}; expected 0 or 1 in each")
    if not any(shares):
        return None if cells.has("ties") or values[0] is None else 0.5
    if abs(a + b + tie - 1) > 0.02:
        raise BadRow(
            "unknown winner", f"the winner columns hold {shown(values)}; expected them to add up to 1"
        )
    return round((a + tie / 2) / (a + b + tie), 12)


def higher_score(cells: Cells) -> float | None:
    a, b = cells.number("score_a"), cells.number("score_b")
    return None if a is None or b is None else 0.5 if a == b else float(a > b)
