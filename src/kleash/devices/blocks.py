"""A model's transformer blocks, which are the unit of sharding and of gradient checkpointing."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from transformers import PreTrainedModel

from kleash.devices.kernels import mix_in


def text_stack(network: Any) -> str:
    """The name of the module that holds the token embeddings and the transformer blocks that follow them."""
    embeddings = network.get_input_embeddings()
    inside = next(name for name, module in network.named_modules() if module is embeddings)
    while inside and not isinstance(network.get_submodule(inside), PreTrainedModel):
        inside = inside.rpartition(".")[0]
    return inside


def transformer_blocks(network: nn.Module) -> list[nn.Module]:
    """Those of the text model, even beside a larger vision tower."""
    modules = network.get_submodule(text_stack(network)).modules()
    lists = (module for module in modules if isinstance(module, nn.ModuleList))
    return list(max(lists, key=lambda blocks: sum(w.numel() for w in blocks.parameters()), default=()))


def enable_gradient_checkpointing(network: nn.Module) -> None:
    """Store only each block's input, and recompute its activations in the backward pass.

    The gradient checkpointing in transformers needs training mode, which would turn dropout on.
    """
    for block in transformer_blocks(network):
        mix_in(block, _CheckpointedBlock)


class _CheckpointedBlock:
    def forward(self, *inputs: Any, **options: Any) -> Any:
        forward = super().forward  # type: ignore[misc]
        if not torch.is_grad_enabled():
            return forward(*inputs, **options)
        return checkpoint(lambda *given: forward(*given, **options), *inputs, use_reentrant=False)
