"""Read a model's weights, copy its modules, merge its adapters and fingerprint it."""

import copy
import hashlib
from collections.abc import Collection
from typing import Any

import torch
from peft import PeftConfig, PeftModel
from peft.tuners.tuners_utils import BaseTunerLayer
from torch import nn

from kleash.errors import InputError
from kleash.models.spec import (
    ModelSpec,
    _opening,
)


def sharing_weights(network: Any) -> Any:
    """A frozen copy of a model's modules over the same weights: it costs no memory."""
    shared = {id(weight): nn.Parameter(weight.data, requires_grad=False) for weight in network.parameters()}
    return copy.deepcopy(network, memo=shared)


def merge_adapters(adapted: Any) -> Any:
    """peft merges in place, so each adapted layer first gets weights that it shares with nobody."""
    for module in adapted.modules():
        if isinstance(module, BaseTunerLayer):
            for weight in module.get_base_layer().parameters():
                weight.data = weight.data.clone()
    return adapted.merge_and_unload()


def read_weights(spec: ModelSpec, auto_class: Any, **options: Any) -> tuple[Any, set[str]]:
    """The model in float32 with its adapters merged, and the names of randomly initialized parameters.

    Merging is what makes a starting adapter part of the reference. A caller's own model is left as it was.
    """
    if getattr(spec.config, "quantization_config", None):
        raise InputError(f"{spec.flag} {spec.name} is quantized. Give the unquantized model.")
    with _opening(spec.flag, spec.name):
        if isinstance(spec.base, nn.Module):
            network = sharing_weights(spec.base).float()
            return (merge_adapters(network) if isinstance(network, PeftModel) else network), set()
        network, report = auto_class.from_pretrained(
            spec.base,
            dtype=torch.float32,
            trust_remote_code=spec.trust_remote_code,
            output_loading_info=True,
            **options,
        )
        initialized = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        for adapter in spec.adapters:
            config = PeftConfig.from_pretrained(adapter)
            if config.task_type == "CAUSAL_LM" and not network.can_generate():
                config.task_type = None  # A language model's adapter, under a new reward model's head.
            adapted = PeftModel.from_pretrained(network, adapter, config=config)
            saved_whole = set(getattr(adapted.active_peft_config, "modules_to_save", None) or ())
            initialized = {key for key in initialized if not any(f".{m}." in f".{key}" for m in saved_whole)}
            network = merge_adapters(adapted)
        return network, initialized


def fingerprint(network: nn.Module, without: Collection[str] = ()) -> str:
    """Tells one model from another by a few thousand values spread over each of its weights.

    Runs keep it, so the weights' names and order have no part in it: transformers may change those.
    """
    digests = []
    for name, weight in network.named_parameters():
        if name not in without:
            values = weight.detach().flatten()
            spread = values[:: len(values) // 4096 + 1].float().cpu().contiguous()
            digests.append(hashlib.sha256(spread.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
