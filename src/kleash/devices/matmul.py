"""Float32 matrix products on the CPU, by whichever of torch's two libraries is faster on this processor.

torch sends them to MKL, which is tuned for Intel's processors. On AMD's, oneDNN, which torch also ships, is
about 1.4 times as fast. The choice depends on the processor and the shapes, never on a timing, so a run
repeats exactly.
"""

from typing import Any

import torch
from torch import Tensor


def _is_onednn_faster() -> bool:
    processor: Any = getattr(torch.cpu, "get_capabilities", dict)()  # Older versions of torch lack it.
    has_both = torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()
    return has_both and processor.get("avx512_f", False) and "AMD" in processor.get("cpu_name", "")


USE_ONEDNN = _is_onednn_faster()

# A call to oneDNN costs more than one to MKL, which small or thin operands do not pay back.
MIN_ONEDNN_ELEMENTS, MIN_ONEDNN_SIDE = 2**16, 6


def is_float32_on_cpu(states: Tensor, weight: Tensor) -> bool:
    is_float32 = states.dtype == weight.dtype == torch.float32
    return states.is_cpu and is_float32 and not torch.is_autocast_enabled("cpu")


def product(left: Tensor, right: Tensor) -> Tensor:
    """left @ right.T, for [rows, inner] and [columns, inner], on any device and with gradients."""
    if not _suits_onednn(left, right):
        return torch.mm(left, right.t())
    return _Product.apply(left, right) if torch.is_grad_enabled() else _onednn_product(left, right)


def _suits_onednn(left: Tensor, right: Tensor) -> bool:
    return (
        USE_ONEDNN
        and not torch.compiler.is_compiling()
        and is_float32_on_cpu(left, right)
        and max(left.numel(), right.numel()) >= MIN_ONEDNN_ELEMENTS
        and min(*left.shape, len(right)) >= MIN_ONEDNN_SIDE
    )


def _onednn_product(left: Tensor, right: Tensor) -> Tensor:
    return torch.ops.mkldnn._linear_pointwise(left, right, None, "none", [], "")


class _Product(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, left: Tensor, right: Tensor) -> Tensor:
        # Each operand is needed only for the other's gradient.
        for_left, for_right = context.needs_input_grad
        context.save_for_backward(left if for_right else None, right if for_left else None)
        return _onednn_product(left, right)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor | None, Tensor | None]:
        left, right = context.saved_tensors
        return (
            None if right is None else product(gradients[0], right.t()),
            None if left is None else product(gradients[0].t(), left.t()),
        )
