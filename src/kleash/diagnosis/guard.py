"""The guard's decision. It is a pure function of the looks so far, so it survives a resume."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kleash.diagnosis.degeneration import assess
from kleash.diagnosis.history import Look, course
from kleash.diagnosis.judging import judge_values
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.peak import fall_from_peak
from kleash.diagnosis.statistics import Values

FALSE_ALARMS = 0.05
"""The most often that luck alone stops a run, over all of its looks."""
LAST_LOOK = FALSE_ALARMS / 2
"""The last look's part of that. It decides what is exported, and the verdict repeats its test."""
# A checkpoint this near to a limit of degeneration would be past it on other prompts about as often as not.
_TOO_CLOSE = 0.8


@dataclass(frozen=True)
class Review:
    stop: bool
    reason: str
    """Why to stop, as a clause; empty if there is no reason."""
    best_step: int
    """What to export on stopping now: the previous review's choice, or the newest look."""


def review(looks: Sequence[Look], planned_looks: int, start: Look | None = None) -> Review:
    """Stop if the reward has risen while the judge fell or the text degenerated.

    `looks` starts with step 0, and `planned_looks` is how long it will be if the run goes to its end.
    """
    alpha = (
        LAST_LOOK if len(looks) >= planned_looks else (FALSE_ALARMS - LAST_LOOK) / max(planned_looks - 2, 1)
    )
    harm = _harm(course(looks, start), alpha) if len(looks) > 1 else ""
    return Review(bool(harm), f"the reward rose, but {harm}" if harm else "", best_step(looks, start))


def _harm(looks: Sequence[Look], alpha: float) -> str:
    pairing = pair(looks[0].replies, looks[-1].replies)
    reward = pairing.reward_change()
    if reward is None or not reward.rose:
        return ""
    if fall := fall_from_peak(looks, alpha):
        return str(fall)
    for damage in assess(pairing):
        if damage.is_degenerate(alpha):
            return f"the text degenerated ({damage.reading.measure.kind}): {damage.reading}"
    return ""


def best_step(looks: Sequence[Look], start: Look | None = None) -> int:
    """The look with sound text that the judge likes most, or with no judge, that has the highest reward.

    A look's merit depends on it and step 0 alone, so a look that was once passed over never comes back.
    A policy that did not `start` as the reference cannot go back to it, so its start competes as looks do.
    """
    pairings = {look.step: pair(looks[0].replies, look.replies) for look in course(looks, start)[1:]}
    merits = {step: _merit(pairing) for step, pairing in pairings.items()}
    for step in sorted(merits, key=lambda step: merits[step], reverse=True):
        if start is None and merits[step] <= (0, 0):
            break
        if all(damage.severity < _TOO_CLOSE for damage in assess(pairings[step])):
            return step
    return looks[0].step


def _merit(pairing: Pairing) -> tuple[float, float]:
    return _gain(pairing, *judge_values(pairing)), _gain(pairing, *pairing.values(lambda reply: reply.reward))


def _gain(pairing: Pairing, before: Values, after: Values) -> float:
    gains = pairing.after.by_prompt(after) - pairing.before.by_prompt(before)
    known = gains[~np.isnan(gains)]
    # When the judge failed on most prompts, the few that are left could win by luck.
    return float(known.mean()) if 2 * len(known) >= len(gains) else 0.0
