"""Sequence packing: many sequences in one row with no padding, and each shared prefix stored only once.

In a causal model a token's hidden state depends only on the tokens before it. Sequences with a common prefix
(a system prompt, or several replies to one prompt) can therefore share those states.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kleash.tokenization.sequences import Tokens, shared_length

# Attention still expands every sequence in full, so the unshared length is limited to this multiple of the
# token budget.
_MAX_UNSHARED_MULTIPLE = 4


Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    tokens: Indices
    positions: Indices
    slots: list[Indices]
    """For each sequence, the index in the packed row of each of its tokens."""


def pack(sequences: Sequence[Tokens]) -> Pack:
    tokens: list[int] = []
    positions: list[int] = []
    slots = [np.empty(0, dtype=np.int64)] * len(sequences)
    previous = 0
    # Sorted, a sequence shares its longest prefix with the one just before it.
    for index in sorted(range(len(sequences)), key=sequences.__getitem__):
        sequence = sequences[index]
        shared = shared_length(sequence, sequences[previous]) if tokens else 0
        own = np.arange(len(tokens), len(tokens) + len(sequence) - shared)
        slots[index] = np.concatenate([slots[previous][:shared], own])
        tokens.extend(sequence[shared:])
        positions.extend(range(shared, len(sequence)))
        previous = index
    return Pack(np.array(tokens, dtype=np.int64), np.array(positions, dtype=np.int64), slots)


def micro_batches(items: Sequence[Sequence[Tokens]], budget: int) -> Iterator[list[int]]:
    """Group items so that each group packs into about `budget` tokens. Yields their indices.

    An item is the sequences that must stay together, such as the two sides of a pair.
    One that is larger than the budget goes alone.
    """
    group: list[int] = []
    packed = unshared = 0
    last: Tokens = ()
    for index in sorted(range(len(items)), key=lambda i: min(items[i])):
        sequences = sorted(items[index])
        length = sum(map(len, sequences))
        alone = length - sum(map(shared_length, sequences, sequences[1:]))
        added = alone - shared_length(sequences[0], last)
        if group and (packed + added > budget or unshared + length > _MAX_UNSHARED_MULTIPLE * budget):
            yield group
            group, packed, unshared, added = [], 0, 0, alone
        group.append(index)
        packed, unshared, last = packed + added, unshared + length, sequences[-1]
    if group:
        yield group


def by_length(lengths: Sequence[int], max_padding: float = 0.25) -> Iterator[list[int]]:
    """Group indices, longest first, so that padding a group to one length wastes little."""
    group: list[int] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        # Below a few dozen tokens, another call costs more than the padding.
        padded = (len(group) + 1) * lengths[group[0]] if group else 0
        if group and lengths[group[0]] > 32 and padded > (1 + max_padding) * (real + lengths[index]):
            yield group
            group, real = [], 0
        group.append(index)
        real += lengths[index]
    if group:
        yield group
