"""One side of an audit, given as a model to sample from."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from functools import cached_property

from kleash.data.records import Prompt
from kleash.diagnosis.records import EvalRecord
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.evaluation.evaluator import Evaluator
from kleash.models.language_model import LanguageModel
from kleash.models.lineage import lineage_of
from kleash.models.loader import PolicyLoader
from kleash.randomness import Purpose
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.lineage import Lineage
from kleash.settings.inspection import AuditSettings
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts


class ModelSide:
    def __init__(self, name: str, settings: AuditSettings) -> None:
        self._settings = settings
        self._loader = PolicyLoader.find(getattr(settings, name), settings, f"--{name}")
        self._reference: ModelSide | None = None
        self._encoded: dict[str, EncodedPrompt] = {}

    @property
    def tokenizer(self) -> ChatTokenizer:
        return self._loader.tokenizer

    @property
    def lineage(self) -> Lineage:
        return lineage_of(self._loader.spec)

    def measure_against(self, before: "ModelSide") -> None:
        """Token counts and KL compare only within one vocabulary."""
        for side, other in ((self, before), (before, self)):
            side._loader = replace(
                side._loader, tokenizer=side.tokenizer.with_context(other.tokenizer.context)
            )
        if self.tokenizer.pretrained.get_vocab() == before.tokenizer.pretrained.get_vocab():
            self._reference = before._reference = before
        else:
            note("The two models have different vocabularies, so there is no KL, and length is in words.")

    def encode(self, prompts: Iterable[Prompt]) -> set[str]:
        """The texts of the prompts that this model can answer."""
        settings = self._settings
        encoded = encode_prompts(prompts, self.tokenizer, settings.max_new_tokens, settings.skip_bad_rows)
        self._encoded = {one.prompt.text: one for one in encoded}
        return set(self._encoded)

    @cached_property
    def model(self) -> LanguageModel:
        return self._loader.load_frozen(self._settings.temperature)[0]

    def prompts(self, plan: Mapping[str, int]) -> list[str]:
        if self._settings.eval_temperature == 0:
            return list(plan)  # Greedy decoding has only one reply to a prompt.
        return [text for text, count in plan.items() for _ in range(count)]

    def evaluate(
        self, plan: Mapping[str, int], assessor: Assessor, baselines: Sequence[EvalRecord] | None
    ) -> Assessed:
        prompts = [self._encoded[text] for text in self.prompts(plan)]
        note(f"Sampling {len(prompts)} replies from {self._loader.spec.flag} {self._loader.spec.name}.")
        reference = self._reference.model if self._reference else None
        evaluator = Evaluator(reference, assessor, self._settings.seed)
        rollouts = RolloutGenerator(
            self.model, self._settings.stop, temperature=self._settings.eval_temperature
        )
        assessed = evaluator.evaluate(rollouts, prompts, Purpose.FINAL, baselines)
        if reference is not None:
            return assessed
        return replace(assessed, records=tuple(replace(o, length=None) for o in assessed.records))
