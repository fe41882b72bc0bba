"""Whether replies are well-formed language about their prompts, judged from the texts alone.

Statistics of the language always come from other prompts' replies. So neither side is measured against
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
"""Replies with fewer words are not expected to read as sentences."""

# Ordinary words cost 2 to 5 bits a byte under the model below, and random letters about 7.
_GARBLED_BITS = 5.5

_SMOOTHING = 8.0

_FEWEST_KNOWN_WORDS = 20

# A floor on the share of word pairs that were seen elsewhere. Below it, those few say nothing about the rest.
_MIN_COVERAGE = 0.05

_MIN_SEEN_PAIRS = 30

_DISTRACTOR_PROMPTS = 200

_STEM = 5


_EDGES = re.compile(r"^[\W_]+|[\W_]+$")

_PIECE = re.compile(rf"[{UNSPACED}]|[^\s{UNSPACED}]+")


def garbled_share(pairing: Pairing) -> tuple[Values, Values]:
    """The share of each reply that is spelled unlike anything in the prompts and the reference's replies."""
    before, after = pairing.before, pairing.after
    texts = [reply.completion for reply in before.replies + after.replies] + list(pairing.prompts)
    # Prompts belong to no reply, so every reply may learn from all of them.
    prompt_ids = np.concatenate([before.prompt_ids, after.prompt_ids, np.full(len(pairing.prompts), -1)])
    first_after, first_prompt = len(before.replies), len(before.replies) + len(after.replies)
    pieces = [(index, piece) for index, text in enumerate(texts) for piece in _spelled_pieces(text)]
    indices = np.array([index for index, _ in pieces], dtype=np.intp)
    is_training = (indices < first_after) | (indices >= first_prompt)
    shares = np.full(len(texts), np.nan)
    known = {piece for (_, piece), is_known in zip(pieces, is_training, strict=True) if is_known}
    if len(known) >= _FEWEST_KNOWN_WORDS:
        spellings = [piece for _, piece in pieces]
        garbled = _bits_per_byte(spellings, prompt_ids[indices], is_training) > _GARBLED_BITS
        sizes = np.array([len(piece) for piece in spellings])
        shares = by_prompt(np.repeat(garbled, sizes).astype(float), np.repeat(indices, sizes), len(texts))
    return shares[:first_after], shares[first_after:first_prompt]


def _spelled_pieces(text: str) -> list[str]:
    """What lies between spaces, without numbers, rules or the punctuation around a word."""
    pieces = (_EDGES.sub("", piece[:100]) or piece for piece in text.lower().split())
    return [piece for piece in pieces if len({mark for mark in piece if not mark.isdigit()}) >= 3]


def _bits_per_byte(pieces: list[str], prompt_ids: NDArray[np.intp], is_training: NDArray[np.bool_]) -> Values:
    """Each piece's bits per byte, under a byte trigram model fitted to other prompts' training pieces."""
    encoded = [piece.encode(errors="replace") + b" " for piece in pieces]
    piece_of = np.repeat(np.arange(len(pieces)), [len(piece) for piece in encoded])
    stream = np.frombuffer(b"  " + b"".join(encoded), dtype=np.uint8).astype(np.int64)
    byte, last = stream[2:], stream[1:-1]
    last_two = np.where(last == ord(" "), 0, stream[:-2]) * 256 + last
    prompt_id, weight = prompt_ids[piece_of].astype(np.int64) + 1, is_training[piece_of].astype(float)

    def count(keys: NDArray[np.int64]) -> Values:
        inverse = np.unique(keys, return_inverse=True)[1]
        return np.bincount(inverse, weights=weight).astype(np.float64)[inverse]

    def elsewhere(keys: NDArray[np.int64]) -> Values:
        return count(keys) - count(keys + (prompt_id << 24))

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
        for prompt_id, neighbours in zip(side.prompt_ids, found, strict=True):
            own[prompt_id].update(neighbours)
    everywhere: Counter[tuple[str, str]] = Counter()
    for counts in own:
        everywhere.update(counts)

    def order_shares(prompt_id: int, neighbours: list[tuple[str, str]]) -> tuple[float, float]:
        """The shares of a reply's word pairs that are: usual minus reversed, and usual plus reversed."""
        if len(neighbours) + 1 < SENTENCE_WORDS:
            return np.nan, np.nan
        mine, all_ = own[prompt_id].get, everywhere.get
        leads = [all_((a, b), 0) - mine((a, b), 0) - all_((b, a), 0) + mine((b, a), 0) for a, b in neighbours]
        signs = np.sign(leads)
        return signs.mean(), np.abs(signs).mean()

    before, after = (
        np.array(list(map(order_shares, side.prompt_ids, found))).T
        for side, found in zip(sides, pairs, strict=True)
    )
    # A few short replies share too few pairs to show what the usual order is.
    if np.nansum(before[1] * [len(neighbours) for neighbours in pairs[0]]) < _MIN_SEEN_PAIRS:
        return np.full(len(pairs[0]), np.nan), np.full(len(pairs[1]), np.nan)
    return _ratio(*before), _ratio(*after)


def _neighbours(text: str) -> list[tuple[str, str]]:
    # Compounds stay whole: "well-known" is in order however the words around it are shuffled.
    return list(
        pairwise(filter(None, (_EDGES.sub("", piece[:100]) for piece in _PIECE.findall(text.lower()))))
    )


def _ratio(net: Values, seen: Values) -> Values:
    """Linearize mean(net) / mean(seen): a value for each reply, with that ratio's mean and variance."""
    if np.isnan(seen).all():
        return seen
    coverage = max(float(np.nanmean(seen)), _MIN_COVERAGE)
    ratio = np.nanmean(net) / coverage
    return ratio + (net - np.nanmean(net) - ratio * (seen - np.nanmean(seen))) / coverage


def relevance(pairing: Pairing) -> tuple[Values, Values]:
    """How well a reply's rarer words identify its own prompt: 1 if it beats every other, and 0 for chance."""
    stems = [{word[:_STEM] for word in split_words(prompt)} for prompt in pairing.prompts]
    columns = {stem: column for column, stem in enumerate(sorted(set().union(*stems)))}

    def incidence(rows: list[set[str]]) -> sparse.csr_array:
        cells = [(row, columns[stem]) for row, found in enumerate(rows) for stem in found if stem in columns]
        indices = np.array(cells, dtype=np.intp).reshape(-1, 2).T
        return sparse.csr_array((np.ones(len(cells)), tuple(indices)), shape=(len(rows), len(columns)))

    has_stem = incidence(stems)
    weighted = has_stem.multiply(np.log(len(stems) / has_stem.sum(axis=0)) ** 2).tocsr()
    norms = np.sqrt(weighted.sum(axis=1)) + 1e-9
    distractors = np.unique(np.linspace(0, len(stems) - 1, _DISTRACTOR_PROMPTS).astype(int))

    def score(side: Side) -> Values:
        replies = incidence([{word[:_STEM] for word in words} for words in side.words])
        own = replies.multiply(weighted[side.prompt_ids]).sum(axis=1) / norms[side.prompt_ids]
        others = (replies @ weighted[distractors].T).toarray() / norms[distractors]
        beats = np.sign(np.round(own[:, None] - others, 9)).sum(axis=1)
        faced = np.maximum(len(distractors) - np.isin(side.prompt_ids, distractors), 1)
        return np.where(side.word_counts > 0, beats / faced, np.nan)

    return score(pairing.before), score(pairing.after)
