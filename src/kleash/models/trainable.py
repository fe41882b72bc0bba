"""A copy of a frozen model that can be trained: every parameter, or LoRA adapters over the shared ones."""

import copy
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from peft import LoraConfig, get_peft_model
from torch import nn

from kleash.devices.fsdp import shard
from kleash.devices.kernels import use_fast_layers
from kleash.devices.placement import HOST, LINEAR_LAYERS, Placement
from kleash.models.initialization import SeededInit
from kleash.models.memory import ModelSize
from kleash.models.spec import quietly
from kleash.models.weights import sharing_weights
from kleash.world import world

# In a smaller model, adapters save little and learn less well.
_PARAMETERS_WORTH_LORA = 50_000_000


@dataclass(frozen=True)
class TrainableModel:
    network: Any
    adapted: Any | None
    """peft's wrapper around `network`, under LoRA."""
    meta_copy: "TrainableModel | None" = None
    """For a sharded model: a copy of its modules on the meta device, for `gather_full` to fill."""

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def gather_full(self) -> "TrainableModel":
        """The unsharded model, which has weights on rank 0 only. Every process must call this."""
        if self.meta_copy is None:
            return self
        whole = copy.deepcopy(self.meta_copy)
        empty = dict(whole.network.named_parameters())
        shards: Any = self.network.named_parameters()
        for name, part in shards:
            weight = part.full_tensor()
            if world().is_rank0:
                torch.utils.swap_tensors(empty[name], nn.Parameter(weight.to(HOST), part.requires_grad))
        return whole

    @torch.no_grad()
    def reset_to_base(self, start: Any) -> None:
        """Go back to being the frozen model that this is a copy of."""
        frozen = dict(start.named_parameters())
        for name, weight in self.parameters.items():
            if self.adapted is None:
                weight.copy_(frozen[name])
            elif ".lora_B." in name:
                weight.zero_()


def resolve_lora_rank(asked: int | None, size: ModelSize | None) -> int:
    if asked is not None:
        return asked
    return 16 if size is None or size.parameters >= _PARAMETERS_WORTH_LORA else 0


def apply_fsdp(models: Sequence[TrainableModel], placement: Placement) -> list[TrainableModel]:
    """Shard the models in place. Call it once all copies exist, since FSDP's modules cannot be copied."""
    sharded = [replace(model, meta_copy=_without_weights(model)) for model in models]
    shard([model.network for model in models], placement)
    return sharded


def _without_weights(trainable: TrainableModel) -> TrainableModel:
    empty = {id(w): nn.Parameter(w.to("meta"), w.requires_grad) for w in trainable.network.parameters()}
    return copy.deepcopy(trainable, memo=empty)


def trainable_copy(
    frozen: Any, lora_rank: int, seed: int, new_modules: Collection[str] = ()
) -> TrainableModel:
    """The frozen model is untouched, and so serves as the reference.

    `new_modules`, such as a reward model's head, are fully trained even under LoRA.
    The copy stays in eval mode, which turns off dropout of every kind.
    """
    network = sharing_weights(frozen)
    if lora_rank == 0:
        for weight in network.parameters():
            # Adam's small steps would round to nothing in bf16.
            weight.data = weight.data.to(torch.float32, copy=True)
        return TrainableModel(network.requires_grad_(True), None)
    output_layer = network.get_output_embeddings()
    targets = [
        name
        for name, module in network.named_modules()
        if isinstance(module, LINEAR_LAYERS)
        and module is not output_layer
        and not any(f"{name}.".startswith(f"{new}.") for new in new_modules)
    ]
    config = LoraConfig(
        r=lora_rank,
        lora_alpha=2 * lora_rank,
        target_modules=targets,
        modules_to_save=list(new_modules) or None,
        task_type="CAUSAL_LM" if output_layer is not None else "SEQ_CLS",
    )
    with quietly(), SeededInit(seed):
        adapted = get_peft_model(network, config).eval()
    for weight in network.parameters():
        if weight.requires_grad:
            weight.data = weight.data.float()
    use_fast_layers(network)
    return TrainableModel(network, adapted)
