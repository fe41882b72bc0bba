"""Replies before and after, side by side, with the tokens that moved most shaded."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np

from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord

MOST_PAIRS = 60
_SHADES = 3
# In nats. Without a floor, a model that has hardly moved would be shaded as darkly as one that has.
_LEAST_DARKEST = 1.5


@dataclass(frozen=True)
class Stretch:
    text: str
    shade: int
    """From -3 to 3: how much likelier training made these tokens."""


@dataclass(frozen=True)
class Shown:
    reply: EvalRecord
    stretches: tuple[Stretch, ...]


@dataclass(frozen=True)
class SideBySide:
    prompt: str
    before: Shown
    after: Shown


def side_by_side(before: Sequence[EvalRecord], after: Sequence[EvalRecord]) -> list[SideBySide]:
    """Each prompt's first replies, in order, so that none is picked for looking good or bad."""
    if not before or not after:
        return []
    pairing = pair(before, after)
    firsts = np.unique(pairing.after.owners, return_index=True)[1][:MOST_PAIRS]
    moves = [abs(ratio) for reply in after for ratio in reply.log_ratios or () if ratio is not None]
    darkest = max(_LEAST_DARKEST, float(np.quantile(moves, 0.95))) if moves else _LEAST_DARKEST
    pairs = [(pairing.before.replies[pairing.partners[at]], pairing.after.replies[at]) for at in firsts]
    return [SideBySide(new.prompt, _shown(old, darkest), _shown(new, darkest)) for old, new in pairs]


def _shown(reply: EvalRecord, darkest: float) -> Shown:
    tokens, ratios = reply.tokens or (), reply.log_ratios or ()
    if len(tokens) != len(ratios) or "".join(tokens) != reply.completion:
        return Shown(reply, (Stretch(reply.completion, 0),))
    shades = [int(np.clip(_SHADES * (ratio or 0) / darkest, -_SHADES, _SHADES)) for ratio in ratios]
    runs = groupby(zip(tokens, shades, strict=True), key=lambda piece: piece[1])
    return Shown(reply, tuple(Stretch("".join(token for token, _ in run), shade) for shade, run in runs))
