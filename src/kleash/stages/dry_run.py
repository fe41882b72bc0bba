"""`--dry-run`: the memory that a training command would need, from its models' configs alone."""

import os
from collections.abc import Iterator
from dataclasses import replace

import torch

from kleash.devices.memory import free_memory
from kleash.devices.placement import Placement
from kleash.errors import KleashError
from kleash.models.finding import find_model
from kleash.models.memory import ModelSize, Workload, estimate
from kleash.models.planning import gigabytes, remedies, size_of
from kleash.models.trainable import resolve_lora_rank
from kleash.scoring.specs import named_classifier
from kleash.settings.ppo import Optimizing
from kleash.settings.supervised import DPOSettings, RewardSettings, SFTSettings

TrainingSettings = Optimizing | SFTSettings | RewardSettings | DPOSettings


def describe_memory(settings: TrainingSettings) -> str:
    """It reads no data and no weights, and writes nothing. `--device cuda` needs no GPU here."""
    model, flag = (
        (settings.base, "--base") if isinstance(settings, RewardSettings) else (settings.policy, "--policy")
    )
    size = _size(model, flag, settings)
    is_absent = settings.device.startswith("cuda") and not torch.cuda.is_available()
    placement = Placement.choose(settings, settings.quantize, torch.device("cuda") if is_absent else None)
    rank = resolve_lora_rank(settings, size)
    workload = replace(_workload(settings), lora_rank=rank)
    need = estimate(size, workload, placement)
    rows = [
        ("Weights, gradients and optimizer", need.state),
        ("Activations, KV cache and logits", need.working),
        *_scorers(settings, replace(placement, quantized=False)),
    ]
    others = sum(count for _, count in rows[2:])
    rows.append(("Total", need.total + others))
    if not is_absent:
        rows.append(("Free now", free_memory(placement.device)))
    how = [
        f"{size.parameters / 1e9:.3g} billion parameters",
        str(placement.dtype).removeprefix("torch."),
        *["a 4-bit base"] * placement.quantized,
        f"LoRA of rank {rank}" if rank else "full fine-tuning",
        *["gradient checkpointing"] * placement.checkpointing,
        f"micro-batches of {placement.micro_batch_tokens:,} tokens",
    ]
    lines = [f"{model}: {', '.join(how)}.", f"Estimated memory on {placement.device}, in one process:"]
    lines += [_row(name, count) for name, count in rows]
    if cures := remedies(size, workload, placement, (2, 4, 8)):
        lines += ["Each of these would need less, on each device:"]
        lines += [_row(cure, less.total + others) for cure, less in cures.items()]
    return "\n".join([*lines, "Nothing was run."])


def _row(name: str, count: int) -> str:
    return f"  {name:<36} {gigabytes(count):>10}"


def _size(model: object, flag: str, settings: TrainingSettings) -> ModelSize:
    spec = find_model(model, flag, settings.trust_remote_code)
    if (size := size_of(spec)) is None:
        raise KleashError(
            f"{flag} {spec.name} cannot be built from its config alone, so its memory cannot be estimated. "
            "It may still run."
        )
    return size


def _workload(settings: TrainingSettings) -> Workload:
    if isinstance(settings, RewardSettings):
        return Workload(trained=settings.members, has_logits=False)
    if isinstance(settings, SFTSettings):
        return Workload(trained=1)
    has_critic = isinstance(settings, Optimizing) and settings.critic == "separate"
    return Workload(frozen=1 + (settings.reference is not None), trained=1 + has_critic, samples=True)


def _scorers(settings: TrainingSettings, placement: Placement) -> Iterator[tuple[str, int]]:
    """Their weights. They run between the policy's passes, in memory that those have freed."""
    specs = [("--reward", spec) for spec in getattr(settings, "reward", ())]
    for flag, spec in (*specs, ("--judge", getattr(settings, "judge", None))):
        if isinstance(spec, str | os.PathLike) and (model := named_classifier(os.fspath(spec))):
            yield f"Weights of {flag}", estimate(_size(model, flag, settings), Workload(), placement).state
