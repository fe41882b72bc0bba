"""How large data may be, and what a row that cannot be read raises."""

from typing import Any

MAX_ROW_CHARACTERS = 64_000_000
MAX_DEPTH = 100
MAX_COLUMNS = 20_000
MAX_LISTED_REPLIES = 256
MAX_UNPACKED_BYTES = 4_000_000_000

# The layout is recognised from this many rows, and a table's header is looked for in this many.
PREVIEW_ROWS = 1000
HEADER_ROWS = 50


class BadRow(Exception):
    """One row cannot be read. `reason` is what it is counted under, `detail` what is wrong with this one."""

    def __init__(self, reason: str, detail: str, text: str = "") -> None:
        super().__init__(detail)
        self.reason, self.detail, self.text = reason, detail, text


def too_deep() -> BadRow:
    return BadRow("nested too deeply", f"it is nested more than {MAX_DEPTH} levels deep")


def too_wide() -> BadRow:
    return BadRow("too many cells", f"it has more than {MAX_COLUMNS:,} cells")


def too_many_replies(count: int) -> BadRow:
    return BadRow("too many replies", f"it lists {count:,} replies; the most is {MAX_LISTED_REPLIES}")


def check_size(value: Any) -> None:
    """The limits on nesting and on characters, for an object or a list from any format."""
    if _count_characters(value, 1) > MAX_ROW_CHARACTERS:
        raise BadRow("too long", f"one row may hold at most {MAX_ROW_CHARACTERS:,} characters")


def _count_characters(value: Any, depth: int) -> int:
    if depth > MAX_DEPTH:
        raise too_deep()
    total = 0
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, str):
            total += len(item)
        elif isinstance(item, (dict, list, tuple)):
            total += _count_characters(item, depth + 1)
    return total
