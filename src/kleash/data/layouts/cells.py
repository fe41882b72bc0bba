"""One row's values by role, and reading them as text, numbers and lists."""

import ast
import json
import math
import re
import unicodedata
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeAlias

from kleash.data.columns import plain
from kleash.data.limits import BadRow, check_size
from kleash.data.records import Comparison, Prompt, Reply
from kleash.terminal import excerpt

RecordKind: TypeAlias = Literal["prompts", "replies", "pairs"]
# What a command reads a source for, where that changes how it is read. None takes all that it holds.
Wanted: TypeAlias = Literal["prompts", "replies"] | None
# A row whose columns are all at its top level.
Flat: TypeAlias = Mapping[Any, Any]
Record: TypeAlias = Prompt | Reply | Comparison

_SURROGATE = re.compile("[\ud800-\udfff]")
# Thousands are told from decimals only where both are marked, or by a mark that is never a decimal one.
_GROUPED_NUMBER = re.compile(
    r"-?\d{1,3}(?:([ '])\d{3}(?:\1\d{3})*(?:[.,]\d+)?|([.,])\d{3}(?:\2\d{3})*(?!\2)[.,]\d+)"
)
_LONGEST_PYTHON_LITERAL = 1_000_000


class Parsed(NamedTuple):
    records: tuple[Record, ...]
    skipped: str | None = None
    """Why the row is not for training."""
    cut: str | None = None
    """What was left out of a row that is."""


@dataclass(frozen=True)
class Layout:
    kind: RecordKind
    description: str
    roles: Mapping[str, str]
    """The column that has each role, as the file spells it."""
    parse: Callable[["Cells"], Parsed]


class Cells:
    """One row. `rest` is the columns that reward functions get: its reasoning, and all with no role."""

    __slots__ = ("_roles", "_values", "place", "rest", "row")

    def __init__(self, row: Mapping[Any, Any], roles: Mapping[str, str], place: str = "") -> None:
        self._roles, self.place, self.row = roles, place, row
        used = {plain(name) for role, name in roles.items() if role != "reasoning"}
        self._values = {plain(name): value for name, value in row.items()}
        self.rest = {str(name): value for name, value in row.items() if plain(name) not in used}

    def has(self, role: str) -> bool:
        return role in self._roles

    def name(self, role: str) -> str:
        return self._roles[role]

    def column(self, name: str) -> Any:
        return self._values.get(plain(name))

    def get(self, role: str) -> Any:
        """The value, or None if it is missing or blank."""
        value = self._values.get(plain(self._roles[role])) if role in self._roles else None
        return None if is_blank(value) else value

    def need(self, role: str) -> Any:
        try:
            return self._values[plain(self._roles[role])]
        except KeyError:
            raise BadRow("missing column", f'it has no "{self._roles[role]}"') from None

    def number(self, role: str) -> float | None:
        return optional_number(self.get(role), self.name(role)) if self.has(role) else None


def is_blank(value: Any) -> bool:
    """pandas writes an empty cell as NaN."""
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def shown(value: Any) -> str:
    return f'"{excerpt(value, 60)}"' if isinstance(value, str) else excerpt(repr(value), 60)


def as_text(value: Any, column: str) -> str:
    if isinstance(value, str):
        if value.isascii() or not _SURROGATE.search(value):
            return value
        # Half of an emoji, left where a text was cut: no tokenizer accepts it.
        return value.encode("utf-16", "surrogatepass").decode("utf-16", "replace")
    if is_blank(value):
        return ""
    if isinstance(value, int | float):
        return str(value)
    raise BadRow("not text", f'"{column}" is {shown(value)}; expected text or a list of messages')


def as_number(value: Any) -> float | None:
    if isinstance(value, str):
        value = unicodedata.normalize("NFKC", value).strip().replace("\u2212", "-")
        if grouped := _GROUPED_NUMBER.fullmatch(value):
            value = value.replace(grouped[1] or grouped[2], "")
        # A decimal comma, unless it could as well mark thousands.
        if "," in value and not re.fullmatch(r"-?[1-9]\d{0,2},\d{3}", value):
            value = value.replace(",", ".")
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return number if math.isfinite(number) else None


def as_boolean(value: Any) -> bool | None:
    """True or false, as JSON, a table or a number spells it. None for anything else."""
    if (number := as_number(value)) is not None:
        return number != 0
    return {"true": True, "false": False}.get(plain(value)) if isinstance(value, str) else None


def is_missing(value: Any) -> bool:
    """Blank, or what people and programs write where there is no number."""
    return is_blank(value) or (isinstance(value, str) and plain(value) in ("na", "nan", "none", "null", "-"))


def optional_number(value: Any, column: str) -> float | None:
    if is_missing(value):
        return None
    if (number := as_number(value)) is None:
        raise BadRow("not a number", f'"{column}" is {shown(value)}; expected a number such as 1250 or 0.5')
    return number


def decoded(value: Any) -> Any:
    """A list or object that a table could only hold as text, in JSON or as pandas writes it."""
    if not isinstance(value, str):
        return value.tolist() if hasattr(value, "tolist") else value
    if not value.lstrip().startswith(("[", "{")):
        return value
    try:
        found = json.loads(value, strict=False)
    except (ValueError, RecursionError):
        found = _python_literal(value)
    if not isinstance(found, list | dict):
        return value
    check_size(found)
    return found


def _python_literal(text: str) -> Any:
    if len(text) > _LONGEST_PYTHON_LITERAL:
        return None
    # NumPy puts a line end between items in place of a comma. One inside an item is always escaped.
    text = re.sub(r"""(?<=[}'"])\n (?=[{'"])""", ", ", text)
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.literal_eval(text.strip())
    except (ValueError, SyntaxError, TypeError, MemoryError, RecursionError):
        return None


def as_list(value: Any, column: str) -> list[Any]:
    if not isinstance(found := decoded(value), list | tuple):
        raise BadRow("not a list", f'"{column}" is {shown(value)}; expected a list')
    return list(found)
