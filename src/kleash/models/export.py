"""Write a trained model as a folder that plain transformers opens."""

import copy
import shutil
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from torch import Tensor
from transformers import GenerationConfig

from kleash.devices.kernels import use_fast_layers
from kleash.devices.lazy import as_lazy, loaded
from kleash.devices.placement import HOST, Placement
from kleash.errors import KleashError, brief
from kleash.forward.backbone import PaddedBackbone
from kleash.forward.lm_head import LMHead
from kleash.forward.self_check import relative_difference, self_check_sequences
from kleash.models.adapters import has_adapters, include_start, merge_adapters, some_of
from kleash.models.draft_layers import copy_draft_layers
from kleash.models.language_model import LanguageModel
from kleash.models.networks import sharing_weights
from kleash.models.places import split_revision
from kleash.models.quiet import quietly
from kleash.models.shards import save_model
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel, with_whole_models
from kleash.models.weights import read_saved
from kleash.runs.files import atomic
from kleash.runs.layout import ADAPTER, CHECKPOINTS, MODEL, START
from kleash.tokenization.sequences import Query

# Relative differences in float32: what rounding alone can give, and the most that an export may show.
_ROUNDING, _MOST_DIFFERENCE = 2e-5, 1e-3
# Of the difference that the adapters make, the share that an export may get wrong.
_MOST_OF_THE_CHANGE = 0.1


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


def _plain_copy(whole: TrainableModel) -> Any:
    """With plain attention, and with its adapters still apart."""
    network = sharing_weights(whole.adapted or whole.network)
    network.set_attn_implementation("eager")
    return network


def merged_copy(whole: TrainableModel) -> Any:
    """One of `with_whole_models`, with its adapters merged in float32: bf16 would round the update away."""
    with quietly():
        network = _plain_copy(whole)
        return network if whole.adapted is None else merge_adapters(network)


def write_model(
    folder: Path,
    spec: ModelSpec,
    network: Any,
    tokenizer: Any,
    stop_ids: Sequence[int],
    dtype: torch.dtype,
    was_sharded: bool = False,
) -> None:
    """A network with no adapters, and all that belongs beside it."""
    if network.can_generate():
        network.generation_config = _savable(network.generation_config, list(stop_ids))
    save_model(network, folder, dtype, was_sharded)
    tokenizer.save_pretrained(folder)
    copy_draft_layers(spec, network, folder)
    for file in spec.processor_files:
        shutil.copyfile(file, folder / file.name)


def write_checked(folder: Path, spec: ModelSpec, stop_ids: Sequence[int], dtype: torch.dtype) -> None:
    """Write a loaded model, and open it again to see that it holds the same weights."""
    write_model(folder, spec, spec.base, spec.tokenizer, stop_ids, dtype)
    if lost := _differing(dict(spec.base.named_parameters()), read_saved(folder, type(spec.base)), dtype):
        raise KleashError(f"The saved model differs in {some_of(lost)}, so it was not exported.")


def export(
    out: Path,
    spec: ModelSpec,
    trainable: TrainableModel,
    tokenizer: Any,
    outputs: Callable[[Any], Tensor],
    dtype: str,
    stop_ids: Sequence[int] = (),
) -> None:
    """Write `model/`, and under LoRA `adapter/`. Every process must call this.

    `outputs` runs a float32 network on some trial texts.
    """

    def write(whole: TrainableModel) -> None:
        merged = merged_copy(whole)
        with saving(out / MODEL) as folder:
            write_model(folder, spec, merged, tokenizer, stop_ids, getattr(torch, dtype), whole.was_sharded)
            if fault := _find_fault(folder, merged, whole, outputs, getattr(torch, dtype)):
                saved = out / CHECKPOINTS  # A watched trainer keeps its own, elsewhere.
                raise KleashError(
                    f"The merged model differs from the trained one ({fault}), so it was not exported."
                    + f" The trained weights are safe in {saved}." * saved.is_dir()
                )
            if whole.adapted is not None:
                _write_adapter(out, spec, whole.adapted, merged, tokenizer)

    with_whole_models([trainable], write)


def _write_adapter(out: Path, spec: ModelSpec, adapted: Any, merged: Any, tokenizer: Any) -> None:
    config, beneath = adapted.active_peft_config, spec.base if has_adapters(spec.base) else spec.adapters
    if isinstance(spec.base, str):
        config.revision = split_revision(spec.base)[1]
    elif not (config.base_model_name_or_path or beneath):  # A checkpoint, or a model that was never saved.
        config.base_model_name_or_path = str((out / START).resolve())
    with saving(out / ADAPTER) as folder:
        adapted.save_pretrained(folder, save_embedding_layers=False)
        tokenizer.save_pretrained(folder)
        include_start(folder, beneath, merged)


@torch.no_grad()
def _find_fault(
    folder: Path, merged: Any, trainable: TrainableModel, outputs: Callable[[Any], Tensor], dtype: torch.dtype
) -> str | None:
    """Open the export again: it must be near the trained model, and much nearer than the start is.

    All three run in float32, since the rounding of bf16 can be larger than all that training has changed.
    So an export in 16 bits must hold the merged weights as rounded, and then runs with the unrounded ones.
    """
    try:
        network = _plain_copy(trainable)
        trained = outputs(network if trainable.adapted is None else network.get_base_model())
        allowed = _MOST_DIFFERENCE
        if trainable.adapted is not None:
            change = relative_difference(trained, outputs(network.unload()))
            allowed = min(max(_MOST_OF_THE_CHANGE * change, _ROUNDING), allowed)
        del network
        exported = read_saved(folder, type(merged))
        if trainable.adapted is None and (lost := _differing(trainable.parameters, exported, dtype)):
            return f"in {some_of(lost)}"
        if dtype != torch.float32:
            unrounded = dict(merged.named_parameters())
            if trainable.adapted is not None and (lost := _differing(unrounded, exported, dtype)):
                return f"in {some_of(lost)}"
            exported.load_state_dict(merged.state_dict(), assign=True)
        use_fast_layers(exported)  # So that both round alike.
        difference = relative_difference(trained, outputs(exported))
    except Exception as error:  # An unknown architecture can fail in any way.
        return brief(error)
    return None if difference < allowed else f"relative difference {difference:.2g}"


def _differing(expected: Mapping[str, Tensor], exported: Any, dtype: torch.dtype) -> list[str]:
    stored = dict(exported.named_parameters(remove_duplicate=False))
    return [
        name
        for name, weight in expected.items()
        if not torch.equal(*(loaded(as_lazy(one, dtype, HOST), copy=True) for one in (weight, stored[name])))
    ]


def export_policy(
    out: Path, spec: ModelSpec, trainable: TrainableModel, policy: LanguageModel, dtype: str = "float32"
) -> None:
    tokenizer = policy.tokenizer
    on_cpu = Placement(HOST, torch.float32, policy.placement.budget)
    trial = self_check_sequences(tokenizer.vocabulary, tokenizer.context)
    queries = [Query(tokens, range(len(tokens))) for tokens in trial]

    def outputs(network: Any) -> Tensor:
        head = LMHead(network, on_cpu, tokenizer.vocabulary, temperature=1.0, fast=False)
        return head.log_distribution(PaddedBackbone(network, on_cpu, use_cache=False).hidden(queries))

    export(out, spec, trainable, tokenizer.for_export(), outputs, dtype, tokenizer.stop_ids)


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
