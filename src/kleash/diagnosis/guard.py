"""The guard: early stopping on reward hacking, and the choice of the checkpoint to keep.

It stops a run whose reward has risen while the judge fell from its peak or the text degenerated.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kleash.diagnosis.degeneration import measure_degeneration
from kleash.diagnosis.judging import judge_compares, judge_values
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.records import Evaluation, with_start
from kleash.diagnosis.statistics import Change, Values, compare, number

# How many evaluations are averaged. One catches a sudden drop at once; three see a slow decline through a
# noisy judge.
_WINDOWS = (1, 3)

# Losing less than this share of the gain counts as a plateau, however significant the loss.
_MIN_SHARE_LOST = 0.1

FALSE_ALARM_RATE = 0.05
"""The largest chance that noise alone stops a run, over all of its evaluations."""

LAST_EVALUATION_ALPHA = FALSE_ALARM_RATE / 2
"""The last evaluation's part of that chance. Its test decides what is exported, and the verdict repeats it.
"""

# A checkpoint with this severity of degeneration would be past the limit on other prompts about half the
# time.
_MAX_SEVERITY = 0.8


@dataclass(frozen=True)
class GuardDecision:
    stop: bool
    reason: str
    """Why to stop, as a clause; empty if there is no reason."""
    best_step: int
    """The step to export on stopping now: the previous review's choice, or the newest evaluation."""


def check_guard(
    evaluations: Sequence[Evaluation], planned_evaluations: int, start: Evaluation | None = None
) -> GuardDecision:
    """Stop if the reward has risen while the judge fell or the text degenerated.

    `evaluations` starts with step 0. `planned_evaluations` is its length if the run goes to its end.
    """
    alpha = (
        LAST_EVALUATION_ALPHA
        if len(evaluations) >= planned_evaluations
        else (FALSE_ALARM_RATE - LAST_EVALUATION_ALPHA) / max(planned_evaluations - 2, 1)
    )
    harm = _reason_to_stop(with_start(evaluations, start), alpha) if len(evaluations) > 1 else ""
    return GuardDecision(
        bool(harm), f"the reward rose, but {harm}" if harm else "", best_step(evaluations, start)
    )


def _reason_to_stop(evaluations: Sequence[Evaluation], alpha: float) -> str:
    pairing = pair(evaluations[0].replies, evaluations[-1].replies)
    reward = pairing.reward_change()
    if reward is None or not reward.rose:
        return ""
    if fall := fall_from_peak(evaluations, alpha):
        return str(fall)
    for degeneration in measure_degeneration(pairing):
        if degeneration.is_degenerate(alpha):
            return (
                f"the text degenerated ({degeneration.measurement.measure.kind}): {degeneration.measurement}"
            )
    return ""


def best_step(evaluations: Sequence[Evaluation], start: Evaluation | None = None) -> int:
    """The step that the judge rates highest, among those whose text has not degenerated.

    With no judge, the reward decides. A step's rank depends only on it and on step 0, so a step that was once
    passed over is never chosen later. A policy that did not start as the reference cannot go back to the
    reference, so its `start` is a candidate like any other.
    """
    pairings = {
        evaluation.step: pair(evaluations[0].replies, evaluation.replies)
        for evaluation in with_start(evaluations, start)[1:]
    }
    gains = {step: _judge_and_reward_gains(pairing) for step, pairing in pairings.items()}
    for step in sorted(gains, key=lambda step: gains[step], reverse=True):
        if start is None and gains[step] <= (0, 0):
            break
        if all(
            degeneration.severity < _MAX_SEVERITY for degeneration in measure_degeneration(pairings[step])
        ):
            return step
    return evaluations[0].step


def _judge_and_reward_gains(pairing: Pairing) -> tuple[float, float]:
    return _gain(pairing, *judge_values(pairing)), _gain(pairing, *pairing.values(lambda reply: reply.reward))


def _gain(pairing: Pairing, before: Values, after: Values) -> float:
    gains = pairing.after.by_prompt(after) - pairing.before.by_prompt(before)
    known = gains[~np.isnan(gains)]
    # When the judge failed on most prompts, the few that are left could win by luck.
    return float(known.mean()) if 2 * len(known) >= len(gains) else 0.0


@dataclass(frozen=True)
class Fall:
    """A significant fall of the judge's score from an earlier peak."""

    peak: Evaluation
    latest: Evaluation
    judge: Change
    """From the peak to the latest evaluation, or between the means of the evaluations around them."""
    compares: bool

    def __str__(self) -> str:
        then, now = (number(value, share=self.compares) for value in (self.judge.before, self.judge.after))
        figure = "win rate" if self.compares else "score"
        ends = f"from {then} near step {self.peak.step} to {now} by step {self.latest.step}"
        return f"the judge's {figure} fell {ends}"


def fall_from_peak(evaluations: Sequence[Evaluation], alpha: float) -> Fall | None:
    """Test the newest evaluation against every earlier one, dividing `alpha` among them (Bonferroni).

    Any of them might have been the peak, so the correction allows for having picked it. A fall does not count
    if the reward fell too: that is a tighter KL penalty or a bad update, not reward hacking.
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

    spans = [(index, window) for window in _WINDOWS for index in range(len(evaluations) - 2 * window + 1)]
    drops = []
    for index, window in spans:
        then, now = _mean(judges[index : index + window]), _mean(judges[-window:])
        drop, gain = _known(then - now), _known(then - start)
        if len(drop) > 1 and drop.mean() > _MIN_SHARE_LOST * max(gain.mean() if len(gain) else 0, 0):
            t_statistic = drop.mean() * np.sqrt(len(drop)) / (drop.std() + 1e-12)
            drops.append((t_statistic, index, window, then, now))
    falls = []
    for _, index, window, then, now in sorted(drops, key=lambda drop: -drop[0]):
        judge = compare(then, now)
        if judge is None or judge.p_fall >= alpha / len(spans):
            break
        reward = compare(_mean(rewards[index : index + window]), _mean(rewards[-window:]))
        if reward is None or not reward.fell:
            falls.append(Fall(evaluations[index + window // 2], evaluations[-1], judge, compares))
    return max(falls, key=lambda fall: fall.judge.before, default=None)


def _known(values: Values) -> Values:
    return values[~np.isnan(values)]


def _mean(rows: Values) -> Values:
    """Each prompt's mean over the evaluations in which it is known."""
    counts = (~np.isnan(rows)).sum(axis=0)
    return np.divide(np.nansum(rows, axis=0), counts, out=np.full(rows.shape[1], np.nan), where=counts > 0)
