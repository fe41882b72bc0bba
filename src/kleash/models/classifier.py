"""A sequence classifier, encoder or decoder, read exactly as plain transformers reads it."""

import copy
import re
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING, AutoModelForSequenceClassification

from kleash.devices.fsdp import lockstep, unsharded_head
from kleash.devices.placement import HOST, Placement
from kleash.errors import InputError
from kleash.forward.backbone import PackedBackbone, pad_batch, padded_groups
from kleash.forward.packing import micro_batches
from kleash.forward.self_check import find_mismatch, self_check_sequences, try_packing
from kleash.models.adapters import Adapter
from kleash.models.export import export
from kleash.models.heads import VALUE_HEAD, own_class, use_own_scores, use_value_head, value_head
from kleash.models.initialization import SeededInit
from kleash.models.lora import LoRAOptions
from kleash.models.precision import place_frozen
from kleash.models.quiet import quietly
from kleash.models.spec import ModelSpec, context_length, opening
from kleash.models.trainable import TrainableModel, trainable_copy
from kleash.models.weights import fingerprint, read_weights, refuse_missing
from kleash.runs.folder import Rules
from kleash.terminal import warn
from kleash.tokenization.classifier import ClassifierTokenizer
from kleash.tokenization.sequences import Query, Tokens
from kleash.world import world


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
        """None for a reward model of a class of its own, which may not look for where a padded row ends."""
        return self.network.config.get_text_config().pad_token_id if _is_classifier(self.network) else None

    def with_network(self, network: Any) -> "Classifier":
        return replace(self, network=network)

    def placed(self, placement: Placement) -> "Classifier":
        """This model, once its network has been sharded or gathered."""
        return replace(self, placement=placement)

    def fingerprint(self) -> str:
        """Random parameters are left out, since another version or processor draws them differently."""
        return fingerprint(self.network, self.initialized)

    def trainable_copy(
        self,
        lora_rank: int,
        seed: int,
        tokens: Collection[int] = (),
        rules: Rules = Rules.CURRENT,
        options: LoRAOptions | None = None,
    ) -> TrainableModel:
        """The head is fully trained even under LoRA, and so is any other module that is new."""
        head = {
            name
            for name, module in self.network.named_children()
            if module is not self.network.base_model and list(module.parameters())
        }
        head |= {key.rpartition(".")[0] for key in self.initialized if key.partition(".")[0] not in head}
        return trainable_copy(self.network, lora_rank, seed, sorted(head), tokens, rules, options)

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


def _is_classifier(network: Any) -> bool:
    return type(network).__name__.endswith("ForSequenceClassification")


def read_classifier(spec: ModelSpec, placement: Placement) -> Classifier:
    if (auto_class := own_class(spec)) is not None:
        network, initialized = read_weights(spec, auto_class, _is_for_pretraining)
    elif head := value_head(spec):
        network, initialized = _with_one_output(spec, _is_replaced_by_value_head)
        use_value_head(network, head, spec)
        initialized -= {"score.weight", "score.bias"}
    else:
        # An adapter may bring its own head, whose size the base's config does not know.
        with opening(spec.flag, spec.name):
            labels = Adapter.read(spec.adapters[-1]).head_outputs if spec.adapters else None
        network, initialized = _read(spec, _is_old_head if labels else _is_for_pretraining, labels)
    refuse_missing(spec, _in_body(network, initialized))
    is_own_code = not type(network).__module__.startswith("transformers.") and not network.can_generate()
    if initialized or not (_is_classifier(network) or is_own_code):
        raise InputError(
            f"{spec.flag} {spec.name} has no trained scoring head, so its scores would be random. "
            "Give a sequence classifier, or fit one with `kleash reward`."
        )
    if not _is_classifier(network):
        use_own_scores(network, spec)
    return _ready(network, spec, spec.tokenizer, placement)


