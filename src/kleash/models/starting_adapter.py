"""A model that comes with an adapter: it is merged, or under --train-adapter trained further."""

import copy
from dataclasses import replace
from typing import Any

from peft import PeftModel, get_peft_model_state_dict

from kleash.errors import InputError
from kleash.models.adapters import Adapter, has_adapters
from kleash.models.networks import plain_copy
from kleash.models.spec import ModelSpec, opening
from kleash.terminal import note


def note_merge(spec: ModelSpec, offer: str = "") -> None:
    if spec.adapters or has_adapters(spec.base):
        note(
            f"{spec.flag} {spec.name} has a PEFT adapter. It is merged into a copy of the weights. Under "
            f"LoRA, those then get a new adapter. {offer}".strip()
        )


def split_adapter(spec: ModelSpec) -> tuple[ModelSpec, Adapter]:
    """The model without its last adapter, and that adapter."""
    refusal = f"--train-adapter: {spec.flag} {spec.name}"
    with opening(spec.flag, spec.name):
        if spec.adapters:
            bare, adapter = replace(spec, adapters=spec.adapters[:-1]), Adapter.read(spec.adapters[-1])
        elif isinstance(spec.base, PeftModel):
            adapter = _active_adapter(spec.base, spec.name, refusal)
            bare = replace(spec, base=plain_copy(spec.base).unload())
        else:
            raise InputError(
                f"{refusal} has no adapter to train. Give an adapter's folder, such as a run's adapter/, or "
                "a PeftModel."
            )
    config = adapter.config
    is_lora = config.peft_type == "LORA" and config.init_lora_weights in (True, False, "gaussian")
    if not is_lora or config.bias != "none" or config.use_dora:
        raise InputError(
            f"{refusal} has an adapter that is more than plain LoRA, such as DoRA, PiSSA or trained biases. "
            "Leave out --train-adapter, and it is merged."
        )
    return bare, adapter


def _active_adapter(model: Any, name: str, refusal: str) -> Adapter:
    if len(model.active_adapters) != 1 or any(getattr(m, "merged_adapters", None) for m in model.modules()):
        raise InputError(
            f"{refusal} must have one active adapter, which is not merged. See peft's set_adapter."
        )
    (active,) = model.active_adapters
    weights = get_peft_model_state_dict(model, adapter_name=active, save_embedding_layers=False)
    return Adapter(name, copy.deepcopy(model.peft_config[active]), weights)
