"""Stored adapters: put one on a network, merge it, or join it to the adapter that was trained on top."""

import copy
import re
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftConfig, PeftModel, get_peft_model, set_peft_model_state_dict
from peft.mapping import PEFT_TYPE_TO_PREFIX_MAPPING
from peft.tuners import lora
from peft.tuners.tuners_utils import BaseTunerLayer, check_target_module_exists
from peft.utils import load_peft_weights
from peft.utils.other import get_pattern_key
from safetensors.torch import save_file
from torch import Tensor, nn

from kleash.devices.blocks import text_stack
from kleash.devices.lazy import LazyWeight, deferred, loaded
from kleash.errors import InputError
from kleash.models.initialization import SeededInit
from kleash.models.places import split_revision
from kleash.runs.layout import ADAPTER
from kleash.terminal import warn

_START = "start"
_PREFIX = "base_model.model."
_DOWN, _UP, _ROWS = ".lora_A.weight", ".lora_B.weight", ".token_adapter.trainable_tokens_delta"
_OUTPUT_LAYER = re.compile(r"\b(lm_head|embed_out)\b")

# Where the same text model sits in a multimodal class, in its older form, and on its own.
_TEXT_STACKS = ("model.language_model", "model.text_model", "language_model.model", "model")


@dataclass(frozen=True)
class Adapter:
    place: str
    config: Any
    weights: dict[str, Tensor]

    @classmethod
    def read(cls, place: str) -> Self:
        name, revision = split_revision(place)
        config = PeftConfig.from_pretrained(name, revision=revision)
        config.revision = None  # The base's, which has been chosen by now.
        local = {"local_files_only": True} if Path(name).is_dir() else {"revision": revision}
        return cls(place, config, load_peft_weights(name, device="cpu", **local))

    @property
    def head_outputs(self) -> int | None:
        """How many labels the classifier head that is saved with it has, if there is one."""
        if self.config.task_type == "CAUSAL_LM":
            return None
        whole = (w for key, w in self.weights.items() if ".lora_" not in key and not key.endswith(_ROWS))
        return min((len(weight) for weight in whole if weight.ndim == 2), default=None)

    def fitted_to(self, network: Any) -> "Adapter":
        named = self._named_for(network)
        is_under_a_head = self.config.task_type == "CAUSAL_LM" and not network.can_generate()
        return named._without_output_layer() if is_under_a_head else named

    def _without_output_layer(self) -> "Adapter":
        """A language model's adapter, for a reward model whose head takes the output layer's place."""
        config = copy.deepcopy(self.config)
        config.task_type = None
        if isinstance(tokens := _trained_tokens(self), dict):
            kept = {name: ids for name, ids in tokens.items() if not _OUTPUT_LAYER.search(name)}
            config.trainable_token_indices = kept or None
        weights = {key: weight for key, weight in self.weights.items() if not _OUTPUT_LAYER.search(key)}
        return Adapter(self.place, config, weights)

    def _named_for(self, network: Any) -> "Adapter":
        """With this network's names, if it was trained on another class around the same text model."""
        stacks = (s for s in _TEXT_STACKS if any(k.startswith(f"{_PREFIX}{s}.layers.") for k in self.weights))
        if (theirs := next(stacks, None)) is None or theirs == (own := text_stack(network)):
            return self
        modules = [name for name, _ in network.named_modules()]
        head = next((name for name in modules if name.endswith("lm_head")), "lm_head")

        def renamed(name: str) -> str:
            name = re.sub(r"^(language_model\.)?lm_head\b", head, name)
            return own + name.removeprefix(theirs) if name.startswith(f"{theirs}.") else name

        # The name that each module had when the adapter was trained. A text model had no towers.
        then = {n: theirs + n.removeprefix(own) for n in modules if n.startswith(f"{own}.")}
        then = {**{n: n for n in modules if theirs != "model" or n == head}, **then}
        config = copy.deepcopy(self.config)
        if self.config.target_modules:
            config.target_modules = {
                n for n in then if check_target_module_exists(self.config, then[n]) is True
            }
        config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
        for option in ("rank_pattern", "alpha_pattern"):
            if values := getattr(config, option, None):
                keys = {name: get_pattern_key(values, then[name]) for name in config.target_modules or ()}
                setattr(config, option, {n: values[key] for n, key in keys.items() if key in values} | values)
        for option in ("target_parameters", "modules_to_save"):
            if names := getattr(config, option, None):
                setattr(config, option, list(map(renamed, names)))
        if isinstance(tokens := _trained_tokens(self), dict):
            config.trainable_token_indices = {renamed(name): ids for name, ids in tokens.items()}
        weights = {_PREFIX + renamed(key.removeprefix(_PREFIX)): w for key, w in self.weights.items()}
        return Adapter(self.place, config, weights)

    def attach(self, network: Any, trainable: bool = False) -> Any:
        """Put it on the network, in place. Each stored weight must find its layer, and each layer its own."""
        fitted = self.fitted_to(network)
        config, weights = copy.deepcopy(fitted.config), dict(fitted.weights)
        if config.is_prompt_learning:
            raise InputError(f"{self.place} is a soft prompt, which cannot be merged. Give a LoRA adapter.")
        config.base_model_name_or_path, config.inference_mode = None, not trainable
        with SeededInit(0):  # The stored weights replace what is drawn.
            adapted = get_peft_model(network, config).eval()
        try:
            report = set_peft_model_state_dict(adapted, weights)
        except KeyError as error:
            raise self._misfit(network, f"it has no weights for {error.args[0]}") from None
        except RuntimeError as error:  # Its first line only says that there are errors.
            raise self._misfit(network, str(error).splitlines()[:2][-1].strip(" \t.")) from None
        kind, parameters = PEFT_TYPE_TO_PREFIX_MAPPING[config.peft_type], dict(adapted.named_parameters())
        if report.unexpected_keys:
            raise self._misfit(network, f"the model has no place for {some_of(report.unexpected_keys)}")
        if missing := [key for key in report.missing_keys if kind in key and key in parameters]:
            raise self._misfit(network, f"it has no weights for {some_of(missing)}")
        return adapted

    def _misfit(self, network: Any, reason: str) -> InputError:
        return InputError(
            f"The adapter {self.place} does not fit {network.name_or_path}, a {type(network).__name__}: "
            f"{reason}. Name the model that it was trained on in its adapter_config.json, or merge it with "
            "the code that trained it and give the merged model."
        )


