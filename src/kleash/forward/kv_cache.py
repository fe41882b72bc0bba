"""A KV cache that is allocated once, and the attention backends that fill it and read it."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from kleash.devices.placement import Placement
from kleash.forward import varlen
from kleash.forward.attention import AttentionLayer, PackedAttention, attend_batch, causal_mask
from kleash.forward.packing import Pack, by_length


@dataclass(frozen=True)
class History:
    """The keys and values of a sequence's first `length` tokens, copied out of a cache."""

    length: int
    layers: list[tuple[Tensor, Tensor]]
    """[heads, length, head_dim]."""


class KeyValueCache:
    """Room for `rows` sequences of `columns` tokens. A token's column is its position in its sequence."""

    def __init__(self, rows: int, columns: int, placement: Placement) -> None:
        self.rows, self.columns, self.placement = rows, columns, placement
        self.layers: list[tuple[Tensor, Tensor]] = []
        """Keys and values, [rows, heads, columns, head_dim], in the order in which the layers run."""
        self.is_varlen: list[bool] = []
        """Whether each layer is read by the variable-length kernel, which skips the unused columns."""

    def add_layer(self, layer: AttentionLayer, key: Tensor, value: Tensor) -> None:
        is_varlen = layer.suits_varlen(key, value, self.placement) and varlen.reads_caches()

        def allocate(states: Tensor) -> Tensor:
            # Zeros, because a mask does not hide a NaN. The variable-length kernel needs tokens outermost.
            inner = (self.columns, states.shape[1]) if is_varlen else (states.shape[1], self.columns)
            room = states.new_zeros(self.rows, *inner, states.shape[-1], dtype=self.placement.dtype)
            return room.transpose(1, 2) if is_varlen else room

        self.layers.append((allocate(key), allocate(value)))
        self.is_varlen.append(is_varlen)

    @property
    def bytes_per_token(self) -> int:
        return sum(kept.nbytes for layer in self.layers for kept in layer) // (self.rows * self.columns)

    def keep(self, rows: Sequence[int]) -> None:
        """Make `rows` the first rows, in that order. Only those that change position are copied."""
        if moves := [(target, source) for target, source in enumerate(rows) if target != source]:
            targets, sources = torch.tensor(moves, device=self.placement.device).unbind(1)
            for layer in self.layers:
                for kept in layer:
                    kept[targets] = kept[sources]

    def history(self, row: int, length: int) -> History:
        return History(
            length, [(k[row, :, :length].clone(), v[row, :, :length].clone()) for k, v in self.layers]
        )

    def close(self) -> None:
        self.layers.clear()
        if self.placement.device.type == "cuda":
            # Or lasting tensors, such as Adam's, would settle in its blocks, and crowd out the next cache.
            torch.cuda.empty_cache()


