"""`kleash reward`: fit a Bradley-Terry reward model to comparisons."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kleash.data.reader import read_comparisons
from kleash.devices.launch import distributed
from kleash.evaluation.ranking import describe_ranking
from kleash.models.classifier import refuse_encoder_decoder
from kleash.models.spec import find_model
from kleash.runs.folder import MODEL, open_run
from kleash.settings.base import command
from kleash.settings.supervised import RewardSettings
from kleash.supervised.datasets import prepare, read_data
from kleash.supervised.preferences import encode_for_scoring
from kleash.supervised.reward_models import RewardModels
from kleash.terminal import warn
from kleash.training.optimizer import resolve_lr


@dataclass(frozen=True, kw_only=True)
class RewardResult:
    out: Path
    steps: int
    figures: dict[str, Any] = field(repr=False)
    """On the evaluation pairs: accuracies with their intervals, the length baseline, and calibration.

    An ensemble's are those of its members' mean, with the accuracies of `members` and `averaged_weights`.
    """

    @property
    def accuracy(self) -> float | None:
        """None if every evaluation pair is a tie."""
        return self.figures["accuracy"] and self.figures["accuracy"]["mean"]

    @property
    def model(self) -> Path:
        return self.out / MODEL

    def __str__(self) -> str:
        return f"{describe_ranking(self.figures)}\nModel: {self.model}"


@command(RewardSettings)
@distributed
def reward(settings: RewardSettings) -> RewardResult:
    """Fit a reward model or an ensemble, on a decoder or an encoder, to comparisons."""
    with open_run("reward", settings, ("base", "tokenizer", "data", "eval_data")) as run:
        reads = read_data(read_comparisons, settings, settings.data)
        spec = find_model(
            settings.base, "--base", settings.trust_remote_code, settings.tokenizer, run.conventions.rules
        )
        refuse_encoder_decoder(spec)
        members = RewardModels(spec, reads["data"].records, settings, run.conventions)
        tokenizer, rank = members.tokenizer, members.lora_rank
        data = prepare(reads, lambda pair: encode_for_scoring(pair, tokenizer), settings.seed)

        full, lora = (1e-5, 1e-4) if settings.implicit else (4e-5, 3e-4)
        lr = resolve_lr(settings.lr, full, lora, rank, spec.config.get_text_config().hidden_size)
        placement = members.models[0].placement
        resolved = {"lr": lr, "lora_rank": rank, "max_length": tokenizer.context, **placement.resolved}
        run.begin({**resolved, **data.account}, {"base": members.fingerprint, **data.fingerprints})
        if run.result is None:
            train, held_out = ([item for _, item in part] for part in (data.train, data.held_out))
            result = members.fit(run, train, held_out, run.resolved["lr"])
            if (accuracy := result["figures"]["accuracy"]) and accuracy["low"] <= 0.5:
                warn(
                    "The interval of the accuracy reaches chance. If it is low, train on more pairs; "
                    "if the interval is wide, give --eval-data with more prompts."
                )
            run.finish(result)
        return RewardResult(out=run.path, **run.result or {})
