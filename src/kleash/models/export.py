"""Write a trained model as a folder that plain transformers opens."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from kleash.devices.placement import HOST, Placement
from kleash.errors import KleashError
from kleash.forward.attention import IMPLEMENTATION
from kleash.forward.backbone import PaddedBackbone
from kleash.forward.lm_head import LMHead
from kleash.forward.self_check import find_mismatch, self_check_sequences
from kleash.models.adapters import include_start
from kleash.models.language_model import LanguageModel
from kleash.models.spec import ModelSpec, quietly
from kleash.models.trainable import TrainableModel
from kleash.models.weights import merge_adapters, sharing_weights
from kleash.runs.files import atomic
from kleash.runs.folder import ADAPTER, MODEL
from kleash.tokenization.sequences import Query
from kleash.world import rank0_only


@contextmanager
def saving(folder: Path) -> Iterator[Path]:
    """`atomic`, for libraries that report a full disk in their own way."""
    with atomic(folder) as partial, quietly():
        partial.mkdir()
        try:
            yield partial
        except Exception as error:
            # The tokenizers library raises a bare Exception.
            if isinstance(error, SafetensorError | RuntimeError) or type(error) is Exception:
                raise OSError(str(error)) from error
            raise


def merged_copy(trainable: TrainableModel) -> Any:
    """The model with its adapters merged, in float32: bf16 would round the update away."""
    network = sharing_weights(trainable.adapted or trainable.network).to("cpu", torch.float32)
    with quietly():
        if trainable.adapted is not None:
            network = merge_adapters(network)
        if network.config._attn_implementation == IMPLEMENTATION:
            network.set_attn_implementation("eager")
    return network


def export(
    out: Path,
    spec: ModelSpec,
    trainable: TrainableModel,
    merged: Any,
    tokenizer: Any,
    fault: Callable[[], str | None],
) -> None:
    """Write `model/`, and under LoRA `adapter/`, once `fault` finds no difference from the trained model."""
    with torch.no_grad(), quietly():
        if found := fault():
            raise KleashError(
                f"The merged model differs from the trained one ({found}), so it was not exported. "
                f"The trained weights are safe in {out / 'checkpoints'}."
            )
    if trainable.adapted is not None:
        with saving(out / ADAPTER) as folder:
            trainable.adapted.save_pretrained(folder, save_embedding_layers=False)
            tokenizer.save_pretrained(folder)
            include_start(folder, spec.base if isinstance(spec.base, PeftModel) else spec.adapters)
    with saving(out / MODEL) as folder:
        merged.save_pretrained(folder)
        tokenizer.save_pretrained(folder)


def export_policy(out: Path, spec: ModelSpec, trainable: TrainableModel, policy: LanguageModel) -> None:
    whole = trainable.gather_full()
    _export_whole(out, spec, whole, policy.with_network(whole.network).placed(policy.placement.unsharded))


@rank0_only
def _export_whole(out: Path, spec: ModelSpec, trainable: TrainableModel, policy: LanguageModel) -> None:
    tokenizer = policy.tokenizer
    merged = merged_copy(trainable)
    merged.generation_config = _savable(merged.generation_config, list(tokenizer.stop_ids))
    on_cpu = Placement(HOST, torch.float32, policy.placement.budget)
    trial = self_check_sequences(tokenizer.vocabulary, tokenizer.context)
    queries = [Query(tokens, range(len(tokens))) for tokens in trial]

    def exported() -> Tensor:
        head = LMHead(merged, on_cpu, tokenizer.vocabulary, policy.temperature, fast=False)
        return head.log_distribution(PaddedBackbone(merged, on_cpu, use_cache=False).hidden(queries))

    def fault() -> str | None:
        return find_mismatch(
            policy.head.log_distribution(policy.backbone.hidden(queries)).cpu(), exported, policy.placement
        )

    export(out, spec, trainable, merged, tokenizer.for_export(), fault)


def _savable(inherited: Any, stop_ids: list[int]) -> Any:
    """The inherited config with every stop id, made valid: transformers loads configs that it won't save."""
    ids = {key: getattr(inherited, key, None) for key in ("bos_token_id", "pad_token_id")}
    bare = GenerationConfig(**{key: value for key, value in ids.items() if value is not None and value >= 0})
    sampling = copy.deepcopy(inherited)
    sampling.do_sample = True
    for config in (copy.deepcopy(inherited), sampling, bare):
        config.eos_token_id = stop_ids[0] if len(stop_ids) == 1 else stop_ids or None
        config._from_model_config = False  # Or loading would rebuild it from the model's config.
        try:
            with quietly():
                config.validate(strict=True)
            return config
        except ValueError:
            continue
    return bare
