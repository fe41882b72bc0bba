"""The records that every layout of data is read into."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeAlias

# As chat templates take it: "role", a string "content", and "tool_calls" and the like where there are any.
Message: TypeAlias = dict[str, Any]
Chat: TypeAlias = tuple[Message, ...]

Limit: TypeAlias = Literal["length", "turns", "context"]
"""What cut an episode off."""

LIMIT_FLAGS = {"length": "--max-new-tokens", "turns": "--max-turns", "context": "--max-episode-tokens"}

TURN_SEPARATOR = "\n\n"


def text_with_reasoning(turn: Message) -> str:
    reasoning = turn.get("reasoning_content")
    return f"<think>\n{reasoning.strip()}\n</think>\n\n{turn['content']}" if reasoning else turn["content"]


def model_texts(turns: Sequence[Message]) -> tuple[str, ...]:
    """What the model wrote in each of its turns, where only the messages are known. Calls become JSON."""

    def written(turn: Message) -> str:
        calls = (json.dumps(call["function"], ensure_ascii=False) for call in turn.get("tool_calls", ()))
        return "\n".join(filter(None, [text_with_reasoning(turn), *calls]))

    return tuple(written(turn) for turn in turns if turn["role"] == "assistant")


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
    task: str = ""
    """Tells apart rows with the same text, which an environment makes into different tasks."""

    def followed_by(self, text: str) -> "Prompt":
        """With that text at the end of its last message."""
        if isinstance(self.content, str):
            return replace(self, content=self.content + text)
        *earlier, last = self.content
        return replace(self, content=(*earlier, {**last, "content": last["content"] + text}))

    @property
    def messages(self) -> Chat:
        """The conversation, in which a string is one user turn."""
        return ({"role": "user", "content": self.content},) if isinstance(self.content, str) else self.content

    @property
    def key(self) -> str:
        """Equal for prompts that say the same, whatever their layout or other columns."""
        messages = as_fingerprinted(self.messages)
        return json.dumps([messages, self.tools], sort_keys=True, ensure_ascii=False, default=str) + self.task

    @property
    def title(self) -> str:
        """What an evaluation knows it by."""
        return f"{self.text} (task {self.task[:8]})".lstrip() if self.task else self.text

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
class EpisodeRecord:
    """What is known of a reply that was played with tools or an environment, besides its messages."""

    texts: tuple[str, ...]
    """What the model wrote in each of its turns, tool calls included."""
    observation: str = ""
    """What the environment's `reset` added to the prompt."""
    tool_calls: int = 0
    tool_errors: int = 0
    limit: Limit | None = None
    reward: Any = None
    """What the environment's `get_reward` returned."""
    rank: int | None = None
    """The process that played it. None if it was read back from a file."""
    instance: Any = None
    """Of the environment class. Only that process has it."""

    @property
    def counts(self) -> dict[str, Any]:
        """The columns that an episode adds to a row."""
        calls = {"tool_calls": self.tool_calls, "tool_errors": self.tool_errors}
        return {"turns": len(self.texts), **calls, "limit": self.limit}


@dataclass(frozen=True, slots=True)
class Reply:
    """An answer to a prompt. It is a string, unless it holds reasoning, tool calls or several turns."""

    prompt: Prompt
    completion: str | Chat
    whole_conversation: bool = False
    """The row was one conversation, so the assistant's earlier turns are examples to learn from too."""
    token_ids: tuple[int, ...] | None = field(default=None, compare=False)
    """Every token after the prompt, if it was just sampled."""
    finished: bool = field(default=True, compare=False)
    """False if it was just sampled, and cut off at a limit."""
    episode: EpisodeRecord | None = field(default=None, compare=False)

    @property
    def turns(self) -> Chat:
        if isinstance(self.completion, str):
            return ({"role": "assistant", "content": self.completion},)
        return self.completion

    @property
    def text(self) -> str:
        """For people, rewards and judges to read. Reasoning stands before its answer, in think tags.

        Of an episode, it is only what the model wrote.
        """
        return TURN_SEPARATOR.join(
            self.episode.texts if self.episode else map(text_with_reasoning, self.turns)
        )

    @property
    def plain(self) -> str | list[Message]:
        """As it is written to JSON: its text, or all the messages of an episode."""
        return list(self.turns) if self.episode else self.text

    @property
    def is_conversation(self) -> bool:
        """Whether it is an episode, or was read with several turns or a tool call."""
        return bool(self.episode or len(self.turns) > 1 or self.turns[0].get("tool_calls"))

    @property
    def transcript(self) -> str:
        """For a chat model to grade: both sides of a conversation.

        Each message is a line of JSON, so that the policy cannot write a tool's result itself.
        """
        return "\n".join(json.dumps(turn, ensure_ascii=False, default=str) for turn in self.turns)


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
