"""What every kind of file is opened as."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

# A row's number as an editor or a spreadsheet shows it, and the row, or the BadRow that it is.
NumberedRows: TypeAlias = Iterator[tuple[int, Any]]


@dataclass(frozen=True)
class RowSource:
    format: str
    """For people to read: "CSV with semicolons"."""
    rows: Callable[[], NumberedRows]
    """Starts a pass over the rows."""
    notes: tuple[str, ...] = ()
    """What was assumed or passed over in order to read it."""
    path: Path | None = None
    """The file, if it is one."""
