"""Whether two opinions of a pair agree. An opinion is the chance that the first reply wins."""

from collections.abc import Iterable
from statistics import fmean


def same_side(couples: Iterable[tuple[float, float]]) -> float | None:
    """Of the couples in which both took a side, the share that took the same. Chance is a half."""
    decided = [(one > 0.5) == (other > 0.5) for one, other in couples if 0.5 not in (one, other)]
    return fmean(decided) if decided else None
