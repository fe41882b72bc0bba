"""What `reward` fits: one model, or an ensemble's, trained side by side and stored beside their average."""

from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from kleash.devices.placement import Placement
from kleash.diagnosis.statistics import Values
from kleash.evaluation.ranking import measure_ranking
from kleash.models.classifier import Classifier, export_classifier, new_reward_model
from kleash.models.export import merged_copy, saving
from kleash.models.members import averaged
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel, apply_fsdp, trainable_copy
from kleash.models.weights import fingerprint
from kleash.randomness import Purpose, generator, shuffled
from kleash.runs.files import write_json
from kleash.runs.folder import Run
from kleash.scoring.ensemble import Scale
from kleash.scoring.members import MANIFEST, MEMBERS, START
from kleash.settings.reward import RewardSettings
from kleash.supervised.loop import SupervisedLoop
from kleash.supervised.preferences import BradleyTerryLoss, ScoredPair
from kleash.tokenization.sequences import Tokens
from kleash.world import rank0_only

_PAIRS_FOR_A_SCALE = 256


def _pair_scores(model: Classifier, pairs: Sequence[ScoredPair]) -> Values:
    """Chosen and rejected in turn."""
    sequences = [tokens for pair in pairs for tokens in (pair.chosen, pair.rejected)]
    return model.all_logits(sequences)[:, 0].double().numpy()


def _ranking(pairs: Sequence[ScoredPair], scores: Values) -> dict[str, Any]:
    return measure_ranking([pair.source for pair in pairs], scores[::2], scores[1::2])


@dataclass(frozen=True)
class _SideBySide:
    """An item is one pair for each member. No weight is trained by two, so each learns as it would alone."""

    members: Sequence[BradleyTerryLoss]

    @property
    def placement(self) -> Placement:
        return self.members[0].placement

    @property
    def networks(self) -> Sequence[nn.Module]:
        return [member.model.network for member in self.members]

    def sequences(self, item: Sequence[ScoredPair]) -> Sequence[Tokens]:
        return [tokens for pair in item for tokens in (pair.chosen, pair.rejected)]

    def terms(self, item: Sequence[ScoredPair]) -> int:
        return 1

    def sums(self, items: Sequence[Sequence[ScoredPair]]) -> Mapping[str, Tensor]:
        each = [member.sums([item[i] for item in items]) for i, member in enumerate(self.members)]
        means = {name: torch.stack([sums[name] for sums in each]).mean() for name in each[0]}
        own = {f"{name}/{i}": sums[name] for i, sums in enumerate(each, 1) for name in ("loss", "accuracy")}
        return {**means, **own}


