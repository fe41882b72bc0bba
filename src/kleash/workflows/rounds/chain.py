"""The chain: SFT, then rounds of collecting, labelling, refitting and training, then the verdict."""

from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kleash.data.reader import Read
from kleash.data.records import Comparison
from kleash.errors import InputError, KleashError
from kleash.runs.files import DamagedFile, read_json, write_json
from kleash.runs.layout import RESULT, SAMPLES, TRAINED_PROMPTS, VERDICT, lost_export
from kleash.settings.base import validated
from kleash.settings.recipe import COMBINING, Recipe, within
from kleash.settings.recipe_keys import PREVIOUS, STAGES, START
from kleash.stages.audit import audit
from kleash.stages.auditing.people import PAIRS
from kleash.stages.collect import collect
from kleash.stages.dpo import dpo
from kleash.stages.ppo import ppo
from kleash.stages.reward import reward
from kleash.stages.sft import sft
from kleash.terminal import note, warn
from kleash.workflows.rounds.fingerprints import Fingerprinted, Fingerprints
from kleash.workflows.rounds.inputs import Inputs
from kleash.workflows.rounds.labels import Collected, WaitingForLabels, read_collected, reuse_answers
from kleash.workflows.rounds.prompts import as_read, keys_of, split_unseen
from kleash.workflows.rounds.stage_cache import StageCache, stage_key

SFT, FINAL_PAIRS, AUDIT = "sft", "final-pairs", "audit"
_TRAINERS: dict[str, Callable[..., Any]] = {"sft": sft, "reward": reward, "ppo": ppo, "dpo": dpo}
_PAIR_PICKING_SETTINGS = ("candidates", "random_share", *COMBINING)


@dataclass
class Round:
    """One round. Its fields are filled in as its stages finish."""

    number: int
    collected: Collected | None = None
    comparisons: list[Comparison] = field(default_factory=list)
    reward: Fingerprinted | None = None
    policy: Fingerprinted | None = None

    def name(self, stage: str) -> str:
        return f"round-{self.number}/{stage}"


