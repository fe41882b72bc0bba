"""A stand-in for FlashAttention's variable-length kernel, so that the code around it runs on the CPU."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch import Tensor

from kleash.forward import varlen


def flash_attention(query, key, value, query_starts, key_starts, most_queries, most_keys, options):
    """What FlashAttention's variable-length kernel requires and computes."""
    assert query.dtype == key.dtype == value.dtype == torch.bfloat16
    assert query.ndim == 3 and key.shape == value.shape and query.shape[1] % key.shape[1] == 0
    assert query.stride(-1) == key.stride(-1) == value.stride(-1) == 1
    used, (left, right) = options.get("seqused_k"), options["window_size"]
    assert all(one.dtype == torch.int32 for one in (query_starts, key_starts, used) if one is not None)
    assert query_starts[-1] == len(query) and key_starts[-1] == len(key)
    outputs, bounds = [], zip(pairwise(query_starts.tolist()), pairwise(key_starts.tolist()), strict=True)
    for index, (queries, (start, end)) in enumerate(bounds):
        count = end - start if used is None else int(used[index])
        assert 0 < queries[1] - queries[0] <= min(count, most_queries) and count <= min(
            end - start, most_keys
        )
        q = query[slice(*queries)].float()
        k, v = (
            s[start : start + count].float().repeat_interleave(q.shape[1] // s.shape[1], 1)
            for s in (key, value)
        )
        ahead = torch.arange(count) - torch.arange(count - len(q), count)[:, None]
        unseen = ((ahead > right) & (right >= 0)) | ((-ahead > left) & (left >= 0))
        with torch.autocast("cpu", enabled=False):
            scores = torch.einsum("qhd,khd->hqk", q, k) * (options["scale"] or q.shape[-1] ** -0.5)
            outputs.append(
                torch.einsum("hqk,khd->qhd", scores.masked_fill(unseen, -torch.inf).softmax(-1), v)
            )
    return torch.cat(outputs).to(query.dtype)


@torch.library.custom_op("kleash_tests::flash_attention", mutates_args=())
def _as_operator(tensors: list[Tensor], most: list[int], scale: float | None, window: list[int]) -> Tensor:
    """One operator, as the real kernel is, so that the pretend device can capture it. It has no gradient."""
    options = {"scale": scale, "window_size": window, "seqused_k": tensors[5] if tensors[5:] else None}
    return flash_attention(*tensors[:5], *most, options)


def varlen_attn(
    q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size=(-1, -1), enable_gqa, seqused_k=None
):
    if torch.is_grad_enabled() and seqused_k is None:
        return flash_attention(
            q, k, v, cu_q, cu_k, max_q, max_k, {"scale": scale, "window_size": window_size}
        )
    used = [] if seqused_k is None else [seqused_k]
    return _as_operator([q, k, v, cu_q, cu_k, *used], [max_q, max_k], scale, list(window_size))


def varlen_attn_of_torch_2_11(q, k, v, cu_q, cu_k, max_q, max_k, *, scale, window_size=(-1, -1)):
    assert q.shape[1] == k.shape[1]
    return flash_attention(q, k, v, cu_q, cu_k, max_q, max_k, {"scale": scale, "window_size": window_size})


@contextmanager
def using_varlen(monkeypatch, kernel=varlen_attn):
    caches = (varlen._takes, varlen._works)
    with monkeypatch.context() as patch:
        patch.setattr(varlen, "_has_flash_attention", lambda device: True)
        patch.setattr(varlen, "_kernel", lambda: kernel)
        try:
            for cached in caches:
                cached.cache_clear()
            yield
        finally:
            for cached in caches:
                cached.cache_clear()