def some_of(keys: Any) -> str:
    """For a message: the first of some weights' names, and how many more there are."""
    first = min(keys).removeprefix(_PREFIX).replace(".default", "")
    return first if len(keys) == 1 else f"{first} and {len(keys) - 1:,} more"


def has_adapters(model: Any) -> bool:
    """transformers can also put an adapter's layers into a model, without peft's wrapper around it."""
    return isinstance(model, PeftModel) or getattr(model, "_hf_peft_config_loaded", False)


def merge_adapters(adapted: Any) -> Any:
    """peft merges in place, so each adapted layer first gets weights that it shares with nobody.

    That includes a tied layer: an adapter on the output layer must not change the input embeddings.
    """
    configs = (adapted.config, adapted.config.get_text_config())
    tied = [config for config in configs if getattr(config, "tie_word_embeddings", False)]
    _merge_lazily(adapted)
    for layer in [
        module.get_base_layer() for module in adapted.modules() if isinstance(module, BaseTunerLayer)
    ]:
        for name, weight in list(layer.named_parameters(recurse=False)):
            setattr(layer, name, nn.Parameter(weight.data.clone(), requires_grad=False))
    if isinstance(adapted, PeftModel):
        network = adapted.merge_and_unload()
    else:
        network = _merged_layers(adapted)
        network._hf_peft_config_loaded = False
        del network.peft_config
    if tied and (output_layer := network.get_output_embeddings()) is not None:
        embeddings = network.get_input_embeddings().weight
        if is_equal := embeddings is output_layer.weight or torch.equal(embeddings, output_layer.weight):
            output_layer.weight = embeddings
        for config in tied:
            config.tie_word_embeddings = is_equal
    return network


def _merge_lazily(adapted: Any) -> None:
    """A lazy weight under plain LoRA stays lazy: its adapter is added whenever it is read."""
    for name, layer in reversed(list(adapted.named_modules())):
        if not isinstance(layer, lora.Linear | lora.ParamWrapper) or layer.merged:
            continue
        base, key = layer.get_base_layer(), getattr(layer, "parameter_name", "weight")
        is_plain = not (getattr(layer, "lora_variant", None) or any(layer.lora_bias.values()))
        if is_plain and isinstance(weight := getattr(base, key), LazyWeight):
            setattr(base, key, nn.Parameter(deferred(partial(_adapted, weight, layer), weight), False))
            adapted.set_submodule(name, layer.base_layer)


@torch.no_grad()
def _adapted(weight: Tensor, layer: Any) -> Tensor:
    values = loaded(weight, copy=True)
    for adapter in layer.active_adapters:
        if adapter in layer.lora_A:
            values += layer.get_delta_weight(adapter)
    return values


