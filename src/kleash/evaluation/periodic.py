"""Evaluate a policy on held-out prompts: during training for the guard, and at the end for the verdict."""

import math
from bisect import insort
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Self

from kleash.diagnosis.guard import GuardDecision, Reviews, check_guard
from kleash.diagnosis.records import (
    EvalRecord,
    Evaluation,
    History,
    evaluation_rows,
    read_evaluations,
    read_final,
)
from kleash.diagnosis.verdict import Verdict, decide
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.evaluation.changes import judge_has_changed, require_same_judgements
from kleash.evaluation.conclusion import conclude, publish
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split
from kleash.models.exported import MEASURED_REPLIES, Export
from kleash.randomness import Purpose
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.files import read_json
from kleash.runs.folder import Run
from kleash.runs.interrupts import uninterrupted
from kleash.runs.layout import SAMPLES, VERDICT
from kleash.terminal import note, warn
from kleash.world import run_on_rank0

_EXTRA_EVALUATIONS = 8
_REPLIES_TO_AFFORD_EXTRAS = 1600
_FEWEST_REPLIES_BETWEEN_EVALUATIONS = 100
_START = "start"

_OF_THE_EXPORT = "The verdict is of the export itself, against the unquantized reference."
_OF_THE_TRAINED_POLICY = (
    "There was no room to sample from the export, so the verdict is of the policy as it was trained. "
    "`kleash audit` can judge the export on a larger device."
)


