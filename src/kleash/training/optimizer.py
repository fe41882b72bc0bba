"""Adam with an annealed rate, gradient clipping, and no step that is not finite."""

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
    """Weights that share a rate and are clipped together."""

    weights: Iterable[nn.Parameter]
    lr: float


def resolve_lr(asked: float | None, full: float, lora: float, lora_rank: int, hidden_size: int) -> float:
    """The rate that was asked for, or one scaled from those that suit a model 768 wide.

    An Adam step moves every weight by about the rate, so a wider layer's output moves further. The powers
    join what works for tiny models to what is usual for large ones; adapters depend on width far less.
    """
    if asked is not None:
        return asked
    rate = lora * (768 / hidden_size) ** 0.5 if lora_rank else full * (768 / hidden_size) ** 1.5
    return float(f"{min(rate, 3e-3):.2g}")


class Optimizer:
    def __init__(self, groups: Sequence[ParamGroup], max_grad_norm: float) -> None:
        self._peaks = [group.lr for group in groups]
        self._max_grad_norm = max_grad_norm
        # Gradients shrink as a run nears its optimum. With the usual 0.999, Adam is slow to notice.
        self.adam = torch.optim.Adam(
            [{"params": list(g.weights), "lr": g.lr} for g in groups],
            betas=(0.9, 0.95),
            fused=True,
        )

    def anneal(self, step: int, steps: int, warmup: int = 0) -> float:
        """Rise over `warmup` steps, then fall in a line toward 0. Returns the first group's rate."""
        share = min(step / (warmup + 1), (steps - step + 1) / (steps - warmup))
        for group, peak in zip(self.adam.param_groups, self._peaks, strict=True):
            group["lr"] = peak * share
        return self._peaks[0] * share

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

    def _summed_and_clipped(self, weights: Sequence[nn.Parameter]) -> float:
        if world().size > 1:
            # FSDP has summed the sharded ones during the backward passes.
            sum_gradients([weight for weight in weights if not isinstance(weight, DTensor)])
        norm = nn.utils.get_total_norm([weight.grad for weight in weights if weight.grad is not None])
        nn.utils.clip_grads_with_norm_(weights, self._max_grad_norm, norm)
        return (norm.full_tensor() if isinstance(norm, DTensor) else norm).item()

    def moments(self, weights: Mapping[str, Tensor], stored: Collection[str] = ()) -> dict[str, Tensor]:
        """Adam's state, named after the weights. What is named in `stored` is made first, to be read into."""
        for name, weight in weights.items():
            if f"adam.{name}.step" in stored:
                moments = {kind: torch.zeros_like(weight) for kind in ("exp_avg", "exp_avg_sq")}
                self.adam.state[weight] = {"step": torch.zeros((), device=weight.device), **moments}
        return {
            f"adam.{name}.{kind}": tensor
            for name, weight in weights.items()
            for kind, tensor in self.adam.state.get(weight, {}).items()
        }
