"""A model's stack of like layers, which is the unit of sharding and of gradient checkpointing."""

from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from kleash.devices.kernels import mix_in


def transformer_blocks(network: nn.Module) -> list[nn.Module]:
    lists = (module for module in network.modules() if isinstance(module, nn.ModuleList))
    return list(max(lists, key=lambda blocks: sum(w.numel() for w in blocks.parameters()), default=()))


def enable_gradient_checkpointing(network: nn.Module) -> None:
    """Keep only each block's input for the backward pass.

    transformers' own checkpointing needs training mode, which would turn dropout on.
    """
    for block in transformer_blocks(network):
        mix_in(block, _Recomputed)


class _Recomputed:
    def forward(self, *inputs: Any, **options: Any) -> Any:
        own = super().forward  # type: ignore[misc]
        if not torch.is_grad_enabled():
            return own(*inputs, **options)
        return checkpoint(lambda *given: own(*given, **options), *inputs, use_reentrant=False)
