"""An implicit reward model: a tuned language model that scores a reply against its own frozen start.

A new head on the last token must learn from the comparisons alone what makes a reply right. This score is a
sum of next-token log-ratios, as in DPO (Rafailov et al., 2023), so it uses what the model already knows.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Self

import torch
from torch import Tensor
from transformers import GenerationConfig

from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.classifier import Classifier
from kleash.models.export import export_policy, merged_copy, saving
from kleash.models.language_model import LanguageModel, read_language_model
from kleash.models.lora import LoRAOptions
from kleash.models.shards import save_model
from kleash.models.spec import ModelSpec, chat_tokenizer
from kleash.models.trainable import TrainableModel, with_whole_models
from kleash.objectives.preferences import implicit_token_rewards
from kleash.runs.files import read_json, write_json
from kleash.runs.folder import Rules
from kleash.runs.layout import MODEL
from kleash.settings.shared import Prompting
from kleash.tokenization.classifier import ImplicitTokenizer, ScoredTokens
from kleash.tokenization.sequences import Example, Tokens
from kleash.world import world

REFERENCE = "reference"
"""The folder, inside the model's own, that holds the frozen start."""

_MANIFEST = "implicit_reward.json"
_FLOOR = 0.05


@dataclass(frozen=True, kw_only=True)
class ImplicitReward(Classifier):
    """It stands in for a classifier with one output. Its `network` is the tuned language model."""

    reference: LanguageModel
    floor: float
    reference_logprobs: Mapping[Example, list[float]] = field(default_factory=dict)
    """Those of the training replies, so that a training step runs only the tuned model."""

    @classmethod
    def of(cls, tuned: LanguageModel, reference: LanguageModel, floor: float) -> Self:
        pretrained, embeddings = tuned.tokenizer.pretrained, tuned.tokenizer.vocabulary
        context = min(tuned.tokenizer.context, pretrained.model_max_length)
        tokenizer = ImplicitTokenizer(pretrained, context, embeddings)
        packed = reference.forward_mode.packed
        return cls(tuned.network, tokenizer, tuned.placement, packed, reference=reference, floor=floor)

    @property
    def tuned(self) -> LanguageModel:
        return self.reference.with_network(self.network)

    def placed(self, placement: Placement) -> Self:
        return replace(self, placement=placement, reference=self.reference.placed(placement))

    def fingerprint(self) -> str:
        return self.tuned.fingerprint()

    def trainable_copy(
        self,
        lora_rank: int,
        seed: int,
        tokens: Collection[int] = (),
        rules: Rules = Rules.CURRENT,
        options: LoRAOptions | None = None,
    ) -> TrainableModel:
        return self.tuned.trainable_copy(lora_rank, seed, tokens, rules, options)

    def ready_to_train_on(self, sequences: Sequence[Tokens]) -> Self:
        examples = list(dict.fromkeys(_examples(sequences)))
        logprobs = _all_logprobs(self.reference, examples)
        return replace(self, reference_logprobs=dict(zip(examples, logprobs, strict=True)))

    def logits(self, sequences: Sequence[Tokens]) -> Tensor:
        """[sequences, 1] for one micro-batch of those that were given to `ready_to_train_on`."""
        examples = _examples(sequences)
        return self._scores(self.tuned.logprobs(examples), [self.reference_logprobs[e] for e in examples])

    def all_logits(self, sequences: Sequence[Tokens]) -> Tensor:
        tuned, reference = (_all_logprobs(one, _examples(sequences)) for one in (self.tuned, self.reference))
        return self._scores(torch.tensor([*chain(*tuned)]), reference)

    def _scores(self, logprobs: Tensor, reference: Sequence[list[float]]) -> Tensor:
        rewards = implicit_token_rewards(logprobs, logprobs.new_tensor([*chain(*reference)]), self.floor)
        return torch.stack([reply.sum() for reply in rewards.split([*map(len, reference)])])[:, None]


def _examples(sequences: Sequence[Tokens]) -> list[Example]:
    scored = [tokens.example for tokens in sequences if isinstance(tokens, ScoredTokens)]
    assert len(scored) == len(sequences)
    return scored


def _all_logprobs(model: LanguageModel, examples: Sequence[Example]) -> list[list[float]]:
    """Those of each reply's tokens. The processes share the work."""
    own = [examples[index] for index in world().local_slice(len(examples))]
    with model.unsharded_head():
        return world().all_gather_concat(
            lambda: [one.tolist() for one in model.for_each(own, model.logprobs)]
        )


def read_scoring_model(spec: ModelSpec, placement: Placement) -> LanguageModel:
    return read_language_model(spec, chat_tokenizer(spec, Prompting()), placement)


def new_implicit_reward(spec: ModelSpec, placement: Placement) -> ImplicitReward:
    start = read_scoring_model(spec, placement)
    return ImplicitReward.of(start, start, _FLOOR)


def stored_floor(spec: ModelSpec) -> float | None:
    """None unless this is the folder of an implicit reward model."""
    if not isinstance(spec.base, str) or not (manifest := Path(spec.base, _MANIFEST)).is_file():
        return None
    if not Path(spec.base, REFERENCE).is_dir():
        raise InputError(
            f"{spec.flag} {spec.name} is an implicit reward model, but {Path(spec.base, REFERENCE)} is "
            "missing. Restore it, or fit the reward again."
        )
    return read_json(manifest, floor=float)["floor"]


def refuse_implicit_base(spec: ModelSpec) -> None:
    if stored_floor(spec) is not None:
        raise InputError(
            f"--base {spec.name} is an implicit reward model. A new one would be scored against it, and so "
            f"lose all that it has learned. Give --base {Path(spec.base, REFERENCE)}, and put the old and "
            "the new comparisons together in --data."
        )


def export_implicit_reward(
    out: Path, spec: ModelSpec, trainable: TrainableModel, start: TrainableModel, model: ImplicitReward
) -> None:
    """`model/` is the tuned language model. It holds a copy of the start, since the base may move."""

    def add_reference(whole: TrainableModel) -> None:
        network, tokenizer = merged_copy(whole), model.tokenizer.for_export()
        network.generation_config = GenerationConfig()  # transformers loads some that it refuses to save.
        with saving(out / MODEL / REFERENCE) as folder:
            save_model(network, folder)
            for place in (folder, out / MODEL):
                tokenizer.save_pretrained(place)
            write_json(out / MODEL / _MANIFEST, {"floor": model.floor})

    export_policy(out, spec, trainable, model.tuned)
    with_whole_models([start], add_reference)
