"""Many sequences in one row with no padding, and each shared prefix only once.

In a causal model a token's state depends only on the tokens before it. Sequences that begin alike (a system
prompt, several replies to one prompt) can therefore share those states.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from kleash.tokenization.sequences import Tokens, shared_length

# Attention sees each sequence whole, shared prefix or not, so sharing can stretch a budget only so far.
_MOST_SHARING = 4


Indices = NDArray[np.int64]


@dataclass(frozen=True)
class Pack:
    tokens: Indices
    positions: Indices
    slots: list[Indices]
    """For each sequence, where each of its tokens lies in the row."""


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
    packed = whole = 0
    last: Tokens = ()
    for index in sorted(range(len(items)), key=lambda i: min(items[i])):
        sequences = sorted(items[index])
        length = sum(map(len, sequences))
        alone = length - sum(map(shared_length, sequences, sequences[1:]))
        added = alone - shared_length(sequences[0], last)
        if group and (packed + added > budget or whole + length > _MOST_SHARING * budget):
            yield group
            group, packed, whole, added = [], 0, 0, alone
        group.append(index)
        packed, whole, last = packed + added, whole + length, sequences[-1]
    if group:
        yield group


def by_length(lengths: Sequence[int], most_padding: float = 0.25) -> Iterator[list[int]]:
    """Group indices, longest first, so that padding a group to one length wastes little."""
    group: list[int] = []
    real = 0
    for index in sorted(range(len(lengths)), key=lambda i: -lengths[i]):
        # Below a few dozen tokens, another call costs more than the padding.
        padded = (len(group) + 1) * lengths[group[0]] if group else 0
        if group and lengths[group[0]] > 32 and padded > (1 + most_padding) * (real + lengths[index]):
            yield group
            group, real = [], 0
        group.append(index)
        real += lengths[index]
    if group:
        yield group
