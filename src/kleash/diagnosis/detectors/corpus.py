"""Many texts, read once for all the detectors."""

import sys
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray
from scipy import sparse

from kleash.diagnosis.detectors.identifier import Passage, identify_passages
from kleash.diagnosis.detectors.text import TOKEN, WORD, count_words, fold, prose_of
from kleash.diagnosis.statistics import Values, as_values

Indices: TypeAlias = NDArray[np.intp]
Mask: TypeAlias = NDArray[np.bool_]


@dataclass(frozen=True, eq=False)
class Texts:
    texts: Sequence[str]

    @cached_property
    def tokens(self) -> list[tuple[str, ...]]:
        return [tuple(map(sys.intern, TOKEN.findall(fold(text)))) for text in self.texts]

    @cached_property
    def words(self) -> list[tuple[str, ...]]:
        is_word = set(filter(WORD.match, set().union(*self.tokens))).__contains__
        return [tuple(filter(is_word, tokens)) for tokens in self.tokens]

    @cached_property
    def word_counts(self) -> Values:
        return as_values(map(count_words, self.texts, self.words))

    @cached_property
    def prose(self) -> list[str]:
        """In lower case, without code and formulas."""
        return [prose_of(fold(text)) for text in self.texts]

    @cached_property
    def passages(self) -> list[list[Passage]]:
        return list(map(identify_passages, self.prose))


class Corpus:
    """The old replies, the new replies and the prompts, in that order, as one array of token numbers."""

    def __init__(self, before: Texts, after: Texts, prompts: Texts) -> None:
        # A line break ends each text, so that no run of words crosses from one into the next.
        rows = [(*tokens, "\n") for tokens in chain(before.tokens, after.tokens, prompts.tokens)]
        self.vocabulary = list(dict.fromkeys(chain.from_iterable(rows)))
        self.numbers = {token: number for number, token in enumerate(self.vocabulary)}
        self.tokens = np.fromiter(map(self.numbers.__getitem__, chain.from_iterable(rows)), np.int32)
        self.rows = np.repeat(np.arange(len(rows), dtype=np.int32), list(map(len, rows)))
        """For each token, the index of its text."""
        self.is_word = np.array([WORD.match(token) is not None for token in self.vocabulary])
        self.size = len(rows)
        self.before = slice(0, len(before.texts))
        self.after = slice(self.before.stop, self.before.stop + len(after.texts))
        self.prompts = slice(self.after.stop, self.size)

    @cached_property
    def words(self) -> sparse.csr_array:
        """How often each text uses each word: [texts, vocabulary]."""
        kept = self.is_word[self.tokens]
        return tally(self.rows[kept], self.tokens[kept], (self.size, len(self.vocabulary)))

    def word_pairs(self, is_included: Mask) -> tuple[sparse.csr_array, NDArray[np.int64]]:
        """How often each text has each pair of adjacent words, [texts, pairs], and each pair's sorted key.

        A key is `first * len(vocabulary) + second`. `is_included` says which words may be in a pair.
        """
        included = is_included[self.tokens]
        starts = np.flatnonzero(included[:-1] & included[1:])
        keys = self.tokens[starts].astype(np.int64) * len(self.vocabulary) + self.tokens[starts + 1]
        keys, columns = np.unique(keys, return_inverse=True)
        return tally(self.rows[starts], columns, (self.size, len(keys))), keys


def tally(
    rows: NDArray[np.integer], columns: NDArray[np.integer], shape: tuple[int, int]
) -> sparse.csr_array:
    """How often each (row, column) occurs."""
    cells = rows.astype(np.int32, copy=False), columns.astype(np.int32, copy=False)
    return sparse.csr_array((np.ones(len(rows), np.float32), cells), shape=shape)


def with_data(matrix: sparse.csr_array, data: NDArray[np.number] | Mask) -> sparse.csr_array:
    """The same cells with other values."""
    return sparse.csr_array((data.astype(np.float32), matrix.indices, matrix.indptr), shape=matrix.shape)


def presence(counts: sparse.csr_array) -> sparse.csr_array:
    return with_data(counts, np.ones(counts.nnz))


def row_of_cells(matrix: sparse.csr_array) -> NDArray[np.int32]:
    return np.repeat(np.arange(matrix.shape[0], dtype=np.int32), np.diff(matrix.indptr))


def elsewhere(
    counts: sparse.csr_array, groups: Indices, columns: NDArray[np.integer] | None = None
) -> Values:
    """For each cell, its column's total over the rows of other groups. `columns` may name another column."""
    columns = counts.indices if columns is None else columns
    if not counts.nnz:
        return np.zeros(0)
    by_group = tally(groups, np.arange(len(groups)), (groups.max() + 1, len(groups))) @ counts
    by_group.sort_indices()
    return counts.sum(axis=0)[columns] - by_group[groups[row_of_cells(counts)], columns]


def ratio(numerators: Values, denominators: Values) -> Values:
    """NaN where the denominator is 0."""
    return np.divide(numerators, denominators, out=np.full(len(numerators), np.nan), where=denominators > 0)
