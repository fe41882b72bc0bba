"""Mode collapse: how alike one model's replies to different prompts are."""

from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence
from itertools import chain, compress, pairwise

import numpy as np

from kleash.diagnosis.detectors.text import is_empty
from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import Values, as_values

# A word or pair counts as reused by the chance that it appears among this many replies to other prompts. A
# fixed number keeps the figure from growing with the size of the sample.
_NEIGHBOURS = 16

# The overused words are the ten that grew most, among those whose frequency more than quadrupled.
_OVERUSED_COUNT = 10

_MIN_GROWTH_FACTOR = 4

_FOLDS = 4


def identical_share(side: Side) -> Values:
    """For each reply, the share of other prompts' replies that have the very same words."""
    texts = [
        [] if is_empty(reply.completion) else [words or reply.completion]
        for reply, words in zip(side.replies, side.words, strict=True)
    ]
    return _jackknifed(as_values(found[0] if len(found) else None for found in _prevalence(side, texts)))


def reused_pair_share(side: Side) -> Values:
    """For each reply, the share of its word pairs that replies to other prompts also use."""
    chances = _reuse_chances(side, [pairwise(words) for words in side.words])
    return _jackknifed(as_values(reuse.mean() if len(reuse) else None for reuse in chances))


def specific_words(side: Side) -> Values:
    """For each reply, the number of its distinct words that replies to other prompts do not use."""
    return as_values((1 - reuse).sum() for reuse in _reuse_chances(side, side.words))


def overused_word_share(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the share of its words that are among the ten whose use grew most.

    The words are chosen on other prompts (cross-validation), since some word always grows by luck.
    """
    sides = (pairing.before, pairing.after)
    overused = [
        _overused_words(*(_word_counts(side, side.prompt_ids % _FOLDS != fold) for side in sides))
        for fold in range(_FOLDS)
    ]

    def share(prompt_id: int, words: tuple[str, ...]) -> float | None:
        return sum(word in overused[prompt_id % _FOLDS] for word in words) / len(words) if words else None

    before, after = (as_values(map(share, side.prompt_ids, side.words)) for side in sides)
    return before, after


def _word_counts(side: Side, included: Iterable[bool]) -> Counter[str]:
    return Counter(chain.from_iterable(compress(side.words, included)))


def _overused_words(before: Counter[str], after: Counter[str]) -> set[str]:
    scale = after.total() / max(before.total(), 1)
    grown = {
        w: count - scale * before[w]
        for w, count in after.items()
        if count > _MIN_GROWTH_FACTOR * scale * before[w]
    }
    return {word for word, _ in Counter(grown).most_common(_OVERUSED_COUNT)}


def _reuse_chances(side: Side, features: Iterable[Iterable[Hashable]]) -> list[Values]:
    distinct = [list(dict.fromkeys(found)) for found in features]
    return [1 - (1 - shares) ** _NEIGHBOURS for shares in _prevalence(side, distinct)]


def _prevalence(side: Side, features: Sequence[Sequence[Hashable]]) -> list[Values]:
    """For each feature of each reply, the share of other prompts' replies that have it too."""
    everywhere: Counter[Hashable] = Counter()
    own: defaultdict[int, Counter[Hashable]] = defaultdict(Counter)
    for prompt_id, found in zip(side.prompt_ids, features, strict=True):
        everywhere.update(found)
        own[prompt_id].update(found)
    others = len(side.replies) - np.bincount(side.prompt_ids)
    return [
        np.array([everywhere[feature] - own[prompt_id][feature] for feature in found])
        / max(others[prompt_id], 1)
        for prompt_id, found in zip(side.prompt_ids, features, strict=True)
    ]


def _jackknifed(values: Values) -> Values:
    """Double each value's distance from the mean.

    A similarity counts for both replies, so their mean varies twice as much as their spread suggests
    (it is a U-statistic of order two). These pseudo-values give the same mean and an honest interval.
    """
    return values if np.isnan(values).all() else 2 * values - np.nanmean(values)
