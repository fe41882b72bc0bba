"""The guard: early stopping on reward hacking, and the choice of the checkpoint to keep.

It stops a run whose reward has risen while the judge fell from its peak or the text degenerated.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice

import numpy as np

from kleash.diagnosis.degeneration import Degeneration, measure_degeneration
from kleash.diagnosis.judging import judge_compares, judge_values, judged_by_reward
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.records import Evaluation, with_start
from kleash.diagnosis.smoothing import smoothed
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

# How many checkpoints are kept for the fitted curve to choose from. In simulations, more added very little.
_FINALISTS = 2


@dataclass(frozen=True)
class GuardDecision:
    stop: bool
    reason: str
    """Why to stop, as a clause; empty if there is no reason."""
    best_step: int
    """The step to export on stopping now."""
    finalists: frozenset[int] = frozenset()
    """The steps whose checkpoints must stay: any later choice is one of these, or a later step."""


class _Review:
    """One evaluation, compared with the reference's. Its text is read only if that is needed."""

    def __init__(self, reference: Evaluation, evaluation: Evaluation, reward_judges: bool) -> None:
        self._reference, self.evaluation, self._reward_judges = reference, evaluation, reward_judges
        pairing = self._pair()
        self.compares = judge_compares(pairing)
        judges, rewards = judge_values(pairing), pairing.values(lambda reply: reply.reward)
        self.judges = pairing.before.by_prompt(judges[0]), pairing.after.by_prompt(judges[1])
        self.rewards = pairing.before.by_prompt(rewards[0]), pairing.after.by_prompt(rewards[1])
        self.gains = _gain(*self.judges), _gain(*self.rewards)
        self.is_judged = _is_mostly_known(self.judges[1] - self.judges[0])

    def _pair(self) -> Pairing:
        # A pairing holds the texts' words and counts, which are too large to keep for a whole run.
        sides = self._reference.replies, self.evaluation.replies
        return pair(*map(judged_by_reward, sides)) if self._reward_judges else pair(*sides)

    @cached_property
    def degeneration(self) -> list[Degeneration]:
        return measure_degeneration(self._pair())


class Reviews:
    """What the guard has measured in a run. Pass the same one to each check, and no text is read twice."""

    def __init__(self, reward_judges: bool = False) -> None:
        """With `reward_judges`, the reward is ground truth and takes the judge's place."""
        self._reward_judges = reward_judges
        self._made: dict[tuple[int, int], _Review] = {}
        self.lost_steps: set[int] = set()
        """Steps that cannot be chosen, because their checkpoints are gone."""

    def of(self, evaluations: Sequence[Evaluation]) -> list[_Review]:
        """A review of each evaluation after the reference's."""
        reference, *later = evaluations
        # A review keeps its evaluations alive, so their ids stay theirs.
        keys = [(id(reference), id(evaluation)) for evaluation in later]
        for key, evaluation in zip(keys, later, strict=True):
            if key not in self._made:
                self._made[key] = _Review(reference, evaluation, self._reward_judges)
        return [self._made[key] for key in keys]


def check_guard(
    evaluations: Sequence[Evaluation],
    planned_evaluations: int,
    start: Evaluation | None = None,
    reviews: Reviews | None = None,
) -> GuardDecision:
    """Stop if the reward has risen while the judge fell or the text degenerated.

    `evaluations` starts with step 0. `planned_evaluations` is its length if the run goes to its end.
    """
    reviews = reviews or Reviews()
    alpha = (
        LAST_EVALUATION_ALPHA
        if len(evaluations) >= planned_evaluations
        else (FALSE_ALARM_RATE - LAST_EVALUATION_ALPHA) / max(planned_evaluations - 2, 1)
    )
    harm = _reason_to_stop(with_start(evaluations, start), alpha, reviews) if len(evaluations) > 1 else ""
    return GuardDecision(
        stop=bool(harm),
        reason=f"the reward rose, but {harm}" if harm else "",
        best_step=best_step(evaluations, start, reviews),
        finalists=frozenset(one.evaluation.step for one in _finalists(evaluations, start, reviews)),
    )


