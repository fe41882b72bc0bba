"""The policy to be trained and its frozen reference, for every stage that tunes a language model."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.data.records import Prompt
from kleash.devices.placement import Placement
from kleash.models.export import export_policy
from kleash.models.language_model import LanguageModel, load_language_model
from kleash.models.memory import Job
from kleash.models.planning import plan_memory, shape_of
from kleash.models.spec import ModelSpec, encoder_of, find_model, fit_to_reference
from kleash.models.trainable import TrainableModel, apply_fsdp, resolve_lora_rank, trainable_copy
from kleash.models.weights import fingerprint
from kleash.runs.files import write_json
from kleash.runs.folder import TRAINED_PROMPTS, digest
from kleash.settings.shared import Prompting, Training
from kleash.tokenization.chat import ChatTokenizer
from kleash.world import run_on_rank0


@dataclass(frozen=True)
class Policies:
    policy: LanguageModel
    start: LanguageModel
    """The policy as it began, frozen. Under LoRA the two share their weights."""
    reference: LanguageModel
    tuned: TrainableModel
    lora_rank: int
    source: ModelSpec
    fingerprints: dict[str, str]
    starts_off_reference: bool
    """The start is not the reference, nor a copy of it."""
    critic_body: TrainableModel | None
    """A second copy of the start, if one was asked for."""

    @property
    def resolved(self) -> dict[str, Any]:
        return {
            "lora_rank": self.lora_rank,
            "fast_path": self.policy.forward_mode.packed,
            **self.policy.placement.resolved,
        }

    def export(self, out: Path, trained_on: Iterable[Prompt]) -> None:
        export_policy(out, self.source, self.tuned, self.policy)
        # So that a later audit can tell which of its prompts are not fresh.
        digests = sorted({digest([prompt.key]) for prompt in trained_on})
        run_on_rank0(lambda: write_json(out / TRAINED_PROMPTS, {"digests": digests}))


class FoundPolicies:
    """Tokenizers and configs, which are quick to read: enough to check the data before weights load."""

    def __init__(self, policy: Any, reference: Any, prompting: Prompting, settings: Training) -> None:
        self._settings = settings
        self._placement = Placement.choose(settings)
        self._source = find_model(policy, "--policy", settings.trust_remote_code, prompting.tokenizer)
        self.encoder: ChatTokenizer = encoder_of(self._source, prompting)
        self._reference = None
        if reference is not None:
            self._reference = find_model(
                reference, "--reference", settings.trust_remote_code, prompting.tokenizer
            )
            fit_to_reference(self.encoder, self._reference)

    def load(self, temperature: float = 1.0, samples: bool = True, with_critic: bool = False) -> Policies:
        shape = shape_of(self._source)
        rank = resolve_lora_rank(self._settings.lora_rank, shape)
        job = Job(1 if self._reference is None else 2, 1 + with_critic, rank, samples)
        chosen = plan_memory(self._source, shape, job, self._placement)
        return chosen.load(lambda: self._read(job, chosen.placement, temperature))

    def _read(self, job: Job, placement: Placement, temperature: float) -> Policies:
        def frozen(source: ModelSpec) -> LanguageModel:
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
        copies = [trainable_copy(start.network, rank, seed + number) for number in range(job.trained)]
        tuned, *others = apply_fsdp(copies, [start.network, reference.network], placement)
        policy, body = start.with_network(tuned.network), next(iter(others), None)
        return Policies(
            policy, start, reference, tuned, rank, self._source, fingerprints, own != theirs, body
        )
