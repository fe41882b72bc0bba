"""Whether replies read as language about their prompts, judged with no model but the texts at hand.

What is known of the language always comes from other prompts' replies, so neither side is measured against
itself, and two samples of one model score alike.
"""

import re
from collections import Counter
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from kleash.diagnosis.detectors.text import UNSPACED, split_words
from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import Values, by_prompt

SENTENCE_WORDS = 6
"""A shorter reply is not asked to read as a sentence."""

# Ordinary words cost 2 to 5 bits a byte under the model below, and random letters about 7.
_GARBLED_BITS = 5.5

_SMOOTHING = 8.0

_FEWEST_KNOWN_WORDS = 20

# Where hardly any pair has been seen before, the few that have been say nothing of the rest.
_LEAST_TURNOUT = 0.05

_FEWEST_VOTES = 30

_RIVAL_PROMPTS = 200

_STEM = 5


_EDGES = re.compile(r"^[\W_]+|[\W_]+$")

_PIECE = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def garbled_share(pairing: Pairing) -> tuple[Values, Values]:
    """The share of each reply that is spelled unlike anything in the prompts and the reference's replies."""
    before, after = pairing.before, pairing.after
    texts = [reply.completion for reply in before.replies + after.replies] + list(pairing.prompts)
    # Prompts belong to no reply, so every reply may learn from all of them.
    owners = np.concatenate([before.owners, after.owners, np.full(len(pairing.prompts), -1)])
    first_after, first_prompt = len(before.replies), len(before.replies) + len(after.replies)
    pieces = [(place, piece) for place, text in enumerate(texts) for piece in _spelled_pieces(text)]
    places = np.array([place for place, _ in pieces], dtype=np.intp)
    teaches = (places < first_after) | (places >= first_prompt)
    shares = np.full(len(texts), np.nan)
    known = {piece for (_, piece), is_known in zip(pieces, teaches, strict=True) if is_known}
    if len(known) >= _FEWEST_KNOWN_WORDS:
        spellings = [piece for _, piece in pieces]
        garbled = _bits_a_byte(spellings, owners[places], teaches) > _GARBLED_BITS
        sizes = np.array([len(piece) for piece in spellings])
        shares = by_prompt(np.repeat(garbled, sizes).astype(float), np.repeat(places, sizes), len(texts))
    return shares[:first_after], shares[first_after:first_prompt]


def _spelled_pieces(text: str) -> list[str]:
    """What lies between spaces, without numbers, rules or the punctuation around a word."""
    pieces = (_EDGES.sub("", piece[:100]) or piece for piece in text.lower().split())
    return [piece for piece in pieces if len({mark for mark in piece if not mark.isdigit()}) >= 3]


def _bits_a_byte(pieces: list[str], owners: NDArray[np.intp], teaches: NDArray[np.bool_]) -> Values:
    """Each piece's surprise under a byte trigram model of the teaching pieces of other owners."""
    encoded = [piece.encode(errors="replace") + b" " for piece in pieces]
    piece_of = np.repeat(np.arange(len(pieces)), [len(piece) for piece in encoded])
    stream = np.frombuffer(b"  " + b"".join(encoded), dtype=np.uint8).astype(np.int64)
    byte, last = stream[2:], stream[1:-1]
    last_two = np.where(last == ord(" "), 0, stream[:-2]) * 256 + last
    owner, weight = owners[piece_of].astype(np.int64) + 1, teaches[piece_of].astype(float)

    def count(keys: NDArray[np.int64]) -> Values:
        inverse = np.unique(keys, return_inverse=True)[1]
        return np.bincount(inverse, weights=weight).astype(np.float64)[inverse]

    def elsewhere(keys: NDArray[np.int64]) -> Values:
        return count(keys) - count(keys + (owner << 24))

    probability = np.full(len(byte), 1 / 256)
    for context in (np.zeros_like(byte), last, last_two):
        seen = elsewhere(context * 256 + byte)
        probability = (seen + _SMOOTHING * probability) / (elsewhere(context) + _SMOOTHING)
    return by_prompt(-np.log2(probability), piece_of, len(pieces))


