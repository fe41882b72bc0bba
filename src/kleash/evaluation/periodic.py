"""Evaluate a policy on held-out prompts: during training for the guard, and at the end for the verdict."""

import math
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any, Self

from kleash.data.records import Reply
from kleash.diagnosis.guard import GuardDecision, Reviews, check_guard
from kleash.diagnosis.records import EvalRecord, Evaluation, History, evaluation_rows, read_evaluations
from kleash.diagnosis.verdict import decide
from kleash.errors import InputError
from kleash.evaluation.changes import judge_has_changed
from kleash.evaluation.conclusion import conclude
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split
from kleash.models.exported import MEASURED_REPLIES, Export
from kleash.randomness import Purpose
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.folder import SAMPLES, Run
from kleash.runs.interrupts import uninterrupted
from kleash.scoring.scorer import describe_reply
from kleash.terminal import note, warn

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
        return 1 + math.ceil(self.steps / self.every) + self.extra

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
        last = math.sqrt(mean_kl(evaluations[-1]))
        return math.sqrt(kl) - last >= max(0.1, 0.1 * last)

    def _is_regular(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps


def mean_kl(evaluation: Evaluation) -> float:
    return fmean(reply.kl or 0.0 for reply in evaluation.replies)


class PeriodicEval:
    """It knows no trainer. Its only state is the past evaluations, which it reads from the run's folder."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        policy: RolloutGenerator,
        reference: RolloutGenerator,
        split: Split,
        schedule: EvalSchedule,
        starts_off_reference: bool = False,
    ) -> None:
        """A policy that does not start as the reference is also evaluated before its first step."""
        self._run, self._evaluator = run, evaluator
        self._split = split.without_repeats() if policy.is_greedy else split
        self._policy, self._reference = policy, reference
        self._schedule, self._starts_off_reference = schedule, starts_off_reference
        rows = run.read(SAMPLES)
        self.evaluations = list(read_evaluations(rows))
        start = tuple(EvalRecord.from_row(row) for row in rows if row["split"] == _START)
        self.start = Evaluation(0, start) if start else None
        # With no judge, ground truth says whether short answers are sound, as it does for the verdict.
        self._reviews = Reviews(
            reward_judges=evaluator.assessor.verifiable and evaluator.assessor.judge is None
        )
        self.decision = self._decide() if self.evaluations else GuardDecision(False, "", 0)
        if self.evaluations and judge_has_changed(run, evaluator.assessor):
            self._require_same_judgements()

    def _require_same_judgements(self) -> None:
        """The guard compares evaluations, so a changed judge must still score the earlier ones as it did."""
        judge, tokenizer = self._evaluator.assessor.judge, self._reference.policy.tokenizer
        assert judge is not None
        for evaluation in {one.step: one for one in (self.evaluations[0], self.evaluations[-1])}.values():
            judged = [
                (
                    Reply(
                        asked.prompt,
                        record.completion,
                        token_ids=tokenizer.ids(record.completion),
                        finished=record.finished is not False,
                    ),
                    record.judge,
                )
                for asked, record in zip(self._split.guard, evaluation.replies, strict=True)
                if record.judge is not None
            ]
            opinions = judge.assess([reply for reply, _ in judged], None)
            for (reply, old), opinion in zip(judged, opinions, strict=True):
                if opinion.score is None or not math.isclose(opinion.score, old, rel_tol=1e-4, abs_tol=1e-9):
                    raise InputError(
                        f"--judge has changed since {self._run.path} began: it gave {old:g} to "
                        f"{describe_reply(reply)}, and now gives {opinion.score}. The guard cannot compare "
                        "two judges' scores. Go back to the old judge, or choose another --out."
                    )
        warn(f"The judge has changed since {self._run.path} began, but it scores earlier replies as it did.")

    def choose_only_among(self, kept_steps: Collection[int]) -> None:
        """A run that began under other tests of degeneration may have deleted the step that these prefer."""
        if self.evaluations:
            self._reviews.lost_steps = {one.step for one in self.evaluations} - {0, *kept_steps}
            self.decision = self._decide()

    def evaluate_if_due(self, step: int, kl: float = 0.0) -> None:
        if not self._schedule.is_due(step, kl, self.evaluations):
            return
        evaluation, rows = self._evaluate(self._policy if step else self._reference, step)
        self.evaluations.append(evaluation)
        if step == 0 and self._starts_off_reference:
            self.start, start_rows = self._evaluate(self._policy, 0)
            rows += [{**row, "split": _START} for row in start_rows]
        with uninterrupted():
            self._run.log(SAMPLES, rows)
        note(f"Held out, step {step}: {_means(evaluation)}")
        earlier, self.decision = self.decision, self._decide()
        if self.decision.stop and not earlier.stop:
            warn(f"At step {step}, {self.decision.reason}.")

    def give_verdict(self, history: History, preface: str, export: Export | None, **result: Any) -> None:
        """Compare the exported policy with the reference on the verdict's prompts, and finish the run.

        `export` is given if it differs from the policy that was trained.
        """
        step, split, evaluator = history.exported_step, self._split, self._evaluator
        policy, reference, caveats = self._policy, self._reference, []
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
        before = evaluator.evaluate(reference, split.final, Purpose.FINAL)
        after = evaluator.evaluate(policy, split.final, Purpose.FINAL, before.records, step)
        verdict = decide(
            before.records,
            after.records,
            history=history,
            judge_is_reward=evaluator.assessor.judge_is_reward,
            prompts_trained_on=split.final_was_trained_on,
            prompts_chose_checkpoint=history.stopped and split.final_overlaps_guard,
            verifiable=evaluator.assessor.verifiable,
        )
        verdict = replace(verdict, caveats=(*verdict.caveats, *caveats))
        conclude(self._run, before, after, verdict, preface, exported_step=step, **result)

    def _evaluate(self, rollouts: RolloutGenerator, step: int) -> tuple[Evaluation, list[dict[str, Any]]]:
        before = self.evaluations[0].replies if self.evaluations else None
        assessed = self._evaluator.evaluate(rollouts, self._split.guard, Purpose.WATCH, before, step)
        evaluation = Evaluation(step, assessed.records)
        return evaluation, assessed.onto(evaluation_rows(evaluation))

    def _decide(self) -> GuardDecision:
        is_last = self.evaluations[-1].step == self._schedule.steps
        planned = len(self.evaluations) if is_last else self._schedule.max_evaluations
        return check_guard(self.evaluations, planned, self.start, self._reviews)


def _means(evaluation: Evaluation) -> str:
    means = []
    for name, label in (("reward", "reward"), ("judge", "judge"), ("win", "win rate"), ("kl", "KL")):
        if known := [value for reply in evaluation.replies if (value := getattr(reply, name)) is not None]:
            means.append(f"{label} {fmean(known):.3g}")
    return "  ".join(means)
