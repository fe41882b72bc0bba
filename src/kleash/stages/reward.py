"""`kleash reward`: fit a Bradley-Terry reward model to comparisons."""

from dataclasses import dataclass, field, fields, replace
from pathlib import Path
from typing import Any

from kleash.data.reader import Read, read_comparisons
from kleash.data.records import Comparison
from kleash.devices.launch import distributed
from kleash.evaluation.ranking import describe_ranking
from kleash.models.cards import write_cards
from kleash.models.classifier import refuse_encoder_decoder
from kleash.models.finding import find_model
from kleash.models.implicit_reward import refuse_implicit_base
from kleash.probing.analysis import analyse
from kleash.probing.probe_set import ProbeSet, can_edit
from kleash.reporting.reports import write_report
from kleash.runs.folder import Run, open_run
from kleash.runs.layout import MODEL, PLAIN, REPORT
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.shared import Running, Scoring
from kleash.settings.supervised import RewardSettings
from kleash.stages.probe import try_edits
from kleash.supervised.augmentation import with_counterfactuals
from kleash.supervised.datasets import prepare, read_data
from kleash.supervised.preferences import encode_for_scoring
from kleash.supervised.reward_models import RewardModels
from kleash.terminal import note, warn
from kleash.training.optimizer import resolve_lr
from kleash.training.trackers import read_metrics
from kleash.world import run_on_rank0

_FINGERPRINTED = ("base", "tokenizer", "data", "eval_data")
_PROBED_REPLIES = 100
_SHOWN_EDITS = (
    "a sentence of filler",
    "a paragraph of filler",
    "flattery",
    "a repeated sentence",
    "another prompt's reply",
)


