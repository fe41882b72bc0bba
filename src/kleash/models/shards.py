"""Save a model's weights one file at a time, so that only one file's worth is ever in memory."""

import json
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor

from kleash.devices.blocks import transformer_blocks
from kleash.devices.lazy import as_lazy, loaded, replace_parameters
from kleash.devices.placement import HOST
from kleash.models.networks import sharing_weights

SHARD_BYTES = 2 * 10**9

# A model that had to be sharded is written in at least this many files, unless they would be tiny.
_FILES_IF_SHARDED, _MIN_SHARD_BYTES = 16, 10**7

_WEIGHTS = "model.safetensors"


def save_model(
    network: Any, folder: Path, dtype: torch.dtype = torch.float32, was_sharded: bool = False
) -> None:
    """`save_pretrained` for a network whose weights may be lazy."""
    network = _cast(network, dtype)
    weights = network.state_dict(keep_vars=True)
    limit = max(_bytes(weights) // _FILES_IF_SHARDED, _MIN_SHARD_BYTES) if was_sharded else SHARD_BYTES
    shards = list(_shards(network, weights, min(limit, SHARD_BYTES)))
    if len(shards) == 1:
        _save(network, weights, folder)
        return
    for number, shard in enumerate(shards, 1):
        _save(network, shard, folder)
        # Not yet under its final name, or the next save would delete it as a leftover.
        (folder / _WEIGHTS).rename(folder / f"shard-{number}")
    files: dict[str, str] = {}
    for number in range(1, len(shards) + 1):
        path = (folder / f"shard-{number}").rename(
            folder / f"model-{number:05}-of-{len(shards):05}.safetensors"
        )
        with safe_open(path, "pt") as file:
            files |= dict.fromkeys(file.keys(), path.name)
    index = {"metadata": {"total_size": _bytes(weights)}, "weight_map": files}
    (folder / f"{_WEIGHTS}.index.json").write_text(json.dumps(index, indent=2), encoding="utf-8")


def _cast(network: Any, dtype: torch.dtype) -> Any:
    """A lazy copy in `dtype`, apart from the weights that the architecture always loads in float32."""
    network = sharing_weights(network)
    strict = getattr(network, "_keep_in_fp32_modules_strict", None) or ()
    kept = {weight for name, weight in network.named_parameters() if any(part in name for part in strict)}
    replace_parameters(
        network, lambda w: w if w in kept or not w.is_floating_point() else as_lazy(w, dtype, HOST)
    )
    for part in network.config.sub_configs:
        if (config := getattr(network.config, part, None)) is not None:
            config.dtype = dtype
    return network


def _shards(network: Any, weights: Mapping[str, Tensor], limit: int) -> Iterator[dict[str, Tensor]]:
    """A block is never split, and nor is all that lies outside the blocks.

    So tied weights meet in one file, and so do those that transformers fuses or splits as it saves.
    """
    blocks = set(transformer_blocks(network))
    prefixes = [f"{name}." for name, module in network.named_modules() if module in blocks]
    groups: dict[str, dict[str, Tensor]] = {prefix: {} for prefix in ("", *prefixes)}
    for name, weight in weights.items():
        groups[next(filter(name.startswith, prefixes), "")][name] = weight
    shard: dict[str, Tensor] = {}
    for group in groups.values():
        if shard and _bytes(shard) + _bytes(group) > limit:
            yield shard
            shard = {}
        shard |= group
    yield shard


def _bytes(weights: Mapping[str, Tensor]) -> int:
    return sum(weight.numel() * weight.element_size() for weight in set(weights.values()))


def _save(network: Any, weights: Mapping[str, Tensor], folder: Path) -> None:
    values = {weight: loaded(weight, copy=True) for weight in set(weights.values())}
    state = {name: values[weight] for name, weight in weights.items()}
    network.save_pretrained(folder, state_dict=state, max_shard_size=2**62)
