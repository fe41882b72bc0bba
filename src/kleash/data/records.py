"""The records that every layout of data is read into."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, TypeAlias

# As chat templates take it: "role", a string "content", and "tool_calls" and the like where there are any.
Message: TypeAlias = dict[str, Any]
Chat: TypeAlias = tuple[Message, ...]


def text_with_reasoning(turn: Message) -> str:
    reasoning = turn.get("reasoning_content")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{turn['content']}" if reasoning else turn["content"]


def as_fingerprinted(content: str | Chat) -> str | Chat:
    """Without the reader's copy of "thinking", which the fingerprints of stored runs do not cover."""
    if isinstance(content, str):
        return content
    return tuple(
        {key: value for key, value in turn.items() if key != "reasoning_content" or value != turn["thinking"]}
        if "thinking" in turn
        else turn
        for turn in content
    )


@dataclass(frozen=True, slots=True)
class Prompt:
    """A text or a conversation to reply to."""

    content: str | Chat
    tools: tuple[Mapping[str, Any], ...] = ()
    columns: Mapping[str, Any] = field(default_factory=dict)
    """The rest of the row, which reward functions receive."""
    place: str = field(default="", compare=False)
    """Where it came from, for messages: `prompts.csv, row 41`."""
    ends_turn: bool = field(default=False, compare=False)
    """Its last message is an assistant's finished turn, and not the opening words of the reply."""

    @property
    def messages(self) -> Chat:
        """The conversation, in which a string is one user turn."""
        return ({"role": "user", "content": self.content},) if isinstance(self.content, str) else self.content

    @property
    def key(self) -> str:
        """Equal for prompts that say the same, whatever their layout or other columns."""
        messages = as_fingerprinted(self.messages)
        return json.dumps([messages, self.tools], sort_keys=True, ensure_ascii=False, default=str)

    @property
    def text(self) -> str:
        """For people to read."""
        if isinstance(self.content, str):
            return self.content
        if len(self.content) == 1 and self.content[0]["role"] == "user":
            return self.content[0]["content"]
        return "\n\n".join(f"{turn['role']}: {turn['content']}" for turn in self.content)

    @property
    def plain(self) -> str | list[Message]:
        """As it is written to JSON and passed to reward functions: a copy that they may change."""
        return self.content if isinstance(self.content, str) else [dict(turn) for turn in self.content]


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer to a prompt. It is a string, unless it holds reasoning, tool calls or several turns."""

    prompt: Prompt
    completion: str | Chat
    whole_conversation: bool = False
    """The row was one conversation, so the assistant's earlier turns are examples to learn from too."""
    token_ids: tuple[int, ...] | None = field(default=None, compare=False)
    """The policy's own tokens, if it was just sampled."""
    finished: bool = field(default=True, compare=False)
    """False if it was just sampled, and cut off at the length limit."""

    @property
    def turns(self) -> Chat:
        if isinstance(self.completion, str):
            return ({"role": "assistant", "content": self.completion},)
        return self.completion

    @property
    def text(self) -> str:
        """For people, rewards and judges to read. Reasoning stands before its answer, in think tags."""
        return "\n\n".join(map(text_with_reasoning, self.turns))


@dataclass(frozen=True, slots=True)
class Comparison:
    """Two answers to one prompt, with the preferred one first."""

    prompt: Prompt
    chosen: str | Chat
    rejected: str | Chat
    probability: float = 1.0
    """That `chosen` wins: 1 for a plain label, 0.5 for a tie, and between them for a soft label."""
    margin: float = 0.0
    """How much higher `chosen` should score."""

    @property
    def replies(self) -> tuple[Reply, Reply]:
        return Reply(self.prompt, self.chosen), Reply(self.prompt, self.rejected)
