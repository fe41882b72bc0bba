"""Leaner versions of Linear, LoRA, the gated MLP and RMSNorm: the same arithmetic, with less memory."""

import copy
import functools
from typing import Any

import torch
from peft.tuners import lora
from peft.tuners.trainable_tokens import TrainableTokensLayer
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint
from transformers.pytorch_utils import Conv1D

from kleash.devices.matmul import is_float32_on_cpu, product

# For this many rows, a product is up to twice as fast with the weight on the left, where it is read once.
_SMALL_BATCH_ROWS = range(6, 129)


def mix_in(module: nn.Module, mixin: type) -> None:
    """Override a module's methods with those of `mixin`. Its parameters, names and copies are unaffected."""
    if not isinstance(module, mixin):
        base: type = type(module)
        module.__class__ = _mixed(mixin, base)


@functools.cache
def _mixed(mixin: type, base: type) -> type:
    return type(base.__name__, (mixin, base), {})


@torch.no_grad()
def use_fast_layers(network: nn.Module) -> None:
    for module in network.modules():
        if type(module) is nn.Linear and torch.backends.mkl.is_available():
            mix_in(module, _FastLinear)
        elif type(module) is Conv1D and torch.backends.mkl.is_available():
            mix_in(module, _FastConv1D)
        elif type(module) is lora.Linear and _is_plain_lora(module):
            mix_in(module, _InPlaceLoRA)
        elif is_gated_mlp(module):
            mix_in(module, _LeanGatedMLP)
        elif type(module) is TrainableTokensLayer:
            mix_in(module, _TrainedRows)
        elif type(module).__name__.endswith("RMSNorm") and _is_plain_rms_norm(module):
            mix_in(module, _FastRMSNorm)


class _FastLinear(nn.Linear):
    def forward(self, states: Tensor) -> Tensor:
        if not is_float32_on_cpu(states, self.weight):
            return super().forward(states)
        rows = states.reshape(-1, self.in_features)
        if not torch.is_grad_enabled() and len(rows) in _SMALL_BATCH_ROWS:
            output = product(self.weight, rows).t().contiguous()
        else:
            output = product(rows, self.weight)
        if self.bias is not None:
            output.add_(self.bias)
        # Not a view where that can be avoided: autograd copies a view that is later changed in place.
        return output if states.ndim == 2 else output.view(*states.shape[:-1], self.out_features)


class _FastConv1D:
    """GPT-2's linear layer, whose weight is stored transposed."""

    def forward(self: Any, states: Tensor) -> Tensor:
        if not is_float32_on_cpu(states, self.weight):
            return Conv1D.forward(self, states)
        output = product(states.reshape(-1, self.nx), self.weight.t()).add_(self.bias)
        return output if states.ndim == 2 else output.view(*states.shape[:-1], self.nf)


def _is_plain_lora(layer: Any) -> bool:
    has_one_adapter = list(layer.lora_A) == ["default"] and layer.lora_B["default"].bias is None
    return has_one_adapter and not getattr(layer, "lora_variant", None)


class _InPlaceLoRA:
    """Adds the LoRA product to the layer's output in place. peft allocates three tensors of that size."""

    def forward(self: Any, states: Tensor) -> Tensor:
        rows = states.reshape(-1, states.shape[-1])
        if rows.is_cuda and torch.is_autocast_enabled("cuda"):
            rows = rows.bfloat16()  # Once. Autocast would cast them for each of the two products.
        output = self.finish(rows, self.project(rows))
        return output.view(*states.shape[:-1], output.shape[-1])

    def project(self: Any, rows: Tensor) -> Tensor:
        """[tokens, rank]. Only this step keeps `rows` for the backward pass, since the base is frozen."""
        return product(rows, self.lora_A["default"].weight)

    def finish(self: Any, rows: Tensor, projected: Tensor) -> Tensor:
        output, up = self.base_layer(rows), self.lora_B["default"].weight
        return output.addmm_(projected, up.to(output.dtype).t(), alpha=self.scaling["default"])


def is_gated_mlp(module: Any) -> bool:
    """Whether it computes down(act(gate(x)) * up(x)). It is tried with stand-ins for its three matrices."""
    stand_ins = {"gate_proj": nn.Identity(), "up_proj": nn.Softshrink(), "down_proj": nn.Tanhshrink()}
    if module._modules.keys() != {*stand_ins, "act_fn"}:
        return False
    trial = copy.copy(module)
    trial._modules = {**module._modules, **stand_ins}
    states = torch.linspace(-100, 100, 24).view(2, 3, 4)  # Wide enough to reach any clamp.
    try:
        return torch.equal(trial(states), trial.down_proj(trial.act_fn(states) * trial.up_proj(states)))
    except Exception:  # It takes other arguments, or reads its matrices' weights.
        return False


