"""One side of an audit, given as a model to sample from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from kleash.data.records import Prompt
from kleash.devices.placement import Placement
from kleash.diagnosis.records import EvalRecord
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.evaluation.evaluator import Evaluator
from kleash.models.language_model import LanguageModel, load_language_model
from kleash.models.spec import encoder_of, find_model
from kleash.randomness import Purpose
from kleash.settings.audit import AuditSettings
from kleash.terminal import note
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts


class ModelSide:
    def __init__(self, name: str, settings: AuditSettings) -> None:
        self._settings = settings
        self._placement = Placement.choose(settings)
        self._source = find_model(
            getattr(settings, name), f"--{name}", settings.trust_remote_code, settings.tokenizer
        )
        self.encoder = encoder_of(self._source, settings)
        self._reference: ModelSide | None = None
        self._encoded: dict[str, EncodedPrompt] = {}

    def measure_against(self, before: "ModelSide") -> None:
        """Token counts and KL compare only within one vocabulary."""
        self.encoder.context = before.encoder.context = min(self.encoder.context, before.encoder.context)
        if self.encoder.tokenizer.get_vocab() == before.encoder.tokenizer.get_vocab():
            self._reference = before._reference = before
        else:
            note("The two models have different vocabularies, so there is no KL, and length is in words.")

    def encode(self, prompts: Iterable[Prompt]) -> set[str]:
        """The texts of the prompts that this model can answer."""
        settings = self._settings
        encoded = encode_prompts(prompts, self.encoder, settings.max_new_tokens, settings.skip_bad_rows)
        self._encoded = {one.prompt.text: one for one in encoded}
        return set(self._encoded)

    @cached_property
    def model(self) -> LanguageModel:
        return load_language_model(self._source, self.encoder, self._placement, self._settings.temperature)

    def prompts(self, plan: Mapping[str, int]) -> list[str]:
        return [text for text, count in plan.items() for _ in range(count)]

    def observe(
        self, plan: Mapping[str, int], assessor: Assessor, rivals: Sequence[EvalRecord] | None
    ) -> Assessed:
        prompts = [self._encoded[text] for text in self.prompts(plan)]
        note(f"Sampling {len(prompts)} replies from {self._source.flag} {self._source.name}.")
        reference = self._reference.model if self._reference else None
        evaluator = Evaluator(reference, assessor, self._settings.stop, self._settings.seed)
        assessed = evaluator.observe(self.model, prompts, Purpose.FINAL, rivals)
        if reference is not None:
            return assessed
        return replace(assessed, records=tuple(replace(o, length=None) for o in assessed.records))
