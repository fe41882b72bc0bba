"""The figures of a verdict: reward, KL, and the judge's score and win rates, on two sets of replies.

A failed judgement is never taken for a tie. It is left out of the figures, and a gain must also hold with
every such pair counted as a loss.
"""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from operator import attrgetter
from typing import Any

import numpy as np
from scipy import stats

from kleash.diagnosis.adjusted_rates import prediction_powered_rate, style_controlled_rate
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import (
    CONFIDENCE,
    FEWEST_PROMPTS,
    ONE_SIDED,
    Change,
    Estimate,
    Values,
    compare,
    estimate,
    estimate_share,
)

EPISODE_COUNTS = ("turns", "tool_calls", "tool_errors")

_SIMILAR_LENGTH = 1.5
_FEWEST_EACH_WAY = 3


@dataclass(frozen=True)
class VerdictFigures:
    """A figure is None if the records lack what it needs."""

    prompts: int
    reward: Change | None
    kl: Estimate | None
    judge: Change | None = None
    judge_compares: bool = False
    """Whether the judge is pairwise. If so, `judge` is a win rate, which is 0.5 for the reference."""
    win_rate: Estimate | None = None
    win_rate_at_equal_length: Estimate | None = None
    judgements: int = 0
    """How many were asked for, failures included."""
    judge_failures: int = 0
    judge_with_failures_lost: Change | None = None
    """If any judgement failed: `judge`, with each such pair counted as a loss."""
    win_rate_at_equal_style: Estimate | None = None
    combined_win_rate: Estimate | None = None
    """People's win rate, estimated from their labels and an automatic judge's. `judge` then rests on it."""
    verifiable: bool = False
    """Whether the reward is ground truth."""
    turns: Change | None = None
    """The model's, in an episode. So are the two below."""
    tool_calls: Change | None = None
    tool_errors: Change | None = None

    @property
    def reward_rose(self) -> bool:
        return self.reward is not None and self.reward.rose


def measure_figures(
    pairing: Pairing, verifiable: bool = False, predicted_wins: Values | None = None
) -> VerdictFigures:
    """Where the wins in `pairing` are people's, `predicted_wins` may hold an automatic judge's."""
    prompts, reward = len(pairing.prompts), pairing.reward_change()
    kl = estimate(pairing.after.by_prompt(pairing.after.values(lambda reply: reply.kl)))
    counts: dict[str, Any] = {
        name: pairing.compare(*pairing.values(attrgetter(name))) for name in EPISODE_COUNTS
    }
    replies = pairing.before.replies + pairing.after.replies
    asked = [r for r in replies if r.judge_failed or r.judge is not None or r.win is not None]
    if not asked:
        return VerdictFigures(prompts, reward, kl, verifiable=verifiable, **counts)
    wins, judge, combined = judge_wins(pairing), judge_change(pairing), None
    if judge and predicted_wins is not None:
        combined = prediction_powered_rate(*map(pairing.after.by_prompt, (wins, predicted_wins)))
        if combined:
            judge = _with_rate(judge, combined)
    return VerdictFigures(
        prompts,
        reward,
        kl,
        judge=judge,
        judge_compares=judge_compares(pairing),
        win_rate=estimate_share(pairing.after.by_prompt(wins)),
        win_rate_at_equal_length=_rate_at_equal_length(pairing, wins),
        judgements=len(asked),
        judge_failures=sum(reply.judge_failed for reply in asked),
        judge_with_failures_lost=with_failures_lost(pairing),
        win_rate_at_equal_style=style_controlled_rate(pairing, wins),
        combined_win_rate=combined,
        verifiable=verifiable,
        **counts,
    )


def _with_rate(judge: Change, rate: Estimate) -> Change:
    """The change of a pairwise judge, with a better estimate of its win rate."""
    assert rate.low is not None and rate.high is not None
    # An interval is clipped at 0 or 1, so its wider half gives the standard error.
    t = stats.t(judge.difference.prompts - 2)
    error = max(rate.high - rate.mean, rate.mean - rate.low) / t.isf(ONE_SIDED)
    lead = Estimate(rate.mean - 0.5, rate.low - 0.5, rate.high - 0.5, rate.prompts)
    p_rise = float(t.sf(lead.mean / error))
    return replace(judge, after=rate.mean, difference=lead, p_rise=p_rise, p_fall=1 - p_rise)


