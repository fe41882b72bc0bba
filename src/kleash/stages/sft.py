"""`kleash sft`: supervised fine-tuning, which makes the reference for everything after it."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kleash.data.reader import read_replies
from kleash.devices.launch import distributed
from kleash.models.cards import write_cards
from kleash.models.exported import MEASURED_REPLIES
from kleash.models.lineage import lineage_of
from kleash.models.loader import PolicyLoader
from kleash.runs.folder import digest, open_run
from kleash.runs.layout import MODEL
from kleash.runs.lineage import Ancestry
from kleash.settings.base import command
from kleash.settings.supervised import SFTSettings
from kleash.supervised.datasets import length_limit, prepare, read_data
from kleash.supervised.loop import SupervisedLoop, mean_losses
from kleash.supervised.sft import SFTLoss, encode_demonstration
from kleash.terminal import note
from kleash.tokenization.templates import read_template
from kleash.training.optimizer import resolve_lr
from kleash.training.trackers import read_metrics


@dataclass(frozen=True, kw_only=True)
class SFTResult:
    out: Path
    steps: int
    loss_before: float
    """On the evaluation data, in nats for each trained token."""
    loss: float
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.jsonl`."""

    @property
    def model(self) -> Path:
        return self.out / MODEL

    def __str__(self) -> str:
        return (
            f"Evaluation loss {self.loss_before:.3f} -> {self.loss:.3f} nats per token.\nModel: {self.model}"
        )


@command(SFTSettings)
@distributed
def sft(settings: SFTSettings) -> SFTResult:
    """Train a language model on the assistant's turns of example conversations."""
    with open_run("sft", settings, ("policy", "tokenizer", "chat_template", "data", "eval_data")) as run:
        template = None if settings.chat_template is None else read_template(settings.chat_template)
        reads = read_data(read_replies, settings, settings.data)
        loader = PolicyLoader.find(
            settings.policy,
            settings,
            train_on=reads["data"].records,
            conventions=run.conventions,
            chat_template=template,
        )
        limit = length_limit(settings, loader.tokenizer.context)
        ancestry = Ancestry.of(run, lineage_of(loader.spec))
        data = prepare(
            reads,
            lambda reply: encode_demonstration(reply, loader.tokenizer, limit),
            settings.seed,
            ancestry.avoided,
        )
        policies = loader.load_trainable(settings, samples=False)
        lr = resolve_lr(settings.lr, 5e-5, 3e-4, policies.lora_rank, policies.policy.hidden_size)
        resolved = {"lr": lr, "max_length": limit, **policies.resolved, **data.account}
        given = {} if template is None else {"chat_template": digest([template])}
        run.begin(resolved, {**policies.fingerprints, **data.fingerprints, **given})
        ancestry.record(run)
        if run.result is None:
            lineage = ancestry.known.followed_by(reply.prompt for reply, _ in data.train)
            lineage.write(run.path)
            policies.keep_start(run)
            objective = SFTLoss(policies.policy)
            loop = SupervisedLoop(
                run,
                objective,
                [item for _, item in data.train],
                policies.trainable,
                run.resolved["lr"],
                settings,
            )
            loop.train()
            export = policies.export(run.path, (reply.prompt for reply, _ in data.train))
            lineage.write_into_exports(run.path)
            held_out = [item for _, item in data.held_out]
            models = policies.start, policies.policy
            if export is not None:
                examples = [example for item in held_out for example in item][:MEASURED_REPLIES]
                note(export.record_kl(policies.policy, examples))
                models = export.unquantized(policies.start), export.in_place_of(policies.policy)
            before, after = (mean_losses(SFTLoss(model), held_out).loss.item() for model in models)
            result = {"steps": loop.steps, "loss_before": before, "loss": after}
            write_cards(run.path, result)
            run.finish(result)
        return SFTResult(out=run.path, metrics=read_metrics(run), **run.result or {})
