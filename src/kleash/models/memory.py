"""The memory that a workload needs on each device, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from kleash.devices.blocks import transformer_blocks
from kleash.devices.kernels import is_gated_mlp
from kleash.devices.placement import KEPT_HIDDEN_BYTES, Placement
from kleash.devices.quantization import BYTES_PER_WEIGHT
from kleash.models.lora import adaptable_layers, fused_experts
from kleash.models.precision import bf16_weights, quantizable
from kleash.models.quiet import quietly

# Weight, gradient and Adam's two moments, in float32.
_BYTES_TO_TRAIN = 16
# Four chunks are kept for the backward pass, which makes three more of that size.
_CHUNKS_OF_LOGITS = 7


@dataclass(frozen=True)
class ModelSize:
    parameters: int
    matrices: int
    """The parameters that are held in bf16 when that is the compute dtype: all but norms and the like."""
    quantizable: int
    block: int
    """The parameters of one transformer block."""
    layers: int
    adapter_per_rank: int
    hidden_size: int
    intermediate_size: int
    kv_size: int
    is_gated: bool = False
    experts: int = 0
    """The parameters of fused experts. Under LoRA, each forward pass makes an adapted copy of them."""

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "ModelSize":
        with torch.device("meta"), quietly():
            body = AutoModel.from_config(
                type(config).from_dict(config.to_dict()), trust_remote_code=trust_remote_code
            )
        text, blocks = config.get_text_config(), transformer_blocks(body)
        hidden_size, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        own_head = 0 if getattr(text, "tie_word_embeddings", True) else text.vocab_size * hidden_size
        head_dim = getattr(text, "head_dim", None) or hidden_size // heads
        adapted = sum(sum(layer.weight.shape) for layer in adaptable_layers(body).values())
        experts = fused_experts(body).values()
        adapted += sum(len(stack) * sum(stack.shape[1:]) for stack in experts)
        widths = getattr(text, "intermediate_size", None) or 4 * hidden_size
        return cls(
            parameters=_count(body) + own_head,
            matrices=sum(matrix.numel() for matrix in bf16_weights(body)) + own_head,
            quantizable=sum(matrix.numel() for matrix in quantizable(body)),
            block=max(map(_count, blocks)),
            layers=len(blocks),
            adapter_per_rank=adapted,
            hidden_size=hidden_size,
            intermediate_size=widths if isinstance(widths, int) else max(widths),
            kv_size=(getattr(text, "num_key_value_heads", None) or heads) * head_dim,
            is_gated=any(map(is_gated_mlp, blocks[-1].modules())),
            experts=sum(stack.numel() for stack in experts),
        )


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@dataclass(frozen=True)
class Workload:
    """How many models of one size are held, and what is done with them."""

    frozen: int = 1
    trained: int = 0
    lora_rank: int = 0
    samples: bool = False
    has_logits: bool = True


@dataclass(frozen=True)
class MemoryNeed:
    """Bytes on one device."""

    state: int
    """Weights, gradients and the optimizer: certain, and held throughout."""
    working: int
    """Activations, cache and logits at their peak: an estimate."""

    @property
    def total(self) -> int:
        return self.state + self.working


def estimate(size: ModelSize, workload: Workload, placement: Placement, processes: int = 1) -> MemoryNeed:
    itemsize = placement.dtype.itemsize
    frozen = 4 * size.parameters - (4 - itemsize) * size.matrices
    if placement.quantized:
        frozen -= int((itemsize - BYTES_PER_WEIGHT) * size.quantizable)
    trained = workload.lora_rank * size.adapter_per_rank or size.parameters
    state = workload.frozen * frozen + workload.trained * _BYTES_TO_TRAIN * trained
    working = _working(size, workload, placement)
    if not placement.sharded:
        half_copy = 0 if placement.is_float32 else 2 * workload.trained * trained
        dequantized = itemsize * size.block if placement.quantized else 0
        return MemoryNeed(state, working + half_copy + dequantized)
    # What lies outside the blocks is whole during a pass, as are two blocks: those of the policy and the
    # reference, or those of each trained model with their gradients, which are summed in float32.
    whole = size.parameters - (size.layers - 2) * size.block
    training = workload.trained * (itemsize if workload.lora_rank else 2 * itemsize + 4 * (itemsize < 4))
    return MemoryNeed(state // processes, working + whole * max(training, 2 * itemsize))


def _working(size: ModelSize, workload: Workload, placement: Placement) -> int:
    itemsize, tokens = placement.dtype.itemsize, placement.micro_batch_tokens
    # Under LoRA, two of a gated MLP's four wide tensors are recomputed.
    wide = 2 if workload.lora_rank and size.is_gated else 4
    # What a block keeps for one token. The residual stream and its norms stay in float32.
    block = 4 * 2 * size.hidden_size + itemsize * (
        5 * size.hidden_size + 2 * size.kv_size + wide * size.intermediate_size
    )
    if not placement.is_float32:
        block += 4 * 2 * size.hidden_size + itemsize * 3 * size.hidden_size
    kept = 4 * size.hidden_size if placement.checkpointing else block
    training = tokens * (workload.trained * size.layers * kept + 2 * block)
    if workload.lora_rank:
        training += (
            itemsize * size.experts * workload.trained // (size.layers if placement.checkpointing else 1)
        )
    token_bytes = size.layers * 2 * size.kv_size * itemsize
    cached = workload.samples * placement.cached_tokens(token_bytes)
    hidden_states = min(4 * size.hidden_size * cached, KEPT_HIDDEN_BYTES) if placement.is_float32 else 0
    sampling = cached * token_bytes + hidden_states
    return (
        max(training, sampling + tokens * block)
        + workload.has_logits * _CHUNKS_OF_LOGITS * 4 * placement.logits
    )
