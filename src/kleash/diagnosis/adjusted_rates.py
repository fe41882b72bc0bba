"""Two win rates that are adjusted by regression: for the replies' style, and by a judge's guess at people."""

import re
from dataclasses import replace

import numpy as np
from scipy import stats

from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import CONFIDENCE, FEWEST_PROMPTS, Estimate, Values, estimate_share

FEWEST_TO_COMBINE = 20
"""Labelled prompts. With fewer, how well the judge predicts people is too uncertain to help."""

_CODE = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)
_MARKUP = [
    re.compile(pattern, re.MULTILINE)
    for pattern in (r"^[ \t]*(?:[-*+•]|\d{1,2}[.)])[ \t]+\S", r"^#{1,6} \S", r"\*\*[^*\n]+\*\*")
]
_ROUNDING = 1e-6


def style_controlled_rate(pairing: Pairing, wins: Values) -> Estimate | None:
    """The win rate between replies of the same length and formatting (after Dubois et al. 2024).

    It is the intercept of a linear regression of each prompt's wins on its differences in style. Each has a
    term for its size and one for its sign, since a judge may prefer the longer reply however small the gap.
    None if style cannot be told from merit, as when every new reply is the longer.
    """
    terms = []
    for before, after in (
        pairing.lengths(),
        *zip(*map(_markup, (pairing.before, pairing.after)), strict=True),
    ):
        old = before[pairing.partners]
        gap = np.where(np.isnan(wins), np.nan, (after - old) / np.maximum(after + old, 1))
        terms += [gap, np.sign(gap)]
    table = np.column_stack([pairing.after.by_prompt(values) for values in (wins, *terms)])
    table = table[~np.isnan(table[:, 0])]
    return _intercept(table[:, 0], table[:, 1:]) if len(table) else None


def _markup(side: Side) -> Values:
    """[3, replies]: how many list items, headings and bold passages each reply has outside its code."""
    texts = [_CODE.sub("", reply.completion) for reply in side.replies]
    return np.array([[len(mark.findall(text)) for text in texts] for mark in _MARKUP], dtype=np.float64)


def _intercept(wins: Values, terms: Values) -> Estimate | None:
    design = np.column_stack([np.ones(len(wins)), terms])
    # A win rate levels off and a line does not, so the second fit trusts the prompts nearest to equal style.
    trust = np.sqrt(np.maximum(np.linalg.pinv(design, _ROUNDING)[0], 0))
    inverse = np.linalg.pinv(design * trust[:, None], _ROUNDING) * trust
    weights, leverage = inverse[0], np.einsum("ij,ji->i", design, inverse)
    is_identified = abs(weights.sum() - 1) < _ROUNDING
    # The intercept is a weighted mean of the wins, which is worth this many prompts of equal weight.
    worth = int(1 / np.square(weights).sum() + _ROUNDING) if is_identified else 0
    freedom = len(wins) - round(leverage.sum())
    if worth < FEWEST_PROMPTS or freedom < FEWEST_PROMPTS - 1:
        return None
    if np.ptp(wins) == 0:
        rate = estimate_share(wins[:worth])
        return rate and replace(rate, prompts=len(wins))
    residuals = wins - design @ (inverse @ wins)
    # HC3 allows for unequal variances. It is too low when the few prompts that weigh most happen to agree.
    robust = np.square(weights * residuals / np.maximum(1 - leverage, _ROUNDING)).sum()
    pooled = np.square(weights).sum() * np.square(residuals).sum() / freedom
    margin = np.sqrt(max(robust, pooled)) * stats.t.ppf((1 + CONFIDENCE) / 2, min(freedom, worth - 1))
    return _share(weights @ wins, margin, len(wins))


def prediction_powered_rate(labels: Values, predictions: Values) -> Estimate | None:
    """People's win rate, estimated from their labels on n random prompts and a judge's on all N.

    rate = mean(labels) + slope * (mean of all predictions - mean of the labelled prompts' predictions)
    variance = var(labels) / N + (1 / n - 1 / N) * var(labels - slope * predictions)

    This is prediction-powered inference with power tuning (Angelopoulos et al. 2023). A judge's bias cancels.
    None if there is too little to combine, or the judge does not predict the labels.
    """
    known = ~np.isnan(labels)
    labelled, prompts = int(known.sum()), len(labels)
    if not FEWEST_TO_COMBINE <= labelled < prompts or np.isnan(predictions).all():
        return None
    predictions = np.nan_to_num(predictions, nan=0.5)  # Any guess keeps the estimate unbiased.
    seen, guessed = labels[known], predictions[known]
    covariance = np.cov(seen, guessed)
    if covariance[0, 1] < _ROUNDING:
        return None
    slope = min(covariance[0, 1] / covariance[1, 1], 1.0)
    shift = predictions.mean() - guessed.mean()
    # One imagined disagreement each way, since a judge that has not erred yet is not known to be perfect.
    residual_variance = ((seen - slope * guessed).var() * labelled + 2 * slope**2) / labelled
    variance = covariance[0, 0] / prompts + (1 / labelled - 1 / prompts) * residual_variance
    variance += shift**2 * residual_variance / (guessed.var() * labelled)  # The slope is uncertain too.
    margin = np.sqrt(variance) * stats.t.ppf((1 + CONFIDENCE) / 2, labelled - 2)
    return _share(seen.mean() + slope * shift, margin, prompts)


def _share(mean: float, margin: float, prompts: int) -> Estimate:
    middle, low, high = np.clip(mean + np.array([0, -margin, margin]), 0, 1).tolist()
    return Estimate(middle, low, high, prompts)