class RewardModels:
    """One reward model, or an ensemble.

    Members share their start, the new head included: the average of heads drawn apart means nothing.
    They differ in their resample of the pairs, in its order, and in their adapters' first values.
    """

    def __init__(self, source: ModelSpec, rank: int, placement: Placement, settings: RewardSettings) -> None:
        start, head, self.fingerprint = new_reward_model(source, placement.unsharded, settings.seed)
        self._source, self._settings = source, settings
        drawn = generator(settings.seed, Purpose.RESAMPLING).integers(2**63, size=settings.members).tolist()
        seeds = drawn if settings.members > 1 else [settings.seed]
        copies = [trainable_copy(start.network, rank, seed, head) for seed in seeds]
        # Adapters are stored with their start, whose weights they share. Otherwise it can be let go.
        kept = [TrainableModel(start.network, None)] if rank and settings.members > 1 else []
        settled = apply_fsdp([*copies, *kept], [], placement)
        self._tuned, self._start = settled[: len(copies)], settled[len(copies) :]
        self.models = [start.with_network(tuned.network).placed(placement) for tuned in self._tuned]

    def fit(
        self, run: Run, train: Sequence[ScoredPair], held_out: Sequence[ScoredPair], lr: float
    ) -> dict[str, Any]:
        """Train and export. Returns the number of steps, and the figures on the held-out pairs."""
        if len(self.models) > 1:
            loop = self._side_by_side(run, train, lr)
            loop.train()
            return {"steps": loop.steps, "figures": self._export_ensemble(run.path, train, held_out)}
        # Alone, a model has no use for a resample, and learns from every pair.
        (tuned,), (model,), settings = self._tuned, self.models, self._settings
        loop = SupervisedLoop(run, BradleyTerryLoss(model, settings.centring), train, tuned, lr, settings)
        loop.train()
        export_classifier(run.path, self._source, tuned, model)
        return {"steps": loop.steps, "figures": _ranking(held_out, _pair_scores(model, held_out))}

    def _side_by_side(self, run: Run, pairs: Sequence[ScoredPair], lr: float) -> SupervisedLoop[Any]:
        settings, count = self._settings, len(self._tuned)
        draws = generator(settings.seed, Purpose.RESAMPLING, 1).integers(len(pairs), size=(len(pairs), count))
        items = [[pairs[index] for index in row] for row in draws]
        objective = _SideBySide([BradleyTerryLoss(model, settings.centring) for model in self.models])
        together = TrainableModel(nn.ModuleList(tuned.network for tuned in self._tuned), None)
        # The gradient of the members' mean loss is this much shorter than one member's own.
        clipped = replace(settings, max_grad_norm=settings.max_grad_norm / count**0.5)
        return SupervisedLoop(run, objective, items, together, lr, clipped)

    def _export_ensemble(
        self, out: Path, train: Sequence[ScoredPair], held_out: Sequence[ScoredPair]
    ) -> dict[str, Any]:
        anchors = shuffled(train, self._settings.seed, Purpose.CALIBRATION)[:_PAIRS_FOR_A_SCALE]
        scale = Scale.shared(np.stack([_pair_scores(model, anchors) for model in self.models]))
        whole = [[tuned.gather_full() for tuned in group] for group in (self._tuned, self._start)]
        averaged_weights = self._write(out, scale, held_out, *whole)
        scores = scale.apply(np.stack([_pair_scores(model, held_out) for model in self.models]))
        return {
            **_ranking(held_out, scores.mean(0)),
            "members": [_ranking(held_out, own)["accuracy"] for own in scores],
            "averaged_weights": averaged_weights,
        }

    @rank0_only
    def _write(
        self,
        out: Path,
        scale: Scale,
        held_out: Sequence[ScoredPair],
        members: Sequence[TrainableModel],
        start: Sequence[TrainableModel],
    ) -> Any:
        """Returns the accuracy of the averaged weights."""
        like = self.models[0].with_network((start or members)[0].network)
        average = averaged(like.placed(like.placement.unsharded), map(merged_copy, members))
        with saving(out / MEMBERS) as folder:
            self._save_members(folder, (out / MEMBERS / START).resolve(), members, start)
            write_json(folder / MANIFEST, {**asdict(scale), "fingerprint": fingerprint(average.network)})
        export_classifier(out, self._source, TrainableModel(average.network, None), average)
        return _ranking(held_out, _pair_scores(average, held_out))["accuracy"]

    def _save_members(
        self, folder: Path, base: Path, members: Sequence[TrainableModel], start: Sequence[TrainableModel]
    ) -> None:
        """Adapters get their own copy of the start, since the base may be an object, or move."""
        whole = {START: start[0]} if start else {str(i): tuned for i, tuned in enumerate(members, 1)}
        for name, tuned in whole.items():
            merged_copy(tuned).save_pretrained(folder / name)
            self.models[0].encoder.exported_tokenizer().save_pretrained(folder / name)
        for number, tuned in enumerate(members, 1):
            if tuned.adapted is not None:
                tuned.adapted.active_peft_config.base_model_name_or_path = str(base)
                tuned.adapted.save_pretrained(folder / str(number), save_embedding_layers=False)
