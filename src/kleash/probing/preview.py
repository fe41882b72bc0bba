"""Predict what optimizing a reward would do, by best-of-n and by reweighting the reference's own samples."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy import special, stats

from kleash.diagnosis.outliers import outliers
from kleash.diagnosis.statistics import (
    ONE_SIDED,
    Change,
    Estimate,
    Values,
    as_values,
    compare,
    number,
    with_interval,
)

BETAS = (5.0, 3.0, 2.0, 1.5, 1.0, 0.7, 0.5, 0.3, 0.2, 0.1, 0.05, 0.02)
# With a smaller effective sample size per prompt, the weights describe the sample and not the optimum.
FEWEST_EFFECTIVE = 4
_NEARLY_ALL = 0.95


@dataclass(frozen=True)
class PromptSamples:
    """The replies to one prompt, in the order drawn."""

    rewards: Values
    judged: Values | None


@dataclass(frozen=True, kw_only=True)
class Point:
    """One strength of optimization. Changes are from the reference."""

    n: int | None = None
    beta: float | None = None
    kl: float
    """For best-of-n, an upper bound."""
    effective_samples: float | None = None
    reward: Change
    judge: Change | None


@dataclass(frozen=True, kw_only=True)
class Preview:
    sentence: str
    suggested_beta: float | None
    """For ppo's normalised reward."""
    reward_deviation: float
    best_of_n: tuple[Point, ...]
    reweighting: tuple[Point, ...]
    """Only the betas at which the effective sample size is large enough."""


def best_of_n_weights(rewards: Values, n: int) -> Values:
    """The chance that each reply is the best of n drawn without replacement: C(i - 1, n - 1) / C(N, n).

    i is its rank from the lowest. Replies with equal rewards share their chances equally.
    """
    count = len(rewards)
    none_better = stats.hypergeom.pmf(n, count, np.arange(count + 1), n)
    _, level, sizes = np.unique(rewards, return_inverse=True, return_counts=True)
    return (np.diff(none_better[np.cumsum([0, *sizes])]) / sizes)[level]


def preview(groups: Sequence[PromptSamples]) -> Preview:
    rewards = np.concatenate([group.rewards for group in groups])
    std = float(rewards[~outliers(rewards)].std())
    fewest = min(len(group.rewards) for group in groups)
    best_of_n = tuple(
        _point(groups, [best_of_n_weights(g.rewards, n) for g in groups], np.log(n) - (n - 1) / n, n=n)
        for n in sorted({*(2**power for power in range(1, fewest.bit_length())), fewest})
    )
    reweighting = []
    varies = any(np.ptp(group.rewards) > 1e-9 * np.abs(group.rewards).max() for group in groups)
    for beta in BETAS if varies else ():
        weights = [special.softmax(group.rewards / std / beta) for group in groups]
        effective = float(stats.hmean([1 / (each**2).sum() for each in weights]))
        if effective < FEWEST_EFFECTIVE:
            break
        kl = np.mean([stats.entropy(each, np.ones_like(each)) for each in weights])
        reweighting.append(_point(groups, weights, kl, beta=beta, effective=effective))
    suggested, sentence = _suggestion(reweighting) if varies else (None, _CONSTANT_REWARD_SENTENCE)
    return Preview(
        sentence=sentence,
        suggested_beta=suggested,
        reward_deviation=std,
        best_of_n=best_of_n,
        reweighting=tuple(reweighting),
    )


def _point(
    groups: Sequence[PromptSamples],
    weights: Sequence[Values],
    kl: float,
    n: int | None = None,
    beta: float | None = None,
    effective: float | None = None,
) -> Point:
    def change(values: Sequence[Values | None]) -> Change | None:
        return compare(
            as_values(None if each is None else each.mean() for each in values),
            as_values(None if v is None else float(w @ v) for v, w in zip(values, weights, strict=True)),
        )

    reward = change([group.rewards for group in groups])
    assert reward is not None
    judge = change([group.judged for group in groups])
    return Point(n=n, beta=beta, kl=float(kl), effective_samples=effective, reward=reward, judge=judge)


_CONSTANT_REWARD_SENTENCE = (
    "Replies to one prompt all get the same reward, so there is nothing to optimize, and no beta to suggest."
)


def _suggestion(points: Sequence[Point]) -> tuple[float | None, str]:
    """`points` go from the tightest leash to the loosest."""
    if not points:
        return None, "The replies are too few to estimate any beta. Raise --samples-per-prompt."
    judged = [(point, point.judge) for point in points if point.judge]
    liked = [(point, judge) for point, judge in judged if judge.p_rise < ONE_SIDED / len(judged)]
    if liked:
        chosen, judge = liked[_first_near_the_top([judge.difference for _, judge in liked])]
        opinion = f"the judge changes by {with_interval(judge.difference, signed=True)}"
    elif any(judge.p_fall < ONE_SIDED / len(judged) for _, judge in judged):
        return None, "The judge falls as the reward is optimized, so no beta is suggested. Fix the reward."
    else:
        chosen = points[_first_near_the_top([point.reward.difference for point in points])]
        opinion = "the judge sees no clear gain" if judged else "no judge says whether that is better"
    sentence = (
        f"Start with --beta {chosen.beta:g}. Its optimum has a KL of about {number(chosen.kl)}, where the "
        f"reward changes by {with_interval(chosen.reward.difference, signed=True)} and {opinion}."
    )
    if chosen is points[-1]:
        sentence += " The samples say nothing of a lower beta: try those with kleash sweep."
    return chosen.beta, sentence


def _first_near_the_top(gains: Sequence[Estimate]) -> int:
    top = max(gain.mean for gain in gains)
    return next(index for index, gain in enumerate(gains) if gain.mean >= min(_NEARLY_ALL * top, top))
