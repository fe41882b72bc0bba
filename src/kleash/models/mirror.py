"""Sample from a model that another trainer is changing, without touching it."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel
from torch import Tensor, nn

from kleash.devices.kernels import use_fast_layers
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.adapters import has_adapters, merge_adapters, some_of
from kleash.models.export import export_policy
from kleash.models.language_model import LanguageModel, as_language_model
from kleash.models.networks import plain_copy, unpatched_copy
from kleash.models.quiet import quietly
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel
from kleash.tokenization.chat import ChatTokenizer


def trained_weights(model: Any) -> dict[str, Tensor]:
    return {name: weight.detach() for name, weight in model.named_parameters() if weight.requires_grad}


@dataclass(frozen=True)
class Mirror:
    """A copy of the model's modules over the same weights, in the same precision.

    Its mode, attention function and faster layers are its own. The trained weights can be swapped for those
    of another step, and the frozen ones are always shared.
    """

    spec: ModelSpec
    model: LanguageModel
    whole: Any
    """The copy, with peft's wrapper if the model has one."""
    parameters: Mapping[str, nn.Parameter]
    """Those that the trainer changes, by their names in its model."""

    @classmethod
    def of(cls, spec: ModelSpec, tokenizer: ChatTokenizer, placement: Placement, temperature: float) -> Self:
        whole = unpatched_copy(spec.base).eval()
        trained = trained_weights(spec.base)
        copied = dict(zip(dict(spec.base.named_parameters()), whole.parameters(), strict=True))
        network = whole.get_base_model() if isinstance(whole, PeftModel) else whole
        is_16_bit = any(weight.dtype in (torch.bfloat16, torch.float16) for weight in whole.parameters())
        dtype = torch.bfloat16 if is_16_bit else placement.dtype
        placement = replace(placement, device=next(whole.parameters()).device, dtype=dtype)
        use_fast_layers(network)
        model = as_language_model(spec, network, tokenizer, placement, temperature)
        return cls(spec, model, whole, {name: copied[name] for name in trained})

    def show(self, weights: Mapping[str, Tensor]) -> None:
        """Those that are on the device already are shared, and never written to."""
        shapes = {(name, one.shape) for name, one in weights.items()}
        if misfits := shapes ^ {(name, one.shape) for name, one in self.parameters.items()}:
            raise InputError(
                f"The kept weights do not fit the trainer's model: they differ in "
                f"{some_of({name for name, _ in misfits})}. Give this run an --out of its own."
            )
        for name, parameter in self.parameters.items():
            parameter.data = weights[name].to(parameter.device, parameter.dtype)

    @property
    def resolved(self) -> dict[str, object]:
        configs = getattr(self.whole, "peft_config", {}).values()
        rank = max((getattr(config, "r", 0) for config in configs), default=0)
        return {"lora_rank": rank, "export_dtype": self._export_dtype, **self.model.placement.resolved}

    @property
    def _export_dtype(self) -> str:
        """bf16 would round most of a merged adapter away."""
        is_bf16 = all(weight.dtype == torch.bfloat16 for weight in self.parameters.values())
        return "bfloat16" if is_bf16 and not has_adapters(self.whole) else "float32"

    def export(self, out: Path) -> None:
        """Write the weights that it shows as `model/`, and under peft as `adapter/` too."""
        with quietly():
            whole = unpatched_copy(self.whole)
            if isinstance(whole, PeftModel):
                for name, weight in whole.named_parameters():
                    weight.requires_grad_(name in self.parameters)
                for name in whole.peft_config.keys() - set(whole.active_adapters):
                    whole.delete_adapter(name)  # TRL keeps its reference as a second adapter.
                trainable = TrainableModel(whole.get_base_model(), whole)
            else:
                trainable = TrainableModel(
                    merge_adapters(plain_copy(whole)) if has_adapters(whole) else whole, None
                )
        spec = replace(self.spec, base=trainable.network)
        export_policy(out, spec, trainable, self.model, self._export_dtype)