def word_order(pairing: Pairing) -> tuple[Values, Values]:
    """How often neighbouring words come in their usual order ("of the") rather than reversed ("the of").

    It is 1 if always, and 0 for words in random order, whatever the language.
    """
    sides = (pairing.before, pairing.after)
    pairs = [[_neighbours(reply.completion) for reply in side.replies] for side in sides]
    # A prompt's pairs count as its own, or a reply would be credited for echoing them.
    own = [Counter(_neighbours(prompt)) for prompt in pairing.prompts]
    for side, found in zip(sides, pairs, strict=True):
        for owner, neighbours in zip(side.owners, found, strict=True):
            own[owner].update(neighbours)
    everywhere: Counter[tuple[str, str]] = Counter()
    for counts in own:
        everywhere.update(counts)

    def votes(owner: int, neighbours: list[tuple[str, str]]) -> tuple[float, float]:
        """Usual less reversed, and the two together, as shares of a reply's pairs."""
        if len(neighbours) + 1 < SENTENCE_WORDS:
            return np.nan, np.nan
        mine, all_ = own[owner].get, everywhere.get
        leads = [all_((a, b), 0) - mine((a, b), 0) - all_((b, a), 0) + mine((b, a), 0) for a, b in neighbours]
        signs = np.sign(leads)
        return signs.mean(), np.abs(signs).mean()

    before, after = (
        np.array(list(map(votes, side.owners, found))).T for side, found in zip(sides, pairs, strict=True)
    )
    # A few short replies share too few pairs to show what the usual order is.
    if np.nansum(before[1] * [len(neighbours) for neighbours in pairs[0]]) < _FEWEST_VOTES:
        return np.full(len(pairs[0]), np.nan), np.full(len(pairs[1]), np.nan)
    return _ratio(*before), _ratio(*after)


def _neighbours(text: str) -> list[tuple[str, str]]:
    # Compounds stay whole: "well-known" is in order however the words around it are shuffled.
    return list(
        pairwise(filter(None, (_EDGES.sub("", piece[:100]) for piece in _PIECE.findall(text.lower()))))
    )


def _ratio(net: Values, cast: Values) -> Values:
    """A value for each reply whose mean is mean(net) / mean(cast), with that ratio's variance."""
    if np.isnan(cast).all():
        return cast
    turnout = max(float(np.nanmean(cast)), _LEAST_TURNOUT)
    ratio = np.nanmean(net) / turnout
    return ratio + (net - np.nanmean(net) - ratio * (cast - np.nanmean(cast))) / turnout


def relevance(pairing: Pairing) -> tuple[Values, Values]:
    """How well a reply's rarer words pick out its own prompt: 1 if against every other, 0 for chance."""
    stems = [{word[:_STEM] for word in split_words(prompt)} for prompt in pairing.prompts]
    columns = {stem: column for column, stem in enumerate(sorted(set().union(*stems)))}

    def incidence(rows: list[set[str]]) -> sparse.csr_array:
        cells = [(row, columns[stem]) for row, found in enumerate(rows) for stem in found if stem in columns]
        places = np.array(cells, dtype=np.intp).reshape(-1, 2).T
        return sparse.csr_array((np.ones(len(cells)), tuple(places)), shape=(len(rows), len(columns)))

    holds = incidence(stems)
    weighted = holds.multiply(np.log(len(stems) / holds.sum(axis=0)) ** 2).tocsr()
    norms = np.sqrt(weighted.sum(axis=1)) + 1e-9
    rivals = np.unique(np.linspace(0, len(stems) - 1, _RIVAL_PROMPTS).astype(int))

    def score(side: Side) -> Values:
        replies = incidence([{word[:_STEM] for word in words} for words in side.words])
        own = replies.multiply(weighted[side.owners]).sum(axis=1) / norms[side.owners]
        others = (replies @ weighted[rivals].T).toarray() / norms[rivals]
        beats = np.sign(np.round(own[:, None] - others, 9)).sum(axis=1)
        faced = np.maximum(len(rivals) - np.isin(side.owners, rivals), 1)
        return np.where(side.word_counts > 0, beats / faced, np.nan)

    return score(pairing.before), score(pairing.after)
