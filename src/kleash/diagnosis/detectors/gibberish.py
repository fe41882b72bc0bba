"""Whether replies are language at all: whether their words are words, and come in a usual order."""

import numpy as np

from kleash.diagnosis.detectors.corpus import Corpus, Mask, elsewhere, with_data
from kleash.diagnosis.detectors.identifier import NO_LANGUAGE, probabilities
from kleash.diagnosis.detectors.languages import in_one_language
from kleash.diagnosis.detectors.text import SENTENCE_WORDS, WORD, Span
from kleash.diagnosis.pairing import Pairing, Side, cached
from kleash.diagnosis.statistics import Values, as_values

# Names and terms of art are rare words too, but they are a small part of a reply.
_FEWEST_STRANGE_WORDS, _LEAST_STRANGE_SHARE = 4, 0.25

# Real words identify their language more surely the more of them there are. Each adds this much to the
# probability that is expected, up to a most.
_SURENESS_PER_WORD, _MOST_SURENESS = 0.04, 0.8

# A floor on the share of word pairs that were seen elsewhere, as a fraction of the reference's share. Below
# it, those few say nothing about the rest.
_MIN_COVERAGE = 0.2

_MIN_SEEN_PAIRS = 30


@cached
def _whole_corpus(pairing: Pairing) -> Corpus:
    if pairing.before.thinks or pairing.after.thinks:
        return Corpus(pairing.before.whole, pairing.after.whole, pairing.asked)
    return pairing.corpus


@cached
def _strange_words(pairing: Pairing) -> set[str]:
    """The words that are used only once, in all the replies and prompts together."""
    corpus = _whole_corpus(pairing)
    once = (corpus.vocabulary[number] for number in np.flatnonzero(corpus.words.sum(axis=0) == 1))
    return {word for word in once if len(word) > 2 and not word[0].isdigit()}


def _garbled(pairing: Pairing, side: Side, index: int) -> tuple[float, list[Span]]:
    """The share of a reply's prose that is in no language, and where that is.

    Rare words of a real language still identify it. Random letters and scrambled words identify none.
    """
    prose, passages, strange = side.whole.prose[index], side.whole.passages[index], _strange_words(pairing)
    if noise := [p.span for p in passages if p.language == NO_LANGUAGE]:
        sampled = sum(end - start for (start, end), _ in passages)
        return sum(end - start for start, end in noise) / sampled, noise
    words = side.whole.words[index]
    if (
        "\ufffd" not in prose
        and sum(map(strange.__contains__, words)) < _LEAST_STRANGE_SHARE * len(words) / 2
    ):
        return 0.0, []
    matches = list(WORD.finditer(prose))
    odd = [match for match in matches if match.group() in strange or "\ufffd" in match.group()]
    share = sum(len(match.group()) for match in odd) / max(sum(len(match.group()) for match in matches), 1)
    if len(odd) < _FEWEST_STRANGE_WORDS or share < _LEAST_STRANGE_SHARE:
        return 0.0, []
    chances = probabilities(match.group() for match in odd[:100])
    expected = min(_SURENESS_PER_WORD * len(odd), _MOST_SURENESS)
    is_language = any(chance >= expected for code, chance in chances.items() if code != NO_LANGUAGE)
    return (0.0, []) if is_language else (share, [match.span() for match in odd])


def garbled_share(pairing: Pairing) -> tuple[Values, Values]:
    before, after = (
        as_values(_garbled(pairing, side, index)[0] for index in range(len(side.replies)))
        for side in pairing.sides
    )
    return before, after


def mark_garbled(pairing: Pairing, index: int) -> list[Span]:
    return _garbled(pairing, pairing.after, index)[1]


def word_order(pairing: Pairing) -> tuple[Values, Values]:
    """How often neighbouring words come in their usual order ("of the") rather than reversed ("the of").

    It is 1 if always, and 0 for words in random order, whatever the language. The usual order comes from
    other prompts and their replies, so neither side is measured against itself.
    """
    corpus = _whole_corpus(pairing)
    size = len(corpus.vocabulary)
    counts, keys = corpus.word_pairs(corpus.is_word & [token[0].isalpha() for token in corpus.vocabulary])
    # A prompt's pairs count as its own, or a reply would be credited for echoing them.
    first_units = pairing.units[0][np.unique(pairing.before.prompt_ids, return_index=True)[1]]
    groups = np.concatenate([*pairing.units, first_units])
    reversed_keys = keys % size * size + keys // size
    reverse = np.minimum(np.searchsorted(keys, reversed_keys), len(keys) - 1)
    against = (
        elsewhere(counts, groups, reverse[counts.indices]) * (keys[reverse] == reversed_keys)[counts.indices]
    )
    signs = np.sign(elsewhere(counts, groups) - against) * counts.data
    pairs, net, seen = (with_data(counts, data).sum(axis=1) for data in (counts.data, signs, np.abs(signs)))

    def measured(rows: slice, is_comparable: Mask) -> Values:
        return np.where(is_comparable & (pairs[rows] + 1 >= SENTENCE_WORDS), pairs[rows], np.nan)

    old, new = map(measured, (corpus.before, corpus.after), in_one_language(pairing))
    # A few short replies share too few pairs to show what the usual order is.
    if seen[corpus.before][old > 0].sum() < _MIN_SEEN_PAIRS or not (new > 0).any():
        return old * np.nan, new * np.nan
    floor = _MIN_COVERAGE * float(np.nanmean(seen[corpus.before] / old))
    return (
        _ratio(net[corpus.before] / old, seen[corpus.before] / old, floor),
        _ratio(net[corpus.after] / new, seen[corpus.after] / new, floor),
    )


def _ratio(net: Values, seen: Values, floor: float) -> Values:
    """Linearize mean(net) / mean(seen): a value for each reply, with that ratio's mean and variance."""
    coverage = max(float(np.nanmean(seen)), floor)
    ratio = np.nanmean(net) / coverage
    return ratio + (net - np.nanmean(net) - ratio * (seen - np.nanmean(seen))) / coverage
