"""An export that is not quite the model that was trained: open it again, and measure how far it is.

Adapters that were trained over 4-bit weights are merged into the unquantized ones, and an export in bf16
rounds part of the update away.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch

from kleash.devices.lazy import replace_parameters
from kleash.devices.memory import free_memory
from kleash.devices.placement import Placement
from kleash.devices.quantization import drop_quantized
from kleash.models.language_model import LanguageModel
from kleash.models.memory import Workload, estimate
from kleash.models.networks import exact, sharing_weights
from kleash.models.planning import size_of
from kleash.models.precision import place_frozen
from kleash.models.quiet import quietly
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel
from kleash.models.weights import read_saved
from kleash.objectives.kl import kl_divergence
from kleash.runs.files import write_json
from kleash.runs.layout import EXPORT, MODEL
from kleash.tokenization.sequences import Example
from kleash.world import rank0_only, world

MEASURED_REPLIES = 32

# Their hidden states are held under both models.
_REPLIES_AT_ONCE = 8


@dataclass(frozen=True)
class Export:
    """A run's `model/`, opened beside the model that was trained."""

    out: Path
    dtype: str
    was_quantized: bool
    placement: Placement
    """Unquantized. If the device has no room for that, it is streamed, which is too slow to sample with."""
    network: Any

    @classmethod
    def open_if_different(
        cls,
        out: Path,
        dtype: str,
        trainable: TrainableModel,
        trained_on: Placement,
        spec: ModelSpec,
        workload: Workload,
    ) -> "Export | None":
        """`workload` is what will be done with the export, and with any unquantized model beside it."""
        if dtype == "float32" and not trained_on.quantized:
            return None
        placement, size = replace(trained_on, quantized=False, sharded=False), size_of(spec)
        is_short = size is None or estimate(size, workload, placement).total > free_memory(placement.device)
        placement = replace(placement, streamed=bool(world().all_reduce_max(is_short)))
        like = (trainable.unsharded or trainable).network
        with quietly():
            network = read_saved(out / MODEL, type(like))
            network.set_attn_implementation(like.config._attn_implementation)
        place_frozen(network, placement)
        return cls(out, dtype, trained_on.quantized, placement, network)

    def in_place_of(self, trained: LanguageModel) -> LanguageModel:
        return replace(trained, network=self.network, placement=self.placement)

    def unquantized(self, frozen: LanguageModel) -> LanguageModel:
        """What to compare the export with: a 4-bit reference would make it look better than it is."""
        if not self.was_quantized:
            return frozen
        network = sharing_weights(frozen.network)
        replace_parameters(network, exact)
        drop_quantized(network)
        place_frozen(network, self.placement)
        return replace(frozen, network=network, placement=self.placement)

    def record_kl(self, trained: LanguageModel, examples: Sequence[Example]) -> str:
        """Measure KL(trained policy || export) on these replies, store it, and say it in a sentence."""
        exported, step = self.in_place_of(trained), _REPLIES_AT_ONCE * world().size
        kl = sum(_summed_kl(trained, exported, examples[i : i + step]) for i in range(0, len(examples), step))
        per_reply, per_token = kl / len(examples), kl / sum(len(example.trained) for example in examples)
        return self.record(
            {"replies": len(examples), "kl_per_reply": per_reply, "kl_per_token": per_token},
            f"Its KL from the policy that was trained is {per_reply:.3g} nats per reply ({per_token:.2g} per "
            f"token), on {len(examples)} replies.",
        )

    @rank0_only
    def record(self, figures: Mapping[str, float], distance: str) -> str:
        how = ["the adapters merged into the unquantized weights"] * self.was_quantized
        how += [f"rounded to {self.dtype}"] * (self.dtype != "float32")
        stored = {"dtype": self.dtype, "quantize": "4bit" if self.was_quantized else None, **figures}
        write_json(self.out / EXPORT, stored)
        return f"The export is {', '.join(how)}. {distance}"


@torch.no_grad()
def _summed_kl(first: LanguageModel, second: LanguageModel, examples: Sequence[Example]) -> float:
    local = [examples[index] for index in world().local_slice(len(examples))]

    def local_sum() -> float:
        total = 0.0
        for ours, theirs in zip(
            *(model.for_each(local, model.hidden) for model in (first, second)), strict=True
        ):
            for rows in first.head.chunks(len(ours)):
                log_p, log_q = (
                    first.head.log_distribution(ours[rows]),
                    second.head.log_distribution(theirs[rows]),
                )
                total += kl_divergence(log_p, log_q).sum().item()
        return total

    with first.unsharded_head():
        return sum(world().all_gather(local_sum))
