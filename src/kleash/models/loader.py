"""The one loader: plan the memory, read the weights, make the trainable copies, and shard."""

from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Generic, Protocol, Self, TypeVar

from kleash.data.records import Comparison, Prompt, Reply
from kleash.devices.blocks import enable_gradient_checkpointing
from kleash.devices.memory import return_freed_memory
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.adapters import Adapter, some_of
from kleash.models.export import export_policy
from kleash.models.exported import Export
from kleash.models.finding import find_model
from kleash.models.language_model import LanguageModel, read_language_model
from kleash.models.lora import LoRAOptions, untrained_tokens
from kleash.models.memory import Workload
from kleash.models.planning import plan_memory, size_of
from kleash.models.spec import ModelSpec, chat_tokenizer, context_length
from kleash.models.start import keep_start
from kleash.models.starting_adapter import note_merge, split_adapter
from kleash.models.trainable import TrainableModel, apply_fsdp, resolve_lora_rank
from kleash.runs.files import write_json
from kleash.runs.folder import Conventions, Rules, Run, digest
from kleash.runs.layout import TRAINED_PROMPTS
from kleash.settings.inference import CollectSettings, GenerateSettings
from kleash.settings.inspection import AuditSettings, ProbeSettings
from kleash.settings.ppo import Optimizing
from kleash.settings.shared import PolicyTraining, Training
from kleash.settings.supervised import DPOSettings, SFTSettings
from kleash.settings.watch import WatchSettings
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.world import run_on_rank0, world

PolicySettings = (
    Optimizing
    | SFTSettings
    | DPOSettings
    | GenerateSettings
    | AuditSettings
    | CollectSettings
    | ProbeSettings
    | WatchSettings
)


class Model(Protocol):
    @property
    def network(self) -> Any: ...

    def placed(self, placement: Placement) -> Self: ...

    def with_network(self, network: Any) -> Self: ...

    def fingerprint(self) -> str: ...

    def trainable_copy(
        self, lora_rank: int, seed: int, tokens: Collection[int], rules: Rules, options: LoRAOptions
    ) -> TrainableModel: ...


M = TypeVar("M", bound=Model)


@dataclass(frozen=True)
class Loaded(Generic[M]):
    frozen: list[M]
    fingerprints: list[str]
    """One for each frozen model, taken before it was sharded."""
    savable: list[TrainableModel]
    """The frozen models, in the form that can be gathered and saved."""
    trainable: list[TrainableModel]
    lora_rank: int
    base_fingerprint: str
    """Of the first model as it was read, before any adapter that is trained further was put on it."""

    @property
    def start(self) -> TrainableModel:
        return self.savable[0]


def load_models(
    spec: ModelSpec,
    read: Callable[[Placement], list[M]],
    placement: Placement,
    workload: Workload,
    seeds: Sequence[int] = (),
    training: Training | None = None,
    room: float = 1.0,
    train_on: Sequence[Prompt | Reply | Comparison] = (),
    adapter: Adapter | None = None,
) -> Loaded[M]:
    """`read` gives frozen models of the size of `spec`. The first gets a trainable copy for each seed.

    If an `adapter` is given, those copies train it, and the first model gets it frozen.
    """
    size, rank, options = size_of(spec), 0, LoRAOptions()
    if training is not None:
        rank = adapter.config.r if adapter else resolve_lora_rank(training, size)
        options = LoRAOptions(training.lora_alpha, training.lora_targets, adapter)
    placement = plan_memory(
        spec, size, replace(workload, trained=len(seeds), lora_rank=rank), placement, room
    )
    if placement.sharded:
        return_freed_memory()

    def load() -> Loaded[M]:
        frozen = [model.placed(placement) for model in read(placement.unsharded)]
        fingerprints = [model.fingerprint() for model in frozen]
        tokens = _new_tokens(spec, frozen[0].network, train_on) if rank and not adapter else []
        copies = [frozen[0].trainable_copy(rank, seed, tokens, spec.rules, options) for seed in seeds]
        for trainable in copies if placement.checkpointing else ():
            enable_gradient_checkpointing(trainable.network)
        models = [*(TrainableModel(model.network, None) for model in frozen), *copies]
        base_fingerprint = fingerprints[0]
        if adapter is not None:
            models[0] = frozen[0].trainable_copy(rank, 0, (), spec.rules, options)
            frozen[0] = frozen[0].with_network(models[0].network.requires_grad_(False))
            fingerprints[0] = frozen[0].fingerprint()
        if placement.sharded:
            models = apply_fsdp(models, placement)
        return Loaded(
            frozen, fingerprints, models[: len(frozen)], models[len(frozen) :], rank, base_fingerprint
        )

    loaded: list[Loaded[M]] = []
    world().all_gather(lambda: loaded.append(load()))  # So that bad input on one process stops them all.
    return loaded[0]


def _new_tokens(spec: ModelSpec, network: Any, train_on: Sequence[Prompt | Reply | Comparison]) -> list[int]:
    tokens = [] if spec.rules == Rules.FIRST else untrained_tokens(network, spec.tokenizer, train_on)
    if tokens:
        names = some_of(spec.tokenizer.convert_ids_to_tokens(tokens))
        note(f"The embeddings of {names} look untrained, so they are trained beside the adapters.")
    return tokens