def _merged_layers(module: Any) -> Any:
    if hasattr(type(module), "unload_and_optionally_merge_module"):
        return module.unload_and_optionally_merge_module(merge=True, safe_merge=False, adapter_names=None)
    if isinstance(module, BaseTunerLayer):
        module.merge()
        return module.get_base_layer()
    for name, child in module.named_children():
        setattr(module, name, _merged_layers(child))
    return module


def include_start(folder: Path, start: Sequence[str] | nn.Module, network: Any) -> None:
    """Rewrite an adapter that was trained on top of others, so that it applies to their base.

    B1 A1 + B2 A2 = [B1 B2] [A1; A2], so plain LoRA adapters add up to one of their summed rank.
    """
    if isinstance(start, nn.Module):
        model: Any = start
        only = {"selected_adapters": model.active_adapters, "save_embedding_layers": False}
        model.save_pretrained(folder / _START, **(only if isinstance(model, PeftModel) else {}))
        start = [str(path.parent) for path in sorted((folder / _START).rglob("adapter_config.json"))]
    if not start:
        return
    config = PeftConfig.from_pretrained(str(folder))
    adapters = [Adapter.read(place).fitted_to(network) for place in (*start, str(folder))]
    if all(_joins(adapter, adapters[-1], network) for adapter in adapters):
        # Whatever is stored whole, such as a head or a token's row, replaces its earlier value.
        weights = {key: weight for adapter in adapters for key, weight in adapter.weights.items()}
        layers = {key.removesuffix(_DOWN) for key in weights if key.endswith(_DOWN)}
        for layer in layers:
            weights[layer + _DOWN], weights[layer + _UP] = _joined(layer, adapters)
        save_file(weights, folder / "adapter_model.safetensors", metadata={"format": "pt"})
        config.r = config.lora_alpha = sum(adapter.config.r for adapter in adapters)
        config.target_modules = sorted(_linear(layers, network))
        config.trainable_token_indices = next(filter(None, map(_trained_tokens, adapters)), None)
        shutil.rmtree(folder / _START, ignore_errors=True)
    else:
        beneath = (
            str(folder.with_name(ADAPTER).resolve() / _START) if (folder / _START).exists() else start[-1]
        )
        config.base_model_name_or_path, config.revision = split_revision(beneath)
        warn(f"The new adapter applies on top of {beneath}: merge that one first, or use the merged model.")
    config.save_pretrained(str(folder))


def _trained_tokens(adapter: Adapter) -> Any:
    return getattr(adapter.config, "trainable_token_indices", None)


def _linear(layers: set[str], network: Any) -> set[str]:
    """The names of those layers that are single matrices of the network, and not fused experts."""
    matrices = {name for name, module in network.named_modules() if hasattr(module, "weight")}
    return {layer.removeprefix(_PREFIX) for layer in layers} & matrices


def _joins(adapter: Adapter, last: Adapter, network: Any) -> bool:
    config = adapter.config
    is_lora = config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")
    if not is_lora or config.use_dora or config.rank_pattern or config.alpha_pattern:
        return False
    new = adapter.weights.keys() - last.weights.keys()
    layers = {key.removesuffix(_DOWN) for key in new if key.endswith(_DOWN)}
    # The adapters of a layer's fused experts are nested, so their keys mean the same only for the same set.
    fused = [
        {name.rpartition(".")[2] for name in one.config.target_parameters or ()} for one in (adapter, last)
    ]
    return (
        all(key.endswith((_DOWN, _UP, _ROWS)) for key in new)
        and len(_linear(layers, network)) == len(layers)
        and fused[0] in (set(), fused[1])
        and (_trained_tokens(adapter) is None or _trained_tokens(last) in (None, _trained_tokens(adapter)))
    )


def _joined(layer: str, adapters: Sequence[Adapter]) -> tuple[Tensor, Tensor]:
    """peft stores A as [experts x rank, inputs] and B as [outputs, rank x experts]. A layer is one expert."""
    downs, ups = [], []
    for adapter in adapters:
        if layer + _DOWN in adapter.weights:
            config = adapter.config
            scale = config.lora_alpha / (config.r**0.5 if config.use_rslora else config.r)
            downs.append(adapter.weights[layer + _DOWN].float().unflatten(0, (-1, config.r)))
            ups.append(adapter.weights[layer + _UP].float().unflatten(1, (config.r, -1)) * scale)
    unused = sum(adapter.config.r for adapter in adapters) - sum(down.shape[1] for down in downs)
    down, up = (nn.functional.pad(torch.cat(parts, dim=1), (0, 0, 0, unused)) for parts in (downs, ups))
    return down.flatten(0, 1), up.flatten(1)
