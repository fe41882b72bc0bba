"""A sequence classifier, encoder or decoder, read exactly as plain transformers reads it."""

import copy
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import AutoModelForSequenceClassification

from kleash.devices.fsdp import lockstep, unsharded_head
from kleash.devices.placement import HOST, Placement
from kleash.errors import InputError
from kleash.forward.backbone import PackedBackbone, pad_batch, padded_groups
from kleash.forward.packing import micro_batches
from kleash.forward.self_check import find_mismatch, self_check_sequences, try_packing
from kleash.models.adapters import head_outputs
from kleash.models.export import export, merged_copy
from kleash.models.initialization import SeededInit
from kleash.models.spec import ModelSpec, context_length, quietly
from kleash.models.trainable import TrainableModel, trainable_copy
from kleash.models.weights import fingerprint, read_weights
from kleash.terminal import warn
from kleash.tokenization.classifier import ClassifierTokenizer
from kleash.tokenization.sequences import Query, Tokens
from kleash.world import rank0_only, world


@dataclass(frozen=True)
class Classifier:
    network: Any
    tokenizer: ClassifierTokenizer
    placement: Placement
    packed: bool
    initialized: frozenset[str] = frozenset()
    """The parameters that were drawn at random, in a reward model that is about to be trained."""

    @cached_property
    def _pad(self) -> int | None:
        return self.network.config.get_text_config().pad_token_id

    def with_network(self, network: Any) -> "Classifier":
        return replace(self, network=network)

    def placed(self, placement: Placement) -> "Classifier":
        """This model, once its network has been sharded or gathered."""
        return replace(self, placement=placement)

    def fingerprint(self) -> str:
        """Random parameters are left out, since another version or processor draws them differently."""
        return fingerprint(self.network, self.initialized)

    def trainable_copy(self, lora_rank: int, seed: int) -> TrainableModel:
        """The head is fully trained even under LoRA, and so is any other module that is new."""
        head = {
            name
            for name, module in self.network.named_children()
            if module is not self.network.base_model and list(module.parameters())
        }
        head |= {key.rpartition(".")[0] for key in self.initialized if key.partition(".")[0] not in head}
        return trainable_copy(self.network, lora_rank, seed, sorted(head))

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences, labels] for one micro-batch."""
        if self.packed:
            queries = [Query(tokens, [self._read_at(tokens)]) for tokens in sequences]
            hidden = PackedBackbone(self.network, self.placement).hidden(queries)
            with self.placement.autocast():
                return self.network.score(hidden).float()
        # With no pad id, a decoder cannot tell where a padded row ends.
        alone = [[index] for index in range(len(sequences))]
        groups = alone if self._pad is None else padded_groups(sequences, self.placement, 0.1)
        logits: dict[int, Tensor] = {}
        for group in groups:
            rows = pad_batch([sequences[index] for index in group], self.placement.device, self._pad or 0)
            if types := [kinds for index in group if (kinds := self.tokenizer.token_types(sequences[index]))]:
                rows["token_type_ids"] = pad_batch(types, self.placement.device)["input_ids"]
            with self.placement.autocast():
                logits.update(zip(group, self.network(**rows).logits.float(), strict=True))
        return torch.stack([logits[index] for index in range(len(sequences))])

    @torch.no_grad()
    def all_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """`logits` for any number of sequences, on the CPU. The processes share the work."""
        own = [sequences[index] for index in world().local_slice(len(sequences))]

        def attempt() -> Tensor:
            result = torch.empty(len(own), self.network.config.num_labels)
            for group in micro_batches([[tokens] for tokens in own], self.placement.micro_batch_tokens):
                result[group] = self.logits([own[index] for index in group]).cpu()
            return result

        def read_local() -> Tensor:
            with lockstep(self.network, self.placement, lambda: self.logits([(0,)])):
                return self.placement.retry_on_oom(attempt)

        with unsharded_head(self.network, self.placement):
            return torch.cat(world().all_gather(read_local))

    def _read_at(self, tokens: Tokens) -> int:
        """transformers scores the last token that is not the pad id, so a model was trained on that one."""
        return next((index for index in reversed(range(len(tokens))) if tokens[index] != self._pad), 0)

    def self_check_sequences(self) -> list[Tokens]:
        return self_check_sequences(self.tokenizer.vocabulary, self.tokenizer.context)


def read_classifier(spec: ModelSpec, placement: Placement) -> Classifier:
    # An adapter may bring its own head, whose size the base's config does not know.
    labels = head_outputs(spec.adapters[-1]) if spec.adapters else None
    network, initialized = read_weights(
        spec, AutoModelForSequenceClassification, **_resized_head(spec, labels)
    )
    if initialized or not type(network).__name__.endswith("ForSequenceClassification"):
        raise InputError(
            f"{spec.flag} {spec.name} has no trained scoring head, so its scores would be random. "
            "Give a sequence classifier, or fit one with `kleash reward`."
        )
    return _ready(network, spec, spec.tokenizer, placement)


def refuse_encoder_decoder(spec: ModelSpec) -> None:
    if spec.config.is_encoder_decoder:
        raise InputError(f"--base {spec.name} is an encoder-decoder model. Give a decoder or an encoder.")


def new_reward_model(spec: ModelSpec, placement: Placement, seed: int) -> Classifier:
    """A one-output classifier on the model's weights, with a new head unless it has one of that size."""
    with SeededInit(seed):
        network, initialized = read_weights(
            spec, AutoModelForSequenceClassification, **_resized_head(spec, 1)
        )
        if not type(network).__name__.endswith("ForSequenceClassification") or network.config.num_labels != 1:
            network, initialized = _with_new_head(network)
    tokenizer = copy.deepcopy(spec.tokenizer)
    config = network.config.get_text_config()
    # Plain transformers needs the config's pad id to be the one that the tokenizer pads with.
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= len(network.get_input_embeddings().weight):
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = network.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"
    return replace(_ready(network, spec, tokenizer, placement), initialized=frozenset(initialized))


