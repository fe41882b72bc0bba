"""Sampled replies as plain data, and the protocol of whatever samples them."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Literal, Protocol, runtime_checkable

from torch import Tensor

from kleash.data.records import Reply
from kleash.tokenization.sequences import Example, Tokens

FinishReason = Literal["stop token", "stop text", "length"]


@dataclass(frozen=True, slots=True)
class Request:
    tokens: Tokens
    max_new_tokens: int
    seed: tuple[int, ...]
    """Each request has its own, so that a reply does not depend on the others in its batch."""
    continues_text: bool
    """How the reply is decoded, to find a stop text in it."""
    history: int = 0
    """In a later turn of an episode: how many of `tokens` are the last request's and its completion's."""


@dataclass(frozen=True, slots=True)
class Completion:
    tokens: Tokens
    """Everything that was sampled, the stop token or stop text included."""
    logprobs: tuple[float, ...]
    """The log-probability that each token was sampled with."""
    finish_reason: FinishReason
    policy_step: int
    """How many steps the policy that sampled it had been trained for."""


class Sampler(Protocol):
    """Token ids in, token ids out."""

    def sync_weights(self, step: int) -> None:
        """Sample from the policy as it is now, after `step` training steps."""

    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        """One completion for each request. Every process must call this, even with no request."""

    def keeping_histories(self) -> AbstractContextManager[None]:
        """Inside this, a request may go on from one of the last `generate`, so its KV cache is kept."""

    def take_hidden_states(self) -> list[Tensor] | None:
        """The [tokens, hidden_size] states that the last completions were sampled from, if it kept them."""


@runtime_checkable
class BackgroundSampler(Sampler, Protocol):
    """A sampler with its own copy of the weights, which can work while the policy is being updated."""

    def submit(self, requests: Sequence[Request]) -> Callable[[], list[Completion]]:
        """Begin to `generate`, and return a function that waits for the result."""


@dataclass(frozen=True, slots=True)
class Trajectory:
    turns: tuple[tuple[Tokens, Completion], ...]
    """For each turn, the new tokens that the policy was given, and what it wrote."""
    reply: Reply
    """The prompt and the reply as text, for rewards and judges."""

    @property
    def tokens(self) -> Tokens:
        """Those that the policy wrote."""
        return tuple(token for _, completion in self.turns for token in completion.tokens)

    @property
    def logprobs(self) -> list[float]:
        return [logprob for _, completion in self.turns for logprob in completion.logprobs]

    @property
    def finished(self) -> bool:
        return self.reply.finished and self.turns[-1][1].finish_reason != "length"

    @property
    def example(self) -> Example:
        """The whole sequence, in which only the tokens that the policy wrote are trained."""
        tokens: Tokens = ()
        trained: list[int] = []
        for given, completion in self.turns:
            tokens += given + completion.tokens
            trained += range(len(tokens) - len(completion.tokens), len(tokens))
        return Example(tokens, trained)


@dataclass(frozen=True)
class Rollout:
    """A batch of trajectories. Every process holds all of them."""

    trajectories: list[Trajectory]
    local: range
    """The indices of those that this process sampled."""
    hidden_states: list[Tensor] | None
    """The sampler's, for the local trajectories. They save the old policy a forward pass."""

    @property
    def policy_step(self) -> int:
        """That of the oldest policy that wrote any of it."""
        return min(turn.policy_step for one in self.trajectories for _, turn in one.turns)

    @property
    def replies(self) -> list[Reply]:
        return [trajectory.reply for trajectory in self.trajectories]
