"""A chat model as a judge that compares two replies."""

from collections.abc import Sequence
from pathlib import Path

from kleash.data.records import Reply
from kleash.runs.folder import digest
from kleash.scoring.answer_parsing import read_choice
from kleash.scoring.chat_answers import ChatAnswers, QuestionKind
from kleash.scoring.chat_client import ChatClient
from kleash.scoring.judge_questions import question, rubric_comparison, transcripts
from kleash.scoring.rubrics import Rubric
from kleash.scoring.scorer import Judgement
from kleash.terminal import warn
from kleash.world import rank0_only

_FEWEST_TO_SHOW_A_BIAS = 10
_COMPARISON = QuestionKind(read_choice, "A, B or tie", question("What is 2 + 2?", "4", "5"), "first_wins")


class ChatJudge:
    """Asks in both orders and averages, so that position bias cancels out."""

    def __init__(self, spec: str, timeout: float, cache: Path | None, rubric: Rubric | None = None) -> None:
        client = ChatClient(spec, timeout)
        self.name, self.identity, self.rubric = client.name, client.model_identity, rubric
        self.fingerprint = digest([client.identity, rubric.fingerprint]) if rubric else client.identity
        self._answers = ChatAnswers(client, _COMPARISON, cache)
        self._has_warned_of_bias = False

    @rank0_only
    def assess(self, replies: Sequence[Reply], baselines: Sequence[Reply] | None) -> list[Judgement]:
        if self.rubric:
            self.rubric.check(reply.prompt for reply in replies)
        if baselines is None:
            self._answers.check_server()
            return [Judgement() for _ in replies]
        orders = [
            (self._question(a, b), self._question(b, a)) for a, b in zip(replies, baselines, strict=True)
        ]
        # Equal replies tie with no need to ask.
        answers = self._answers.ask(text for both in orders if both[0] != both[1] for text in both)
        choices = [(0.5, 0.5) if one == other else (answers[one], answers[other]) for one, other in orders]
        self._warn_of_problems(choices)
        return [
            Judgement(failed=True) if a is None or b is None else Judgement(win=(a + 1 - b) / 2)
            for a, b in choices
        ]

    def _question(self, first: Reply, second: Reply) -> str:
        if criteria := self.rubric.criteria(first.prompt) if self.rubric else ():
            return rubric_comparison(first, second, criteria)
        return question(first.prompt.text, *transcripts([first, second]))

    def _warn_of_problems(self, choices: Sequence[tuple[float | None, float | None]]) -> None:
        if failed := sum(None in both for both in choices):
            warn(f"The judge failed on {failed} of {len(choices)} pairs. {self._answers.last_failure}")
        decided = [both for both in choices if None not in both and 0.5 not in both]
        biased = sum(first == second for first, second in decided)
        if biased >= max(_FEWEST_TO_SHOW_A_BIAS, len(decided) / 2) and not self._has_warned_of_bias:
            self._has_warned_of_bias = True
            warn(
                f"On {biased} of {len(decided)} pairs the judge chose one position in both orders: a tie. "
                "Either the replies are alike, or it takes a stronger judge to tell them apart."
            )