def _with_new_head(loaded: Any) -> tuple[Any, set[str]]:
    config = _with_labels(loaded.config, 1)
    with quietly():
        network = AutoModelForSequenceClassification.from_config(config, dtype=torch.float32)
    body = loaded.base_model.state_dict()
    network.base_model.load_state_dict(body, strict=False, assign=True)
    return network, set(network.state_dict()) - {f"{network.base_model_prefix}.{key}" for key in body}


def _with_labels(config: Any, labels: int) -> Any:
    config = copy.deepcopy(config)
    config.problem_type, config.num_labels = None, labels
    return config


def _resized_head(spec: ModelSpec, labels: int | None) -> dict[str, Any]:
    """Options for `read_weights` that give the head this many outputs."""
    if labels is None or labels == spec.config.num_labels:
        return {}
    return {"config": _with_labels(spec.config, labels), "ignore_mismatched_sizes": True}


@torch.no_grad()
def _ready(network: Any, spec: ModelSpec, pretrained: Any, placement: Placement) -> Classifier:
    placement.place_frozen(network)
    is_decoder = hasattr(network, "score")
    # RoBERTa and its kin count positions from just after their pad id.
    embeddings = getattr(network.base_model, "embeddings", None)
    pad = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    context = min(
        context_length(network.config) - (0 if pad is None else pad + 1), pretrained.model_max_length
    )
    plain = Classifier(
        network,
        ClassifierTokenizer(pretrained, context, len(network.get_input_embeddings().weight)),
        placement,
        packed=False,
    )
    if not is_decoder:
        return plain
    packed, trial = replace(plain, packed=True), plain.self_check_sequences()
    with quietly():
        with placement.autocast():
            alone = [network.base_model(**pad_batch([tokens], placement.device))[0][0] for tokens in trial]
        expected = torch.cat(alone).float()
        logits = plain.logits(trial).reshape(1, -1)
        queries = [Query(tokens, range(len(tokens))) for tokens in trial]
        fault = try_packing(
            network,
            placement,
            lambda backbone: (
                find_mismatch(expected, lambda: backbone.hidden(queries), placement)
                or find_mismatch(logits, lambda: packed.logits(trial).reshape(1, -1), placement)
            ),
        )
    if fault is None:
        return packed
    warn(f"The fast path does not match {spec.name}'s own forward ({fault}). Falling back to that forward.")
    return plain


def export_classifier(out: Path, spec: ModelSpec, trainable: TrainableModel, model: Classifier) -> None:
    whole = trainable.gather_full()
    _export_whole(out, spec, whole, model.with_network(whole.network).placed(model.placement.unsharded))


@rank0_only
def _export_whole(out: Path, spec: ModelSpec, trainable: TrainableModel, model: Classifier) -> None:
    merged = merged_copy(trainable)
    on_cpu = Placement(HOST, torch.float32, model.placement.budget)
    plain, trial = Classifier(merged, model.tokenizer, on_cpu, packed=False), model.self_check_sequences()

    def with_unit(scores: Tensor) -> Tensor:
        """Scores near 0 have no size of their own to measure a difference against."""
        return torch.cat([scores, torch.ones_like(scores)], dim=1)

    def fault() -> str | None:
        return find_mismatch(
            with_unit(model.all_logits(trial)), lambda: with_unit(plain.all_logits(trial)), model.placement
        )

    export(out, spec, trainable, merged, model.tokenizer.for_export(), fault)