class _LeanGatedMLP:
    """Under LoRA, recomputes act(gate) * up in the backward pass: a quarter fewer activations are kept."""

    def forward(self: Any, states: Tensor) -> Tensor:
        if not (torch.is_grad_enabled() and isinstance(self.down_proj, _InPlaceLoRA)):
            return super().forward(states)  # type: ignore[misc]

        def activate(gate: Tensor, up: Tensor) -> tuple[Tensor, Tensor]:
            rows = self.act_fn(gate) * up
            return rows, self.down_proj.project(rows)

        rows = states.reshape(-1, states.shape[-1])
        inner = checkpoint(
            activate, self.gate_proj(rows), self.up_proj(rows), use_reentrant=False, preserve_rng_state=False
        )
        output = self.down_proj.finish(*inner)
        return output.view(*states.shape[:-1], output.shape[-1])


class _TrainedRows:
    """Puts trained tokens' rows into a layer's output. peft copies the whole matrix for every call."""

    def forward(self: Any, inputs: Tensor) -> Tensor:
        base, rows = self.base_layer, self.trainable_tokens_delta["default"]
        output, ids = base(inputs), _token_ids(tuple(self.token_indices["default"]), inputs.device)
        if isinstance(base, nn.Linear):
            logits = nn.functional.linear(inputs, rows, None if base.bias is None else base.bias[ids])
            return output.index_copy_(-1, ids, logits.to(output.dtype))
        is_trained, row = (inputs[..., None] == ids).max(-1)
        return torch.where(is_trained[..., None], rows[row] * getattr(base, "embed_scale", 1), output)


@functools.cache
def _token_ids(ids: tuple[int, ...], device: torch.device) -> Tensor:
    """Copied to the device once, since a CUDA graph cannot capture that. Autograd may use them later."""
    with torch.inference_mode(False):
        return torch.tensor(ids, device=device)


def _is_plain_rms_norm(module: Any) -> bool:
    """Architectures differ in how they apply the weight, so each module is tested on random input."""
    weight = getattr(module, "weight", None)
    if not isinstance(weight, nn.Parameter) or weight.ndim != 1 or not (weight.is_cpu or weight.is_cuda):
        return False
    if not hasattr(module, "variance_epsilon") or module.forward.__code__.co_argcount != 2:
        return False
    states = torch.randn(2, len(weight), generator=torch.Generator().manual_seed(0)).to(weight.device) + 1
    expected = _RMSNorm.apply(states, weight, module.variance_epsilon)
    return torch.allclose(module(states), expected, rtol=1e-5, atol=0)


class _FastRMSNorm:
    def forward(self: Any, states: Tensor) -> Tensor:
        if states.is_cuda and states.dtype == self.weight.dtype == torch.float32:
            return nn.functional.rms_norm(states, self.weight.shape, self.weight, self.variance_epsilon)
        if not is_float32_on_cpu(states, self.weight):
            return super().forward(states)  # type: ignore[misc]
        if not torch.is_grad_enabled():
            return (states * _inverse_rms(states, self.variance_epsilon)).mul_(self.weight)
        return _RMSNorm.apply(states, self.weight, self.variance_epsilon)


def _inverse_rms(states: Tensor, eps: float) -> Tensor:
    length = torch.linalg.vector_norm(states, dim=-1, keepdim=True)
    return length.square_().div_(states.shape[-1]).add_(eps).rsqrt_()


class _RMSNorm(torch.autograd.Function):
    """y = w x r, with r = (mean(x^2) + eps)^-1/2. torch has no fused kernel for it on the CPU."""

    @staticmethod
    def forward(context: Any, states: Tensor, weight: Tensor, eps: float) -> Tensor:
        inverse = _inverse_rms(states, eps)
        context.save_for_backward(states, weight, inverse)
        return (states * inverse).mul_(weight)

    @staticmethod
    def backward(context: Any, *gradients: Tensor) -> tuple[Tensor, Tensor | None, None]:
        states, weight, inverse = context.saved_tensors
        scaled = gradients[0] * inverse
        product = scaled * states
        weight_grad = product.reshape(-1, len(weight)).sum(0) if context.needs_input_grad[1] else None
        along = (product @ weight)[..., None] * inverse.square() / len(weight)
        return scaled.mul_(weight).addcmul_(states, along, value=-1), weight_grad, None