@dataclass
class Chain:
    recipe: Recipe
    inputs: Inputs
    out: Path
    stage_cache: StageCache
    before_work: Callable[["Chain", str], None]
    """Called before a stage's folder is touched."""
    rounds: list[Round] = field(default_factory=list)
    start: Fingerprinted | None = None
    final: Collected | None = None
    is_finished: bool = False

    def follow(self) -> None:
        """Raises `WaitingForLabels` where people have yet to label."""
        recipe, inputs = self.recipe, self.inputs
        policy = self.start = (
            self._train("sft", SFT, policy=inputs.model) if "sft" in inputs.tables else inputs.model
        )
        scorer = None
        comparisons = [pair for file in inputs.comparisons for pair in file.read.records]
        for number in range(1, recipe.plan.rounds + 1):
            self.rounds.append(round_ := Round(number))
            name = round_.name("collect")
            if pairs := recipe.pairs(number):
                round_.collected = self._collect(name, number, policy, scorer, pairs)
                comparisons = [*comparisons, *round_.collected.comparisons]
            if all(pair.probability == 0.5 for pair in comparisons):
                raise InputError(
                    f"{self.out / name / PAIRS} has no usable comparison: every pair is a tie, was skipped "
                    "or has an empty reply. Raise [collect] pairs, or label the file under another name."
                )
            round_.comparisons = comparisons
            data = as_read(comparisons, "All comparisons so far", "pairs")
            if "reward" in inputs.tables:
                base = inputs.tables["reward"].get("base", self.start)
                scorer = round_.reward = self._train("reward", round_.name("reward"), base=base, data=data)
            training_inputs: dict[str, Any]
            if recipe.tuner == "ppo":
                training_inputs = {
                    "reward": scorer,
                    "prompts": inputs.prompts.train,
                    "eval_prompts": inputs.prompts.watch,
                }
            else:
                training_inputs = self._for_dpo(data)
            policy = round_.policy = self._tune(round_, policy, training_inputs)
        if recipe.final_pairs:
            self.final = self._collect(FINAL_PAIRS, len(self.rounds) + 1, policy, None, recipe.final_pairs)
        self._audit(policy, scorer if recipe.tuner == "ppo" else None)
        self.is_finished = True

    def trained_prompts(self) -> set[str]:
        """The digests of the prompts that the rounds so far have trained a policy on."""
        folders = [round_.policy.value for round_ in self.rounds if round_.policy]
        return {one for folder in folders for one in read_json(folder / TRAINED_PROMPTS)["digests"]}

    def _for_dpo(self, data: Read[Comparison]) -> dict[str, Any]:
        """Left to itself, a later round would hold out pairs that the policy has already learned."""
        if len(self.rounds) > 1 and "eval_data" not in self.inputs.tables["dpo"]:
            train, held_out = split_unseen(data.records, self.trained_prompts(), self.recipe.plan.seed)
            if held_out:
                return {
                    "data": as_read(train, data.name, data.layout),
                    "eval_data": as_read(held_out, "Those that no round has trained on", data.layout),
                }
        return {"data": data}

    def _tune(self, round_: Round, policy: Fingerprinted, training_inputs: dict[str, Any]) -> Fingerprinted:
        tuner = self.recipe.tuner
        reference = self.inputs.tables[tuner].get("reference", self.start)
        if reference == PREVIOUS or reference.fingerprint == policy.fingerprint:
            reference = None  # The policy as it starts, which then needs no second copy.
        seed = self._seed(tuner, round_.number)
        return self._train(
            tuner, round_.name(tuner), policy=policy, reference=reference, seed=seed, **training_inputs
        )

    def _train(self, stage: str, name: str, **filled: Any) -> Fingerprinted:
        folder = self.out / name
        if (folder / RESULT).exists() and (lost := lost_export(folder)):
            warn(f"In {folder}, {lost}. It will be made again.")
            (folder / RESULT).unlink()  # Its last checkpoint is exported again.
        self._run_stage(stage, name, _TRAINERS[stage], {**self.inputs.tables[stage], **filled})
        return Fingerprints(self.stage_cache.memo).exported(self.out / name)

    def _collect(
        self, name: str, number: int, policy: Fingerprinted, scorer: Fingerprinted | None, pairs: int
    ) -> Collected:
        values = {**self.inputs.tables["collect"], "policy": policy, "prompts": self.inputs.prompts.train}
        values |= {"pairs": pairs, "seed": self._seed("collect", number)}
        if scorer is None:
            values |= dict.fromkeys(_PAIR_PICKING_SETTINGS)
        else:
            if not {"candidates", "random_share"} & values.keys():
                values["random_share"] = 1.0  # Picked pairs have not been shown to teach more.
            picks = values.get("random_share") != 1
            values |= {"reward": scorer, "reference": self.start if picks else None}
        if name == FINAL_PAIRS:
            values["against"] = None
        elif values.get("against") == START:
            values["against"] = None if policy is self.start else self.start

        def work(out: Path, **given: Any) -> None:
            result = collect(out=out / PAIRS, **given)
            if 2 * result.failed > result.pairs:
                raise KleashError(
                    f"The judge failed on {result.failed} of the {result.pairs} pairs of {name}. "
                    "Run the same command again to ask it once more."
                )
            reuse_answers(out, self.stage_cache.replaced(name))
            write_json(out / RESULT, {"pairs": result.pairs})

        if not (self.out / name / PAIRS).is_file():
            (self.out / name / RESULT).unlink(missing_ok=True)
        self._run_stage("collect", name, work, values)
        kept_out = keys_of(self.inputs.prompts.verdict.records)
        collected = read_collected(self.out / name, self.stage_cache.replaced(name), kept_out)
        if collected.carried and name != FINAL_PAIRS:
            warn(f"{len(collected.carried)} pairs that people labelled for an earlier {name} still train.")
        if self.recipe.people_label:
            self._wait_for_people(name, collected)
        return collected

    def _wait_for_people(self, name: str, collected: Collected) -> None:
        if missing := collected.missing(self.recipe.plan.enough_labels):
            raise WaitingForLabels(self.out / name / PAIRS, missing)

    def _audit(self, policy: Fingerprinted, scorer: Fingerprinted | None) -> None:
        filled = {"before": self.start, "after": policy, "prompts": self.inputs.prompts.verdict}
        values = {**self.inputs.tables["audit"], **filled, "reward": scorer}
        try:
            read_json(self.out / AUDIT / RESULT, summary=str)
            (self.out / AUDIT / SAMPLES).stat()
            read_json(self.out / AUDIT / VERDICT, verdict=str, findings=list, figures=dict)
        except (DamagedFile, OSError):
            with suppress(OSError):
                (self.out / AUDIT / RESULT).unlink()  # So that it runs again.
        self._run_stage("audit", AUDIT, audit, values)
        if self.recipe.people_judge:
            with within(AUDIT):
                # The audit has sampled already, so this call only reads the new labels.
                audit(**_arguments(values), out=self.out / AUDIT)
            self._wait_for_people(AUDIT, read_collected(self.out / AUDIT, (), ()))

    def _seed(self, stage: str, number: int) -> int:
        """With one seed, every round would draw the same prompts in the same order."""
        return (self.recipe.settings(stage).seed + number - 1) % 2**63

    def _run_stage(self, stage: str, name: str, work: Callable[..., Any], values: dict[str, Any]) -> None:
        given = {**_arguments(values), "out": self.out / name}
        with within(name):
            now = stage_key(validated(STAGES[stage], **given), values)
            if not self.stage_cache.is_done(name, now):
                self.before_work(self, name)
                self.stage_cache.enter(name, now)
            if self.stage_cache.is_done(name, now):
                note(f"{name} is finished already.")
                return
            note(f"\n== {name} ==")
            work(**given)


def _arguments(values: dict[str, Any]) -> dict[str, Any]:
    """None leaves a setting at its default."""
    given = {key: value for key, value in values.items() if value is not None}
    return {key: value.value if isinstance(value, Fingerprinted) else value for key, value in given.items()}
