"""Attention over packed sequences, and over a preallocated KV cache.

transformers lets a model's attention function be replaced. The replacement here calls the `attention_backend`
keyword argument (a `PackedAttention`, `Prefill` or `KeyValueCache`), so the rest of any architecture runs
unchanged.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kleash.devices.placement import Placement
from kleash.forward.packing import Indices, Pack, by_length

IMPLEMENTATION = "kleash"


# cuDNN's kernel is left out: it builds a plan for each new shape, and here nearly every call has a new shape.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionLayer:
    """One attention layer, and the options that it passes to the attention function."""

    module: nn.Module
    scale: float | None
    window: int | None
    softcap: float | None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _dispatch)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layer = AttentionLayer(
        module, options.get("scaling"), options.get("sliding_window"), options.get("softcap")
    )
    return options["attention_backend"].attend(layer, query, key, value), None


def _attend(layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> Tensor:
    """Tensors are [batch, heads, length, head_dim]. With no `mask`, attention is causal."""
    groups = query.shape[1] // key.shape[1]
    if layer.softcap is None:
        with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
            return scaled_dot_product_attention(
                query,
                key,
                value,
                mask,
                is_causal=mask is None,
                scale=layer.scale,
                enable_gqa=groups > 1,
            )
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = (query @ key.mT).float() * (layer.scale or query.shape[-1] ** -0.5)
    scores = layer.softcap * torch.tanh(scores / layer.softcap)
    if mask is None:
        mask = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return scores.masked_fill(~mask, -torch.inf).softmax(-1).to(value.dtype) @ value


class PackedAttention:
    """Causal attention within each sequence of a pack.

    Sequences of similar length are gathered into a padded batch for the fused kernel. Padding goes on the
    right, where the causal mask already hides it.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.windows_seen: set[int | None] = set()
        self._padded_batches: list[Tensor] = []
        padded_index_of_slot = np.empty(len(pack.tokens), dtype=np.int64)
        offset = 0
        for group in by_length([len(slots) for slots in pack.slots]):
            batch = np.zeros((len(group), len(pack.slots[group[0]])), dtype=np.int64)
            for row, index in zip(batch, group, strict=True):
                slots = pack.slots[index]
                row[: len(slots)] = slots
                padded_index_of_slot[slots] = np.arange(offset, offset + len(slots))
                offset += len(row)
            self._padded_batches.append(torch.from_numpy(batch).to(device))
        self._padded_index_of_slot = torch.from_numpy(padded_index_of_slot).to(device)

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, head_dim] in, [1, tokens, heads, head_dim] out."""
        self.windows_seen.add(layer.window)
        by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
        outputs = []
        for batch in self._padded_batches:
            rows, length = batch.shape
            mask = None
            if layer.window is not None and layer.window < length:
                everything = torch.ones(length, length, dtype=torch.bool, device=query.device)
                mask = everything.tril().triu(1 - layer.window)
            q, k, v = (
                states.index_select(0, batch.flatten()).unflatten(0, (rows, length)).transpose(1, 2)
                for states in by_token
            )
            outputs.append(_attend(layer, q, k, v, mask).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._padded_index_of_slot)[None]


class KeyValueCache:
    """A KV cache that is allocated once, and attention over it for one new token in each row.

    Prompts are left-padded, so that every row writes its next token to the same column.
    """

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, placement: Placement) -> None:
        device, self._dtype = placement.device, placement.dtype
        self.prompt_columns = max(prompt_lengths)
        self._shape = (len(prompt_lengths), self.prompt_columns + new_tokens)
        self._first_column = self.prompt_columns - torch.tensor(prompt_lengths, device=device)
        self._column = self.prompt_columns - 1
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._mask = torch.empty(0)

    def store(self, module: nn.Module, rows: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> None:
        """Keep the prompts' [tokens, heads, head_dim] keys and values."""
        if module not in self._layers:
            count, length = self._shape
            self._layers[module] = [
                s.new_zeros(count, s.shape[1], length, s.shape[2], dtype=self._dtype) for s in (key, value)
            ]
        for kept, states in zip(self._layers[module], (key, value), strict=True):
            kept[rows, :, columns] = states.to(self._dtype)

    def keep(self, rows: Sequence[int]) -> None:
        """Keep only `rows`, in that order. Only the rows that change position are copied."""
        order = torch.tensor(rows, device=self._first_column.device)
        moved = order.new_tensor([index for index, row in enumerate(rows) if index != row])
        sources = order[moved]
        for tensors in self._layers.values():
            for which, kept in enumerate(tensors):
                if len(moved):
                    kept[moved] = kept[sources]
                tensors[which] = kept[: len(rows)]
        self._first_column = self._first_column[order]

    def next_positions(self) -> Tensor:
        """Move on one column, and return each row's position in its own sequence."""
        self._column += 1
        columns = torch.arange(self._column + 1, device=self._first_column.device)
        self._mask = (columns >= self._first_column[:, None])[:, None, None]
        return self._column - self._first_column

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, head_dim] in, [rows, 1, heads, head_dim] out."""
        keys, values = self._layers[layer.module]
        keys[:, :, self._column], values[:, :, self._column] = key[:, :, 0], value[:, :, 0]
        end = self._column + 1
        seen = slice(0 if layer.window is None else max(end - layer.window, 0), end)
        # Query heads that share a KV head are treated as that head's query positions, so the cache is read
        # once.
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
        output = _attend(layer, grouped, keys[:, :, seen], values[:, :, seen], self._mask[..., seen])
        return output.reshape(len(query), 1, query.shape[1], -1)


class Prefill(PackedAttention):
    """Packed attention over prompts that also fills their rows of a cache."""

    def __init__(self, pack: Pack, rows: Sequence[int], cache: KeyValueCache, device: torch.device) -> None:
        super().__init__(pack, device)
        self._cache = cache
        slots: Indices = np.concatenate(pack.slots)
        lengths = np.array([len(own) for own in pack.slots])
        columns = pack.positions[slots] + np.repeat(cache.prompt_columns - lengths, lengths)
        self._slots, self._rows, self._columns = (
            torch.from_numpy(indices).to(device) for indices in (slots, np.repeat(rows, lengths), columns)
        )

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (states[0].transpose(0, 1)[self._slots] for states in (key, value))
        self._cache.store(layer.module, self._rows, self._columns, keys, values)
        return super().attend(layer, query, key, value)