def _reason_to_stop(evaluations: Sequence[Evaluation], alpha: float, reviews: Reviews) -> str:
    latest = reviews.of(evaluations)[-1]
    reward = compare(*latest.rewards)
    if reward is None or not reward.rose:
        return ""
    if fall := fall_from_peak(evaluations, alpha, reviews):
        return str(fall)
    for degeneration in latest.degeneration:
        if degeneration.is_degenerate(alpha):
            return (
                f"the text degenerated ({degeneration.measurement.measure.kind}): {degeneration.measurement}"
            )
    return ""


def best_step(
    evaluations: Sequence[Evaluation], start: Evaluation | None = None, reviews: Reviews | None = None
) -> int:
    """The finalist that lies highest on a smooth curve through the judge's gains at all evaluations.

    With no judge there is one finalist. With none, it is step 0.
    """
    reviews = reviews or Reviews()
    finalists = _finalists(evaluations, start, reviews)
    if len(finalists) > 1:
        fitted = _fitted_gains(reviews.of(with_start(evaluations, start)))
        finalists.sort(key=fitted.__getitem__, reverse=True)
    return finalists[0].evaluation.step if finalists else evaluations[0].step


def _finalists(
    evaluations: Sequence[Evaluation], start: Evaluation | None, reviews: Reviews
) -> list[_Review]:
    """The steps that the judge rates highest, among those whose text has not degenerated.

    With no judge, the reward decides. A step's rank depends only on it and on step 0, so a step that was once
    passed over is never needed later. A policy that did not start as the reference cannot go back to the
    reference, so its `start` is a candidate like any other.
    """
    ranked = sorted(reviews.of(with_start(evaluations, start)), key=lambda one: one.gains, reverse=True)
    sound = (
        review
        for review in ranked
        if review.evaluation.step not in reviews.lost_steps
        and (start is not None or review.gains > (0, 0))
        and all(degeneration.severity < _MAX_SEVERITY for degeneration in review.degeneration)
    )
    finalists = list(islice(sound, _FINALISTS if any(review.is_judged for review in ranked) else 1))
    return finalists if all(review.is_judged for review in finalists) else finalists[:1]


def _fitted_gains(reviews: Sequence[_Review]) -> dict[_Review, float]:
    """The judge's gains, smoothed against the distance travelled in the square root of KL.

    True quality follows that root more closely than it follows the step (Gao et al., 2022).
    """
    judged = [review for review in reviews if review.is_judged]
    gains = np.array([review.judges[1] - review.judges[0] for review in judged])
    gains = np.vstack([np.zeros(gains.shape[1]), gains])
    # Every evaluation has the same prompts, so how hard each one is does not add to the noise between them.
    residuals = gains - _mean(gains)
    variances = np.nanvar(residuals, axis=1) * len(gains) / (len(gains) - 1)
    errors = np.sqrt(variances / (~np.isnan(gains)).sum(axis=1))
    roots = np.sqrt([0.0, *(max(review.evaluation.mean_kl, 0.0) for review in judged)])
    distances = np.abs(np.diff(roots, prepend=0.0)).cumsum()
    return dict(zip(judged, smoothed(distances, np.nanmean(gains, axis=1), errors)[1:], strict=True))


def _is_mostly_known(values: Values) -> bool:
    """When the judge failed on most prompts, the few that are left could win by luck."""
    return 2 * len(_known(values)) >= len(values)


def _gain(before: Values, after: Values) -> float:
    gains = after - before
    return float(_known(gains).mean()) if _is_mostly_known(gains) else 0.0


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


def fall_from_peak(
    evaluations: Sequence[Evaluation], alpha: float, reviews: Reviews | None = None
) -> Fall | None:
    """Test the newest evaluation against every earlier one, dividing `alpha` among them (Bonferroni).

    Any of them might have been the peak, so the correction allows for having picked it. A fall does not count
    if the reward fell too: that is a tighter KL penalty or a bad update, not reward hacking.
    """
    if len(evaluations) < 2:
        return None
    later = (reviews or Reviews()).of(evaluations)
    compares = any(review.compares for review in later)
    start = np.full_like(later[0].judges[0], 0.5) if compares else later[0].judges[0]
    judges = np.array([start, *(review.judges[1] for review in later)])
    rewards = np.array([later[0].rewards[0], *(review.rewards[1] for review in later)])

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
