"""Look at a policy on held-out prompts: as it trains, for the guard, and at the end, for the verdict."""

from collections.abc import Sequence
from statistics import fmean
from typing import Any

from kleash.diagnosis.guard import Review, review
from kleash.diagnosis.history import History, Look
from kleash.diagnosis.observation import Observation
from kleash.diagnosis.samples import look_rows, read_looks
from kleash.diagnosis.verdict import decide
from kleash.evaluation.conclusion import conclude
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split
from kleash.evaluation.schedule import Schedule
from kleash.models.language_model import LanguageModel
from kleash.runs.folder import SAMPLES, Run
from kleash.runs.interrupts import uninterrupted
from kleash.sampling.prompts import EncodedPrompt
from kleash.terminal import note, warn
from kleash.training.randomness import Purpose

_START = "start"


class Watch:
    """Its only state is the looks, which it reads back from the run's folder."""

    def __init__(
        self,
        run: Run,
        evaluator: Evaluator,
        policy: LanguageModel,
        reference: LanguageModel,
        prompts: Sequence[EncodedPrompt],
        schedule: Schedule,
        starts_apart: bool = False,
    ) -> None:
        """A policy that `starts_apart` from the reference is looked at before it is trained, too."""
        self._run, self._evaluator, self._prompts = run, evaluator, prompts
        self._policy, self._reference = policy, reference
        self._schedule, self._starts_apart = schedule, starts_apart
        rows = run.read(SAMPLES)
        self.looks = list(read_looks(rows))
        own = tuple(Observation.from_row(row) for row in rows if row["split"] == _START)
        self.start = Look(0, own) if own else None
        self.review = self._review() if self.looks else Review(False, "", 0)

    def look_if_due(self, step: int, kl: float = 0.0) -> None:
        if not self._schedule.is_due(step, kl, self.looks):
            return
        model = self._policy if step else self._reference
        before = self.looks[0].replies if step else None
        assessed = self._evaluator.observe(model, self._prompts, Purpose.WATCH, before, step)
        self.looks.append(Look(step, assessed.observations))
        rows = assessed.onto(look_rows(self.looks[-1]))
        if step == 0 and self._starts_apart:
            rows += self._look_at_the_start()
        with uninterrupted():
            self._run.log(SAMPLES, rows)
        note(f"Held out, step {step}: {_means(self.looks[-1])}")
        earlier, self.review = self.review, self._review()
        if self.review.stop and not earlier.stop:
            warn(f"At step {step}, {self.review.reason}.")

    def _look_at_the_start(self) -> list[dict[str, Any]]:
        assessed = self._evaluator.observe(self._policy, self._prompts, Purpose.WATCH, self.looks[0].replies)
        self.start = Look(0, assessed.observations)
        return [{**row, "split": _START} for row in assessed.onto(look_rows(self.start))]

    def _review(self) -> Review:
        is_last = self.looks[-1].step == self._schedule.steps
        return review(self.looks, len(self.looks) if is_last else self._schedule.most_looks, self.start)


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
    after = evaluator.observe(policy, split.final, Purpose.FINAL, before.observations, step)
    verdict = decide(
        before.observations,
        after.observations,
        history=history,
        judge_is_reward=evaluator.assessor.judge_is_reward,
        prompts_trained_on=split.final_was_trained_on,
        prompts_chose_checkpoint=history.stopped and split.final_was_watched,
    )
    conclude(run, before, after, verdict, preface, exported_step=step, **result)


def _means(look: Look) -> str:
    figures = []
    for name, label in (("reward", "reward"), ("judge", "judge"), ("win", "win rate"), ("kl", "KL")):
        if known := [value for reply in look.replies if (value := getattr(reply, name)) is not None]:
            figures.append(f"{label} {fmean(known):.3g}")
    return "  ".join(figures)
