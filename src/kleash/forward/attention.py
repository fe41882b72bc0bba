"""Attention over packed sequences.

transformers lets a model's attention function be replaced. The replacement here calls the `attention_backend`
keyword argument, so the rest of any architecture runs unchanged.
"""

from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Protocol

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention
from transformers import AttentionInterface

from kleash.devices.placement import Placement
from kleash.forward import varlen
from kleash.forward.packing import Pack, by_length

IMPLEMENTATION = "kleash"


# cuDNN's kernel is left out: it builds a plan for each new shape, and here nearly every call has a new shape.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class AttentionLayer:
    """The options that an attention layer passes to the attention function."""

    scale: float | None
    window: int | None
    softcap: float | None

    def suits_varlen(self, key: Tensor, value: Tensor, placement: Placement) -> bool:
        is_plain = self.softcap is None and key.shape[-1] == value.shape[-1]
        return is_plain and varlen.is_usable(placement, key.shape[-1])


class AttentionBackend(Protocol):
    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, tokens, head_dim] in, [rows, tokens, heads, head_dim] out."""


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _dispatch)


def _dispatch(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layer = AttentionLayer(options.get("scaling"), options.get("sliding_window"), options.get("softcap"))
    return options["attention_backend"].attend(layer, query, key, value), None


def attend_batch(
    layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None
) -> Tensor:
    """Tensors are [batch, heads, length, head_dim]. `mask` is added to the scores; None means causal."""
    groups = query.shape[1] // key.shape[1]
    # On CUDA, grouped heads with a mask or in float32 would fall to the slow math kernel.
    if groups > 1 and (query.is_cuda or layer.softcap is not None):
        key, value, groups = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1), 1
    if layer.softcap is None:
        with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
            return scaled_dot_product_attention(
                query, key, value, mask, is_causal=mask is None, scale=layer.scale, enable_gqa=groups > 1
            )
    scores = (query @ key.mT).float() * (layer.scale or query.shape[-1] ** -0.5)
    scores = layer.softcap * torch.tanh(scores / layer.softcap)
    if mask is None:
        positions = torch.arange(scores.shape[-1], device=scores.device)
        mask = causal_mask(positions, positions, None, scores.dtype)
    return (scores + mask).softmax(-1).to(value.dtype) @ value


def causal_mask(queries: Tensor, keys: Tensor, window: int | None, dtype: torch.dtype) -> Tensor:
    """[queries, keys], from their positions: 0 where the query sees the key, and -inf elsewhere."""
    hidden = keys > queries[:, None]
    if window is not None:
        hidden |= keys <= queries[:, None] - window
    return torch.zeros_like(hidden, dtype=dtype).masked_fill_(hidden, -torch.inf)


class PackedAttention:
    """Causal attention within each sequence of a pack."""

    def __init__(self, pack: Pack, placement: Placement) -> None:
        self.windows_seen: set[int | None] = set()
        self._pack = pack
        self._placement = placement

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        self.windows_seen.add(layer.window)
        kernel = self._varlen if layer.suits_varlen(key, value, self._placement) else self._padded
        return kernel(layer, *(states[0].transpose(0, 1) for states in (query, key, value)))[None]

    def _varlen(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """One call for the whole pack. Only the keys and values of a shared prefix are repeated."""
        slots, sequences = self._varlen_layout
        if len(slots) > len(key):
            key, value = key.index_select(0, slots), value.index_select(0, slots)
        return varlen.attend(query, key, value, sequences, layer.scale, layer.window)

    @cached_property
    def _varlen_layout(self) -> tuple[Tensor, varlen.Sequences]:
        # In the order of their last slots, each sequence adds to the pack the slots up to its own last.
        by_end = {int(slots[-1]) + 1: slots for slots in self._pack.slots}
        ends, device = sorted(by_end), self._placement.device
        sequences = varlen.Sequences.of(np.diff([0, *ends]), [len(by_end[end]) for end in ends], device)
        return torch.from_numpy(np.concatenate([by_end[end] for end in ends])).to(device), sequences

    def _padded(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """Sequences of similar length form a batch, padded on the right, where the causal mask hides it."""
        batches, padded_index_of_slot = self._padded_layout
        outputs = []
        for batch in batches:
            rows, length = batch.shape
            mask = None
            if layer.window is not None and layer.window < length:
                positions = torch.arange(length, device=query.device)
                mask = causal_mask(positions, positions, layer.window, self._placement.dtype)
            q, k, v = (
                states.index_select(0, batch.flatten()).unflatten(0, (rows, length)).transpose(1, 2)
                for states in (query, key, value)
            )
            outputs.append(attend_batch(layer, q, k, v, mask).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, padded_index_of_slot)

    @cached_property
    def _padded_layout(self) -> tuple[list[Tensor], Tensor]:
        pack, device = self._pack, self._placement.device
        batches, offset = [], 0
        padded_index_of_slot = np.empty(len(pack.tokens), dtype=np.int64)
        for group in by_length([len(slots) for slots in pack.slots]):
            batch = np.zeros((len(group), len(pack.slots[group[0]])), dtype=np.int64)
            for row, index in zip(batch, group, strict=True):
                slots = pack.slots[index]
                row[: len(slots)] = slots
                padded_index_of_slot[slots] = np.arange(offset, offset + len(slots))
                offset += len(row)
            batches.append(torch.from_numpy(batch).to(device))
        return batches, torch.from_numpy(padded_index_of_slot).to(device)
