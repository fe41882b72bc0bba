"""What every form of reward, and every form of judge, has in common."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Protocol

from kleash.data.records import Reply
from kleash.errors import KleashError
from kleash.terminal import excerpt


class ScoringError(KleashError):
    """A reward or judge failed."""


@dataclass
class ScoringContext:
    """Where in a run replies are being scored, and what reward functions choose to log there."""

    steps_done: int = 0
    steps: int = 0
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def absorb(self, shares: Sequence["ScoringContext"], sizes: Sequence[int]) -> None:
        """Add what one function logged on each share of the replies. A share counts by its size."""
        for name in dict.fromkeys(name for share in shares for name in share.metrics):
            logged = [
                (fmean(s.metrics[name]), n) for s, n in zip(shares, sizes, strict=True) if name in s.metrics
            ]
            self.metrics.setdefault(name, []).append(fmean(*zip(*logged, strict=True)))
        for name in dict.fromkeys(name for share in shares for name in share.extras):
            self.extras[name] = [value for share in shares for value in share.extras.get(name, ())]


class Scorer(Protocol):
    name: str
    identity: str
    """Equal for two scorers that are the same thing, however each was named."""
    version: str
    """Changes with a model's weights or a function's code."""
    may_change_on_resume: bool
    """Whether a run may go on after its version has changed, as it must when a function had a bug."""

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        """A number for each reply, or None to abstain. The caller checks that it is so."""


def named(reply: Reply) -> str:
    place = f" ({reply.prompt.place})" if reply.prompt.place else ""
    return f'the reply "{excerpt(reply.text)}" to "{excerpt(reply.prompt.text)}"{place}'


@dataclass(frozen=True, slots=True)
class Judgement:
    score: float | None = None
    win: float | None = None
    """That the reply beats its rival: 1, 0 or between."""
    failed: bool = False


class Judge(Protocol):
    name: str
    identity: str

    def assess(self, replies: Sequence[Reply], rivals: Sequence[Reply] | None) -> list[Judgement]:
        """A judge either scores each reply, or compares it with its rival if there is one."""
