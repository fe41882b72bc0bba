"""The figures of a verdict: reward, KL, and the judge's score and win rates, on two sets of replies.

A failed judgement is counted and left out. It is never taken for a tie.
"""

from dataclasses import dataclass, replace

import numpy as np
from scipy import stats

from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import CONFIDENCE, FEWEST_PROMPTS, Change, Estimate, Values, estimate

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

    @property
    def reward_rose(self) -> bool:
        return self.reward is not None and self.reward.rose

    @property
    def is_mostly_unjudged(self) -> bool:
        judged = self.judge.difference.prompts if self.judge else 0
        return self.judge_failures > 0 and 2 * judged < self.prompts


def measure_figures(pairing: Pairing) -> VerdictFigures:
    prompts, reward = len(pairing.prompts), pairing.reward_change()
    kl = estimate(pairing.after.by_prompt(pairing.after.values(lambda reply: reply.kl)))
    replies = pairing.before.replies + pairing.after.replies
    asked = [r for r in replies if r.judge_failed or r.judge is not None or r.win is not None]
    if not asked:
        return VerdictFigures(prompts, reward, kl)
    wins = judge_wins(pairing)
    return VerdictFigures(
        prompts,
        reward,
        kl,
        judge=judge_change(pairing),
        judge_compares=judge_compares(pairing),
        win_rate=estimate_share(pairing.after.by_prompt(wins)),
        win_rate_at_equal_length=_rate_at_equal_length(pairing, wins),
        judgements=len(asked),
        judge_failures=sum(reply.judge_failed for reply in asked),
    )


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


def estimate_share(wins: Values) -> Estimate | None:
    """The mean of values between 0 and 1, with an interval that stays within that range."""
    rate = estimate(wins)
    if rate is None or rate.low is None or rate.high is None:
        return rate
    if rate.mean in (0, 1):
        # All wins or all losses have no variance, so the exact binomial interval is used instead.
        exact = stats.binomtest(int(rate.mean) * rate.prompts, rate.prompts).proportion_ci(CONFIDENCE)
        return replace(rate, low=float(exact.low), high=float(exact.high))
    return replace(rate, low=max(rate.low, 0.0), high=min(rate.high, 1.0))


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
