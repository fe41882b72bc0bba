"""A chat model as a reward: it says which of a rubric's criteria a reply meets."""

from collections.abc import Sequence
from pathlib import Path

from kleash.data.records import Prompt, Reply
from kleash.runs.folder import digest
from kleash.scoring.answer_parsing import read_grade
from kleash.scoring.chat_answers import ChatAnswers, QuestionKind
from kleash.scoring.chat_client import ChatClient
from kleash.scoring.criteria import Criterion
from kleash.scoring.judge_questions import grading_question
from kleash.scoring.rubrics import Rubric, rubric_score
from kleash.scoring.scorer import ScoringContext, ScoringError
from kleash.terminal import warn
from kleash.world import rank0_only

CRITERIA_MET = "criteria_met"

# Grading stops when over this share of the latest replies, and at least this many, have no grade.
_MOST_FAILED_SHARE, _FEWEST_FAILURES_TO_STOP, _LATEST = 0.25, 8, 64

_EASY_QUESTION = grading_question(Reply(Prompt("What is 2 + 2?"), "4"), "The reply is correct.")
_GRADING = QuestionKind(read_grade, "yes or no", _EASY_QUESTION, "met")

Grades = dict[Criterion, float | None]
"""For one reply: 1 for each criterion that it meets, 0 if it does not, and None if the grader failed."""


class RubricGrader:
    """One request for each criterion, so that no answer depends on the other criteria or on their order."""

    may_change_on_resume = True  # Its rubric may not: see `check_scorers`.
    uses_format = False

    def __init__(self, spec: str, rubric: Rubric, timeout: float, cache: Path | None) -> None:
        client = ChatClient(spec, timeout, "--reward")
        self.name, self.identity, self.rubric = client.name, client.model_identity, rubric
        self.version = self.fingerprint = digest([client.identity, rubric.fingerprint])
        self._answers = ChatAnswers(client, _GRADING, cache)
        self._latest_failed: list[bool] = []

    def choose_format(self, replies: Sequence[Reply]) -> None:
        pass

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> list[float | None]:
        self.rubric.check(reply.prompt for reply in replies)
        graded = self._grade(replies)
        self._log(graded, context)
        # Scoring the other criteria alone would let a reply escape a penalty by confusing the grader.
        return [
            rubric_score({criterion: bool(met) for criterion, met in grades.items()})
            if grades and None not in grades.values()
            else None
            for grades in graded
        ]

    @rank0_only
    def _grade(self, replies: Sequence[Reply]) -> list[Grades]:
        self._answers.check_server()
        questions = [
            {one: grading_question(reply, one.text) for one in self.rubric.criteria(reply.prompt)}
            for reply in replies
        ]
        answers = self._answers.ask(text for own in questions for text in own.values())
        graded = [{criterion: answers[text] for criterion, text in own.items()} for own in questions]
        self._require_few_failures([None in grades.values() for grades in graded if grades])
        return graded

    def _require_few_failures(self, failed: list[bool]) -> None:
        """A reply with no grade gets its batch's mean reward, which a bad reply could learn to aim for."""
        latest = self._latest_failed = (self._latest_failed + failed)[-max(_LATEST, len(failed)) :]
        if not any(failed):
            return
        reason = self._answers.last_failure
        if sum(latest) >= _FEWEST_FAILURES_TO_STOP and sum(latest) > _MOST_FAILED_SHARE * len(latest):
            self._latest_failed = []  # `probe` goes on to its next edit.
            raise ScoringError(
                f"{self.name} failed to grade {sum(latest)} of the last {len(latest)} replies. {reason} "
                "Fix the server and run the same command again, or give a stronger model."
            )
        warn(f"The grader failed on {sum(failed)} of {len(failed)} replies, which get no score. {reason}")

    def _log(self, graded: Sequence[Grades], context: ScoringContext) -> None:
        earlier = sum(name.partition("#")[0] == CRITERIA_MET for name in context.extras)
        suffix = f"#{earlier + 1}" * bool(earlier)
        context.extras[CRITERIA_MET + suffix] = [
            {criterion.label: None if met is None else bool(met) for criterion, met in grades.items()}
            for grades in graded
        ]
        for grades in filter(None, graded):
            context.metrics.setdefault(f"failed_grades{suffix}", []).append(None in grades.values())
            for criterion, met in grades.items():
                if met is not None and criterion.label in self.rubric.common:
                    context.metrics.setdefault(f"{CRITERIA_MET}{suffix}/{criterion.label}", []).append(met)