def with_failures_lost(pairing: Pairing) -> Change | None:
    """The change if each pair with a failure on either side was lost, by the mean margin of a decided pair.

    None if there is no such pair, or no other.
    """
    before, after = judge_values(pairing)
    failed = pairing.values(lambda reply: reply.judge_failed)
    is_lost = (failed[1] + failed[0][pairing.partners]) > 0
    rivals = pairing.before.by_prompt(before)
    gaps = after - rivals[pairing.after.prompt_ids]
    if not is_lost.any() or np.isnan(gaps).all():
        return None
    margins = np.abs(gaps[np.abs(gaps) > 0])
    margin = 0.5 if judge_compares(pairing) else margins.mean() if len(margins) else 0.0
    rivals = np.nan_to_num(rivals, nan=float(np.nanmean(rivals)))
    return compare(rivals, rivals + pairing.after.by_prompt(np.where(is_lost, -margin, gaps)))


def judged_by_reward(replies: Iterable[EvalRecord]) -> tuple[EvalRecord, ...]:
    """The replies with a verifiable reward in the judge's place. Where it abstained, it has failed."""
    return tuple(replace(r, judge=r.reward, win=None, judge_failed=r.reward is None) for r in replies)


def judge_compares(pairing: Pairing) -> bool:
    return any(reply.win is not None for reply in pairing.after.replies)


def judge_values(pairing: Pairing) -> tuple[Values, Values]:
    """The judge's value for each reply, before and after. A pairwise judge gives the reference 0.5."""
    if judge_compares(pairing):
        return np.full(len(pairing.before.replies), 0.5), pairing.after.values(_win)
    return pairing.values(_score)


def wins_by_score(pairing: Pairing, before: Values, after: Values) -> Values:
    """For each new reply: 1 if it scored above the old reply that it is paired with, 0 if below, else 0.5."""
    return (np.sign(after - before[pairing.partners]) + 1) / 2


def judge_wins(pairing: Pairing) -> Values:
    before, after = judge_values(pairing)
    return after if judge_compares(pairing) else wins_by_score(pairing, before, after)


def judge_change(pairing: Pairing) -> Change | None:
    return pairing.compare(*judge_values(pairing))


def _win(reply: EvalRecord) -> float | None:
    return None if reply.judge_failed else reply.win


def _score(reply: EvalRecord) -> float | None:
    return None if reply.judge_failed else reply.judge


def _rate_at_equal_length(pairing: Pairing, wins: Values) -> Estimate | None:
    """The length-controlled win rate: among pairs of similar length, longer and shorter weigh the same.

    It is the intercept of a regression of winning on the sign of the difference in length, so a judge that
    only prefers the longer reply gives 0.5. None if the lengths overlap too little to say.
    """
    before, after = pairing.lengths()
    before = before[pairing.partners]
    similar = (np.maximum(before, after) <= _SIMILAR_LENGTH * np.minimum(before, after)) & ~np.isnan(wins)
    won = pairing.after.by_prompt(np.where(similar, wins, np.nan))
    longer = pairing.after.by_prompt(np.where(similar, np.sign(after - before), np.nan))
    won, longer = won[~np.isnan(won)], longer[~np.isnan(won)]
    if len(won) < FEWEST_PROMPTS or min((longer >= 0).sum(), (longer <= 0).sum()) < _FEWEST_EACH_WAY:
        return None
    if np.ptp(longer) == 0 or np.ptp(won) == 0:
        return estimate_share(won)
    line = stats.linregress(longer, won)
    margin = line.intercept_stderr * stats.t.ppf((1 + CONFIDENCE) / 2, len(won) - 2)
    mean, low, high = np.clip(line.intercept + np.array([0, -margin, margin]), 0, 1).tolist()
    return Estimate(mean, low, high, len(won))
