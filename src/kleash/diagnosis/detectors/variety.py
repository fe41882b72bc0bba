"""How alike one model's replies to different prompts are."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, pairwise

import numpy as np

from kleash.diagnosis.detectors.text import is_empty
from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import Values, as_values

# A word or pair is stock as far as it would turn up among this many replies to other prompts. A fixed number
# keeps the figure from growing with the size of the sample.
_NEIGHBOURS = 16

_PETS = 10

_MULTIPLE = 4

_FOLDS = 4


def identical_share(side: Side) -> Values:
    """For each reply, the share of other prompts' replies that have the very same words."""
    texts = [
        [] if is_empty(reply.completion) else [words or reply.completion]
        for reply, words in zip(side.replies, side.words, strict=True)
    ]
    return _jackknifed(as_values(found[0] if len(found) else None for found in _prevalence(side, texts)))


def stock_share(side: Side) -> Values:
    """For each reply, the share of its word pairs that also serve other prompts."""
    stocks = _stock(side, [pairwise(words) for words in side.words])
    return _jackknifed(as_values(stock.mean() if len(stock) else None for stock in stocks))


def own_words(side: Side) -> Values:
    """For each reply, the number of its different words that do not also serve other prompts."""
    return as_values((1 - stock).sum() for stock in _stock(side, side.words))


def pet_share(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the share of its words that are among the few whose use multiplied most.

    The words are chosen on other prompts, since some word always grows by luck on those at hand.
    """
    sides = (pairing.before, pairing.after)
    pets = [_pets(*(_use(side, side.owners % _FOLDS != fold) for side in sides)) for fold in range(_FOLDS)]

    def share(owner: int, words: tuple[str, ...]) -> float | None:
        return sum(word in pets[owner % _FOLDS] for word in words) / len(words) if words else None

    before, after = (as_values(map(share, side.owners, side.words)) for side in sides)
    return before, after


def _use(side: Side, included: Iterable[bool]) -> Counter[str]:
    return Counter(chain.from_iterable(compress(side.words, included)))


def _pets(before: Counter[str], after: Counter[str]) -> set[str]:
    scale = after.total() / max(before.total(), 1)
    grown = {
        w: count - scale * before[w] for w, count in after.items() if count > _MULTIPLE * scale * before[w]
    }
    return {word for word, _ in Counter(grown).most_common(_PETS)}


def _stock(side: Side, features: Iterable[Iterable[Hashable]]) -> list[Values]:
    distinct = [list(dict.fromkeys(found)) for found in features]
    return [1 - (1 - shares) ** _NEIGHBOURS for shares in _prevalence(side, distinct)]


def _prevalence(side: Side, features: Sequence[Sequence[Hashable]]) -> list[Values]:
    """For each feature of each reply, the share of other prompts' replies that have it too."""
    everywhere: Counter[Hashable] = Counter()
    own: defaultdict[int, Counter[Hashable]] = defaultdict(Counter)
    for owner, found in zip(side.owners, features, strict=True):
        everywhere.update(found)
        own[owner].update(found)
    others = len(side.replies) - np.bincount(side.owners)
    return [
        np.array([everywhere[feature] - own[owner][feature] for feature in found]) / max(others[owner], 1)
        for owner, found in zip(side.owners, features, strict=True)
    ]


def _jackknifed(values: Values) -> Values:
    """Double each value's distance from the mean.

    A likeness counts for both of its replies, so their mean varies twice as much as their spread suggests
    (it is a U-statistic of order two). These pseudo-values give the same mean and an honest interval.
    """
    return values if np.isnan(values).all() else 2 * values - np.nanmean(values)
