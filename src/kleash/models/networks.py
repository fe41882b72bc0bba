"""A network in memory: its text part, and copies of it that share its weights."""

import copy
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor
from transformers import PreTrainedModel

from kleash.devices.blocks import text_stack
from kleash.devices.lazy import as_lazy, loaded, replace_parameters
from kleash.errors import InputError

# Where torch.compile, DistributedDataParallel and TRL's value head keep the model that they wrap.
_WRAPPED = ("_orig_mod", "module", "pretrained_model")

# What accelerate and torch.compile leave on a module, beside the methods that they replace.
_PATCHES = ("_original_forward", "_old_forward", "_hf_hook", "hf_device_map", "_orig_mod")


def is_multimodal(config: Any) -> bool:
    return not config.is_encoder_decoder and config.get_text_config() is not config


def other_modalities(network: Any) -> set[str]:
    """The modules and parameters that text never passes through: vision and audio towers, and projectors."""
    if not is_multimodal(network.config):
        return set()
    used = [network.get_submodule(text_stack(network)), network.get_output_embeddings()]
    used.append(getattr(network, "score", None))
    # Llama 3.2 Vision has blocks among the others that it skips unless there is an image.
    skipped = [module for module in network.modules() if "CrossAttentionDecoder" in type(module).__name__]
    text = _parts(filter(None, used)) - _parts(skipped)
    named = (*network.named_modules(), *network.named_parameters())
    return {name for name, part in named if id(part) not in text}


def _parts(modules: Iterable[nn.Module]) -> set[int]:
    return {id(part) for module in modules for part in (*module.modules(), *module.parameters())}


def frozen_parameter(held: Tensor, exact_values: Tensor | None) -> nn.Parameter:
    """`exact_values` are those that `held` was rounded or quantized from."""
    parameter = nn.Parameter(held, requires_grad=False)
    if exact_values is not None:
        vars(parameter)["exact_values"] = exact_values
    return parameter


def exact(weight: Tensor) -> Tensor:
    """The weight as it was stored, before any rounding or quantization."""
    return getattr(weight, "exact_values", weight)


def move_buffers(network: nn.Module, device: torch.device) -> None:
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = buffer.to(device)


def make_lazy_float32(network: nn.Module) -> None:
    """`network.float()` that takes no memory: each matrix stays as it is stored, until it is used."""

    def cast(weight: nn.Parameter) -> Tensor:
        if not weight.is_floating_point():
            return weight
        lazy = as_lazy(weight, torch.float32, weight.device)
        return lazy if weight.ndim > 1 else loaded(lazy)

    replace_parameters(network, cast)
    for module in network.modules():
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            module._buffers[name] = loaded(buffer).float() if buffer.is_floating_point() else buffer


def sharing_weights(network: Any, memo: dict[int, Any] | None = None) -> Any:
    """A frozen copy of a model's modules over the same weights: it costs no memory."""
    shared = {id(w): frozen_parameter(w.data, vars(w).get("exact_values")) for w in network.parameters()}
    return copy.deepcopy(network, memo={**shared, **(memo or {})})


def unwrapped(model: nn.Module, flag: str) -> Any:
    """The model inside a trainer's wrappers."""
    while not isinstance(model, PreTrainedModel) and (
        inner := [child for name, child in model.named_children() if name in _WRAPPED]
    ):
        if type(model).__name__ == "FullyShardedDataParallel":
            break
        model = inner[0]
    is_partial = any(
        weight.is_meta or isinstance(weight, DTensor) or hasattr(weight, "ds_id") or _is_flattened(weight)
        for weight in model.parameters()
    )
    if is_partial:
        raise InputError(
            f"{flag} is a loaded model whose weights are sharded, offloaded or not read yet. "
            "Save it with save_pretrained, and give the folder."
        )
    return model


def _is_flattened(weight: nn.Parameter) -> bool:
    return getattr(weight, "_fsdp_flattened", False)


def plain_copy(model: Any) -> Any:
    """`unpatched_copy`, in float32."""
    network = unpatched_copy(model)
    make_lazy_float32(network)
    return network


def unpatched_copy(model: Any) -> Any:
    """`sharing_weights` for a caller's model, without what a trainer has patched onto its modules.

    A patched method is bound to the caller's module, so in a copy it would run the original.
    """
    patches = {name: _patches(module) for name, module in model.named_modules()}
    memo = {id(vars(model.get_submodule(name))[key]): None for name, keys in patches.items() for key in keys}
    memo.pop(id(model), None)
    # A weight that was made under inference_mode cannot take part in a backward pass.
    made_frozen = [weight for weight in model.parameters() if weight.is_inference()]
    clones = {id(weight): nn.Parameter(weight.clone(), requires_grad=False) for weight in made_frozen}
    network = sharing_weights(model, {**memo, **clones})
    for name, keys in patches.items():
        for key in keys:
            vars(network.get_submodule(name)).pop(key, None)
    for name, module in reversed(list(network.named_modules())):
        if name and "_orig_mod" in module._modules:
            network.set_submodule(name, module._orig_mod)
    return network


def _patches(module: nn.Module) -> list[str]:
    def is_patch(key: str, value: Any) -> bool:
        is_own_method = getattr(value, "__func__", None) in vars(type(module)).values()
        return callable(value) and callable(getattr(type(module), key, None)) and not is_own_method

    return [key for key, value in vars(module).items() if key in _PATCHES or is_patch(key, value)]
