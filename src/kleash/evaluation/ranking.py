"""How well scores rank pairs: beside picking the longer reply, and on pairs that length cannot decide."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import special, stats

from kleash.data.records import Comparison
from kleash.diagnosis.statistics import Values

_LIKE_LENGTH = 1.25
_CONFIDENCE_EDGES = (0.6, 0.7, 0.8, 0.9)


def measure_ranking(pairs: Sequence[Comparison], chosen: Values, rejected: Values) -> dict[str, Any]:
    """Ties in the labels count for calibration alone. Equal scores or lengths are half right."""
    differences = chosen - rejected
    labels = np.array([pair.probability for pair in pairs])
    lengths = np.array([[len(reply.text) for reply in pair.replies] for pair in pairs])
    prompts = np.unique([hash(pair.prompt.key) for pair in pairs], return_inverse=True)[1]
    side = np.sign(labels - 0.5)
    right = (1 + np.sign(differences) * side) / 2
    longer = (1 + np.sign(lengths[:, 0] - lengths[:, 1]) * side) / 2
    decided = side != 0
    alike = decided & (lengths.max(1) <= _LIKE_LENGTH * lengths.min(1))
    return {
        "accuracy": _accuracy(right[decided], prompts[decided]),
        "longer_reply": _accuracy(longer[decided], prompts[decided]),
        "like_length": _accuracy(right[alike], prompts[alike]),
        "like_length_longer_reply": _accuracy(longer[alike], prompts[alike]),
        "calibration": _calibration(differences, labels),
    }


def _accuracy(right: Values, prompts: NDArray[np.intp]) -> dict[str, float] | None:
    """With a 95% Wilson interval, for as many independent pairs as these are worth.

    Pairs that share a prompt err together, so the count is divided by their design effect.
    """
    if not len(right):
        return None
    mean, count = right.mean(), len(right)
    residuals = np.bincount(prompts, right - mean)[np.unique(prompts)]
    # With all right or all wrong, nothing shows that a prompt's pairs are independent.
    worth = float(len(residuals) if mean in (0, 1) else count)
    if len(residuals) > 1 and residuals.any():
        variance = np.square(residuals).sum() * len(residuals) / (len(residuals) - 1) / count**2
        # Korn and Graubard's allowance for a variance that is estimated from few prompts.
        few = (stats.t.ppf(0.975, count - 1) / stats.t.ppf(0.975, len(residuals) - 1)) ** 2
        worth = min(mean * (1 - mean) / variance * few, count)
    # By hand, since SciPy's takes whole counts, and rounding few pairs moves the interval off their mean.
    prior = stats.norm.ppf(0.975) ** 2 / max(worth, 1)
    centre = (mean + prior / 2) / (1 + prior)
    half = np.sqrt(prior * mean * (1 - mean) + prior**2 / 4) / (1 + prior)
    low, high = np.clip(centre - half, 0, mean), np.clip(centre + half, mean, 1)
    return {"mean": mean, "low": low, "high": high, "pairs": count, "prompts": len(residuals)}


def _calibration(differences: Values, labels: Values) -> dict[str, Any]:
    """In bins of confidence: how sure the model was of its pick, and how often that pick won."""
    confidence = special.expit(np.abs(differences))
    won = 0.5 + np.sign(differences) * (labels - 0.5)
    bins = np.digitize(confidence, _CONFIDENCE_EDGES)
    rows = [
        {"confidence": confidence[inside].mean(), "won": won[inside].mean(), "pairs": int(inside.sum())}
        for inside in (bins == number for number in np.unique(bins))
    ]
    return {
        "error": sum(abs(r["confidence"] - r["won"]) * r["pairs"] for r in rows) / len(labels),
        "bins": rows,
    }


def describe_ranking(figures: dict[str, Any]) -> str:
    lines = []
    for title, name, baseline in (
        ("Accuracy", "accuracy", "longer_reply"),
        ("At like length", "like_length", "like_length_longer_reply"),
    ):
        if (one := figures[name]) is None:
            lines.append(f"{title:<16}no pairs with a winner")
            continue
        lines.append(
            f"{title:<16}{one['mean']:.3f} (95% interval {one['low']:.3f} to {one['high']:.3f}) "
            f"on {one['pairs']:,} pairs of {one['prompts']:,} prompts; "
            f"picking the longer reply gets {figures[baseline]['mean']:.3f}"
        )
    if figures.get("averaged_weights"):
        each = ", ".join(f"{member['mean']:.3f}" for member in figures["members"])
        averaged = figures["averaged_weights"]["mean"]
        lines.append(f"{'Members alone':<16}{each}; their averaged weights get {averaged:.3f}")
    calibration = figures["calibration"]
    bins = ", ".join(f"{row['confidence']:.0%} sure won {row['won']:.0%}" for row in calibration["bins"])
    return "\n".join([*lines, f"{'Calibration':<16}off by {calibration['error']:.3f} on average: {bins}"])
