"""The memory that a job needs on each device, from a model's config alone."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers import AutoModel

from kleash.models.blocks import blocks_of
from kleash.models.loading import quietly
from kleash.models.placement import LINEAR_LAYERS, Placement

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
    width: int
    inner_width: int
    key_width: int
    is_stored_narrow: bool

    @classmethod
    def of(cls, config: Any, trust_remote_code: bool = False) -> "Shape":
        with torch.device("meta"), quietly():
            body = AutoModel.from_config(
                type(config).from_dict(config.to_dict()), trust_remote_code=trust_remote_code
            )
        text, blocks = config.get_text_config(), blocks_of(body)
        width, heads = text.hidden_size, getattr(text, "num_attention_heads", 1)
        own_head = 0 if getattr(text, "tie_word_embeddings", True) else text.vocab_size * width
        head_width = getattr(text, "head_dim", None) or width // heads
        matrices: list[Any] = [m.weight for m in body.modules() if isinstance(m, LINEAR_LAYERS)]
        return cls(
            weights=_count(body) + own_head,
            linear=sum(matrix.numel() for matrix in matrices) + own_head,
            block=max(map(_count, blocks)),
            layers=len(blocks),
            adapter_per_rank=sum(sum(matrix.shape) for matrix in matrices),
            width=width,
            inner_width=getattr(text, "intermediate_size", None) or 4 * width,
            key_width=(getattr(text, "num_key_value_heads", None) or heads) * head_width,
            is_stored_narrow=getattr(config, "dtype", None) in (torch.bfloat16, "bfloat16"),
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
    if shape.is_stored_narrow and not placement.is_exact:
        frozen -= 2 * shape.linear
    trained = job.lora_rank * shape.adapter_per_rank or shape.weights
    state = job.frozen * frozen + job.trained * _BYTES_TO_TRAIN * trained
    working = _working(shape, job, placement)
    if not placement.sharded:
        half_copy = 0 if placement.is_exact else 2 * job.trained * trained
        return Need(state, working + half_copy)
    # What lies outside the blocks is whole during a pass, as are two blocks, and so are their gradients.
    whole = 4 * (shape.weights - (shape.layers - 2) * shape.block)
    return Need(state // processes, working + whole * max(job.trained * (1 if job.lora_rank else 2), 2))


def _working(shape: Shape, job: Job, placement: Placement) -> int:
    size, tokens = placement.dtype.itemsize, placement.micro_batch_tokens
    # What a block keeps for one token. The residual stream and its norms stay in float32.
    block = 4 * 2 * shape.width + size * (5 * shape.width + 2 * shape.key_width + 4 * shape.inner_width)
    if not placement.is_exact:
        block += 4 * 2 * shape.width + size * 3 * shape.width
    kept = 4 * shape.width if placement.recomputes else block
    training = tokens * (job.trained * shape.layers * kept + 2 * block)
    sampling = job.samples * placement.cached_tokens * shape.layers * 2 * shape.key_width * size
    return (
        max(training, sampling + tokens * block) + job.has_logits * _CHUNKS_OF_LOGITS * 4 * placement.logits
    )
