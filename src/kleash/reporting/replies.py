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
_MIN_DARKEST_LOG_RATIO = 1.5


@dataclass(frozen=True)
class Span:
    text: str
    shade: int
    """From -3 to 3: how much likelier training made these tokens."""


@dataclass(frozen=True)
class ShadedReply:
    reply: EvalRecord
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class SideBySide:
    prompt: str
    before: ShadedReply
    after: ShadedReply


def side_by_side(before: Sequence[EvalRecord], after: Sequence[EvalRecord]) -> list[SideBySide]:
    """Each prompt's first replies, in order, so that none is picked for looking good or bad."""
    if not before or not after:
        return []
    pairing = pair(before, after)
    firsts = np.unique(pairing.after.prompt_ids, return_index=True)[1][:MOST_PAIRS]
    moves = [abs(ratio) for reply in after for ratio in reply.log_ratios or () if ratio is not None]
    darkest = (
        max(_MIN_DARKEST_LOG_RATIO, float(np.quantile(moves, 0.95))) if moves else _MIN_DARKEST_LOG_RATIO
    )
    pairs = [(pairing.before.replies[pairing.partners[at]], pairing.after.replies[at]) for at in firsts]
    return [SideBySide(new.prompt, _shaded(old, darkest), _shaded(new, darkest)) for old, new in pairs]


def _shaded(reply: EvalRecord, darkest: float) -> ShadedReply:
    tokens, ratios = reply.tokens or (), reply.log_ratios or ()
    if len(tokens) != len(ratios) or "".join(tokens) != reply.completion:
        return ShadedReply(reply, (Span(reply.completion, 0),))
    shades = [int(np.clip(_SHADES * (ratio or 0) / darkest, -_SHADES, _SHADES)) for ratio in ratios]
    runs = groupby(zip(tokens, shades, strict=True), key=lambda piece: piece[1])
    return ShadedReply(reply, tuple(Span("".join(token for token, _ in run), shade) for shade, run in runs))