def _read(
    spec: ModelSpec, is_spare: Callable[[Any, str], object], labels: int | None
) -> tuple[Any, set[str]]:
    """The weights as a sequence classifier, whose head has this many outputs if a number is given."""
    own_code = getattr(spec.config, "auto_map", None) or {}
    is_known = type(spec.config) in MODEL_FOR_SEQUENCE_CLASSIFICATION_MAPPING
    is_loaded = not isinstance(spec.base, str) and not spec.base.can_generate()
    if not (is_known or is_loaded or "AutoModelForSequenceClassification" in own_code):
        raise InputError(
            f"{spec.flag} {spec.name} is a {spec.config.model_type} model, for which transformers has no "
            "sequence classifier. Give a model of another architecture."
        )
    options = (
        {} if labels in (None, spec.config.num_labels) else {"config": _with_labels(spec.config, labels)}
    )
    return read_weights(spec, AutoModelForSequenceClassification, is_spare, **options)


def _in_body(network: Any, keys: Collection[str]) -> list[str]:
    """The keys that are no part of a head. A pooler counts as one, since only a head reads it."""
    body = {network.base_model_prefix, *dict(network.base_model.named_children())}
    return [key for key in keys if key.partition(".")[0] in body and "pooler." not in key]


def _is_old_head(network: Any, key: str) -> bool:
    return not _in_body(network, [key])


def _is_for_pretraining(network: Any, key: str) -> object:
    return re.search(r"^(lm_head|embed_out|cls|\w+_predictions|vocab_\w+)\.|\bpooler\.", key)


def _is_replaced_by_value_head(network: Any, key: str) -> object:
    return _is_for_pretraining(network, key) or VALUE_HEAD.search(key)


def _with_one_output(spec: ModelSpec, is_spare: Callable[[Any, str], object]) -> tuple[Any, set[str]]:
    network, initialized = _read(spec, is_spare, 1)
    if not _is_classifier(network) or network.config.num_labels != 1:
        network, added = _with_new_head(network)
        initialized = {*_in_body(network, initialized), *added}
    return network, initialized


def refuse_encoder_decoder(spec: ModelSpec) -> None:
    if spec.config.is_encoder_decoder:
        raise InputError(f"--base {spec.name} is an encoder-decoder model. Give a decoder or an encoder.")


def new_reward_model(spec: ModelSpec, placement: Placement, seed: int) -> Classifier:
    """A one-output classifier on the model's weights, with a new head unless it has one of that size."""
    network, tokenizer, initialized = new_reward_network(spec, seed)
    return replace(_ready(network, spec, tokenizer, placement), initialized=frozenset(initialized))


def new_reward_network(spec: ModelSpec, seed: int) -> tuple[Any, Any, set[str]]:
    """The network, its tokenizer, and the names of the parameters that were drawn at random."""
    with SeededInit(seed):
        network, initialized = _with_one_output(spec, _is_old_head)
    refuse_missing(spec, _in_body(network, initialized))
    tokenizer = copy.deepcopy(spec.tokenizer)
    config = network.config.get_text_config()
    # Plain transformers needs the config's pad id to be the one that the tokenizer pads with.
    if tokenizer.pad_token is None or tokenizer.pad_token_id >= len(network.get_input_embeddings().weight):
        tokenizer.pad_token = tokenizer.eos_token
    config.pad_token_id = network.config.pad_token_id = tokenizer.pad_token_id
    tokenizer.padding_side = "right"
    return network, tokenizer, initialized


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


@torch.no_grad()
def _ready(network: Any, spec: ModelSpec, pretrained: Any, placement: Placement) -> Classifier:
    place_frozen(network, placement)
    is_decoder = hasattr(network, "score") and _is_classifier(network)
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


def export_classifier(
    out: Path, spec: ModelSpec, trainable: TrainableModel, model: Classifier, dtype: str = "float32"
) -> None:
    on_cpu = Placement(HOST, torch.float32, model.placement.budget)
    trial = model.self_check_sequences()

    def outputs(network: Any) -> Tensor:
        """Scores near 0 have no size to measure a difference against, so 1 is put beside them."""
        scores = Classifier(network, model.tokenizer, on_cpu, packed=False).all_logits(trial)
        return torch.cat([scores, torch.ones_like(scores)], dim=1)

    export(out, spec, trainable, model.tokenizer.for_export(), outputs, dtype)
