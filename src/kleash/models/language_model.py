"""A causal language model, ready to be sampled from and to give log-probabilities."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, AutoModelForCausalLM

from kleash.devices.fsdp import fits_unsharded, gathered, lockstep, unsharded_head
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.forward.backbone import Backbone
from kleash.forward.lm_head import LMHead, output_shape
from kleash.forward.packing import micro_batches
from kleash.forward.self_check import ForwardMode, choose_forward_mode, self_check_sequences
from kleash.models.adapters import some_of
from kleash.models.heads import VALUE_HEAD
from kleash.models.lora import LoRAOptions
from kleash.models.networks import is_multimodal, other_modalities
from kleash.models.precision import place_frozen
from kleash.models.quiet import quietly
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel, trainable_copy
from kleash.models.weights import fingerprint, read_weights
from kleash.runs.folder import Rules
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Example, Query


@dataclass(frozen=True)
class LanguageModel:
    network: Any
    tokenizer: ChatTokenizer
    placement: Placement
    temperature: float
    forward_mode: ForwardMode
    towers: frozenset[str] = frozenset()
    """Left out of the fingerprint, which is thus the same whether or not they were read."""

    @cached_property
    def backbone(self) -> Backbone:
        return self.forward_mode.backbone(self.network, self.placement)

    @cached_property
    def head(self) -> LMHead:
        vocabulary = min(self.tokenizer.vocabulary, output_shape(self.network)[0])
        return LMHead(self.network, self.placement, vocabulary, self.temperature, self.forward_mode.fast_head)

    @property
    def hidden_size(self) -> int:
        return output_shape(self.network)[1]

    def with_network(self, network: Any) -> "LanguageModel":
        """The same settings around a copy of this model's network."""
        return replace(self, network=network)

    def fingerprint(self) -> str:
        return fingerprint(self.network, self.towers)

    def trainable_copy(
        self,
        lora_rank: int,
        seed: int,
        tokens: Collection[int] = (),
        rules: Rules = Rules.CURRENT,
        options: LoRAOptions | None = None,
    ) -> TrainableModel:
        return trainable_copy(self.network, lora_rank, seed, (), tokens, rules, options)

    def hidden(self, examples: Sequence[Example]) -> Tensor:
        """[trained tokens, hidden_size] for one micro-batch: the hidden states that predict those tokens."""
        return self.backbone.hidden([example.query for example in examples])

    def targets(self, examples: Sequence[Example]) -> Tensor:
        ids = [token for example in examples for token in example.targets]
        return torch.tensor(ids, device=self.placement.device)

    def logprobs(self, examples: Sequence[Example]) -> Tensor:
        """[trained tokens] for one micro-batch."""
        return self.head.logprobs(self.hidden(examples), self.targets(examples))[0]

    def micro_batches(self, examples: Sequence[Example]) -> list[list[int]]:
        return list(micro_batches([[e.tokens] for e in examples], self.placement.micro_batch_tokens))

    def placed(self, placement: Placement) -> "LanguageModel":
        """This model, once its network has been sharded or gathered."""
        if placement.sharded and not self.forward_mode.fast_head:
            raise InputError("This model's output layer cannot be run in shards. Pass --parallel ddp.")
        return replace(self, placement=placement)

    def unsharded_head(self) -> AbstractContextManager[None]:
        """Under FSDP, every process must enter this around `for_each` and `sampling`."""
        return unsharded_head(self.network, self.placement)

    @contextmanager
    def sampling(self) -> Iterator["LanguageModel"]:
        """The model to decode with. A sharded one is gathered once, where it fits, and not for each token."""
        with ExitStack() as stack:
            model = self
            if self.placement.sharded and fits_unsharded(self.network, self.placement):
                stack.enter_context(gathered(self.network))
                model = replace(self, placement=replace(self.placement, sharded=False))
            stack.enter_context(model._lockstep())
            if not self.placement.is_float32:
                stack.enter_context(
                    model.placement.autocast()
                )  # So that parameters are cast to bf16 only once.
            elif not self.placement.sharded:
                stack.enter_context(torch.inference_mode())  # Small operations cost less.
            yield model

    def _lockstep(self) -> AbstractContextManager[None]:
        return lockstep(self.network, self.placement, lambda: self.backbone.hidden([Query((0,), [0])]))

    @torch.no_grad()
    def for_each(
        self, examples: Sequence[Example], read: Callable[[Sequence[Example]], Tensor]
    ) -> list[Tensor]:
        """Apply `hidden`, `logprobs` or the like to any number of examples; one tensor for each."""

        def attempt() -> list[Tensor]:
            results: dict[int, Tensor] = {}
            for group in self.micro_batches(examples):
                batch = [examples[index] for index in group]
                results.update(zip(group, read(batch).split([len(e.trained) for e in batch]), strict=True))
            return [results[index] for index in range(len(examples))]

        with self._lockstep():
            return self.placement.retry_on_oom(attempt)


