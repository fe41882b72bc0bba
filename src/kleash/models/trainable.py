"""A copy of a frozen model that can be trained: every parameter, or LoRA adapters over the shared ones."""

import copy
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import torch
from peft import get_peft_model
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from kleash.devices.fsdp import shard
from kleash.devices.kernels import use_fast_layers
from kleash.devices.lazy import LazyWeight, as_lazy, deferred, loaded, replace_parameters
from kleash.devices.placement import HOST, Placement
from kleash.devices.quantization import drop_quantized
from kleash.models.initialization import SeededInit
from kleash.models.lora import LoRAOptions, lora_config
from kleash.models.memory import ModelSize
from kleash.models.networks import exact, move_buffers, other_modalities, sharing_weights
from kleash.models.quiet import quietly
from kleash.runs.folder import Rules
from kleash.settings.shared import Training
from kleash.world import use_world, world

T = TypeVar("T")

# In a smaller model, adapters save little and learn less well.
_PARAMETERS_WORTH_LORA = 50_000_000


@dataclass(frozen=True)
class TrainableModel:
    network: Any
    adapted: Any | None
    """peft's wrapper around `network`, under LoRA."""
    unsharded: "TrainableModel | None" = None
    """For a sharded model: a copy from before it was sharded, whose matrices are still in their files."""

    was_sharded: bool = False
    """For a copy from `with_whole_models`: whether its original is sharded."""

    @property
    def parameters(self) -> dict[str, nn.Parameter]:
        return {name: weight for name, weight in self.network.named_parameters() if weight.requires_grad}

    @torch.no_grad()
    def reset_to_base(self, start: Any) -> None:
        """Go back to being the frozen model that this is a copy of."""
        frozen = dict((start if self.unsharded is None else self.unsharded.network).named_parameters())
        in_start = dict(start.named_parameters())
        for name, weight in self.parameters.items():
            if name in in_start:
                _fill(weight, loaded(exact(frozen[name])))
            elif ".lora_B." in name:
                weight.zero_()
            elif ".trainable_tokens_delta." in name:
                _fill(weight, dict(self.network.named_buffers())[name.replace("_delta.", "_original.")])


def _fill(weight: Tensor, values: Tensor) -> None:
    if isinstance(weight, DTensor):
        values = values.to(weight.device, weight.dtype)
        values = distribute_tensor(values, weight.device_mesh, weight.placements, src_data_rank=None)
    weight.copy_(values)


def with_whole_models(models: Sequence[TrainableModel], work: Callable[..., T]) -> T:
    """Call `work` on rank 0 with an unsharded, unquantized float32 copy of each model, on the host.

    Every process must call this. The copies' matrices are lazy: frozen ones are read from their files, and
    trained ones from the device, or from the other processes, which stand by to send their shards.
    """
    processes = world()
    shards = [w for model in models for w in model.parameters.values() if isinstance(w, DTensor)]
    numbers = {shard: number for number, shard in enumerate(shards, 1)}

    @torch.no_grad()
    def gather(weight: Any) -> Tensor:
        if weight not in numbers:
            return weight.detach()
        processes.all_reduce_max(numbers[weight])
        return weight.full_tensor()

    @torch.no_grad()
    def stand_by() -> list[T]:
        while number := processes.all_reduce_max(0):
            shards[number - 1].full_tensor()
        return []

    def lead() -> list[T]:
        try:
            with use_world():
                return [work(*(_whole(model, gather) for model in models))]
        finally:
            processes.all_reduce_max(0)

    return processes.all_gather_concat(lead if processes.is_rank0 else stand_by)[0]


def _whole(model: TrainableModel, gather: Callable[[Tensor], Tensor]) -> TrainableModel:
    modules, trained, weights = model.unsharded or model, model.parameters, {}
    for name, weight in modules.network.named_parameters():
        values = deferred(partial(gather, trained[name]), weight) if name in trained else exact(weight)
        values = as_lazy(values, torch.float32 if weight.is_floating_point() else weight.dtype, HOST)
        is_small = weight.ndim < 2 or (name in trained and model.adapted is not None)
        weights[id(weight)] = nn.Parameter(loaded(values) if is_small else values, name in trained)
    whole = copy.deepcopy(modules, memo=weights)
    drop_quantized(whole.network)
    move_buffers(whole.network, HOST)
    return replace(whole, was_sharded=model.unsharded is not None)


def resolve_lora_rank(settings: Training, size: ModelSize | None) -> int:
    if settings.lora_rank is not None:
        return settings.lora_rank
    implies_lora = settings.quantize or settings.lora_alpha or settings.lora_targets
    return 16 if implies_lora or size is None or size.parameters >= _PARAMETERS_WORTH_LORA else 0


def apply_fsdp(models: Sequence[TrainableModel], placement: Placement) -> list[TrainableModel]:
    """Shard the models in place. Call it once all copies exist, since FSDP's modules cannot be copied."""
    sharded = [replace(model, unsharded=_same_weights(model)) for model in models]
    shard([model.network for model in models], placement)
    return sharded


def _same_weights(model: TrainableModel) -> TrainableModel:
    return copy.deepcopy(model, memo={id(weight): weight for weight in model.network.parameters()})


def trainable_copy(
    frozen: Any,
    lora_rank: int,
    seed: int,
    new_modules: Collection[str] = (),
    tokens: Collection[int] = (),
    rules: Rules = Rules.CURRENT,
    options: LoRAOptions | None = None,
) -> TrainableModel:
    """The frozen model is untouched, and so serves as the reference.

    `new_modules`, such as a reward model's head, and the embeddings of `tokens` are fully trained even
    under LoRA. The copy stays in eval mode, which turns off dropout of every kind.
    """
    network = sharing_weights(frozen)
    if lora_rank == 0:
        unused = set() if rules == Rules.FIRST else other_modalities(network)
        frozen_weights = {weight for name, weight in network.named_parameters() if name in unused}
        replace_parameters(network, lambda weight: weight if weight in frozen_weights else _trained(weight))
        return TrainableModel(network, None)
    if options is not None and options.stored is not None:
        with quietly():
            adapted = options.stored.attach(network, trainable=True)
    else:
        config = lora_config(network, lora_rank, new_modules, tokens, rules, options)
        with quietly(), SeededInit(seed):
            adapted = get_peft_model(network, config).eval()
    replace_parameters(
        network, lambda w: loaded(w).float() if w.requires_grad and _is_held_otherwise(w) else w
    )
    use_fast_layers(network)
    return TrainableModel(network, adapted)


def _trained(weight: Tensor) -> nn.Parameter:
    """A float32 copy, since Adam's small steps would round to nothing in bf16. A lazy one stays lazy."""
    values = as_lazy(exact(weight), torch.float32, weight.device)
    return nn.Parameter(values if isinstance(weight, LazyWeight) else loaded(values, copy=True))


def _is_held_otherwise(weight: Tensor) -> bool:
    return isinstance(weight, LazyWeight) or weight.dtype != torch.float32