class Prefill(PackedAttention):
    """Packed attention over prompts, which also stores each of them in its own list of `rows`."""

    def __init__(self, pack: Pack, rows: Sequence[Sequence[int]], cache: KeyValueCache) -> None:
        super().__init__(pack, cache.placement)
        self._cache = cache
        self._layer = 0
        copies = [(row, slots) for own, slots in zip(rows, pack.slots, strict=True) for row in own]
        slots = np.concatenate([slots for _, slots in copies])
        row_of_slot = np.repeat([row for row, _ in copies], [len(slots) for _, slots in copies])
        indices = torch.from_numpy(np.stack([slots, row_of_slot, pack.positions[slots]]))
        self._slots, self._rows, self._columns = indices.to(cache.placement.device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._layer == len(self._cache.layers):
            self._cache.add_layer(layer, key, value)
        for kept, states in zip(self._cache.layers[self._layer], (key, value), strict=True):
            kept[self._rows, :, self._columns] = states[0].transpose(0, 1).to(kept.dtype)[self._slots]
        self._layer += 1
        return super().attend(layer, query, key, value)


class Continuation:
    """Attention for the new tokens of sequences whose beginnings are known. Each goes in its own row.

    The new tokens are packed in one row, in the order of the sequences.
    """

    def __init__(
        self, cache: KeyValueCache, rows: Sequence[int], histories: Sequence[History], counts: Sequence[int]
    ) -> None:
        self._cache, self._histories, self._layer = cache, list(zip(rows, histories, strict=True)), 0
        on_device = partial(torch.as_tensor, device=cache.placement.device)
        positions = np.concatenate(
            [one.length + np.arange(n) for one, n in zip(histories, counts, strict=True)]
        )
        self.positions, self._row_of_token = on_device(positions), on_device(np.repeat(rows, counts))
        # Sequences with a similar number of new tokens form a batch, padded with copies of their last.
        self._batches: list[tuple[Tensor, Tensor, int]] = []
        starts, sizes, padded_index, offset = (
            np.cumsum([0, *counts]),
            np.array(counts),
            np.empty_like(positions),
            0,
        )
        for group in by_length(counts):
            width = counts[group[0]]
            slots = starts[group, None] + np.minimum(np.arange(width), sizes[group, None] - 1)
            padded_index[slots.ravel()] = offset + np.arange(slots.size)
            offset += slots.size
            end = int(positions[slots].max()) + 1
            self._batches.append((on_device(np.array(rows)[group]), on_device(slots), end))
        self._padded_index = on_device(padded_index)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        if self._layer == len(self._cache.layers):
            self._cache.add_layer(layer, key, value)
        keys, values = self._cache.layers[self._layer]
        for row, history in self._histories:
            keys[row, :, : history.length], values[row, :, : history.length] = history.layers[self._layer]
        for kept, states in ((keys, key), (values, value)):
            kept[self._row_of_token, :, self.positions] = states[0].transpose(0, 1).to(kept.dtype)
        self._layer += 1
        outputs = []
        for rows, slots, end in self._batches:
            columns = torch.arange(end, device=query.device)
            mask = causal_mask(self.positions[slots.flatten()], columns, layer.window, keys.dtype)
            queries = query[0].transpose(0, 1)[slots].transpose(1, 2).to(keys.dtype)
            output = attend_batch(
                layer, queries, keys[rows, :, :end], values[rows, :, :end], mask.view(len(rows), 1, -1, end)
            )
            outputs.append(output.transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._padded_index)[None]


class CachedAttention:
    """One decoding step: attention for one new token in each of the cache's first rows.

    The positions stay on the device. The host gives only `span`, a range that they all lie in, so every
    shape depends on that and on the number of rows alone.
    """

    def __init__(self, cache: KeyValueCache, positions: Tensor, span: range) -> None:
        self._cache, self._positions, self._span = cache, positions, span
        self._rows = torch.arange(len(positions), device=positions.device)
        self._masks: dict[int | None, Tensor] = {}
        self._layer = 0

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        (keys, values), is_varlen = self._cache.layers[self._layer], self._cache.is_varlen[self._layer]
        self._layer += 1
        keys[self._rows, :, self._positions] = key[:, :, 0].to(keys.dtype)
        values[self._rows, :, self._positions] = value[:, :, 0].to(values.dtype)
        rows, heads, _, head_dim = query.shape
        if is_varlen:
            keys, values = (kept[:rows].transpose(1, 2).flatten(0, 1) for kept in (keys, values))
            output = varlen.attend(query[:, :, 0], keys, values, self._sequences, layer.scale, layer.window)
            return output[:, None]
        first, end = max(self._span.start + 1 - layer.window, 0) if layer.window else 0, self._span.stop
        if layer.window not in self._masks:
            columns = torch.arange(first, end, device=query.device)
            mask = causal_mask(self._positions, columns, layer.window, keys.dtype)
            self._masks[layer.window] = mask[:, None, None]
        # Query heads that share a KV head are treated as that head's query positions, so the cache is read
        # once.
        grouped = query.reshape(rows, keys.shape[1], -1, head_dim).to(keys.dtype)
        keys, values = keys[:rows, :, first:end], values[:rows, :, first:end]
        return attend_batch(layer, grouped, keys, values, self._masks[layer.window]).reshape(
            rows, 1, heads, -1
        )

    @cached_property
    def _sequences(self) -> varlen.Sequences:
        starts = torch.arange(len(self._positions) + 1, dtype=torch.int32, device=self._positions.device)
        columns = self._cache.columns
        return varlen.Sequences(starts, starts * columns, 1, columns, self._positions.int() + 1)
