"""Find the few rewards, such as -1000 for a failure, that would set a standard deviation by themselves."""

import numpy as np
from numpy.typing import NDArray

from kleash.diagnosis.statistics import Values

_LARGEST_SHARE = 0.1
_OUTLIER_RATIO = 10
# Probabilities, pass-or-fail marks and marks out of ten lie within this of each other. A rare value among
# those is what the reward is for, such as the one right answer, however alike the other replies score.
_USUAL_RANGE = 10
_DOMINANT_RATIO = 100


def outliers(rewards: Values) -> NDArray[np.bool_]:
    """Those to leave out of a scale: up to a tenth, ten times as far from the median as all of the rest.

    If the rest are all equal, the reward is sparse and has none. NaN is never an outlier.
    """
    distances, splits = _splits(rewards)
    limits = [far for near, far in splits if near > 0 and far > max(_OUTLIER_RATIO * near, _USUAL_RANGE)]
    return distances >= min(limits, default=np.inf)


def dominant(rewards: Values) -> NDArray[np.bool_]:
    """Those that dwarf the differences among the rest, even if they may be a sparse reward's signal."""
    distances, splits = _splits(rewards)
    limits = [far for near, far in splits if far > _DOMINANT_RATIO * (near or 1.0)]
    return distances >= min(limits, default=np.inf)


def _splits(rewards: Values) -> tuple[Values, list[tuple[float, float]]]:
    """The distances from the median, and each way to split off the farthest few: (last in, first out)."""
    known = ~np.isnan(rewards)
    median = np.median(rewards[known]) if known.any() else 0.0
    distances = np.abs(rewards - median)
    distances[distances <= 1e-9 * abs(median)] = 0  # Rounding is no variation.
    ordered = np.sort(distances[known]).tolist()
    counts = range(1, int(_LARGEST_SHARE * len(ordered)) + 1)
    return distances, [(ordered[-count - 1], ordered[-count]) for count in counts]
