"""Every random choice of a run is derived from the run's seed, the choice's purpose and the step.

So there is no random state to save, and evaluating more or less often cannot change what is learned.
"""

from collections.abc import Sequence
from enum import IntEnum
from functools import lru_cache
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

T = TypeVar("T")


class Purpose(IntEnum):
    """These numbers are part of each seed. Changing one would change how a stored run resumes."""

    HOLDING_OUT = 1
    DATA_ORDER = 2
    ROLLOUT = 3
    MINIBATCHES = 4
    CALIBRATION = 5
    WATCH = 6
    FINAL = 7
    GENERATION = 8
    RESAMPLING = 20
    COLLECTING = 21


def generator(seed: int, purpose: Purpose, step: int = 0) -> np.random.Generator:
    return np.random.default_rng([seed, purpose, step])


def shuffled(items: Sequence[T], seed: int, purpose: Purpose) -> list[T]:
    return [items[index] for index in generator(seed, purpose).permutation(len(items))]


def cycle_shuffled(items: Sequence[T], seed: int, start: int, count: int) -> list[T]:
    """Items `start` to `start + count` of an endless stream that reshuffles `items` for every epoch."""
    positions = (divmod(index, len(items)) for index in range(start, start + count))
    return [items[_order(len(items), seed, epoch)[position]] for epoch, position in positions]


@lru_cache(maxsize=2)
def _order(count: int, seed: int, epoch: int) -> NDArray[Any]:
    return generator(seed, Purpose.DATA_ORDER, epoch).permutation(count)
