"""What every form of judge has in common."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from kleash.data.records import Reply


@dataclass(frozen=True, slots=True)
class Judgement:
    score: float | None = None
    win: float | None = None
    """That the reply beats its rival: 1, 0 or between."""
    failed: bool = False


class Judge(Protocol):
    name: str
    identity: str

    def assess(self, replies: Sequence[Reply], rivals: Sequence[Reply] | None) -> list[Judgement]:
        """A judge either scores each reply, or compares it with its rival if there is one."""
