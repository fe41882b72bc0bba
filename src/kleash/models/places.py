"""Where a model is stored. A place is a folder's absolute path, a hub name, or `NAME@REVISION`."""

import json
import re
from pathlib import Path
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor
from transformers.utils import cached_file

from kleash.errors import InputError
from kleash.runs.layout import exported_model

WEIGHTS = ("model.safetensors", "pytorch_model.bin")


def locate(name: str, flag: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        return str(exported_model(path).resolve())
    repository, at, revision = name.partition("@")
    is_path = len(Path(repository).parts) != 1 + repository.count("/") or name.startswith(".")
    if path.exists() or path.is_absolute() or is_path:
        raise InputError(f"{flag} {name} is not a folder. Give a model's folder or a hub name.")
    if at and Path(repository).is_dir():  # transformers would open the folder, and ignore the revision.
        raise InputError(f"{flag} {name}: {repository} is a folder, which has no revisions. Leave out the @.")
    if at and not revision:
        raise InputError(f"{flag} {name} names no revision. Put a branch, a tag or a commit after the @.")
    return name


def split_revision(place: str) -> tuple[str, str | None]:
    """The name and the `revision` to give to a `from_pretrained`."""
    if Path(place).is_dir():
        return place, None
    name, _, revision = place.partition("@")
    return name, revision or None


def from_place(kind: Any, place: str, **options: Any) -> Any:
    name, revision = split_revision(place)
    return kind.from_pretrained(name, **options, **({"revision": revision} if revision else {}))


def stored_file(place: str, file: str) -> Path | None:
    """The file, downloaded if it is on a hub, or None if the model has no such file."""
    name, revision = split_revision(place)
    found = cached_file(
        name,
        file,
        revision=revision,
        _raise_exceptions_for_missing_entries=False,
        _raise_exceptions_for_connection_errors=False,
    )
    return Path(found) if found else None


def stored_json(place: str, file: str) -> Any | None:
    path = stored_file(place, file)
    return None if path is None else json.loads(path.read_bytes())


def stored_tensors(place: str, file: str, wanted: re.Pattern[str]) -> dict[str, Tensor] | None:
    """The wanted tensors of a file of weights or of its shards, or None if there is no such file."""
    if (path := stored_file(place, file)) is None:
        if (index := stored_json(place, f"{file}.index.json")) is None:
            return None
        shards = {shard for key, shard in index["weight_map"].items() if wanted.search(key)}
        return {k: v for shard in shards for k, v in (stored_tensors(place, shard, wanted) or {}).items()}
    if path.suffix != ".safetensors":
        everything = torch.load(path, map_location="cpu", weights_only=True)
        return {key: tensor for key, tensor in everything.items() if wanted.search(key)}
    with safe_open(path, "pt") as opened:
        return {key: opened.get_tensor(key) for key in filter(wanted.search, opened.keys())}
