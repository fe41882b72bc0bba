"""What follows a source's name: `book.xlsx#Sheet 2`, `owner/name@v2#config#test`, `answers.jsonl#model=m`."""

import os
from dataclasses import dataclass
from pathlib import Path

from kleash.errors import InputError


@dataclass(frozen=True)
class Location:
    path: Path
    parts: tuple[str, ...]
    """What follows each "#"."""

    @property
    def suffix(self) -> str:
        return "".join(f"#{part}" for part in self.parts)


def parse_location(given: str | os.PathLike[str]) -> Location:
    """A file's own name may hold a "#", so the longest start that exists is the path."""
    text = os.fspath(given)
    if not text.strip() or "\0" in text:
        raise InputError(f"{text!r} is not the name of a data file. Give a path.")
    pieces = text.split("#")
    starts = {end: os.path.expanduser("#".join(pieces[:end])) for end in range(len(pieces), 0, -1)}  # noqa: PTH111
    end = next(
        (end for end, start in starts.items() if os.path.lexists(start)), 1 if pieces[0] else len(pieces)
    )
    return Location(Path(starts[end]), tuple(filter(None, pieces[end:])))
