"""The same arithmetic in fewer passes over memory, for the layers that take most of a CPU's time."""

import functools
from typing import Any

import torch
from peft.tuners import lora
from torch import Tensor, nn

# Between these, MKL is up to twice as fast with the weight on the left: it then streams the weight once.
_FEW_ROWS = range(6, 129)


def mix_in(module: nn.Module, mixin: type) -> None:
    """Put a method in front of a module's own. Its weights, names and copies are unaffected."""
    if not isinstance(module, mixin):
        own: type = type(module)
        module.__class__ = _mixed(mixin, own)


@functools.cache
def _mixed(mixin: type, own: type) -> type:
    return type(own.__name__, (mixin, own), {})


@torch.no_grad()
def use_lean_layers(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear and torch.backends.mkl.is_available():
            mix_in(module, _ThinProducts)
        elif type(module) is lora.Linear and _is_plain_lora(module):
            mix_in(module, _AccumulatedLoRA)
        elif type(module).__name__.endswith("RMSNorm") and _is_plain_rms_norm(module):
            mix_in(module, _LeanRMSNorm)


def _is_exact_on_cpu(states: Tensor, weight: Tensor) -> bool:
    is_float32 = states.dtype == weight.dtype == torch.float32
    return states.is_cpu and is_float32 and not torch.is_autocast_enabled("cpu")


class _ThinProducts(nn.Linear):
    """Decoding multiplies a few rows by each weight."""

    def forward(self, states: Tensor) -> Tensor:
        weight = self.weight
        rows = states.numel() // self.in_features
        if rows not in _FEW_ROWS or torch.is_grad_enabled() or not _is_exact_on_cpu(states, weight):
            return super().forward(states)
        output = torch.mm(weight, states.reshape(rows, -1).T).T.contiguous().view(*states.shape[:-1], -1)
        return output if self.bias is None else output.add_(self.bias)


def _is_plain_lora(layer: Any) -> bool:
    is_one = list(layer.lora_A) == ["default"] and layer.lora_B["default"].bias is None
    return is_one and not getattr(layer, "lora_variant", None)


class _AccumulatedLoRA:
    """Adds the adapter's product into the layer's output, where peft makes three tensors of that size."""

    def forward(self: Any, states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1])
        output = self.base_layer(rows)
        low = nn.functional.linear(rows, self.lora_A["default"].weight)
        up = self.lora_B["default"].weight.to(output.dtype)
        return output.addmm_(low, up.T, alpha=self.scaling["default"]).view(*states.shape[:-1], len(up))


def _is_plain_rms_norm(module: Any) -> bool:
    """Architectures differ in how they apply the weight, so each module is tried."""
    weight = getattr(module, "weight", None)
    if weight is None or weight.ndim != 1 or not weight.is_cpu or not hasattr(module, "variance_epsilon"):
        return False
    if module.forward.__code__.co_argcount != 2:
        return False
    states = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0)) + 1
    expected = _RMSNorm.apply(states, weight, module.variance_epsilon)
    return torch.allclose(module(states), expected, rtol=1e-5, atol=0)


class _LeanRMSNorm:
    def forward(self: Any, states: Tensor) -> Tensor:
        if not _is_exact_on_cpu(states, self.weight):
            return super().forward(states)  # type: ignore[misc]
        return _RMSNorm.apply(states, self.weight, self.variance_epsilon)


class _RMSNorm(torch.autograd.Function):
    """y = w x r, with r = (mean(x^2) + eps)^-1/2. torch has no fused kernel for it on the CPU."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
        inverse = length.square_().div_(len(weight)).add_(eps).rsqrt_()
        context.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, inverse = context.saved_tensors
        scaled = gradients[0] * inverse
        product = scaled * states
        of_weight = product.reshape(-1, len(weight)).sum(0) if context.needs_input_grad[1] else None
        along = (product @ weight)[..., None] * inverse.square() / len(weight)
        return scaled.mul_(weight).addcmul_(states, along, value=-1), of_weight, None
