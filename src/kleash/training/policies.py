"""The policy to be trained and its frozen reference, for every stage that tunes a language model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.data.records import Prompt
from kleash.models.encoding import Encoder
from kleash.models.export import export_policy
from kleash.models.language_model import LanguageModel, load_language_model
from kleash.models.loading import Source, encoder_of, find, fingerprint, fit_to_reference
from kleash.models.memory import Job
from kleash.models.placement import Placement
from kleash.models.planning import plan, shape_of
from kleash.models.tuning import Tuned, chosen_lora_rank, settle, tunable_copy
from kleash.runs.files import write_json
from kleash.runs.folder import TRAINED_PROMPTS, digest
from kleash.settings.shared import Prompting, Training
from kleash.team import from_main


@dataclass(frozen=True)
class Policies:
    policy: LanguageModel
    start: LanguageModel
    """The policy as it began, frozen. Under LoRA the two share their weights."""
    reference: LanguageModel
    tuned: Tuned
    lora_rank: int
    source: Source
    fingerprints: dict[str, str]
    starts_apart: bool
    """The start is not the reference, nor a copy of it."""
    critic_body: Tuned | None
    """A second copy of the start, if one was asked for."""

    @property
    def resolved(self) -> dict[str, Any]:
        return {
            "lora_rank": self.lora_rank,
            "fast_path": self.policy.route.packed,
            **self.policy.placement.resolved,
        }

    def export(self, out: Path, trained_on: Iterable[Prompt]) -> None:
        export_policy(out, self.source, self.tuned, self.policy)
        # So that a later audit can tell which of its prompts are not fresh.
        digests = sorted({digest([prompt.key]) for prompt in trained_on})
        from_main(lambda: write_json(out / TRAINED_PROMPTS, {"digests": digests}))


class FoundPolicies:
    """Tokenizers and configs, which are quick to read: enough to check the data before weights load."""

    def __init__(self, policy: Any, reference: Any, prompting: Prompting, settings: Training) -> None:
        self._settings = settings
        self._placement = Placement.choose(settings)
        self._source = find(policy, "--policy", settings.trust_remote_code, prompting.tokenizer)
        self.encoder: Encoder = encoder_of(self._source, prompting)
        self._reference = None
        if reference is not None:
            self._reference = find(reference, "--reference", settings.trust_remote_code, prompting.tokenizer)
            fit_to_reference(self.encoder, self._reference)

    def load(self, temperature: float = 1.0, samples: bool = True, with_critic: bool = False) -> Policies:
        shape = shape_of(self._source)
        rank = chosen_lora_rank(self._settings.lora_rank, shape)
        job = Job(1 if self._reference is None else 2, 1 + with_critic, rank, samples)
        chosen = plan(self._source, shape, job, self._placement)
        return chosen.load(lambda: self._read(job, chosen.placement, temperature))

    def _read(self, job: Job, placement: Placement, temperature: float) -> Policies:
        def frozen(source: Source) -> LanguageModel:
            return load_language_model(source, self.encoder, placement.unsharded, temperature).placed(
                placement
            )

        start = frozen(self._source)
        reference = start if self._reference is None else frozen(self._reference)
        own, theirs = fingerprint(start.network), fingerprint(reference.network)
        fingerprints = {
            "policy": digest([own, self.encoder.tokenizer.chat_template, self.encoder.stop_ids]),
            "reference": theirs,
        }
        seed, rank = self._settings.seed, job.lora_rank
        copies = [tunable_copy(start.network, rank, seed + number) for number in range(job.trained)]
        tuned, *others = settle(copies, [start.network, reference.network], placement)
        policy, body = start.with_network(tuned.network), next(iter(others), None)
        return Policies(
            policy, start, reference, tuned, rank, self._source, fingerprints, own != theirs, body
        )
