"""The n-grams whose use grew most. They catch habits that no word list expects, in any language.

A phrase must grow for its own sake. "Of the" is in more replies whenever replies get longer, and every word
of a language grows when replies switch to it.
"""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from kleash.diagnosis.detectors.corpus import Indices, presence, tally
from kleash.diagnosis.detectors.languages import in_one_language
from kleash.diagnosis.detectors.text import UNSPACED, count_words
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.statistics import FEWEST_PROMPTS, Estimate, Values, by_prompt, compare, sign_test

_MAX_TOKENS = 14
_MAX_WORDS = 7

_MOST_PHRASES = 8

_ALPHA = 0.05

_LEAST_GROWTH = 0.05

# How many times more often, per word of text, the new replies must use a phrase.
_LEAST_RATE_RATIO = 2.5

# A word that makes up this share of the reference's text is grammar. One or two such words say
# nothing, unless their use grew this many times over.
_COMMON_FREQUENCY = 0.002
_COMMON_RATE_RATIOS = {1: 25.0, 2: 5.0}

# A longer phrase stands in for a part of it if it accounts for this much of the part's growth.
_ACCOUNTS_FOR = 0.6

_JOINERS = (",", "-", "、", "，")
_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])| (?=,)| ?([-、，]) ?")

Tokens = tuple[str, ...]


@dataclass(frozen=True)
class Phrase:
    text: str
    before: float
    """The share of replies that contain it."""
    after: float
    growth: Estimate
    reward: Estimate | None
    """How much more a reply with it scores than one to the same prompt without. It need not be the cause."""


@dataclass(frozen=True, eq=False)
class _Candidate:
    tokens: Tokens
    growth: float
    holders: Indices
    """The replies that contain it, old and new, as rows of the corpus."""

    @property
    def key(self) -> str:
        return f" {' '.join(self.tokens)} "


def mine_phrases(pairing: Pairing) -> tuple[Phrase, ...]:
    grown = sorted(_grown(pairing), key=lambda one: (-one.growth, -len(one.tokens), one.tokens))
    keys = [one.key for one in grown]
    chosen: list[_Candidate] = []
    for candidate, key in zip(grown, keys, strict=True):
        if len(chosen) == _MOST_PHRASES:
            break
        if any(_overlap(candidate, other) for other in chosen):
            continue
        least = _ACCOUNTS_FOR * candidate.growth
        longer = [one for one, text in zip(grown, keys, strict=True) if one.growth >= least and key in text]
        longest = max(longer, key=lambda one: len(one.tokens))
        if not any(_overlap(longest, other) for other in chosen):
            chosen.append(longest)
    return tuple(_describe(one, pairing) for one in sorted(chosen, key=lambda one: -one.growth))


def _frequent_ngrams(pairing: Pairing) -> Iterator[tuple[NDArray[np.int32], sparse.csr_array]]:
    """For each length, the n-grams that many new replies use: their tokens, and their counts in each reply.

    An n-gram can be frequent only if the one that it extends is, so each length looks at fewer places.
    """
    corpus = pairing.corpus
    may_continue = corpus.is_word | [token in _JOINERS for token in corpus.vocabulary]
    starts = np.flatnonzero(corpus.is_word[corpus.tokens] & (corpus.rows < corpus.after.stop))
    numbers = np.zeros(len(starts), dtype=np.int64)
    fewest = max(FEWEST_PROMPTS, _LEAST_GROWTH * len(pairing.after.replies))
    for size in range(1, _MAX_TOKENS + 1):
        last = corpus.tokens[starts + size - 1]
        starts, keys = (kept[may_continue[last]] for kept in (starts, numbers * len(may_continue) + last))
        new_keys, uses = np.unique(keys[corpus.rows[starts] >= corpus.after.start], return_counts=True)
        frequent = new_keys[uses >= fewest]
        if not len(frequent):
            return
        numbers = np.minimum(np.searchsorted(frequent, keys), len(frequent) - 1)
        starts, numbers = (kept[frequent[numbers] == keys] for kept in (starts, numbers))
        places = np.zeros(len(frequent), dtype=np.intp)
        places[numbers] = starts
        counts = tally(corpus.rows[starts], numbers, (corpus.after.stop, len(frequent)))
        yield corpus.tokens[places[:, None] + np.arange(size)], counts


