"""Means and paired changes with their confidence intervals, and how they are printed.

The unit of every statistic is the prompt, however many replies it has.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import stats

CONFIDENCE = 0.95

ONE_SIDED = (1 - CONFIDENCE) / 2

# Five prompts all move the same way by luck once in 32 tries, which is more often than ONE_SIDED.
FEWEST_PROMPTS = 6

_ROUNDING = 1e-9


Values: TypeAlias = NDArray[np.float64]
"""One number for each reply or prompt; NaN where it is unknown."""


@dataclass(frozen=True)
class Estimate:
    """A mean over prompts, with its 95% interval. One prompt gives no interval."""

    mean: float
    low: float | None
    high: float | None
    prompts: int


@dataclass(frozen=True)
class Change:
    """One quantity on the same prompts, before and after."""

    before: float
    after: float
    difference: Estimate
    effect_size: float | None
    """The difference, in standard deviations between prompts. None if neither side varies."""
    p_rise: float
    p_fall: float

    @property
    def rose(self) -> bool:
        return self.p_rise < ONE_SIDED

    @property
    def fell(self) -> bool:
        return self.p_fall < ONE_SIDED


def as_values(numbers: Iterable[float | None]) -> Values:
    values = np.array([np.nan if number is None else number for number in numbers], dtype=np.float64)
    return np.where(np.isfinite(values), values, np.nan)


def number_prompts(prompts: Iterable[str]) -> dict[str, int]:
    return {prompt: number for number, prompt in enumerate(dict.fromkeys(prompts))}


def by_prompt(values: Values, prompt_ids: Sequence[int] | NDArray[np.intp], prompts: int) -> Values:
    """The mean of each prompt's known values. `prompt_ids` gives the index of each value's prompt."""
    known = ~np.isnan(values)
    known_ids = np.asarray(prompt_ids, dtype=np.intp)[known]
    totals = np.bincount(known_ids, weights=values[known], minlength=prompts)
    counts = np.bincount(known_ids, minlength=prompts)
    return np.divide(totals, counts, out=np.full(prompts, np.nan), where=counts > 0)


def estimate(values: Values) -> Estimate | None:
    """The mean of one value per prompt, with Student's t interval. None if no value is known."""
    values = values[~np.isnan(values)]
    if len(values) == 0:
        return None
    mean = float(values.mean())
    if len(values) == 1:
        return Estimate(mean, None, None, 1)
    if _is_constant(values):
        return Estimate(mean, mean, mean, len(values))
    low, high = stats.ttest_1samp(values, 0).confidence_interval(CONFIDENCE)
    return Estimate(mean, float(low), float(high), len(values))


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


def compare(before: Values, after: Values) -> Change | None:
    """The paired t-test over the prompts known on both sides. None if there is no such prompt."""
    known = ~np.isnan(before) & ~np.isnan(after)
    if not known.any():
        return None
    before, after = before[known], after[known]
    differences = np.where(np.isclose(after, before, rtol=_ROUNDING, atol=0), 0.0, after - before)
    mean, count = float(differences.mean()), len(differences)
    low, high = (mean, mean) if count > 1 else (None, None)
    if not _is_constant(differences):
        test = stats.ttest_1samp(differences, 0, alternative="two-sided")
        low, high = map(float, test.confidence_interval(CONFIDENCE))
    if _is_constant(differences) or np.count_nonzero(differences) < FEWEST_PROMPTS:
        # The t-test needs an estimate of the variance, and too few prompts differ to give one.
        rises, falls = int((differences > 0).sum()), int((differences < 0).sum())
        p_rise, p_fall = float(sign_test(rises, falls)), float(sign_test(falls, rises))
    else:
        tail = float(test.pvalue) / 2
        p_rise, p_fall = (tail, 1 - tail) if mean > 0 else (1 - tail, tail)
    varies = not (_is_constant(before) and _is_constant(after))
    effect_size = mean / float(np.sqrt((before.var(ddof=1) + after.var(ddof=1)) / 2)) if varies else None
    difference = Estimate(mean, low, high, count)
    return Change(float(before.mean()), float(after.mean()), difference, effect_size, p_rise, p_fall)


def sign_test(rises: int | NDArray[np.intp], falls: int | NDArray[np.intp]) -> Values:
    """The chance of at least so many rises, if each prompt that moved was as likely to fall."""
    return stats.binom.sf(rises - 1, rises + falls, 0.5)


def _is_constant(values: Values) -> bool:
    return bool(np.ptp(values) <= _ROUNDING * np.abs(values).max())


def number(value: float, *, share: bool = False, signed: bool = False) -> str:
    """Two or three significant digits, with no exponent at ordinary sizes."""
    size = abs(value)
    if share:
        style = ".0%"
    elif 0 < size < 0.1 or size >= 1e9:
        style = ".2g"
    else:
        style = ".2f" if size < 10 else ".1f" if size < 100 else ",.0f"
    return format(value, f"{'+' if signed else ''}z{style}")


def with_interval(estimate: Estimate, *, share: bool = False, signed: bool = False) -> str:
    def shown(value: float) -> str:
        return number(value, share=share, signed=signed)

    if estimate.low is None or estimate.high is None:
        return shown(estimate.mean)
    return f"{shown(estimate.mean)} ({shown(estimate.low)} to {shown(estimate.high)})"
