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


def check_depth(value: Any, depth: int = 1) -> None:
    if depth > MAX_DEPTH:
        raise too_deep()
    for item in value.values() if isinstance(value, dict) else value:
        if isinstance(item, (dict, list, tuple)):
            check_depth(item, depth + 1)
