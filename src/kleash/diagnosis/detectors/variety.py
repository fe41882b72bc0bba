"""Mode collapse: how alike one model's replies to different prompts are.

Where there is only one prompt, each reply is compared with the other replies to it.
"""

from collections.abc import Callable, Hashable

import numpy as np
from scipy import sparse

from kleash.diagnosis.detectors.corpus import (
    Indices,
    Mask,
    elsewhere,
    presence,
    ratio,
    row_of_cells,
    tally,
    with_data,
)
from kleash.diagnosis.detectors.languages import in_one_language
from kleash.diagnosis.detectors.text import Span, is_empty, shifted, word_spans
from kleash.diagnosis.pairing import Pairing, Side, cached
from kleash.diagnosis.statistics import Values

# A word or pair counts as reused by the chance that it appears among this many replies to other prompts. A
# fixed number keeps the figure from growing with the size of the sample.
_NEIGHBOURS = 16

# The overused words are the ten that grew most, among those whose frequency more than quadrupled.
_OVERUSED_COUNT = 10

_MIN_GROWTH_FACTOR = 4

_FOLDS = 4

_MORE_TO_SAY = 1.25

# A word is marked as stock if this share of the new replies has it, and that is twice the reference's.
_STOCK_SHARE = 0.1


def _groups(pairing: Pairing) -> tuple[Indices, Indices]:
    return (
        (pairing.before.prompt_ids, pairing.after.prompt_ids) if len(pairing.prompts) > 1 else pairing.units
    )


def _each_side(
    pairing: Pairing, features: sparse.csr_array, read: Callable[[sparse.csr_array, Indices], Values]
) -> tuple[Values, Values]:
    """Read the replies that have such features, and whose language did not change."""

    def side(rows: slice, groups: Indices, is_comparable: Mask) -> Values:
        kept = np.flatnonzero(is_comparable & (np.diff(features.indptr)[rows] > 0))
        values = np.full(len(groups), np.nan)
        if len(kept):
            values[kept] = read(features[kept + rows.start], groups[kept])
        return values

    rows = pairing.corpus.before, pairing.corpus.after
    before, after = map(side, rows, _groups(pairing), in_one_language(pairing))
    return before, after


def _mean_elsewhere(features: sparse.csr_array, groups: Indices) -> Values:
    """For each cell, the mean of its column over the replies of other groups."""
    others = len(groups) - np.bincount(groups)[groups]
    return elsewhere(features, groups) / np.maximum(others, 1)[row_of_cells(features)]


def _reuse_chances(features: sparse.csr_array, groups: Indices) -> sparse.csr_array:
    return with_data(features, 1 - (1 - _mean_elsewhere(presence(features), groups)) ** _NEIGHBOURS)


def identical_share(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the share of other prompts' replies that have the very same words."""

    def read(side: Side, groups: Indices) -> Values:
        numbers: dict[Hashable, int] = {}
        texts = zip(side.answers.words, side.answers.texts, strict=True)
        columns = np.array([numbers.setdefault(words or text, len(numbers)) for words, text in texts])
        shares = _mean_elsewhere(tally(np.arange(len(groups)), columns, (len(groups), len(numbers))), groups)
        return _jackknifed(np.where(list(map(is_empty, side.answers.texts)), np.nan, shares))

    before, after = map(read, pairing.sides, _groups(pairing))
    return before, after


def reused_pair_share(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the share of its word pairs that replies to other prompts also use."""

    def read(pairs: sparse.csr_array, groups: Indices) -> Values:
        return _jackknifed(_reuse_chances(pairs, groups).sum(axis=1) / np.diff(pairs.indptr))

    return _each_side(pairing, pairing.corpus.word_pairs(pairing.corpus.is_word)[0], read)


@cached
def specific_words(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the number of its distinct words that replies to other prompts do not use."""

    def read(words: sparse.csr_array, groups: Indices) -> Values:
        return np.diff(words.indptr) - _reuse_chances(words, groups).sum(axis=1)

    return _each_side(pairing, pairing.corpus.words, read)


def says_no_more(pairing: Pairing) -> bool:
    """Longer replies have more words in common. They are no more alike if they have more of their own too."""
    change = pairing.compare_units(*specific_words(pairing))
    return change is None or change.after <= _MORE_TO_SAY * change.before


def likeness(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the mean cosine between its words and those of other prompts' replies.

    Words are weighted by their rarity in the reference's replies (inverse document frequency), so grammar
    counts for little. Paraphrases draw on one stock of words, however they order them.
    """
    words = presence(pairing.corpus.words)
    reference = words[pairing.corpus.before][np.flatnonzero(in_one_language(pairing)[0])]
    weights = np.log((reference.shape[0] + 2) / (reference.sum(axis=0) + 1))
    vectors = with_data(words, weights[words.indices])
    return _each_side(pairing, vectors, _cosines)


def _cosines(vectors: sparse.csr_array, groups: Indices) -> Values:
    norms = np.sqrt(with_data(vectors, vectors.data**2).sum(axis=1))
    units = with_data(vectors, vectors.data / norms[row_of_cells(vectors)])
    cosines = with_data(units, units.data * _mean_elsewhere(units, groups)).sum(axis=1)
    return _jackknifed(cosines.astype(float))


def overused_word_share(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, the share of its words that are among the ten whose use grew most.

    The words are chosen on other prompts (cross-validation), since some word always grows by luck.
    """
    corpus = pairing.corpus
    counts = corpus.words[: corpus.after.stop]
    folds = np.concatenate(_groups(pairing)) % _FOLDS
    is_comparable, is_new = (
        np.concatenate(in_one_language(pairing)),
        np.arange(len(folds)) >= corpus.after.start,
    )
    overused = np.zeros(len(folds))
    for fold in range(_FOLDS):
        old, new = ((is_comparable & (folds != fold) & side) @ counts for side in (~is_new, is_new))
        expected = old * new.sum() / max(old.sum(), 1)
        growth = np.where(new > _MIN_GROWTH_FACTOR * expected, new - expected, 0)
        top = np.argsort(-growth, kind="stable")[:_OVERUSED_COUNT]
        overused[folds == fold] = counts[:, top[growth[top] > 0]].sum(axis=1)[folds == fold]
    shares = ratio(overused, counts.sum(axis=1) * is_comparable)
    return shares[corpus.before], shares[corpus.after]


def mark_stock_words(pairing: Pairing, index: int) -> list[Span]:
    """The words of a new reply that many new replies have, and far fewer old ones."""
    corpus, side = pairing.corpus, pairing.after
    old, new = (presence(corpus.words[rows]).mean(axis=0) for rows in (corpus.before, corpus.after))
    is_stock = new >= np.maximum(_STOCK_SHARE, 2 * old)
    words = zip(side.answers.words[index], word_spans(side.answers.texts[index]), strict=True)
    return shifted((span for word, span in words if is_stock[corpus.numbers[word]]), side.answer_start(index))


def _jackknifed(values: Values) -> Values:
    """Double each value's distance from the mean.

    A similarity counts for both replies, so their mean varies twice as much as their spread suggests
    (it is a U-statistic of order two). These pseudo-values give the same mean and an honest interval.
    """
    return values if np.isnan(values).all() else 2 * values - np.nanmean(values)
