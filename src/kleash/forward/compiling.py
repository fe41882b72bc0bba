"""Compile the transformer blocks for decoding, which fuses their many small kernels into a few.

One block is compiled, and its code serves every layer and any number of rows. So the time that compiling
takes does not grow with the model's depth. Attention, where each layer has its own cache, is left out.
"""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves

from kleash.devices.blocks import transformer_blocks
from kleash.forward.attention import AttentionBackend, AttentionLayer

_COMPILER = "inductor"
# Each model in a process, and each kind of block in it, is one version of the same function.
_MOST_VERSIONS = 64

_backend: ContextVar[AttentionBackend] = ContextVar("backend")


@contextmanager
def compiled_blocks(network: nn.Module) -> Iterator[None]:
    """Inside, the network runs compiled blocks. Use it only for decoding steps."""
    blocks: list[Any] = [block for block in transformer_blocks(network) if "forward" not in vars(block)]
    for block in blocks:
        block.forward = functools.partial(_run_compiled, block)
    try:
        with torch._dynamo.config.patch(recompile_limit=_MOST_VERSIONS):
            yield
    finally:
        for block in blocks:
            del block.forward


def _run_compiled(block: nn.Module, *inputs: Any, attention_backend: AttentionBackend, **options: Any) -> Any:
    for tensor in tree_leaves((inputs, options)):
        if isinstance(tensor, Tensor) and tensor.ndim:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
    token = _backend.set(attention_backend)
    try:
        return _compiled(_COMPILER)(block, *inputs, attention_backend=_OpaqueAttention(), **options)
    finally:
        _backend.reset(token)


@functools.cache
def _compiled(compiler: str) -> Any:
    return torch.compile(_run_block, backend=compiler, fullgraph=True, dynamic=False)


def _run_block(block: nn.Module, *inputs: Any, **options: Any) -> Any:
    return type(block).forward(block, *inputs, **options)


class _OpaqueAttention:
    """Hands attention to the step's real backend, through an operator that the compiler cannot see into."""

    def attend(self, layer: AttentionLayer, query: Tensor, key: Tensor, value: Tensor) -> Tensor:
        # Under autocast only the values are in bf16. Cast here, the others are fused with what made them.
        query, key = query.to(value.dtype), key.to(value.dtype)
        return _attend(query, key, value, layer.scale, layer.window, layer.softcap)


@torch.library.custom_op("kleash::attend", mutates_args=())
def _attend(
    query: Tensor, key: Tensor, value: Tensor, scale: float | None, window: int | None, softcap: float | None
) -> Tensor:
    output = _backend.get().attend(AttentionLayer(scale, window, softcap), query, key, value)
    return output.to(value.dtype).contiguous()


@_attend.register_fake
def _attend_shape(query: Tensor, key: Tensor, value: Tensor, *_: Any) -> Tensor:
    return value.new_empty(query.shape[0], query.shape[2], query.shape[1], value.shape[3])
