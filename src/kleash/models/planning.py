"""Before weights are read: decide whether to shard them, and say what to change if they will not fit."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from kleash.devices.memory import free_memory, total_memory
from kleash.devices.placement import Placement, TokenBudget
from kleash.errors import InputError
from kleash.models.memory import MemoryNeed, ModelSize, Workload, estimate
from kleash.models.spec import ModelSpec
from kleash.terminal import note, warn
from kleash.world import world

_WORTHWHILE = 0.9

# A sharded pass that runs out of memory cannot be retried, so activations are kept only with room to spare.
_SHARE_TO_KEEP_ACTIVATIONS = 0.5


def size_of(spec: ModelSpec) -> ModelSize | None:
    try:
        return ModelSize.of(spec.config, spec.trust_remote_code)
    except Exception:  # An architecture that we have not met can fail in any way, and may still run.
        return None


def plan_memory(
    spec: ModelSpec, size: ModelSize | None, workload: Workload, placement: Placement, room: float = 1.0
) -> Placement:
    """`room` is the share of the free memory above which --parallel auto shards this model."""
    processes = world()
    if size is None:
        return _sharded(placement) if processes.parallel == "fsdp" else placement
    memories = processes.all_gather(lambda: (free_memory(placement.device), total_memory(placement.device)))
    free, total = map(min, zip(*memories, strict=True))
    whole, shards = (
        estimate(size, workload, one, processes.size) for one in (placement, _sharded(placement))
    )
    # Where the need is mostly working memory, smaller micro-batches serve better, and come by themselves.
    helps = whole.state > room * free or (
        whole.total > room * free and shards.total < _WORTHWHILE * whole.total
    )
    is_sharded = processes.parallel == "fsdp" or (
        processes.parallel == "auto" and processes.size > 1 and helps and not placement.quantized
    )
    if is_sharded:
        kept = replace(placement, sharded=True)
        has_room = estimate(size, workload, kept, processes.size).total < _SHARE_TO_KEEP_ACTIVATIONS * free
        placement = kept if has_room else _sharded(placement)
    need = estimate(size, workload, placement, processes.size)
    if placement.sharded:
        note(
            f"{spec.name} is sharded over {processes.size} processes, at about {gigabytes(need.total)} each."
        )
    if need.total > free:
        less = remedies(size, workload, placement, [2 * processes.size])
        cures = [f"{cure} ({gigabytes(other.total)})" for cure, other in less.items()]
        message = (
            f"{spec.flag} {spec.name} may need {gigabytes(need.total)} on {placement.device}, "
            f"{gigabytes(need.state)} of it for weights and optimizer, and {gigabytes(free)} is free. "
            f"Any of these needs less: {'; '.join([*cures, 'a smaller model'])}."
        )
        if need.state > total:
            raise InputError(message)
        warn(message)
    return placement


def _sharded(placement: Placement) -> Placement:
    """In bf16, a model that is short of memory even in shards also gets gradient checkpointing."""
    checkpointing = placement.checkpointing or not placement.is_float32
    return replace(placement, sharded=True, checkpointing=checkpointing, quantized=False)


def remedies(
    size: ModelSize, workload: Workload, placement: Placement, more_gpus: Sequence[int]
) -> dict[str, MemoryNeed]:
    """The changes of one setting that would save much memory, and what each would need."""
    processes, half = world().size, max(placement.micro_batch_tokens // 2, 1)
    changes = {
        "--lora-rank 16": (replace(workload, lora_rank=16), placement),
        "--gradient-checkpointing": (workload, replace(placement, checkpointing=True)),
        f"--micro-batch-tokens {half}": (workload, replace(placement, budget=TokenBudget(half))),
        "--dtype bfloat16": (workload, replace(placement, dtype=torch.bfloat16)),
    }
    if processes > 1 and not placement.quantized:
        changes["--parallel fsdp"] = (workload, _sharded(placement))
    is_scorer = not (workload.trained or workload.has_logits)
    if not is_scorer and not placement.sharded and (workload.lora_rank or not workload.trained):
        changes["--quantize 4bit"] = (workload, replace(placement, quantized=True))
    if workload.trained > 1:
        changes["--critic head" if workload.samples else "--members 1"] = (
            replace(workload, trained=1),
            placement,
        )
    needs = {cure: estimate(size, *change, processes) for cure, change in changes.items()}
    if placement.device.type == "cuda" and not placement.quantized:
        for count in more_gpus:
            needs[f"torchrun on {count} GPUs"] = estimate(size, workload, _sharded(placement), count)
    worthwhile = _WORTHWHILE * estimate(size, workload, placement, processes).total
    return {cure: need for cure, need in needs.items() if need.total < worthwhile}


def gigabytes(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
