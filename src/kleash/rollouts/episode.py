"""An episode while it is played: the policy's turns, and the tokens that it reads before each.

With no environment, nothing answers the first turn, and the episode is a single reply.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

from kleash.data.records import Limit, Message
from kleash.rollouts.trajectory import Completion, Request
from kleash.rollouts.workers import Lane
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt
from kleash.tokenization.sequences import Tokens


@dataclass
class Transcript:
    """What has happened in an episode. It is plain data, which every process gets at the end."""

    turns: list[tuple[Tokens, Completion]] = field(default_factory=list)
    texts: list[str] = field(default_factory=list)
    """What the policy wrote in each turn."""
    messages: list[Message] = field(default_factory=list)
    """Both sides of the conversation after the prompt. The environment keeps it."""
    observation: str = ""
    tool_calls: int = 0
    tool_errors: int = 0
    limit: Limit | None = None
    reward: Any = None
    rank: int = 0


class Episode:
    def __init__(self, prompt: EncodedPrompt, seed: tuple[int, ...], max_tokens: int | None) -> None:
        self.prompt, self._seed = prompt, seed
        self._max_tokens = max_tokens or len(prompt.tokens) + prompt.max_new_tokens
        self.transcript = Transcript()
        self.history: Tokens = ()
        """Every token up to the end of the policy's last turn, exactly as it was read or sampled."""
        self.unread: Tokens | None = prompt.tokens
        """What the policy reads before its next turn. None if it has no next turn."""
        self.instance: Any = None
        """Of the user's environment class."""
        self.lane = Lane()

    def request(self) -> Request:
        assert self.unread is not None
        tokens, turn = self.history + self.unread, len(self.transcript.turns)
        return Request(
            tokens,
            min(self.prompt.max_new_tokens, self._max_tokens - len(tokens)),
            (*self._seed, turn) if turn else self._seed,
            self.prompt.continues_text and (not turn or self.prompt.is_raw),
            len(self.history),
        )

    def add_turn(self, completion: Completion, tokenizer: ChatTokenizer, stop: Sequence[str]) -> None:
        """The turn's text leaves out the stop token or stop text, which its tokens keep."""
        request, tokens = self.request(), completion.tokens
        opener = tokenizer.thinking_opener(request.tokens)
        shown = tokens[:-1] if completion.finish_reason == "stop token" else tokens
        text = tokenizer.reply_text(request.tokens, shown, request.continues_text)
        end = min((text.index(one) for one in stop if one in text), default=len(text))
        self.transcript.turns.append((request.tokens[len(self.history) :], completion))
        self.transcript.texts.append(opener + text[:end])
        self.history, self.unread = request.tokens + tokens, None
        if completion.finish_reason == "length":
            is_full = request.max_new_tokens < self.prompt.max_new_tokens
            self.transcript.limit = "context" if is_full else "length"

    def go_on(self, messages: Sequence[Message], tokens: Tokens) -> None:
        """Give the policy another turn after these messages, if there is room for one."""
        if len(self.history) + len(tokens) < self._max_tokens:
            self.transcript.messages += messages
            self.unread = tokens
        else:
            self.transcript.limit = "context"