_CURE = "Give a decoder-only language model, such as distilbert/distilgpt2."


def require_decoder(spec: ModelSpec) -> None:
    kinds = getattr(spec.config, "architectures", None) or []
    if spec.config.is_encoder_decoder or any(k.endswith(("Classification", "MaskedLM")) for k in kinds):
        raise InputError(f"{spec.flag} {spec.name} is a {(kinds or ['non-causal model'])[0]}. {_CURE}")


def read_language_model(
    spec: ModelSpec, tokenizer: ChatTokenizer, placement: Placement, temperature: float = 1.0
) -> LanguageModel:
    """The model, frozen, in the fastest mode that matches its own forward."""
    require_decoder(spec)
    network = read_network(spec)
    place_frozen(network, placement)
    return as_language_model(spec, network, tokenizer, placement, temperature)


def as_language_model(
    spec: ModelSpec, network: Any, tokenizer: ChatTokenizer, placement: Placement, temperature: float
) -> LanguageModel:
    """For a network that is on its device already."""
    trial = self_check_sequences(tokenizer.vocabulary, tokenizer.context)
    with quietly():
        forward_mode = choose_forward_mode(network, spec.name, trial, placement)
    return LanguageModel(network, tokenizer, placement, temperature, forward_mode, towers(spec, network))


def towers(spec: ModelSpec, network: Any) -> frozenset[str]:
    return frozenset(other_modalities(network) if _has_text_class(spec) else ())


def _has_text_class(spec: ModelSpec) -> bool:
    """Whether `AutoModelForCausalLM` opens this multimodal checkpoint as its text model alone."""
    causal = MODEL_FOR_CAUSAL_LM_MAPPING.get(type(spec.config), None)
    return isinstance(spec.base, str) and causal is not None and causal.config_class is not type(spec.config)


def _model_classes(spec: ModelSpec) -> Iterator[Any]:
    """A multimodal checkpoint is read whole, as its own class, so that its export can stand in for it."""
    named = getattr(transformers, (getattr(spec.config, "architectures", None) or [""])[0], None)
    is_whole = is_multimodal(spec.config) and getattr(named, "config_class", None) is type(spec.config)
    if not is_whole or not hasattr(named, "generate"):
        yield AutoModelForCausalLM
        return
    if not (_has_text_class(spec) and spec.rules == Rules.FIRST):
        yield named
    if _has_text_class(spec):  # For a checkpoint from which the towers have been removed.
        yield AutoModelForCausalLM


def read_network(spec: ModelSpec) -> Any:
    value_heads = []

    def is_spare(network: Any, key: str) -> bool:
        if VALUE_HEAD.search(key):
            value_heads.append(key)
        return key in value_heads

    for model_class in _model_classes(spec):
        network, initialized = read_weights(spec, model_class, is_spare)
        if not initialized or initialized - other_modalities(network):
            break
    if network.get_output_embeddings() is None:
        raise InputError(f"{spec.flag} {spec.name} has no output layer. {_CURE}")
    if initialized:
        raise InputError(
            f"{spec.flag} {spec.name} has no weights of the right size for {some_of(initialized)}, which "
            f"would be random. Check that its config.json belongs to its weights. {_CURE}"
        )
    if value_heads:
        warn(f"{spec.flag} {spec.name} also holds a value head, which is neither used nor exported.")
    return network
