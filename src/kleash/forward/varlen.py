"""FlashAttention over sequences of different lengths with no padding, through torch's `varlen_attn`."""

import functools
import inspect
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from kleash.devices.placement import Placement
from kleash.errors import brief
from kleash.terminal import warn


@dataclass(frozen=True)
class Sequences:
    """Where sequences lie in a row of queries and in a row of keys. The queries are their last tokens."""

    query_starts: Tensor
    """[sequences + 1], in int32, as are the other tensors."""
    key_starts: Tensor
    most_queries: int
    most_keys: int
    keys_used: Tensor | None = None
    """[sequences], for a KV cache, in which a sequence fills only the start of its room."""

    @classmethod
    def of(cls, queries: ArrayLike, keys: ArrayLike, device: torch.device) -> "Sequences":
        """From each sequence's numbers of queries and of keys."""
        starts = (np.insert(np.cumsum(counts), 0, 0).astype(np.int32) for counts in (queries, keys))
        query_starts, key_starts = (torch.from_numpy(one).to(device) for one in starts)
        return cls(query_starts, key_starts, int(np.max(queries)), int(np.max(keys)))


def is_usable(placement: Placement, head_dim: int) -> bool:
    is_supported = not placement.is_float32 and head_dim <= 256 and head_dim % 8 == 0
    return is_supported and _works(placement.device, head_dim)


def reads_caches() -> bool:
    """Whether `keys_used` may be given. torch 2.11 has no argument for it."""
    return _takes("seqused_k")


def attend(
    query: Tensor, key: Tensor, value: Tensor, sequences: Sequences, scale: float | None, window: int | None
) -> Tensor:
    """Causal attention in bf16. Tensors are [tokens, heads, head_dim]."""
    options: dict[str, Any] = {} if sequences.keys_used is None else {"seqused_k": sequences.keys_used}
    if _takes("enable_gqa"):
        options["enable_gqa"] = True
    else:
        key, value = (states.repeat_interleave(query.shape[1] // key.shape[1], 1) for states in (key, value))
    if window is not None and window < sequences.most_keys:
        options["window_size"] = (window - 1, 0)
    elif sequences.keys_used is None:  # Decoding needs no mask, and without one its kernel is faster.
        options["window_size"] = (-1, 0)
    return _kernel()(
        *(states.to(torch.bfloat16).contiguous() for states in (query, key, value)),
        sequences.query_starts,
        sequences.key_starts,
        sequences.most_queries,
        sequences.most_keys,
        scale=scale,
        **options,
    )


@functools.cache
def _kernel() -> Any:
    from torch.nn.attention.varlen import varlen_attn  # Here, since its import takes a while.

    return varlen_attn


@functools.cache
def _takes(argument: str) -> bool:
    return argument in inspect.signature(_kernel()).parameters


def _has_flash_attention(device: torch.device) -> bool:
    is_built = device.type == "cuda" and torch.backends.cuda.is_flash_attention_available()
    return is_built and torch.cuda.get_device_capability(device) >= (8, 0)


@functools.cache
def _works(device: torch.device, head_dim: int) -> bool:
    if not _has_flash_attention(device):
        return False
    try:
        error = _largest_error(device, head_dim)
        problem = None if error < 0.1 else f"a difference of {error:.2g}"
    except torch.OutOfMemoryError:
        raise
    except Exception as failure:  # The call is new in torch, and depends on how that was built.
        problem = brief(failure)
    if problem is not None:
        warn(f"Variable-length attention fails here ({problem}). Padding instead, which is slower.")
    return problem is None


@torch.no_grad()
def _largest_error(device: torch.device, head_dim: int) -> float:
    """Try each kind of call on two random sequences, against attention as it is defined."""
    room = 512
    states = torch.randn(3, 2, room, 4, head_dim, generator=torch.Generator().manual_seed(0))
    queries, keys, values = states.to(device, torch.bfloat16)
    keys, values = keys[:, :, :2], values[:, :, :2]
    trials = [(Sequences.of([3, 3], [room, room], device), [room, room])]
    if reads_caches():
        used = torch.tensor([5, 400], dtype=torch.int32, device=device)
        trials.append((replace(Sequences.of([1, 1], [room, room], device), keys_used=used), [5, 400]))
    errors = []
    for sequences, lengths in trials:
        query = queries[:, : sequences.most_queries]
        for window in (None, 3):
            found = attend(
                query.flatten(0, 1), keys.flatten(0, 1), values.flatten(0, 1), sequences, 0.1, window
            )
            expected = [
                _one_query(query[row, index], keys[row, :end], values[row, :end], 0.1, window)
                for row, length in enumerate(lengths)
                for index, end in enumerate(range(length - query.shape[1] + 1, length + 1))
            ]
            errors.append((found.float() - torch.stack(expected)).abs().max())
    return torch.stack(errors).max().item()


def _one_query(query: Tensor, keys: Tensor, values: Tensor, scale: float, window: int | None) -> Tensor:
    keys, values = (s[-(window or len(s)) :].float().repeat_interleave(2, 1) for s in (keys, values))
    return ((scale * query.float() * keys).sum(-1, keepdim=True).softmax(0) * values).sum(0)
