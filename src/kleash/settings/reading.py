"""Settings of the one reader that every command's data goes through.

Each group's docstring is its heading in `--help`.
"""

import codecs
from dataclasses import field
from typing import Annotated, Any

from pydantic import field_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Reading:
    """Data files."""

    columns: Annotated[dict[str, Any], Flag("ROLE=NAME")] = field(default_factory=dict)
    """Map roles to your own columns, such as prompt=topic chosen=good. A nested one is prompt=info.post."""
    encoding: str | None = None
    """The encoding of text files that are not Unicode, such as cp1251. By default it is detected."""
    skip_bad_rows: bool = False
    """Count and skip rows that cannot be read, instead of stopping at the first."""

    @field_validator("encoding")
    @classmethod
    def _is_known(cls, encoding: str | None) -> str | None:
        if encoding is None:
            return None
        try:
            "a".encode(encoding)
        except (LookupError, ValueError):
            raise ValueError("no text encoding has that name. Try cp1252, cp1251 or shift_jis") from None
        return codecs.lookup(encoding).name


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Comparisons(Reading):
    """Preference labels."""

    winners: Annotated[dict[Any, Any], Flag("LABEL=SIDE")] = field(default_factory=dict)
    """What the labels in a winner column mean, such as 0=A 1=B. Each label maps to A, B, tie or skip."""

    @field_validator("winners")
    @classmethod
    def _names_sides(cls, winners: dict[Any, Any]) -> dict[str, str]:
        if any(str(side).lower() not in ("a", "b", "tie", "skip") for side in winners.values()):
            raise ValueError("each label must mean A, B, tie or skip, as in 0=A 1=B")
        return {str(label): str(side).lower() for label, side in winners.items()}
