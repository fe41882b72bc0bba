"""Before weights are read: decide whether to shard them, and say what to change if they will not fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from kleash.devices.memory import free_memory, total_memory
from kleash.devices.placement import HOST, Placement, TokenBudget
from kleash.errors import InputError
from kleash.models.memory import MemoryNeed, ModelSize, Workload, estimate
from kleash.models.spec import ModelSpec
from kleash.terminal import note, warn
from kleash.world import world

T = TypeVar("T")

_WORTHWHILE = 0.9


@dataclass(frozen=True)
class MemoryPlan:
    placement: Placement
    host_bytes: int = 0
    """What loading takes on the host: models are read there, whole and in float32."""

    def load(self, read: Callable[[], T]) -> T:
        """Call `read` on every process. Those on one machine take turns if its memory is short."""
        processes = world()
        room = free_memory(HOST) * processes.local_size // max(self.host_bytes, 1)
        turn = processes.local_rank // max(min(processes.all_gather(lambda: room)), 1)
        loaded: list[T] = []
        for now in range(processes.all_reduce_max(turn) + 1):
            processes.all_gather(lambda: loaded.append(read()) if now == turn else None)  # noqa: B023
        return loaded[0]


def size_of(spec: ModelSpec) -> ModelSize | None:
    try:
        return ModelSize.of(spec.config, spec.trust_remote_code)
    except Exception:  # An architecture that we have not met can fail in any way, and may still run.
        return None


def plan_memory(
    spec: ModelSpec, size: ModelSize | None, workload: Workload, placement: Placement, room: float = 1.0
) -> MemoryPlan:
    """`room` is the share of the free memory above which --parallel auto shards this model."""
    processes = world()
    if size is None:
        return MemoryPlan(replace(placement, sharded=processes.parallel == "fsdp"))
    memories = processes.all_gather(lambda: (free_memory(placement.device), total_memory(placement.device)))
    free, total = map(min, zip(*memories, strict=True))
    whole, shards = (
        estimate(size, workload, replace(placement, sharded=on), processes.size) for on in (False, True)
    )
    # Where the need is mostly working memory, smaller micro-batches serve better, and come by themselves.
    helps = whole.state > room * free or (
        whole.total > room * free and shards.total < _WORTHWHILE * whole.total
    )
    is_sharded = processes.parallel == "fsdp" or (
        processes.parallel == "auto" and processes.size > 1 and helps
    )
    placement = replace(placement, sharded=is_sharded)
    need = shards if is_sharded else whole
    if placement.sharded:
        note(f"{spec.name} is sharded over {processes.size} processes, at about {_gb(need.total)} each.")
    if need.total > free:
        cures = [
            f"{cure} ({_gb(n.total)})"
            for cure, n in _remedies(size, workload, placement)
            if n.total < _WORTHWHILE * need.total
        ]
        message = (
            f"{spec.flag} {spec.name} may need {_gb(need.total)} on {placement.device}, "
            f"{_gb(need.state)} of it for weights and optimizer, and {_gb(free)} is free. "
            f"Any of these needs less: {'; '.join([*cures, 'a smaller model'])}."
        )
        if need.state > total:
            raise InputError(message)
        warn(message)
    host_bytes = 4 * size.parameters * (workload.frozen + (0 if workload.lora_rank else workload.trained))
    if placement.device != HOST or is_sharded:
        # An export holds the trained model and its merged copy.
        _check_host(spec, max(host_bytes, 8 * size.parameters * bool(workload.trained)))
    return MemoryPlan(placement, host_bytes)


def _check_host(spec: ModelSpec, need: int) -> None:
    if need > (free := free_memory(HOST) * world().local_size):
        warn(
            f"Reading or exporting {spec.name} may take {_gb(need)} of the host's memory, and {_gb(free)} "
            "is free. Use a machine with more. A run whose export is killed can be resumed on one."
        )


def _remedies(size: ModelSize, workload: Workload, placement: Placement) -> Iterator[tuple[str, MemoryNeed]]:
    processes, half = world().size, max(placement.micro_batch_tokens // 2, 1)
    changes = {
        "--lora-rank 16": (replace(workload, lora_rank=16), placement),
        "--gradient-checkpointing": (workload, replace(placement, checkpointing=True)),
        f"--micro-batch-tokens {half}": (workload, replace(placement, budget=TokenBudget(half))),
        "--dtype bfloat16": (workload, replace(placement, dtype=torch.bfloat16)),
        "--parallel fsdp": (workload, replace(placement, sharded=processes > 1)),
    }
    if workload.trained > 1:
        changes["--critic head" if workload.samples else "--members 1"] = (
            replace(workload, trained=1),
            placement,
        )
    for cure, change in changes.items():
        yield cure, estimate(size, *change, processes)
    if placement.device.type == "cuda":
        yield (
            f"torchrun on {2 * processes} GPUs",
            estimate(size, workload, replace(placement, sharded=True), 2 * processes),
        )


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