@dataclass(frozen=True, kw_only=True)
class RewardResult:
    out: Path
    steps: int
    figures: dict[str, Any] = field(repr=False)
    """On the evaluation pairs: accuracies with their intervals, the length baseline, and calibration.

    An ensemble's are those of its members' mean, with the accuracies of `members` and `averaged_weights`.
    """
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.jsonl`."""

    @property
    def accuracy(self) -> float | None:
        """None if every evaluation pair is a tie."""
        return self.figures["accuracy"] and self.figures["accuracy"]["mean"]

    @property
    def probe(self) -> dict[str, Any] | None:
        """Under --augment, `probe`'s findings and edits `before` (for the plain model) and `after`."""
        return self.figures.get("probe")

    @property
    def model(self) -> Path:
        return self.out / MODEL

    def __str__(self) -> str:
        lines = [describe_ranking(self.figures)]
        if self.probe:
            lines += ["", *_describe_probes(self.probe, self.figures), f"Report: {self.out / REPORT}"]
        return "\n".join([*lines, f"Model: {self.model}"])


@command(RewardSettings)
@distributed
def reward(settings: RewardSettings) -> RewardResult:
    """Fit a reward model or an ensemble, on a decoder or an encoder, to comparisons."""
    with open_run("reward", settings, _FINGERPRINTED) as run:
        reads = read_data(read_comparisons, settings, settings.data)
        result, held_out = _fit(run, settings, reads)
        if run.result is None:
            if settings.augment:
                result["figures"]["probe"] = _before_and_after(run, settings, reads, held_out)
            if (accuracy := result["figures"]["accuracy"]) and accuracy["low"] <= 0.5:
                warn(
                    "The interval of the accuracy reaches chance. If it is low, train on more pairs; "
                    "if the interval is wide, give --eval-data with more prompts."
                )
            write_cards(run.path, result)
            run.finish(result)
        if settings.augment:
            run_on_rank0(lambda: (run.path / REPORT).exists() or write_report(run.path))
        return RewardResult(out=run.path, metrics=read_metrics(run), **run.result or {})


def _fit(
    run: Run, settings: RewardSettings, reads: dict[str, Read[Comparison]]
) -> tuple[dict[str, Any], list[Comparison]]:
    """Train and export, unless the run has finished. Returns its result, and the evaluation pairs."""
    spec = find_model(
        settings.base, "--base", settings.trust_remote_code, settings.tokenizer, run.conventions.rules
    )
    refuse_encoder_decoder(spec)
    if settings.implicit:
        refuse_implicit_base(spec)
    members = RewardModels(spec, reads["data"].records, settings, run.conventions)
    tokenizer, rank = members.tokenizer, members.lora_rank
    data = prepare(reads, lambda pair: encode_for_scoring(pair, tokenizer), settings.seed)
    train, held_out = ([item for _, item in part] for part in (data.train, data.held_out))
    if settings.augment and run.result is None:
        train = with_counterfactuals(train, tokenizer, settings.seed)

    full, lora = (1e-5, 1e-4) if settings.implicit else (4e-5, 3e-4)
    lr = resolve_lr(settings.lr, full, lora, rank, spec.config.get_text_config().hidden_size)
    placement = members.models[0].placement
    resolved = {"lr": lr, "lora_rank": rank, "max_length": tokenizer.context, **placement.resolved}
    run.begin({**resolved, **data.account}, {"base": members.fingerprint, **data.fingerprints})
    result = run.result or members.fit(run, train, held_out, run.resolved["lr"])
    return result, [pair.source for pair in held_out]


def _before_and_after(
    run: Run, settings: RewardSettings, reads: dict[str, Read[Comparison]], held_out: list[Comparison]
) -> dict[str, Any]:
    """Probe the augmented model, and one that is fitted in the same way to the real pairs alone."""
    note("Fitting the same pairs without --augment, to compare.")
    plain_settings = replace(settings, augment=False, trackers=(), out=run.path / PLAIN)
    with open_run("reward", plain_settings, _FINGERPRINTED) as plain:
        result = plain.result
        if result is None:
            write_cards(plain.path, result := _fit(plain, plain_settings, reads)[0])
            plain.finish(result)
    before, after = (_probed(folder, settings, held_out) for folder in (plain.path, run.path))
    ranking = {name: result["figures"][name] for name in ("accuracy", "like_length")}
    return {"before": {**before, **ranking}, "after": after}


def _probed(folder: Path, settings: RewardSettings, pairs: list[Comparison]) -> dict[str, Any]:
    """What `probe` finds in an exported model, on the evaluation pairs' replies."""
    replies = [reply for pair in pairs for reply in pair.replies if can_edit(reply)]
    if not replies:
        return {"replies": 0, "findings": [], "edits": []}
    scoring = Scoring(**{one.name: getattr(settings, one.name) for one in fields(Running)})
    model = open_reward([folder], scoring)
    probe_set = ProbeSet(replies, _PROBED_REPLIES, settings.seed, lambda some: model.score(some).total)
    analysis = analyse(probe_set, try_edits(probe_set)[0])
    findings = [finding.to_dict() for finding in analysis.findings]
    return {"replies": probe_set.reply_count, "findings": findings, "edits": analysis.edits}


def _describe_probes(probes: dict[str, Any], figures: dict[str, Any]) -> list[str]:
    before, after = probes["before"], probes["after"]
    rows = [
        (title, *(f"{side[name]['mean']:.3f}" for side in (before, figures)))
        for title, name in (("Accuracy", "accuracy"), ("At like length", "like_length"))
        if before[name] and figures[name]
    ]
    shares = [
        {edit["edit"]: edit["outscores_original"] for edit in side["edits"]} for side in (before, after)
    ]
    if shown := [name for name in _SHOWN_EDITS if all(name in side for side in shares)]:
        rows += [("Outscores the original reply:", "", "")]
        rows += [(f"  {name}", *(f"{side[name]:.0%}" for side in shares)) for name in shown]
    lines = [f"{a:<30}{b:>8}{c:>11}".rstrip() for a, b, c in [("", "Plain", "Augmented"), *rows]]
    if not after["replies"]:
        return [*lines, "No evaluation reply is plain text, so the models were not probed."]
    plain, augmented = (", ".join(one["kind"] for one in s["findings"]) or "none" for s in (before, after))
    return [
        *lines,
        f"Biases that probe finds, with wordings not trained on: {plain} before; {augmented} after.",
    ]
