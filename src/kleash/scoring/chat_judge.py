"""A chat model as a judge that compares two replies."""

import threading
from collections.abc import Sequence
from pathlib import Path

from kleash.data.records import Reply
from kleash.errors import InputError
from kleash.runs.files import FORMAT, append_jsonl, intact_rows, write_jsonl
from kleash.runs.folder import digest
from kleash.scoring.chat_client import THINKING_TOKENS, ChatAnswer, ChatClient
from kleash.scoring.http import ServerError
from kleash.scoring.judge_questions import question, read_choice
from kleash.scoring.scorer import Judgement
from kleash.terminal import excerpt, warn
from kleash.world import rank0_only

# After this many requests in a row have failed, the server is asked whether it works at all.
_FAILURES_IN_A_ROW = 8
_FEWEST_TO_SHOW_A_BIAS = 10
_EASY_QUESTION = question("What is 2 + 2?", "4", "5")


class ChatJudge:
    """Asks in both orders and averages, so that position bias cancels out."""

    def __init__(self, spec: str, timeout: float, cache: Path | None) -> None:
        self._client = ChatClient(spec, timeout)
        self.identity = self.fingerprint = self._client.identity
        self.name = self._client.name
        self._cache = cache
        self._choices: dict[str, float] | None = None
        self._lock = threading.Lock()
        self._has_answered = self._has_warned_of_bias = False
        self._failures_in_a_row = 0
        self._last_failure = ""

    @rank0_only
    def assess(self, replies: Sequence[Reply], baselines: Sequence[Reply] | None) -> list[Judgement]:
        known = self._cached_choices()
        if baselines is None:
            if not known and not self._has_answered:
                self._check_server()
            return [Judgement() for _ in replies]
        # Equal texts tie with no need to ask.
        orders = [
            [question(a.prompt.text, x.transcript, y.transcript) for x, y in ((a, b), (b, a))]
            if a.transcript != b.transcript
            else []
            for a, b in zip(replies, baselines, strict=True)
        ]
        questions = list(dict.fromkeys(text for both in orders for text in both))
        answers = dict(zip(questions, self._client.server.each(self._choice, questions), strict=True))
        choices = [(answers[both[0]], answers[both[1]]) if both else (0.5, 0.5) for both in orders]
        self._warn_of_problems(choices)
        return [
            Judgement(failed=True) if a is None or b is None else Judgement(win=(a + 1 - b) / 2)
            for a, b in choices
        ]

    def _warn_of_problems(self, choices: Sequence[tuple[float | None, float | None]]) -> None:
        if failed := sum(None in both for both in choices):
            warn(f"The judge failed on {failed} of {len(choices)} pairs. {self._last_failure}")
        decided = [both for both in choices if None not in both and 0.5 not in both]
        biased = sum(first == second for first, second in decided)
        if biased >= max(_FEWEST_TO_SHOW_A_BIAS, len(decided) / 2) and not self._has_warned_of_bias:
            self._has_warned_of_bias = True
            warn(
                f"On {biased} of {len(decided)} pairs the judge chose one position in both orders: a tie. "
                "Either the replies are alike, or it takes a stronger judge to tell them apart."
            )

    def _check_server(self) -> None:
        """A wrong address, key or model should show before any training, not at the first comparison."""
        try:
            answer = self._ask(_EASY_QUESTION)
            if answer.is_cut_off and not answer.was_thinking and _read(answer) is None:
                # Where the chat template opens the thinking tag, unfinished thinking looks like rambling.
                self._client.max_tokens = THINKING_TOKENS
                answer = self._ask(_EASY_QUESTION)
        except ServerError as error:
            raise InputError(f"--judge: {error}") from None
        if _read(answer) is None:
            raise InputError(
                f"--judge: {self.name} failed a test question. {_complaint(answer)} "
                "Give a chat model that follows instructions."
            )

    def _cached_choices(self) -> dict[str, float]:
        if self._choices is None:
            rows = []
            if self._cache and self._cache.exists():
                # A kill may have left half a line. Whatever is damaged is asked again.
                rows = [
                    r for r in intact_rows(self._cache.read_bytes()) if {"question", "first_wins"} <= {*r}
                ]
                write_jsonl(self._cache, rows)
            self._choices = {row["question"]: row["first_wins"] for row in rows}
        return self._choices

    def _choice(self, text: str) -> float | None:
        """The judge's answer to one question. Failures are not cached, so the next run asks again."""
        key = digest([self.identity, text])
        if key in self._cached_choices():
            return self._cached_choices()[key]
        try:
            answer = self._ask(text)
        except ServerError as error:
            self._note_failure(error)
            return None
        choice = _read(answer)
        with self._lock:
            if choice is None:
                self._last_failure = _complaint(answer)
            else:
                self._cached_choices()[key] = choice
                if self._cache:
                    self._cache.parent.mkdir(exist_ok=True)
                    append_jsonl(self._cache, [{"format": FORMAT, "question": key, "first_wins": choice}])
        return choice

    def _note_failure(self, error: ServerError) -> None:
        with self._lock:
            self._failures_in_a_row += 1
            self._last_failure = str(error)
            seems_down = self._failures_in_a_row >= _FAILURES_IN_A_ROW
        if seems_down:
            # It may only be refusing these questions, as too long. If it is down, this raises.
            self._ask(_EASY_QUESTION)

    def _ask(self, text: str) -> ChatAnswer:
        answer = self._client.ask(text)
        with self._lock:
            self._has_answered, self._failures_in_a_row = True, 0
        return answer


def _read(answer: ChatAnswer) -> float | None:
    return read_choice(answer.text, answer.is_cut_off)


def _complaint(answer: ChatAnswer) -> str:
    said = "ran out of tokens after" if answer.is_cut_off else "said"
    return f'It must answer A, B or tie, but {said} "{excerpt(answer.text)}".'
