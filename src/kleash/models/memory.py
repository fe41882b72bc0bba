"""The memory that a job needs on each device, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from kleash.devices.blocks import transformer_blocks
from kleash.devices.placement import LINEAR_LAYERS, Placement
from kleash.models.spec import quietly

# Weight, gradient and Adam's two moments, in float32.
_BYTES_TO_TRAIN = 16
# Four chunks are kept for the backward pass, which makes three more of that size.
_CHUNKS_OF_LOGITS = 7


@dataclass(frozen=True)
class Shape:
    weights: int
    linear: int
    """Those of the weights that can be held in half precision. Embeddings and fused experts cannot."""
    block: int
    """The weights of one layer."""
    layers: int
    adapter_per_rank: int
    hidden_size: int
    intermediate_size: int
    kv_size: int
    is_stored_in_bf16: bool

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "Shape":
        with torch.device("meta"), quietly():
            body = AutoModel.from_config(
                type(config).from_dict(config.to_dict()), trust_remote_code=trust_remote_code
            )
        text, blocks = config.get_text_config(), transformer_blocks(body)
        hidden_size, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        own_head = 0 if getattr(text, "tie_word_embeddings", True) else text.vocab_size * hidden_size
        head_dim = getattr(text, "head_dim", None) or hidden_size // heads
        matrices: list[Any] = [m.weight for m in body.modules() if isinstance(m, LINEAR_LAYERS)]
        return cls(
            weights=_count(body) + own_head,
            linear=sum(matrix.numel() for matrix in matrices) + own_head,
            block=max(map(_count, blocks)),
            layers=len(blocks),
            adapter_per_rank=sum(sum(matrix.shape) for matrix in matrices),
            hidden_size=hidden_size,
            intermediate_size=getattr(text, "intermediate_size", None) or 4 * hidden_size,
            kv_size=(getattr(text, "num_key_value_heads", None) or heads) * head_dim,
            is_stored_in_bf16=getattr(config, "dtype", None) in (torch.bfloat16, "bfloat16"),
        )


def _count(module: nn.Module) -> int:
    return sum(weight.numel() for weight in module.parameters())


@dataclass(frozen=True)
class Job:
    """How many models of one shape are held, and what is done with them."""

    frozen: int = 1
    trained: int = 0
    lora_rank: int = 0
    samples: bool = False
    has_logits: bool = True


@dataclass(frozen=True)
class Need:
    """Bytes on one device."""

    state: int
    """Weights, gradients and the optimizer: certain, and held throughout."""
    working: int
    """Activations, cache and logits at their peak: an estimate."""

    @property
    def total(self) -> int:
        return self.state + self.working


def estimate(shape: Shape, job: Job, placement: Placement, processes: int = 1) -> Need:
    frozen = 4 * shape.weights
    if shape.is_stored_in_bf16 and not placement.is_float32:
        frozen -= 2 * shape.linear
    trained = job.lora_rank * shape.adapter_per_rank or shape.weights
    state = job.frozen * frozen + job.trained * _BYTES_TO_TRAIN * trained
    working = _working(shape, job, placement)
    if not placement.sharded:
        half_copy = 0 if placement.is_float32 else 2 * job.trained * trained
        return Need(state, working + half_copy)
    # What lies outside the blocks is whole during a pass, as are two blocks, and so are their gradients.
    whole = 4 * (shape.weights - (shape.layers - 2) * shape.block)
    return Need(state // processes, working + whole * max(job.trained * (1 if job.lora_rank else 2), 2))


def _working(shape: Shape, job: Job, placement: Placement) -> int:
    size, tokens = placement.dtype.itemsize, placement.micro_batch_tokens
    # What a block keeps for one token. The residual stream and its norms stay in float32.
    block = 4 * 2 * shape.hidden_size + size * (
        5 * shape.hidden_size + 2 * shape.kv_size + 4 * shape.intermediate_size
    )
    if not placement.is_float32:
        block += 4 * 2 * shape.hidden_size + size * 3 * shape.hidden_size
    kept = 4 * shape.hidden_size if placement.recomputes else block
    training = tokens * (job.trained * shape.layers * kept + 2 * block)
    sampling = job.samples * placement.cached_tokens * shape.layers * 2 * shape.kv_size * size
    return (
        max(training, sampling + tokens * block) + job.has_logits * _CHUNKS_OF_LOGITS * 4 * placement.logits
    )
