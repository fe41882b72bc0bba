"""What `reward` fits: one model, or an ensemble's, trained side by side and stored beside their average."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from kleash.data.records import Comparison
from kleash.devices.placement import HOST, Placement
from kleash.diagnosis.statistics import Values
from kleash.evaluation.ranking import measure_ranking
from kleash.models.classifier import Classifier, export_classifier, new_reward_model
from kleash.models.export import merged_copy, saving
from kleash.models.exported import Export
from kleash.models.implicit_reward import ImplicitReward, export_implicit_reward, new_implicit_reward
from kleash.models.loader import load_models
from kleash.models.members import averaged
from kleash.models.memory import Workload
from kleash.models.shards import save_model
from kleash.models.spec import ModelSpec
from kleash.models.start import keep_start
from kleash.models.starting_adapter import note_merge
from kleash.models.trainable import TrainableModel, with_whole_models
from kleash.models.weights import fingerprint
from kleash.randomness import Purpose, generator, shuffled
from kleash.runs.files import write_json
from kleash.runs.folder import Conventions, Run
from kleash.scoring.ensemble import Scale
from kleash.scoring.members import MANIFEST, MEMBERS, START
from kleash.settings.supervised import RewardSettings
from kleash.supervised.datasets import length_limit
from kleash.supervised.loop import SupervisedLoop
from kleash.supervised.preferences import BradleyTerryLoss, RewardPair
from kleash.terminal import note
from kleash.tokenization.sequences import Tokens

_PAIRS_FOR_A_SCALE = 256


def _pair_scores(model: Classifier, pairs: Sequence[RewardPair]) -> Values:
    """Chosen and rejected in turn. A reply that is in many pairs is scored once."""
    places: dict[Tokens, int] = {}
    order = [places.setdefault(one, len(places)) for pair in pairs for one in (pair.chosen, pair.rejected)]
    return model.all_logits(list(places))[order, 0].double().numpy()


def _ranking(pairs: Sequence[RewardPair], scores: Values) -> dict[str, Any]:
    return measure_ranking([pair.source for pair in pairs], scores[::2], scores[1::2])


class _EnsembleLosses(NamedTuple):
    """The members' means, and then each member's own."""

    loss: Tensor
    accuracy: Tensor
    margin: Tensor
    member_loss: Tensor
    member_accuracy: Tensor


@dataclass(frozen=True)
class _EnsembleLoss:
    """An item is one pair for each member. They share no trained parameter, so each learns independently."""

    models: Sequence[Classifier]
    centring: float

    def sequences(self, item: Sequence[RewardPair]) -> Sequence[Tokens]:
        return [tokens for pair in item for tokens in pair.sequences]

    def loss_denominator(self, item: Sequence[RewardPair]) -> int:
        return 1

    def losses(self, items: Sequence[Sequence[RewardPair]]) -> _EnsembleLosses:
        each = [
            BradleyTerryLoss(model, self.centring).losses([item[index] for item in items])
            for index, model in enumerate(self.models)
        ]
        loss, accuracy, margin = map(torch.stack, zip(*each, strict=True))
        return _EnsembleLosses(loss.mean(), accuracy.mean(), margin.mean(), loss, accuracy)


class RewardModels:
    """One reward model, or an ensemble.

    Members share their start, the new head included: averaging independently drawn heads would mean nothing.
    They differ in their bootstrap sample of the pairs, in its order, and in their adapters' initialization.
    """

    def __init__(
        self, spec: ModelSpec, pairs: Sequence[Comparison], settings: RewardSettings, conventions: Conventions
    ) -> None:
        self._spec, self._settings = spec, settings
        drawn = generator(settings.seed, Purpose.RESAMPLING).integers(2**63, size=settings.members).tolist()

        def read(placement: Placement) -> list[Classifier]:
            if settings.implicit:
                return [new_implicit_reward(spec, placement)]
            return [new_reward_model(spec, placement, settings.seed)]

        note_merge(spec)
        loaded = load_models(
            spec,
            read,
            Placement.choose(settings, settings.quantize),
            Workload(has_logits=settings.implicit),
            drawn if settings.members > 1 else [settings.seed],
            settings,
            train_on=pairs,
        )
        (start,), (self.fingerprint,) = loaded.frozen, loaded.fingerprints
        self.lora_rank, self._trainable = loaded.lora_rank, loaded.trainable
        self.tokenizer = start.tokenizer.for_training(
            pairs, length_limit(settings, start.tokenizer.context), settings.reward_format, conventions
        )
        self.models = [
            replace(start, network=one.network, tokenizer=self.tokenizer) for one in self._trainable
        ]
        # An implicit reward and an ensemble's adapters are stored with their start. Otherwise it is freed.
        self._start = [loaded.start] if settings.implicit or (self.lora_rank and settings.members > 1) else []

    def fit(
        self, run: Run, train: Sequence[RewardPair], held_out: Sequence[RewardPair], lr: float
    ) -> dict[str, Any]:
        """Train and export. Returns the number of steps, and the figures on the held-out pairs."""
        keep_start(run, self._spec, self.fingerprint, self._trainable[0], self.tokenizer.for_export())
        if len(self.models) > 1:
            loop = self._ensemble_loop(run, train, lr)
            loop.train()
            return {"steps": loop.steps, "figures": self._export_ensemble(run.path, train, held_out)}
        # A single model learns from every pair, and not from a bootstrap sample.
        (trainable,), (model,), settings = self._trainable, self.models, self._settings
        if isinstance(model, ImplicitReward):
            model = model.ready_to_train_on([tokens for pair in train for tokens in pair.sequences])
        loop = SupervisedLoop(run, BradleyTerryLoss(model, settings.centring), train, trainable, lr, settings)
        loop.train()
        return {"steps": loop.steps, "figures": _ranking(held_out, self._export(run.path, held_out))}

    def _export(self, out: Path, held_out: Sequence[RewardPair]) -> Values:
        """Write a single model, and return the export's scores."""
        (trainable,), (model,), dtype = self._trainable, self.models, self._settings.export_dtype
        if isinstance(model, ImplicitReward):
            export_implicit_reward(out, self._spec, trainable, self._start[0], model)
        else:
            export_classifier(out, self._spec, trainable, model, dtype)
        trained, workload = _pair_scores(model, held_out), Workload(has_logits=False)
        export = Export.open_if_different(out, dtype, trainable, model.placement, self._spec, workload)
        if export is None:
            return trained
        scores = _pair_scores(model.with_network(export.network).placed(export.placement), held_out)
        error, spread = float(np.sqrt(np.mean((scores - trained) ** 2))), float(trained.std())
        sentence = (
            f"Its scores differ from the trained model's by {error:.2g} (root mean square), and those have "
            f"a standard deviation of {spread:.2g}."
        )
        note(export.record({"replies": len(scores), "score_error": error, "score_std": spread}, sentence))
        return scores

    def _ensemble_loop(self, run: Run, pairs: Sequence[RewardPair], lr: float) -> SupervisedLoop[Any]:
        settings, count = self._settings, len(self._trainable)
        draws = generator(settings.seed, Purpose.RESAMPLING, 1).integers(len(pairs), size=(len(pairs), count))
        items = [[pairs[index] for index in row] for row in draws]
        objective = _EnsembleLoss(self.models, settings.centring)
        together = TrainableModel(nn.ModuleList(trainable.network for trainable in self._trainable), None)
        # The gradient of the members' mean loss is this much shorter than one member's own.
        clipped = replace(settings, max_grad_norm=settings.max_grad_norm / count**0.5)
        return SupervisedLoop(run, objective, items, together, lr, clipped)

    def _export_ensemble(
        self, out: Path, train: Sequence[RewardPair], held_out: Sequence[RewardPair]
    ) -> dict[str, Any]:
        anchors = shuffled(train, self._settings.seed, Purpose.CALIBRATION)[:_PAIRS_FOR_A_SCALE]
        scale = Scale.shared(np.stack([_pair_scores(model, anchors) for model in self.models]))
        count = len(self._trainable)
        averaged_weights = with_whole_models(
            [*self._trainable, *self._start],
            lambda *whole: self._write(out, scale, held_out, whole[:count], whole[count:]),
        )
        scores = scale.apply(np.stack([_pair_scores(model, held_out) for model in self.models]))
        return {
            **_ranking(held_out, scores.mean(0)),
            "members": [_ranking(held_out, own)["accuracy"] for own in scores],
            "averaged_weights": averaged_weights,
        }

    def _write(
        self,
        out: Path,
        scale: Scale,
        held_out: Sequence[RewardPair],
        members: Sequence[TrainableModel],
        start: Sequence[TrainableModel],
    ) -> Any:
        """Returns the accuracy of the averaged weights."""
        like = self.models[0].with_network((start or members)[0].network)
        # Models that had to be sharded leave no room on the device for a whole one.
        device = HOST if like.placement.sharded else like.placement.device
        placement = replace(like.placement, device=device, sharded=False)
        average = averaged(like.placed(placement), map(merged_copy, members))
        with saving(out / MEMBERS) as folder:
            self._save_members(folder, (out / MEMBERS / START).resolve(), members, start)
            write_json(folder / MANIFEST, {**asdict(scale), "fingerprint": fingerprint(average.network)})
        export_classifier(out, self._spec, TrainableModel(average.network, None), average)
        return _ranking(held_out, _pair_scores(average, held_out))["accuracy"]

    def _save_members(
        self, folder: Path, base: Path, members: Sequence[TrainableModel], start: Sequence[TrainableModel]
    ) -> None:
        """Adapters get their own copy of the start, since the base may be an object, or move."""
        whole = {START: start[0]} if start else {str(i): trainable for i, trainable in enumerate(members, 1)}
        for name, trainable in whole.items():
            save_model(merged_copy(trainable), folder / name)
            self.tokenizer.for_export().save_pretrained(folder / name)
        for number, trainable in enumerate(members, 1):
            if trainable.adapted is not None:
                trainable.adapted.active_peft_config.base_model_name_or_path = str(base)
                trainable.adapted.save_pretrained(folder / str(number), save_embedding_layers=False)
