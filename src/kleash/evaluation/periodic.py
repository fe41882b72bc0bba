"""When a run is evaluated, and on how many replies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from kleash.diagnosis.guard import GuardDecision, review
from kleash.diagnosis.records import EvalRecord, Evaluation, History, evaluation_rows, read_evaluations
from kleash.diagnosis.verdict import decide
from kleash.evaluation.conclusion import conclude
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split
from kleash.models.language_model import LanguageModel
from kleash.randomness import Purpose
from kleash.runs.folder import SAMPLES, Run
from kleash.runs.interrupts import uninterrupted
from kleash.settings.ppo import PPOSettings
from kleash.terminal import note, warn
from kleash.tokenization.prompts import EncodedPrompt

_SPARE_LOOKS = 8

_REPLIES_TO_AFFORD_SPARES = 1600

_START = "start"


@dataclass(frozen=True)
class EvalSchedule:
    steps: int
    every: int
    spare: int = 0
    """Further looks, for when the policy moves a long way between two regular ones."""

    @classmethod
    def of(cls, settings: PPOSettings) -> "EvalSchedule":
        steps = settings.steps
        if settings.eval_every is not None:
            return cls(steps, settings.eval_every)
        can_afford = steps * settings.batch_size >= _REPLIES_TO_AFFORD_SPARES
        return cls(steps, min(max(steps // 5, 1), max(steps // 10, 10)), _SPARE_LOOKS * can_afford)

    @property
    def max_evaluations(self) -> int:
        return 1 + math.ceil(self.steps / self.every) + self.spare

    def is_due(self, step: int, kl: float, evaluations: Sequence[Evaluation]) -> bool:
        """`kl` is that of the latest rollout."""
        if evaluations and evaluations[-1].step == step:
            return False
        if self._is_regular(step):
            return True
        if sum(not self._is_regular(evaluation.step) for evaluation in evaluations) >= self.spare:
            return False
        # True quality rises and falls with the root of KL, not with steps, so a peak can pass in a few.
        last = math.sqrt(mean_kl(evaluations[-1]))
        return math.sqrt(kl) - last >= max(0.1, 0.1 * last)

    def _is_regular(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps


def mean_kl(evaluation: Evaluation) -> float:
    return fmean(reply.kl or 0.0 for reply in evaluation.replies)


def eval_size(settings: PPOSettings) -> int:
    """An evaluated reply costs about half of a trained one, so this keeps evaluation to a fifth of a run."""
    trained = settings.steps * settings.batch_size
    affordable = int(0.45 * trained) // (EvalSchedule.of(settings).max_evaluations + 4)
    return settings.eval_size or min(max(affordable, min(32, max(trained // 4, 8))), 512)


class PeriodicEval:
    """Its only state is the looks, which it reads back from the run's folder."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        policy: LanguageModel,
        reference: LanguageModel,
        prompts: Sequence[EncodedPrompt],
        schedule: EvalSchedule,
        starts_off_reference: bool = False,
    ) -> None:
        """A policy that `starts_off_reference` from the reference is looked at before it is trained, too."""
        self._run, self._evaluator, self._prompts = run, evaluator, prompts
        self._policy, self._reference = policy, reference
        self._schedule, self._starts_off_reference = schedule, starts_off_reference
        rows = run.read(SAMPLES)
        self.evaluations = list(read_evaluations(rows))
        own = tuple(EvalRecord.from_row(row) for row in rows if row["split"] == _START)
        self.start = Evaluation(0, own) if own else None
        self.review = self._review() if self.evaluations else GuardDecision(False, "", 0)

    def evaluate_if_due(self, step: int, kl: float = 0.0) -> None:
        if not self._schedule.is_due(step, kl, self.evaluations):
            return
        model = self._policy if step else self._reference
        before = self.evaluations[0].replies if step else None
        assessed = self._evaluator.observe(model, self._prompts, Purpose.WATCH, before, step)
        self.evaluations.append(Evaluation(step, assessed.records))
        rows = assessed.onto(evaluation_rows(self.evaluations[-1]))
        if step == 0 and self._starts_off_reference:
            rows += self._look_at_the_start()
        with uninterrupted():
            self._run.log(SAMPLES, rows)
        note(f"Held out, step {step}: {_means(self.evaluations[-1])}")
        earlier, self.review = self.review, self._review()
        if self.review.stop and not earlier.stop:
            warn(f"At step {step}, {self.review.reason}.")

    def _look_at_the_start(self) -> list[dict[str, Any]]:
        assessed = self._evaluator.observe(
            self._policy, self._prompts, Purpose.WATCH, self.evaluations[0].replies
        )
        self.start = Evaluation(0, assessed.records)
        return [{**row, "split": _START} for row in assessed.onto(evaluation_rows(self.start))]

    def _review(self) -> GuardDecision:
        is_last = self.evaluations[-1].step == self._schedule.steps
        return review(
            self.evaluations, len(self.evaluations) if is_last else self._schedule.max_evaluations, self.start
        )


def give_verdict(
    run: Run,
    evaluator: Evaluator,
    policy: LanguageModel,
    reference: LanguageModel,
    split: Split,
    history: History,
    preface: str,
    **result: Any,
) -> None:
    """Compare the exported policy with the reference on the final prompts, and finish the run."""
    step = history.exported_step
    note(f"Comparing step {step} with the reference on {len(split.final)} replies.")
    before = evaluator.observe(reference, split.final, Purpose.FINAL)
    after = evaluator.observe(policy, split.final, Purpose.FINAL, before.records, step)
    verdict = decide(
        before.records,
        after.records,
        history=history,
        judge_is_reward=evaluator.assessor.judge_is_reward,
        prompts_trained_on=split.final_was_trained_on,
        prompts_chose_checkpoint=history.stopped and split.final_was_watched,
    )
    conclude(run, before, after, verdict, preface, exported_step=step, **result)


def _means(evaluation: Evaluation) -> str:
    figures = []
    for name, label in (("reward", "reward"), ("judge", "judge"), ("win", "win rate"), ("kl", "KL")):
        if known := [value for reply in evaluation.replies if (value := getattr(reply, name)) is not None]:
            figures.append(f"{label} {fmean(known):.3g}")
    return "  ".join(figures)
