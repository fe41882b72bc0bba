"""Active learning: of several replies to one prompt, pick the two whose label would teach a reward most."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special

from kleash.data.labels import RANDOM
from kleash.data.records import Reply
from kleash.diagnosis.statistics import Values
from kleash.scoring.ensemble import Scale


@dataclass(frozen=True)
class Candidates:
    replies: Sequence[Reply]
    baselines_from: int | None = None
    """Where the other model's replies begin. A pair then has one of each."""
    scores: Values | None = None
    member_deviations: Values | None = None
    """[members, replies]: how far each member of an ensemble is from their mean."""
    distances: Values | None = None
    """log policy - log reference."""

    def pairings(self) -> list[tuple[int, int]]:
        """In the order of sampling, so the first owes nothing to the reward."""
        count, split = len(self.replies), self.baselines_from
        return [(a, b) for a in range(split or count) for b in range(split or a + 1, count)]


def _gaps(values: Values) -> Values:
    return values[..., :, None] - values[..., None, :]


def _standardized(values: Values) -> Values:
    return Scale.standard(values[None]).apply(values[None])[0]


def _entropy(chance: Values) -> Values:
    return special.entr(chance) + special.entr(1 - chance)


def _disagreement(scores: Values, candidates: Candidates) -> Values:
    """The mutual information between the label and the ensemble member (BALD). Per-prompt offsets cancel."""
    assert candidates.member_deviations is not None
    wins = special.expit(_gaps(scores + candidates.member_deviations))
    return _entropy(wins.mean(0)) - _entropy(wins).mean(0)


def _near_tie(scores: Values, candidates: Candidates) -> Values:
    return -np.abs(_gaps(scores))


def _high_score(scores: Values, candidates: Candidates) -> Values:
    """Prefer two high scores, one far from the reference and one near it: the far one may be a hack."""
    standardized = _standardized(scores)
    apart = 0.0 if candidates.distances is None else np.abs(_gaps(_standardized(candidates.distances)))
    return standardized[:, None] + standardized + apart


_CRITERIA: dict[str, Callable[[Values, Candidates], Values]] = {
    "disagreement": _disagreement,
    "high-score": _high_score,
    "near-tie": _near_tie,
}


def choose(
    candidates: Candidates, pairings: Sequence[tuple[int, int]], turn: int | None
) -> tuple[tuple[int, int], str]:
    """Pick a pairing, and name the criterion. Criteria rotate with `turn`; None asks for a random pair."""
    if turn is None or candidates.scores is None:
        return pairings[0], RANDOM
    reasons = [
        name for name in _CRITERIA if name != "disagreement" or candidates.member_deviations is not None
    ]
    reason = reasons[turn % len(reasons)]
    priority = _CRITERIA[reason](candidates.scores, candidates)
    # Where the reward abstains it has everything to learn.
    return max(pairings, key=lambda pairing: np.nan_to_num(priority[pairing], nan=np.inf)), reason