@dataclass(frozen=True)
class EvalSchedule:
    steps: int
    every: int
    extra: int = 0
    """How many more evaluations may be added when KL grows fast between two regular ones."""
    after: int = 0
    """In an extension of a run, the step that it starts from. Earlier steps have their own schedule."""

    @classmethod
    def for_run(cls, steps: int, batch_size: int, every: int | None) -> Self:
        if every is not None:
            return cls(steps, every)
        trained = steps * batch_size
        every = cls.usual_interval(steps)
        if (affordable := trained // _FEWEST_REPLIES_BETWEEN_EVALUATIONS) < 5:
            # A short run keeps one evaluation midway, so that the guard has a checkpoint to go back to.
            every = max(every, math.ceil(steps / max(affordable, 2)))
        return cls(steps, every, _EXTRA_EVALUATIONS * (trained >= _REPLIES_TO_AFFORD_EXTRAS))

    @staticmethod
    def usual_interval(steps: int) -> int:
        """For 5 to 10 evaluations. It is also the interval of a stored run whose record names none."""
        return min(max(steps // 5, 1), max(steps // 10, 10))

    @property
    def max_evaluations(self) -> int:
        return 1 + math.ceil(self.steps / self.every) - self.after // self.every + self.extra

    def default_size(self, batch_size: int) -> int:
        """An evaluated reply costs about half of a trained one. This keeps evaluation to a fifth of a run."""
        trained = self.steps * batch_size
        affordable = int(0.45 * trained) // (self.max_evaluations + 4)
        return min(max(affordable, min(32, max(trained // 4, 8))), 512)

    def is_due(self, step: int, kl: float, evaluations: Sequence[Evaluation]) -> bool:
        """`kl` is that of the latest rollout."""
        if evaluations and evaluations[-1].step == step:
            return False
        if self._is_regular(step):
            return True
        if sum(not self._is_regular(evaluation.step) for evaluation in evaluations) >= self.extra:
            return False
        # True quality follows the square root of KL, not the step, so its peak can pass within a few steps.
        last = math.sqrt(evaluations[-1].mean_kl)
        return math.sqrt(kl) - last >= max(0.1, 0.1 * last)

    def _is_regular(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps or step <= self.after


def forecast_kl(step: int, evaluations: Sequence[Evaluation]) -> float:
    """For a trainer that measures no KL: its square root goes on rising as between the last two evaluations.

    Until there are two it is unknown, and counts as infinite from the second step on.
    """
    if len(evaluations) < 2:
        return math.inf if step > 1 else 0.0
    earlier, last = evaluations[-2:]
    then, now = (math.sqrt(max(one.mean_kl, 0.0)) for one in (earlier, last))
    return max(now + (now - then) * (step - last.step) / (last.step - earlier.step), 0.0) ** 2


class PeriodicEval:
    """It knows no trainer. Its only state is the past evaluations, which it reads from the run's folder."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        policy: RolloutGenerator,
        reference: RolloutGenerator,
        split: Split,
        schedules: Sequence[EvalSchedule],
        starts_off_reference: bool = False,
    ) -> None:
        """A policy that does not start as the reference is also evaluated before its first step.

        There is one schedule, and one more for each time that the run was extended.
        """
        self._run, self._evaluator = run, evaluator
        self._split = split.without_repeats() if policy.is_greedy else split
        self.policy, self._reference = policy, reference
        self._schedules, self._starts_off_reference = schedules, starts_off_reference
        self._judge_added_after = run.resolved.get("judge_added_after", -1)
        rows = run.read(SAMPLES)
        self.evaluations, self.start = list(read_evaluations(rows)), read_start(rows)
        # With no judge, ground truth says whether short answers are sound, as it does for the verdict.
        self._reviews = Reviews(
            reward_judges=evaluator.assessor.verifiable and evaluator.assessor.judge is None
        )
        self.decision = self._decide() if self.evaluations else GuardDecision(False, "", 0)
        if self.evaluations and judge_has_changed(run, evaluator.assessor):
            require_same_judgements(run, evaluator.assessor, self._split.guard, reference.policy.tokenizer)
            warn(f"The judge has changed since {run.path} began, but it scores earlier replies as it did.")

    def choose_only_among(self, kept_steps: Collection[int]) -> None:
        """A run that began with no judge, or under an earlier guard, may have deleted the best step."""
        if self.evaluations:
            self._reviews.lost_steps = {one.step for one in self.evaluations} - {0, *kept_steps}
            self.decision = self._decide()

    def evaluate_if_due(self, step: int, kl: float = 0.0) -> None:
        if self.is_due(step, kl):
            self.evaluate(step)

    def is_due(self, step: int, kl: float = 0.0) -> bool:
        return self._schedule_at(step).is_due(step, kl, self.evaluations)

    def evaluate(self, step: int) -> None:
        evaluation, rows = self._evaluate(self.policy if step else self._reference, step)
        insort(self.evaluations, evaluation, key=lambda one: one.step)
        if step == 0 and self._starts_off_reference:
            self.start, start_rows = self._evaluate(self.policy, 0)
            rows += [{**row, "split": _START} for row in start_rows]
        with uninterrupted():
            self._run.log(SAMPLES, rows)
        note(f"Held out, step {step}: {_means(evaluation)}")
        earlier, self.decision = self.decision, self._decide()
        if self.decision.stop and not earlier.stop:
            warn(f"At step {step}, {self.decision.reason}.")

    def give_verdict(
        self,
        history: History,
        preface: str,
        export: Export | None,
        before: Assessed | None = None,
        **result: Any,
    ) -> None:
        """Compare the exported policy with the reference on the verdict's prompts, and finish the run.

        `export` is given if it differs from the policy that was trained, and `before` if the reference has
        answered those prompts already.
        """
        step, split, evaluator = history.exported_step, self._split, self._evaluator
        policy, reference, caveats = self.policy, self._reference, []
        if export is not None:
            rollout = policy.sample(
                split.final[:MEASURED_REPLIES], (evaluator.seed, Purpose.FINAL), policy_step=step
            )
            distance = export.record_kl(policy.policy, [one.example for one in rollout.trajectories])
            if export.placement.streamed:
                caveats = [f"{distance} {_OF_THE_TRAINED_POLICY}"]
            else:
                caveats = [f"{distance} {_OF_THE_EXPORT}"]
                policy = policy.for_model(export.in_place_of(policy.policy))
                reference = reference.for_model(export.unquantized(reference.policy))
                evaluator = replace(evaluator, reference=reference.policy)
        note(f"Comparing step {step} with the reference on {len(split.final)} replies.")
        before = before or evaluator.evaluate(reference, split.final, Purpose.FINAL)
        after = evaluator.evaluate(policy, split.final, Purpose.FINAL, before.records, step)
        verdict = _verdict(
            self._run, before.records, after.records, history, evaluator.assessor, split, caveats
        )
        conclude(self._run, before, after, verdict, preface, exported_step=step, **result)

    def _evaluate(self, rollouts: RolloutGenerator, step: int) -> tuple[Evaluation, list[dict[str, Any]]]:
        before = self.evaluations[0].replies if self.evaluations else None
        assessed = self._evaluator.evaluate(rollouts, self._split.guard, Purpose.WATCH, before, step)
        evaluation = Evaluation(step, assessed.records)
        return evaluation, assessed.onto(evaluation_rows(evaluation))

    def _schedule_at(self, step: int) -> EvalSchedule:
        return next((one for one in self._schedules if step <= one.steps), self._schedules[-1])

    def _decide(self) -> GuardDecision:
        step = self.evaluations[-1].step
        schedule = self._schedule_at(step)
        earlier = sum(0 < one.step <= schedule.after for one in self.evaluations)
        planned = len(self.evaluations) if step >= schedule.steps else earlier + schedule.max_evaluations
        decision = check_guard(self.evaluations, planned, self.start, self._reviews)
        if step > self._judge_added_after:
            return decision
        # A judge that was added later cannot change whether the run stopped here, or where it went back to.
        start = self.start and _unjudged(self.start)
        reviews = Reviews(reward_judges=self._evaluator.assessor.verifiable)
        then = check_guard(list(map(_unjudged, self.evaluations)), planned, start, reviews)
        return then if then.stop else replace(decision, stop=False, reason="")


def read_start(rows: Iterable[Mapping[str, Any]]) -> Evaluation | None:
    start = tuple(EvalRecord.from_row(row) for row in rows if row["split"] == _START)
    return Evaluation(0, start) if start else None


def _unjudged(evaluation: Evaluation) -> Evaluation:
    replies = (replace(one, judge=None, win=None, judge_failed=False) for one in evaluation.replies)
    return Evaluation(evaluation.step, tuple(replies))


def _verdict(
    run: Run,
    before: Sequence[EvalRecord],
    after: Sequence[EvalRecord],
    history: History,
    assessor: Assessor,
    split: Split,
    caveats: Sequence[str],
) -> Verdict:
    verdict = decide(
        before,
        after,
        history=history,
        judge_is_reward=assessor.judge_is_reward,
        prompts_trained_on=split.final_was_trained_on,
        prompts_chose_checkpoint=split.final_chose_an_ancestor
        or (history.stopped and split.final_overlaps_guard),
        lineage_is_incomplete=not split.ancestors.is_complete,
        verifiable=assessor.verifiable,
    )
    if (step := run.resolved.get("judge_added_after")) is not None:
        caveats = [
            f"The judge was added after step {step}. Until then, the guard worked without it.",
            *caveats,
        ]
    return replace(verdict, caveats=(*verdict.caveats, *split.caveats, *caveats))


def revise_verdict(run: Run, history: History, assessor: Assessor, split: Split, preface: str) -> None:
    """Give a finished run its verdict again, from the replies that it has stored."""
    earlier = run_on_rank0(lambda: read_json(run.path / VERDICT, caveats=list)["caveats"])
    of_export = [one for one in earlier if one.endswith((_OF_THE_EXPORT, _OF_THE_TRAINED_POLICY))]
    verdict = _verdict(run, *read_final(run.read(SAMPLES)), history, assessor, split, of_export)
    result = {name: value for name, value in (run.result or {}).items() if name != "summary"}
    publish(run, verdict, preface, **result)


def _means(evaluation: Evaluation) -> str:
    labels = {"reward": "reward", "judge": "judge", "win": "win rate", "kl": "KL"}
    return "  ".join(f"{labels[name]} {mean:.3g}" for name, mean in evaluation.means(*labels).items())