@dataclass(frozen=True)
class Policies:
    """The policy that is trained, and the frozen models beside it."""

    spec: ModelSpec
    policy: LanguageModel
    trainable: TrainableModel
    """The policy's network, with its trained parameters."""
    start: LanguageModel
    """The policy as it began, frozen. Under LoRA the two share their base weights."""
    reference: LanguageModel
    savable: list[TrainableModel]
    """The start, and any other reference, in the form that can be gathered and saved."""
    starts_off_reference: bool
    critic_body: TrainableModel | None
    """A second trainable copy of the start, for a separate critic."""
    lora_rank: int
    fingerprints: dict[str, str]
    base_fingerprint: str
    export_dtype: str

    @property
    def resolved(self) -> dict[str, Any]:
        return {
            "lora_rank": self.lora_rank,
            "fast_path": self.policy.forward_mode.packed,
            **self.policy.placement.resolved,
        }

    def keep_start(self, run: Run) -> None:
        """Call it before training, so that each checkpoint is a model."""
        tokenizer = self.policy.tokenizer
        keep_start(
            run, self.spec, self.base_fingerprint, self.trainable, tokenizer.for_export(), tokenizer.stop_ids
        )

    def export(self, out: Path, trained_on: Iterable[Prompt]) -> Export | None:
        """Write `model/`. If that differs from the trained policy, it is opened again and returned."""
        export_policy(out, self.spec, self.trainable, self.policy, self.export_dtype)
        # So that a later audit can tell which of its prompts were trained on.
        digests = sorted({digest([prompt.key]) for prompt in trained_on})
        run_on_rank0(lambda: write_json(out / TRAINED_PROMPTS, {"digests": digests}))
        placement = self.policy.placement
        workload = Workload(frozen=1 + placement.quantized, samples=True)
        return Export.open_if_different(
            out, self.export_dtype, self.trainable, placement, self.spec, workload
        )


def require_same_vocabulary(reference: ModelSpec, policy: ModelSpec) -> None:
    if reference.tokenizer.get_vocab() != policy.tokenizer.get_vocab():
        raise InputError(
            f"--reference {reference.name} has another vocabulary than {policy.flag}, so there is "
            "no KL between them. Give a model with the same tokenizer, or leave it out."
        )


@dataclass(frozen=True)
class PolicyLoader:
    """A language model's config and tokenizer, which are enough to check the data before weights load."""

    spec: ModelSpec
    reference: ModelSpec | None
    tokenizer: ChatTokenizer
    placement: Placement
    rules: Rules
    train_on: Sequence[Prompt | Reply | Comparison] = ()

    @classmethod
    def find(
        cls,
        model: Any,
        settings: PolicySettings,
        flag: str = "--policy",
        reference: Any = None,
        train_on: Sequence[Prompt | Reply | Comparison] = (),
        conventions: Conventions | None = None,
        chat_template: str | None = None,
    ) -> Self:
        placement = Placement.choose(settings, settings.quantize)
        rules = conventions.rules if conventions else Rules.CURRENT
        spec = find_model(model, flag, settings.trust_remote_code, settings.tokenizer, rules)
        if chat_template is not None:
            spec = spec.with_chat_template(chat_template)
        tokenizer = chat_tokenizer(spec, settings, train_on, conventions)
        if reference is None:
            return cls(spec, None, tokenizer, placement, rules, train_on)
        other = find_model(reference, "--reference", settings.trust_remote_code, settings.tokenizer, rules)
        require_same_vocabulary(other, spec)
        return cls(
            spec, other, tokenizer.with_context(context_length(other.config)), placement, rules, train_on
        )

    def load_frozen(self, temperature: float) -> list[LanguageModel]:
        """The model to sample from, followed by the reference if one was given."""
        return self.load_savable(temperature).frozen

    def load_savable(self, temperature: float) -> Loaded[LanguageModel]:
        """`load_frozen`, for a caller that may have to write the weights out."""
        return self._load(temperature, samples=True)

    def load_trainable(
        self,
        settings: PolicyTraining,
        temperature: float = 1.0,
        samples: bool = True,
        with_critic: bool = False,
    ) -> Policies:
        seeds = range(settings.seed, settings.seed + 1 + with_critic)
        spec, adapter = self.spec, None
        if settings.train_adapter:
            spec, adapter = split_adapter(spec)
        else:
            note_merge(spec, "Pass --train-adapter to go on training it instead.")
        loaded = replace(self, spec=spec)._load(temperature, samples, seeds, settings, adapter)
        start, own, theirs = loaded.frozen[0], loaded.fingerprints[0], loaded.fingerprints[-1]
        return Policies(
            spec=spec,
            policy=start.with_network(loaded.trainable[0].network),
            trainable=loaded.trainable[0],
            start=start,
            reference=loaded.frozen[-1],
            savable=loaded.savable,
            starts_off_reference=own != theirs,
            critic_body=loaded.trainable[1] if with_critic else None,
            lora_rank=loaded.lora_rank,
            fingerprints={
                "policy": digest([own, self.spec.tokenizer.chat_template, self.tokenizer.stop_ids]),
                "reference": theirs,
            },
            base_fingerprint=loaded.base_fingerprint,
            export_dtype=settings.export_dtype,
        )

    def _load(
        self,
        temperature: float,
        samples: bool,
        seeds: Sequence[int] = (),
        training: Training | None = None,
        adapter: Adapter | None = None,
    ) -> Loaded[LanguageModel]:
        specs = [self.spec] if self.reference is None else [self.spec, self.reference]

        def read(placement: Placement) -> list[LanguageModel]:
            return [read_language_model(spec, self.tokenizer, placement, temperature) for spec in specs]

        workload = Workload(frozen=len(specs), samples=samples)
        return load_models(
            self.spec,
            read,
            self.placement,
            workload,
            seeds,
            training,
            train_on=self.train_on,
            adapter=adapter,
        )