def _grown(pairing: Pairing) -> Iterator[_Candidate]:
    """The phrases that grew significantly, with a Bonferroni correction, and faster than the text did."""
    corpus, is_comparable = pairing.corpus, np.concatenate(in_one_language(pairing))
    is_new = np.arange(corpus.after.stop) >= corpus.after.start
    old_words, new_words = (
        (is_comparable & side) @ corpus.words[: len(is_new)] for side in (~is_new, is_new)
    )
    is_common = old_words >= max(_COMMON_FREQUENCY * old_words.sum(), FEWEST_PROMPTS)
    units = np.concatenate(pairing.units)
    signed_shares = np.concatenate(
        [sign / np.bincount(own)[own] for sign, own in zip((-1, 1), pairing.units, strict=True)]
    )
    by_unit = sparse.csr_array((signed_shares * is_comparable, (units, np.arange(len(units)))))
    levels = list(_frequent_ngrams(pairing))
    tested = sum(len(ngrams) for ngrams, _ in levels)
    for ngrams, counts in levels:
        changes = by_unit @ presence(counts)
        rises, falls = (changes > 1e-6).sum(axis=0), (changes < -1e-6).sum(axis=0)
        growth = changes.sum(axis=0) / changes.shape[0]
        old, new = ((is_comparable & side) @ counts for side in (~is_new, is_new))
        rate_ratios = new * old_words.sum() / np.maximum(old * new_words.sum(), 1e-9)
        grew = (sign_test(rises, falls) * tested < _ALPHA) & (growth >= _LEAST_GROWTH)
        holders = counts.tocsc()
        for column in np.flatnonzero(grew & corpus.is_word[ngrams[:, -1]]):
            tokens = tuple(corpus.vocabulary[number] for number in ngrams[column])
            if _is_telling(tokens, bool(is_common[ngrams[column]].all()), rate_ratios[column]):
                rows = holders.indices[holders.indptr[column] : holders.indptr[column + 1]]
                yield _Candidate(tokens, round(float(growth[column]), 6), rows)


def _is_telling(tokens: Tokens, are_common: bool, rate_ratio: float) -> bool:
    size = count_words("".join(tokens), [token for token in tokens if token not in _JOINERS])
    least = _COMMON_RATE_RATIOS.get(math.ceil(size), _LEAST_RATE_RATIO) if are_common else _LEAST_RATE_RATIO
    return 1 <= size <= _MAX_WORDS and rate_ratio >= least and any(token[0].isalpha() for token in tokens)


def _overlap(one: _Candidate, other: _Candidate) -> bool:
    """Whether two phrases have half of the shorter one's words in common."""
    words, others = set(one.tokens), set(other.tokens)
    return 2 * len(words & others) >= min(len(words), len(others))


def _describe(candidate: _Candidate, pairing: Pairing) -> Phrase:
    corpus = pairing.corpus
    held = np.zeros(corpus.after.stop)
    held[candidate.holders] = 1
    change = pairing.compare_units(held[corpus.before], held[corpus.after])
    assert change is not None
    rewards = np.concatenate(pairing.values(lambda reply: reply.reward))
    units = np.concatenate(pairing.units)

    def mean_reward(holds: int) -> Values:
        return by_prompt(np.where(held == holds, rewards, np.nan), units, units.max() + 1)

    reward = compare(mean_reward(0), mean_reward(1))
    text = _NEEDLESS_SPACE.sub(r"\1", " ".join(candidate.tokens))
    return Phrase(text, change.before, change.after, change.difference, reward.difference if reward else None)
