"""Attention over packed rows, and over a cache of our own.

transformers lets a model's attention function be replaced. Ours hands the work to a plan that arrives as a
keyword argument, so that the rest of any architecture runs unchanged.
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


# Not cuDNN's, which makes a plan for each new shape: here nearly every call has one.
_CUDA_KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.MATH]


@dataclass(frozen=True)
class Layer:
    """What one attention layer asks for."""

    module: nn.Module
    scale: float | None
    window: int | None
    softcap: float | None


def register() -> None:
    AttentionInterface.register(IMPLEMENTATION, _follow_plan)


def _follow_plan(
    module: nn.Module, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> tuple[Tensor, None]:
    layer = Layer(module, options.get("scaling"), options.get("sliding_window"), options.get("softcap"))
    return options["attention_plan"].attend(layer, query, key, value), None


def _attend(layer: Layer, query: Tensor, key: Tensor, value: Tensor, visible: Tensor | None) -> Tensor:
    """Tensors are [batch, heads, length, size]. With no `visible` mask, attention is causal."""
    groups = query.shape[1] // key.shape[1]
    if layer.softcap is None:
        with sdpa_kernel(_CUDA_KERNELS) if query.is_cuda else nullcontext():
            return scaled_dot_product_attention(
                query,
                key,
                value,
                visible,
                is_causal=visible is None,
                scale=layer.scale,
                enable_gqa=groups > 1,
            )
    key, value = key.repeat_interleave(groups, 1), value.repeat_interleave(groups, 1)
    scores = (query @ key.mT).float() * (layer.scale or query.shape[-1] ** -0.5)
    scores = layer.softcap * torch.tanh(scores / layer.softcap)
    if visible is None:
        visible = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device).tril()
    return scores.masked_fill(~visible, -torch.inf).softmax(-1).to(value.dtype) @ value


class PackedAttention:
    """Causal attention within each sequence of a pack.

    Sequences of like length are gathered into a rectangle for the fused kernel. Padding goes on the right,
    where causality already hides it.
    """

    def __init__(self, pack: Pack, device: torch.device) -> None:
        self.windows_seen: set[int | None] = set()
        self._rectangles: list[Tensor] = []
        cell_of_slot = np.empty(len(pack.tokens), dtype=np.int64)
        cells = 0
        for group in by_length([len(slots) for slots in pack.slots]):
            rectangle = np.zeros((len(group), len(pack.slots[group[0]])), dtype=np.int64)
            for row, index in zip(rectangle, group, strict=True):
                slots = pack.slots[index]
                row[: len(slots)] = slots
                cell_of_slot[slots] = np.arange(cells, cells + len(slots))
                cells += len(row)
            self._rectangles.append(torch.from_numpy(rectangle).to(device))
        self._cell_of_slot = torch.from_numpy(cell_of_slot).to(device)

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[1, heads, tokens, size] in, [1, tokens, heads, size] out."""
        self.windows_seen.add(layer.window)
        by_token = [states[0].transpose(0, 1) for states in (query, key, value)]
        outputs = []
        for rectangle in self._rectangles:
            rows, length = rectangle.shape
            visible = None
            if layer.window is not None and layer.window < length:
                everything = torch.ones(length, length, dtype=torch.bool, device=query.device)
                visible = everything.tril().triu(1 - layer.window)
            q, k, v = (
                states.index_select(0, rectangle.flatten()).unflatten(0, (rows, length)).transpose(1, 2)
                for states in by_token
            )
            outputs.append(_attend(layer, q, k, v, visible).transpose(1, 2).flatten(0, 1))
        return torch.cat(outputs).index_select(0, self._cell_of_slot)[None]


class KeyValueCache:
    """Attention for one new token of each row, over keys and values allocated once.

    Prompts are aligned on the right, so that every row writes its next token to the same column.
    """

    def __init__(self, prompt_lengths: Sequence[int], new_tokens: int, placement: Placement) -> None:
        device, self._dtype = placement.device, placement.dtype
        self.prompt_columns = max(prompt_lengths)
        self._shape = (len(prompt_lengths), self.prompt_columns + new_tokens)
        self._first = self.prompt_columns - torch.tensor(prompt_lengths, device=device)
        self._column = self.prompt_columns - 1
        self._layers: dict[nn.Module, list[Tensor]] = {}
        self._visible = torch.empty(0)

    def store(self, module: nn.Module, rows: Tensor, columns: Tensor, key: Tensor, value: Tensor) -> None:
        """Keep the prompts' [tokens, heads, size] keys and values."""
        if module not in self._layers:
            count, length = self._shape
            self._layers[module] = [
                s.new_zeros(count, s.shape[1], length, s.shape[2], dtype=self._dtype) for s in (key, value)
            ]
        for kept, states in zip(self._layers[module], (key, value), strict=True):
            kept[rows, :, columns] = states.to(self._dtype)

    def keep(self, rows: Sequence[int]) -> None:
        """Make row i what row `rows[i]` was, and drop the rest. Only rows that move are copied."""
        order = torch.tensor(rows, device=self._first.device)
        moved = order.new_tensor([index for index, row in enumerate(rows) if index != row])
        sources = order[moved]
        for tensors in self._layers.values():
            for which, kept in enumerate(tensors):
                if len(moved):
                    kept[moved] = kept[sources]
                tensors[which] = kept[: len(rows)]
        self._first = self._first[order]

    def next_positions(self) -> Tensor:
        """Move on one column, and return each row's position in its own sequence."""
        self._column += 1
        columns = torch.arange(self._column + 1, device=self._first.device)
        self._visible = (columns >= self._first[:, None])[:, None, None]
        return self._column - self._first

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        """[rows, heads, 1, size] in, [rows, 1, heads, size] out."""
        keys, values = self._layers[layer.module]
        keys[:, :, self._column], values[:, :, self._column] = key[:, :, 0], value[:, :, 0]
        end = self._column + 1
        seen = slice(0 if layer.window is None else max(end - layer.window, 0), end)
        # Heads that share a key head become its queries, so that the cache is read once.
        grouped = query.reshape(len(query), keys.shape[1], -1, query.shape[-1])
        output = _attend(layer, grouped, keys[:, :, seen], values[:, :, seen], self._visible[..., seen])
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

    def attend(self, layer: Layer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        keys, values = (states[0].transpose(0, 1)[self._slots] for states in (key, value))
        self._cache.store(layer.module, self._rows, self._columns, keys, values)
        return super().attend(layer, query, key, value)
