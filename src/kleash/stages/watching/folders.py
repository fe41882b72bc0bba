"""What a trainer has left in a folder: checkpoints, rollout dumps, or both."""

import json
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from kleash.data.dumps import find_dumps
from kleash.errors import InputError
from kleash.runs.folder import digest
from kleash.terminal import warn

# transformers' checkpoint-50, verl's global_step_50, and OpenRLHF's global_step50_hf.
_CHECKPOINT = re.compile(r"(?:checkpoint|ckpt|(?:global_)?step)[-_]?(\d+)(?:_hf)?")
# verl keeps the policy further down, in a place that depends on its version and its backend.
_PLACES = (".", "actor", "actor/huggingface", "actor/model/huggingface", "huggingface")
# Under LoRA, the whole model that verl's merger writes is the untrained base, so its adapter comes first.
_WITHIN = (*(f"{place}/lora_adapter" for place in _PLACES), *_PLACES)
_WEIGHTS = ("*.safetensors", "pytorch_model*.bin", "adapter_model.bin")

_CONVERT = (
    "Have the trainer save Hugging Face weights: hf_model in verl's checkpoint.save_contents, or "
    "--ckpt.save_hf in OpenRLHF."
)


def find_checkpoints(folder: Path) -> tuple[dict[int, Path], list[Path]]:
    """The models by step, in order, and the checkpoints that hold no model which transformers can open."""
    models: dict[int, Path] = {}
    others: dict[int, Path] = {}
    for path in sorted(filter(Path.is_dir, folder.iterdir())):
        if named := _CHECKPOINT.fullmatch(path.name):
            if model := next((path / inner for inner in _WITHIN if _is_model(path / inner)), None):
                models[int(named[1])] = model
            else:
                others[int(named[1])] = path
    return dict(sorted(models.items())), [others[step] for step in sorted(others.keys() - models.keys())]


def _is_model(folder: Path) -> bool:
    has_config = any((folder / name).is_file() for name in ("config.json", "adapter_config.json"))
    return has_config and bool(_weights(folder))


def _weights(folder: Path) -> list[Path]:
    return sorted(path for pattern in _WEIGHTS for path in folder.glob(pattern))


def look_in(folder: Path, wants_checkpoints: bool) -> tuple[dict[int, Path], dict[int, Path]]:
    """The checkpoints to evaluate, which need prompts, and the dumps."""
    if not folder.is_dir():
        raise InputError(f"{folder} is not a folder. Give the one that holds the checkpoints or the dumps.")
    (checkpoints, unreadable), dumps = find_checkpoints(folder), find_dumps(folder)
    if not (checkpoints or unreadable or dumps):
        inner = [one for one in sorted(folder.iterdir()) if one.is_dir() and _has_either(one)]
        raise InputError(
            f"{folder} holds no checkpoints, such as checkpoint-50, and no dumps, such as "
            "completions_00050.parquet or 50.jsonl. "
            + (f"Give {inner[0]}." if inner else "Give the trainer's output folder, once it has saved some.")
        )
    if dumps and not wants_checkpoints:
        return {}, dumps
    if unreadable and not checkpoints:
        raise InputError(f"{unreadable[0]} holds no model that transformers can open. {_CONVERT}")
    if not checkpoints:
        raise InputError(f"--prompts would do nothing, since {folder} holds only dumps. Leave it out.")
    if not wants_checkpoints:
        raise InputError(f"{folder} holds checkpoints. Give --prompts that they were not trained on.")
    if unreadable:
        warn(f"Left out, since they hold no model yet: {', '.join(path.name for path in unreadable)}.")
    return checkpoints, dumps


def _has_either(folder: Path) -> bool:
    with suppress(OSError):
        return bool(any(find_checkpoints(folder)) or find_dumps(folder))
    return False


def stamps(found: Mapping[int, Path]) -> dict[str, str]:
    """For each step, what changes if its files are written again. Nothing is read."""
    files = {step: _weights(path) if path.is_dir() else [path] for step, path in found.items()}
    return {
        str(step): digest((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths)
        for step, paths in files.items()
    }


def up_to(last: int, stamped: Mapping[str, str]) -> dict[str, str]:
    """Steps that were read beyond a folder's last one are of a run that has since been rolled back."""
    return {step: stamp for step, stamp in stamped.items() if int(step) <= last}


def spaced(found: Mapping[int, Path], every: int | None) -> dict[int, Path]:
    """The first and the last, and between them those that are at least so many steps apart."""
    kept: list[int] = []
    for step in found:
        if not kept or step - kept[-1] >= (every or 1) or step == max(found):
            kept.append(step)
    return {step: found[step] for step in kept}


def log_history(checkpoint: Path) -> list[Any]:
    """A transformers trainer's logs so far, which each of its checkpoints holds."""
    with suppress(OSError, ValueError, KeyError, TypeError):
        return list(json.loads((checkpoint / "trainer_state.json").read_bytes())["log_history"])
    return []


def training_dumps(dumps: Mapping[int, Path], checkpoints: Mapping[int, Path]) -> dict[int, Path]:
    """What the checkpoints were trained on. When TRL evaluates, those replies overwrite the step's dump."""
    logs = next(filter(None, map(log_history, reversed(list(checkpoints.values())))), [])
    logs = [entry for entry in logs if isinstance(entry, dict) and isinstance(entry.get("step"), int)]
    evaluated = {entry["step"] for entry in logs if any(name.startswith("eval_") for name in entry)}
    last = max((entry["step"] for entry in logs), default=max(checkpoints))
    return {step: path for step, path in dumps.items() if step <= last and step not in evaluated}
