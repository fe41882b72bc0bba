"""Before weights are read: decide whether to shard them, and say what to change if they will not fit."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, Protocol, Self, TypeVar

import torch

from kleash.devices.memory import free_memory, total_memory
from kleash.devices.placement import HOST, Placement
from kleash.errors import InputError
from kleash.models.memory import Job, Need, Shape, estimate
from kleash.models.spec import ModelSpec
from kleash.models.trainable import apply_fsdp
from kleash.terminal import note, warn
from kleash.world import world


class Placeable(Protocol):
    @property
    def network(self) -> Any: ...

    def placed(self, placement: Placement) -> Self: ...


T = TypeVar("T")
M = TypeVar("M", bound=Placeable)

_WORTHWHILE = 0.9


@dataclass(frozen=True)
class MemoryPlan:
    placement: Placement
    host_bytes: int = 0
    """What loading takes on the host: models are read there, whole and in float32."""

    def load(self, read: Callable[[], T]) -> T:
        """A machine's processes take turns, as far as its memory makes them."""
        members = world()
        room = free_memory(HOST) * members.local_size // max(self.host_bytes, 1)
        turn = members.local_rank // max(min(members.all_gather(lambda: room)), 1)
        loaded: list[T] = []
        for now in range(members.all_reduce_max(turn) + 1):
            members.all_gather(lambda: loaded.append(read()) if now == turn else None)  # noqa: B023
        return loaded[0]


def shape_of(source: ModelSpec) -> Shape | None:
    try:
        return Shape.of(source.config, source.trust_remote_code)
    except Exception:  # An architecture that we have not met can fail in any way, and may still run.
        return None


def plan_memory(
    source: ModelSpec, shape: Shape | None, job: Job, placement: Placement, room: float = 1.0
) -> MemoryPlan:
    """`room` is the share of the free memory above which --parallel auto shards this model."""
    members = world()
    if shape is None:
        return MemoryPlan(replace(placement, sharded=members.parallel == "fsdp"))
    memories = members.all_gather(lambda: (free_memory(placement.device), total_memory(placement.device)))
    free, total = map(min, zip(*memories, strict=True))
    whole, shards = (
        estimate(shape, job, replace(placement, sharded=on), members.size) for on in (False, True)
    )
    # Where the need is mostly working memory, smaller micro-batches serve better, and come by themselves.
    helps = whole.state > room * free or (
        whole.total > room * free and shards.total < _WORTHWHILE * whole.total
    )
    is_sharded = members.parallel == "fsdp" or (members.parallel == "auto" and members.size > 1 and helps)
    placement = replace(placement, sharded=is_sharded)
    need = shards if is_sharded else whole
    if placement.sharded:
        note(f"{source.name} is sharded over {members.size} processes, at about {_gb(need.total)} each.")
    if need.total > free:
        cures = [
            f"{cure} ({_gb(n.total)})"
            for cure, n in _cures(shape, job, placement)
            if n.total < _WORTHWHILE * need.total
        ]
        message = (
            f"{source.flag} {source.name} may need {_gb(need.total)} on {placement.device}, "
            f"{_gb(need.state)} of it for weights and optimizer, and {_gb(free)} is free. "
            f"Any of these needs less: {'; '.join([*cures, 'a smaller model'])}."
        )
        if need.state > total:
            raise InputError(message)
        warn(message)
    host_bytes = 4 * shape.weights * (job.frozen + (0 if job.lora_rank else job.trained))
    if placement.device != HOST or is_sharded:
        # An export holds the trained model and its merged copy.
        _check_host(source, max(host_bytes, 8 * shape.weights * bool(job.trained)))
    return MemoryPlan(placement, host_bytes)


def load_frozen(
    source: ModelSpec, job: Job, placement: Placement, read: Callable[[Placement], list[M]], room: float = 1.0
) -> list[M]:
    """Models that nothing is trained from: read whole, and then sharded if the plan says so."""
    chosen = plan_memory(source, shape_of(source), job, placement, room)

    def read_and_settle() -> list[M]:
        models = read(chosen.placement.unsharded)
        apply_fsdp([], [model.network for model in models], chosen.placement)
        return [model.placed(chosen.placement) for model in models]

    return chosen.load(read_and_settle)


def _check_host(source: ModelSpec, need: int) -> None:
    if need > (free := free_memory(HOST) * world().local_size):
        warn(
            f"Reading or exporting {source.name} may take {_gb(need)} of the host's memory, and {_gb(free)} "
            "is free. Use a machine with more. A run whose export is killed can be resumed on one."
        )


def _cures(shape: Shape, job: Job, placement: Placement) -> Iterator[tuple[str, Need]]:
    size, half = world().size, max(placement.micro_batch_tokens // 2, 1)
    changes = {
        "--lora-rank 16": (replace(job, lora_rank=16), placement),
        "--gradient-checkpointing": (job, replace(placement, checkpointing=True)),
        f"--micro-batch-tokens {half}": (job, replace(placement, micro_batch_tokens=half)),
        "--dtype bfloat16": (job, replace(placement, dtype=torch.bfloat16)),
        "--parallel fsdp": (job, replace(placement, sharded=size > 1)),
    }
    if job.trained > 1:
        changes["--critic head" if job.samples else "--members 1"] = (replace(job, trained=1), placement)
    for cure, change in changes.items():
        yield cure, estimate(shape, *change, size)
    if placement.device.type == "cuda":
        yield f"torchrun on {2 * size} GPUs", estimate(shape, job, replace(placement, sharded=True), 2 * size)


def _gb(size: int) -> str:
    return f"{size / 1e9:,.1f} GB"
