"""A checkpoint's tensors: whole, or in each process's shards. Any number of processes reads either."""

import warnings
from collections.abc import Collection, Mapping
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from safetensors import safe_open
from safetensors.torch import save_file
from torch import Tensor
from torch.distributed.tensor import DTensor, distribute_tensor

from kleash.devices.distributed import group_for
from kleash.devices.lazy import deferred
from kleash.devices.placement import HOST
from kleash.errors import KleashError, brief
from kleash.world import PROCESS_STATE

WHOLE, SHARDS = "tensors.safetensors", "shards"


def save_whole(tensors: Mapping[str, Tensor], folder: Path) -> None:
    save_file({name: tensor.detach().cpu().contiguous() for name, tensor in tensors.items()}, folder / WHOLE)


def save_shards(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Every process writes its own part."""
    try:
        dcp.save(dict(tensors), checkpoint_id=folder, process_group=group_for(HOST))
    except dcp.CheckpointException as error:
        raise KleashError(
            f"{folder} could not be written ({_first_cause(error)}). Free some disk space, and run the same "
            "command again."
        ) from None


def stored_names(folder: Path) -> Collection[str]:
    if (folder / SHARDS).is_dir():
        return dcp.FileSystemReader(folder / SHARDS).read_metadata().state_dict_metadata.keys()
    with safe_open(folder / WHOLE, "pt") as file:
        return set(file.keys())


def lazy_tensors(folder: Path) -> dict[str, Tensor]:
    """Every tensor, whole. They stay in their files until they are used."""
    if not (folder / SHARDS).is_dir():
        with safe_open(folder / WHOLE, "pt") as file:
            return {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118 (It is no dict.)

    def read(name: str, like: Tensor) -> Tensor:
        load_into({name: (tensor := torch.empty_like(like, device=HOST))}, folder)
        return tensor

    stored: Any = dcp.FileSystemReader(folder / SHARDS).read_metadata().state_dict_metadata
    shapes = {
        n: torch.empty(one.size, dtype=one.properties.dtype, device="meta") for n, one in stored.items()
    }
    return {name: deferred(partial(read, name, like), like, HOST) for name, like in shapes.items()}


@torch.no_grad()
def load_into(tensors: Mapping[str, Tensor], folder: Path) -> None:
    """Each process reads what it holds, with no word to the others."""
    if (folder / SHARDS).is_dir():
        try:
            # It warns of being asked to work in one process.
            with PROCESS_STATE, warnings.catch_warnings(action="ignore"):
                dcp.load(dict(tensors), checkpoint_id=folder / SHARDS, no_dist=True)
        except dcp.CheckpointException as error:
            raise OSError(_first_cause(error)) from None
        return
    with safe_open(folder / WHOLE, "pt") as file:
        for name, tensor in tensors.items():
            stored = file.get_tensor(name)
            if isinstance(tensor, DTensor):
                stored = distribute_tensor(stored, tensor.device_mesh, tensor.placements, src_data_rank=None)
            tensor.copy_(stored)


def _first_cause(error: dcp.CheckpointException) -> str:
    return brief(next(iter(error.failures.values()))[0])
