"""Token sequences, the positions in them that are trained, and their truncation."""

from collections.abc import Sequence
from dataclasses import dataclass

PROMPT_CUT = "the start of the prompt was cut"

REPLY_CUT = "the end of the reply was cut"


Tokens = tuple[int, ...]


@dataclass(frozen=True, slots=True)
class Query:
    """A sequence, and the positions in it whose hidden states are wanted."""

    tokens: Tokens
    positions: Sequence[int]


@dataclass(frozen=True, slots=True)
class Example:
    """A sequence, and the positions of the tokens whose log-probabilities count."""

    tokens: Tokens
    trained: Sequence[int]

    @classmethod
    def of(cls, prompt: Tokens, reply: Tokens) -> "Example":
        return cls(prompt + reply, range(len(prompt), len(prompt) + len(reply)))

    @property
    def targets(self) -> list[int]:
        return [self.tokens[position] for position in self.trained]

    @property
    def query(self) -> Query:
        """Each token is predicted from the one before, so the last is never fed in."""
        return Query(self.tokens[: self.trained[-1]], [position - 1 for position in self.trained])


def shared_length(first: Sequence[object], second: Sequence[object]) -> int:
    for index, (a, b) in enumerate(zip(first, second, strict=False)):
        if a != b:
            return index
    return min(len(first), len(second))


def truncate(examples: Sequence[Example], limit: int) -> tuple[list[Example], set[str]]:
    """Examples that begin with one prompt, and what was cut from them.

    All lose the same start of the prompt, so that the two sides of a pair still answer the same thing. The
    first token stays, since models lean on it, and the prompt keeps a quarter of the room. Then ends go.
    """
    excess = max(len(example.tokens) for example in examples) - limit
    if excess <= 0:
        return list(examples), set()
    prompt = min(example.trained[0] for example in examples)
    cut = max(min(excess, prompt - limit // 4), 0)
    shortened = [
        Example(
            (example.tokens[:1] + example.tokens[1 + cut :])[:limit],
            [position - cut for position in example.trained if position - cut < limit],
        )
        for example in examples
    ]
    return shortened, cuts_made(cut, excess)


def cuts_made(from_prompt: int, excess: int) -> set[str]:
    return {what for what, count in ((PROMPT_CUT, from_prompt), (REPLY_CUT, excess - from_prompt)) if count}
