"""Adam with linear learning-rate decay and gradient clipping. A non-finite gradient is never applied."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from kleash.devices.distributed import sum_gradients
from kleash.errors import KleashError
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


class Optimizer:
    def __init__(self, groups: Sequence[ParamGroup], max_grad_norm: float) -> None:
        self._peaks = [group.lr for group in groups]
        self._max_grad_norm = max_grad_norm
        # Gradients shrink as a run nears its optimum. With the usual 0.999, Adam is slow to notice.
        self.adam = torch.optim.Adam(
            [{"params": list(g.parameters), "lr": g.lr} for g in groups],
            betas=(0.9, 0.95),
            fused=True,
        )

    def schedule_lr(self, step: int, steps: int, warmup: int = 0) -> float:
        """Linear warmup, then linear decay toward 0. Returns the first group's learning rate."""
        factor = min(step / (warmup + 1), (steps - step + 1) / (steps - warmup))
        for group, peak in zip(self.adam.param_groups, self._peaks, strict=True):
            group["lr"] = peak * factor
        return self._peaks[0] * factor

    def step(self) -> float:
        """Apply and clear the gradients. Returns the first group's norm before clipping."""
        norms = [self._summed_and_clipped(group["params"]) for group in self.adam.param_groups]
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
        nn.utils.clip_grads_with_norm_(parameters, self._max_grad_norm, norm)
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
