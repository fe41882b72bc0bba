"""Closed questions to a chat model, for a judge or a grader: asked concurrently, read, and cached."""

import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from kleash.errors import InputError
from kleash.runs.files import FORMAT, append_jsonl, intact_rows, write_jsonl
from kleash.runs.folder import digest
from kleash.scoring.chat_client import THINKING_TOKENS, ChatAnswer, ChatClient
from kleash.scoring.http import ServerError
from kleash.terminal import excerpt
from kleash.world import run_on_rank0

# After this many requests in a row have failed, the server is asked whether it works at all.
_FAILURES_IN_A_ROW = 8


@dataclass(frozen=True)
class QuestionKind:
    read: Callable[[str, bool], float | None]
    """From an answer's text, and whether it was cut off. None if it is unusable."""
    expected: str
    """The answers that `read` takes, for messages."""
    easy_question: str
    stored_as: str
    """The answer's key in the cache."""


class ChatAnswers:
    def __init__(self, client: ChatClient, kind: QuestionKind, cache: Path | None) -> None:
        self._client, self._kind, self._cache = client, kind, cache
        self._answers: dict[str, float] | None = None
        self._lock = threading.Lock()
        self._has_answered = False
        self._failures_in_a_row = 0
        self.last_failure = ""

    def ask(self, questions: Iterable[str]) -> dict[str, float | None]:
        """The answer to each distinct question. A failure is None, and is asked again next time."""
        self._cached()
        distinct = list(dict.fromkeys(questions))
        return dict(zip(distinct, self._client.server.each(self._answer, distinct), strict=True))

    def check_server(self) -> None:
        """A wrong address, key or model should show before any training."""
        if self._cached() or self._has_answered:
            return
        flag, question = self._client.flag, self._kind.easy_question
        try:
            answer = self._request(question)
            if answer.is_cut_off and not answer.was_thinking and self._read(answer) is None:
                # Where the chat template opens the thinking tag, unfinished thinking looks like rambling.
                self._client.max_tokens = THINKING_TOKENS
                answer = self._request(question)
        except ServerError as error:
            raise InputError(f"{flag}: {error}") from None
        if self._read(answer) is None:
            raise InputError(
                f"{flag}: {self._client.name} failed a test question. {self._complaint(answer)} "
                "Give a chat model that follows instructions."
            )

    def _cached(self) -> dict[str, float]:
        if self._answers is None:
            rows, key = [], self._kind.stored_as
            if self._cache and self._cache.exists():
                # A kill may have left half a line. Whatever is damaged is asked again.
                rows = [row for row in intact_rows(self._cache.read_bytes()) if {"question", key} <= {*row}]
                write_jsonl(self._cache, rows)
            self._answers = {row["question"]: row[key] for row in rows}
        return self._answers

    def _answer(self, question: str) -> float | None:
        key = digest([self._client.identity, question])
        if key in self._cached():
            return self._cached()[key]
        try:
            answer = self._request(question)
        except ServerError as error:
            self._note_failure(error)
            return None
        value = self._read(answer)
        with self._lock:
            if value is None:
                self.last_failure = self._complaint(answer)
            else:
                self._cached()[key] = value
                if self._cache:
                    self._cache.parent.mkdir(parents=True, exist_ok=True)
                    row = {"format": FORMAT, "question": key, self._kind.stored_as: value}
                    append_jsonl(self._cache, [row])
        return value

    def _note_failure(self, error: ServerError) -> None:
        with self._lock:
            self._failures_in_a_row += 1
            self.last_failure = str(error)
            seems_down = self._failures_in_a_row >= _FAILURES_IN_A_ROW
        if seems_down:
            # It may only be refusing these questions, as too long. If it is down, this raises.
            self._request(self._kind.easy_question)

    def _request(self, question: str) -> ChatAnswer:
        answer = self._client.ask(question)
        with self._lock:
            self._has_answered, self._failures_in_a_row = True, 0
        return answer

    def _read(self, answer: ChatAnswer) -> float | None:
        return self._kind.read(answer.text, answer.is_cut_off)

    def _complaint(self, answer: ChatAnswer) -> str:
        said = "ran out of tokens after" if answer.is_cut_off else "said"
        return f'It must answer {self._kind.expected}, but {said} "{excerpt(answer.text)}".'


def answers_beside(out: Path) -> Path:
    """The folder for the cache of a command whose --out is a file."""
    return out.with_name(f".{out.name}.answers")


@contextmanager
def answers_until_written(out: Path) -> Iterator[None]:
    """That folder outlives a failure, so that running the command again pays for no answer twice."""
    yield
    run_on_rank0(lambda: shutil.rmtree(answers_beside(out), ignore_errors=True))
