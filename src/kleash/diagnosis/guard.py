"""Whether the judge has fallen from its peak while the reward held up."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kleash.diagnosis.degeneration import assess
from kleash.diagnosis.judging import judge_compares, judge_values
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.records import Evaluation, course
from kleash.diagnosis.statistics import Change, Values, compare, number

# Single looks catch a cliff at once. Means of three see a slow slide through a noisy judge.
_WIDTHS = (1, 3)

# Giving back less than this share of the gain is a plateau, however sure the measurement.
_LEAST_LOSS = 0.1

FALSE_ALARMS = 0.05
"""The most often that luck alone stops a run, over all of its looks."""

LAST_EVALUATION = FALSE_ALARMS / 2
"""The last look's part of that. It decides what is exported, and the verdict repeats its test."""

# A checkpoint this near to a limit of degeneration would be past it on other prompts about as often as not.
_TOO_CLOSE = 0.8


@dataclass(frozen=True)
class Fall:
    peak: Evaluation
    latest: Evaluation
    judge: Change
    """From the peak to the latest look, or between the means of the looks around them."""
    compares: bool

    def __str__(self) -> str:
        then, now = (number(value, share=self.compares) for value in (self.judge.before, self.judge.after))
        figure = "win rate" if self.compares else "score"
        ends = f"from {then} near step {self.peak.step} to {now} by step {self.latest.step}"
        return f"the judge's {figure} fell {ends}"


def fall_from_peak(evaluations: Sequence[Evaluation], alpha: float) -> Fall | None:
    """Test the newest look against every earlier one, sharing `alpha` among them (Bonferroni).

    Any of them might have been the peak, so this allows for its having been picked. A fall that the reward
    shared does not count: that is a leash tightening or an update going wrong, and the reward saw it.
    """
    if len(evaluations) < 2:
        return None
    pairings = [pair(evaluations[0].replies, evaluation.replies) for evaluation in evaluations[1:]]
    compares = any(map(judge_compares, pairings))
    first = pairings[0].before
    start = np.full(len(first.prompts), 0.5) if compares else first.by_prompt(judge_values(pairings[0])[0])
    judges = np.array([start, *(p.after.by_prompt(judge_values(p)[1]) for p in pairings)])
    sides = [first, *(pairing.after for pairing in pairings)]
    rewards = np.array([side.by_prompt(side.values(lambda reply: reply.reward)) for side in sides])

    spans = [(place, width) for width in _WIDTHS for place in range(len(evaluations) - 2 * width + 1)]
    drops = []
    for place, width in spans:
        then, now = _mean(judges[place : place + width]), _mean(judges[-width:])
        drop, gain = _known(then - now), _known(then - start)
        if len(drop) > 1 and drop.mean() > _LEAST_LOSS * max(gain.mean() if len(gain) else 0, 0):
            clarity = drop.mean() * np.sqrt(len(drop)) / (drop.std() + 1e-12)
            drops.append((clarity, place, width, then, now))
    falls = []
    for _, place, width, then, now in sorted(drops, key=lambda drop: -drop[0]):
        judge = compare(then, now)
        if judge is None or judge.p_fall >= alpha / len(spans):
            break
        reward = compare(_mean(rewards[place : place + width]), _mean(rewards[-width:]))
        if reward is None or not reward.fell:
            falls.append(Fall(evaluations[place + width // 2], evaluations[-1], judge, compares))
    return max(falls, key=lambda fall: fall.judge.before, default=None)


def _known(values: Values) -> Values:
    return values[~np.isnan(values)]


def _mean(rows: Values) -> Values:
    """Each prompt's mean over the looks in which it is known."""
    counts = (~np.isnan(rows)).sum(axis=0)
    return np.divide(np.nansum(rows, axis=0), counts, out=np.full(rows.shape[1], np.nan), where=counts > 0)


@dataclass(frozen=True)
class GuardDecision:
    stop: bool
    reason: str
    """Why to stop, as a clause; empty if there is no reason."""
    best_step: int
    """What to export on stopping now: the previous review's choice, or the newest look."""


def review(
    evaluations: Sequence[Evaluation], planned_evaluations: int, start: Evaluation | None = None
) -> GuardDecision:
    """Stop if the reward has risen while the judge fell or the text degenerated.

    `evaluations` starts with step 0, and `planned_evaluations` is how long it will be if the run goes to its end.
    """
    alpha = (
        LAST_EVALUATION
        if len(evaluations) >= planned_evaluations
        else (FALSE_ALARMS - LAST_EVALUATION) / max(planned_evaluations - 2, 1)
    )
    harm = _harm(course(evaluations, start), alpha) if len(evaluations) > 1 else ""
    return GuardDecision(
        bool(harm), f"the reward rose, but {harm}" if harm else "", best_step(evaluations, start)
    )


def _harm(evaluations: Sequence[Evaluation], alpha: float) -> str:
    pairing = pair(evaluations[0].replies, evaluations[-1].replies)
    reward = pairing.reward_change()
    if reward is None or not reward.rose:
        return ""
    if fall := fall_from_peak(evaluations, alpha):
        return str(fall)
    for damage in assess(pairing):
        if damage.is_degenerate(alpha):
            return f"the text degenerated ({damage.reading.measure.kind}): {damage.reading}"
    return ""


def best_step(evaluations: Sequence[Evaluation], start: Evaluation | None = None) -> int:
    """The look with sound text that the judge likes most, or with no judge, that has the highest reward.

    A look's merit depends on it and step 0 alone, so a look that was once passed over never comes back.
    A policy that did not `start` as the reference cannot go back to it, so its start competes as looks do.
    """
    pairings = {
        evaluation.step: pair(evaluations[0].replies, evaluation.replies)
        for evaluation in course(evaluations, start)[1:]
    }
    merits = {step: _merit(pairing) for step, pairing in pairings.items()}
    for step in sorted(merits, key=lambda step: merits[step], reverse=True):
        if start is None and merits[step] <= (0, 0):
            break
        if all(damage.severity < _TOO_CLOSE for damage in assess(pairings[step])):
            return step
    return evaluations[0].step


def _merit(pairing: Pairing) -> tuple[float, float]:
    return _gain(pairing, *judge_values(pairing)), _gain(pairing, *pairing.values(lambda reply: reply.reward))


def _gain(pairing: Pairing, before: Values, after: Values) -> float:
    gains = pairing.after.by_prompt(after) - pairing.before.by_prompt(before)
    known = gains[~np.isnan(gains)]
    # When the judge failed on most prompts, the few that are left could win by luck.
    return float(known.mean()) if 2 * len(known) >= len(gains) else 0.0
