"""Frozen weights in 4 bits: bitsandbytes' NormalFloat (NF4), as in QLoRA (Dettmers et al., 2023)."""

import logging
import sys
from contextlib import ExitStack
from functools import cache
from typing import Any, Self

from torch import Tensor, nn

from kleash.devices.kernels import mix_in
from kleash.devices.lazy import deferred, loaded
from kleash.errors import InputError, brief
from kleash.world import PROCESS_STATE

_BLOCK = 64

BYTES_PER_WEIGHT = 0.5 + 4 / _BLOCK
"""Four bits, and a share of its block's float32 scale."""


@cache
def _bitsandbytes() -> Any:
    """On import it would fetch code from the hub, for a CPU kernel that is not used here, or warn."""
    with PROCESS_STATE, ExitStack() as stack:
        logger = logging.getLogger("bitsandbytes.backends.cpu.ops")
        stack.callback(logger.setLevel, logger.level)
        logger.setLevel(logging.ERROR)
        if "kernels" in sys.modules:
            stack.callback(sys.modules.__setitem__, "kernels", sys.modules["kernels"])
        else:
            stack.callback(sys.modules.pop, "kernels")
        sys.modules["kernels"] = None  # type: ignore[assignment]
        try:
            import bitsandbytes
        except Exception as error:  # Its native library can fail in any way.
            raise InputError(
                f"--quantize needs bitsandbytes, which cannot be imported ({brief(error)}). "
                "Run: pip install --upgrade bitsandbytes"
            ) from error
    return bitsandbytes


class NF4:
    """One quantized matrix, or a stack of them. Every copy of a network shares it."""

    def __init__(self, weight: Tensor) -> None:
        library = _bitsandbytes()
        self._shape, self._dequantize = weight.shape, library.functional.dequantize_4bit
        self.matmul = library.matmul_4bit
        self.codes, self.state = library.functional.quantize_4bit(
            weight.flatten(0, -2).contiguous(), blocksize=_BLOCK, quant_type="nf4"
        )

    def __deepcopy__(self, memo: dict[int, Any]) -> Self:
        return self

    def dequantized(self) -> Tensor:
        return self._dequantize(self.codes, self.state).view(self._shape)


def quantized(weight: Tensor, layer: nn.Module | None = None) -> Tensor:
    """A weight that is held in 4 bits, and dequantized for each use.

    The linear `layer` that it belongs to multiplies by the codes, so autograd keeps no dequantized copy.
    """
    values = loaded(weight, copy=True)
    if layer is None:
        return deferred(NF4(values).dequantized, weight)
    is_transposed = not isinstance(layer, nn.Linear)  # GPT-2's Conv1D.
    matrix = NF4(values.T if is_transposed else values)
    mix_in(layer, _QuantizedLinear)
    vars(layer)["nf4"] = matrix
    return deferred(lambda: matrix.dequantized().T if is_transposed else matrix.dequantized(), weight)


def drop_quantized(network: nn.Module) -> None:
    """Have the layers of a copy, which has been given other weights, use those."""
    for layer in network.modules():
        if isinstance(layer, _QuantizedLinear):
            layer.nf4 = None


class _QuantizedLinear:
    nf4: NF4 | None

    def forward(self: Any, states: Tensor) -> Tensor:
        if self.nf4 is None:
            return super().forward(states)  # type: ignore[misc]
        dtype = self.nf4.state.dtype
        bias = None if self.bias is None else self.bias.to(dtype)
        return self.nf4.matmul(states.to(dtype), self.nf4.codes, self.nf4.state, bias=bias)
