"""AdamW with a learning-rate schedule and gradient clipping. A non-finite gradient is never applied."""

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kleash.devices.distributed import sum_gradients
from kleash.errors import KleashError
from kleash.settings.shared import LRSchedule, Training
from kleash.world import world


@dataclass(frozen=True)
class ParamGroup:
    """Parameters that share a learning rate, and whose gradient norm is clipped as one."""

    parameters: Iterable[nn.Parameter]
    lr: float


def resolve_lr(asked: float | None, full: float, lora: float, lora_rank: int, hidden_size: int) -> float:
    """The learning rate that was given, or the default (`full` or `lora`) scaled from a hidden size of 768.

    An Adam step moves every parameter by about the learning rate, so a wider layer's output moves further.
    The exponents interpolate between what works for tiny models and what is usual for large ones.
    """
    if asked is not None:
        return asked
    lr = lora * (768 / hidden_size) ** 0.5 if lora_rank else full * (768 / hidden_size) ** 1.5
    return float(f"{min(lr, 3e-3):.2g}")


def lr_factor(schedule: LRSchedule, step: int, steps: int, warmup: int = 0) -> float:
    """The fraction of the peak learning rate at a step, counted from 1. No step has a rate of 0."""
    if step <= warmup:
        return step / (warmup + 1)
    remaining = (steps - step + 1) / (steps - warmup)
    return {"linear": remaining, "cosine": (1 - math.cos(math.pi * remaining)) / 2, "constant": 1.0}[schedule]


class Optimizer:
    def __init__(self, groups: Sequence[ParamGroup], settings: Training) -> None:
        self._groups = [list(group.parameters) for group in groups]
        self._peak, self._settings = groups[0].lr, settings
        by_decay = []
        for group, parameters in zip(groups, self._groups, strict=True):
            # As in transformers' Trainer, biases and norms do not decay.
            decays = {weight: settings.weight_decay * (weight.ndim > 1) for weight in parameters}
            for decay in sorted(set(decays.values())):
                alike = [weight for weight in parameters if decays[weight] == decay]
                by_decay.append({"params": alike, "lr": group.lr, "peak": group.lr, "weight_decay": decay})
        # Gradients shrink as a run nears its optimum. With the usual 0.999, Adam is slow to notice.
        self.adam = torch.optim.Adam(by_decay, betas=(0.9, 0.95), fused=True, decoupled_weight_decay=True)

    def schedule_lr(self, step: int, steps: int, warmup: int = 0) -> float:
        """Set each group's learning rate for this step, and return the first group's."""
        factor = lr_factor(self._settings.lr_schedule, step, steps, warmup)
        for group in self.adam.param_groups:
            group["lr"] = group["peak"] * factor
        return self._peak * factor

    def step(self) -> float:
        """Apply and clear the gradients. Returns the first group's norm before clipping."""
        norms = [self._summed_and_clipped(parameters) for parameters in self._groups]
        if not torch.tensor(norms).isfinite().all():
            raise KleashError(
                "A gradient was not finite, so it was not applied; the last checkpoint is intact. "
                "Lower --lr, or check the scale of the reward."
            )
        self.adam.step()
        self.adam.zero_grad()
        return norms[0]

    def _summed_and_clipped(self, parameters: Sequence[nn.Parameter]) -> float:
        if world().size > 1:
            # FSDP has summed the sharded ones during the backward passes.
            sum_gradients([weight for weight in parameters if not isinstance(weight, DTensor)])
        norm = nn.utils.get_total_norm([weight.grad for weight in parameters if weight.grad is not None])
        nn.utils.clip_grads_with_norm_(parameters, self._settings.max_grad_norm, norm)
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

    def moments(self, parameters: Mapping[str, Tensor], stored: Collection[str] = ()) -> dict[str, Tensor]:
        """Adam's state by parameter name. Entries listed in `stored` are created, to be loaded into."""
        for name, weight in parameters.items():
            if f"adam.{name}.step" in stored:
                moments = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
                self.adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        return {
            f"adam.{name}.{kind}": tensor
            for name, weight in parameters.items()
            for kind, tensor in self.adam.state.get(weight, {}).items()
        }
