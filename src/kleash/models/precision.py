"""Put a frozen model on its device, with each weight in the precision that it is used in.

In bf16, the matrices, the token embeddings and fused experts are held in bf16. Norms, biases and the
residual stream stay in float32. A weight that is rounded or quantized remembers its exact values, which stay
in their file: fingerprints, full fine-tuning and exports start from those.
"""

from typing import Any

import torch
from torch import Tensor, nn

from kleash.devices.blocks import transformer_blocks
from kleash.devices.kernels import mix_in, use_fast_layers
from kleash.devices.lazy import as_lazy, loaded, replace_parameters
from kleash.devices.placement import LINEAR_LAYERS, Placement
from kleash.devices.quantization import quantized
from kleash.models.lora import adaptable_layers, fused_experts
from kleash.models.networks import frozen_parameter, move_buffers


def place_frozen(network: Any, placement: Placement) -> None:
    """Move the weights one at a time, so that the host never holds more than one that it will not keep."""
    network.eval().requires_grad_(False)
    in_bf16 = set() if placement.is_float32 else set(bf16_weights(network))
    in_4_bits = quantizable(network) if placement.quantized else {}
    device = torch.empty(0, device=placement.device).device  # With its index.

    def place(weight: nn.Parameter) -> Tensor:
        if weight.ndim < 2:
            return weight.to(device)
        held = as_lazy(weight, placement.dtype if weight in in_bf16 else torch.float32, device)
        if weight in in_4_bits:
            held = quantized(held, in_4_bits[weight])
        elif not placement.streamed:
            held = loaded(held)
        return frozen_parameter(held, weight if weight in in_bf16 or weight in in_4_bits else None)

    if not placement.is_float32:
        for table in _lookup_tables(network):
            mix_in(table, _BF16Lookup)
        for name in fused_experts(network):
            mix_in(network.get_submodule(name.rpartition(".")[0]), _BF16Experts)
    replace_parameters(network, place)
    move_buffers(network, device)
    use_fast_layers(network)


def bf16_weights(network: Any) -> list[Tensor]:
    """A classifier's head is left out: it is small, and may be trained on from these values."""
    tables = _lookup_tables(network)
    layers = [layer for layer in network.base_model.modules() if isinstance(layer, LINEAR_LAYERS)]
    head = network.get_output_embeddings()
    weights: list[Any] = [layer.weight for layer in (*tables, *layers, head) if hasattr(layer, "weight")]
    others = {m.weight for m in network.modules() if isinstance(m, nn.Embedding) and m not in tables}
    return [w for w in dict.fromkeys([*weights, *fused_experts(network).values()]) if w not in others]


def quantizable(network: Any) -> dict[Tensor, nn.Module | None]:
    """The matrices of the blocks that LoRA adapts, each with its linear layer if it has one.

    A router is left out, since an error there sends a token to another expert.
    """
    inside = {weight for block in transformer_blocks(network) for weight in block.parameters()}
    layers = {
        layer.weight: layer
        for name, layer in adaptable_layers(network).items()
        if not name.endswith((".gate", ".router", ".router.layer", "_gate"))
    }
    found = {**layers, **dict.fromkeys(fused_experts(network).values())}
    return {weight: layer for weight, layer in found.items() if weight in inside}


def _lookup_tables(network: Any) -> list[nn.Module]:
    """The token embeddings, if they only look rows up, or also scale them as Gemma's do."""
    tokens = network.get_input_embeddings()
    return [
        module
        for module in network.modules()
        if (module is tokens and type(module).__name__ == "Embedding")
        or (type(module).__name__.endswith("ScaledWordEmbedding") and hasattr(module, "embed_scale"))
    ]


class _BF16Lookup:
    """Starts the residual stream in float32.

    A table that is being trained is rounded as it is read, so that it starts equal to the reference's.
    """

    def forward(self: Any, tokens: Tensor) -> Tensor:
        rows = nn.Embedding.forward(self, tokens)
        if torch.is_autocast_enabled(rows.device.type):
            rows = rows.bfloat16()
        return rows.float() * self.embed_scale if hasattr(self, "embed_scale") else rows.float()


class _BF16Experts:
    """Casts experts that are being trained, since autocast does not cover grouped matrix products."""

    def forward(self: Any, states: Tensor, *routing: Any, **options: Any) -> Any:
        is_autocast = torch.is_autocast_enabled(states.device.type)
        weights = self.named_parameters(recurse=False) if is_autocast else ()
        if cast := {name: w.bfloat16() for name, w in weights if w.ndim == 3 and w.dtype == torch.float32}:
            return torch.func.functional_call(self, cast, (states, *routing), options)
        return super().forward(states, *routing, **options)  # type: ignore[misc]
