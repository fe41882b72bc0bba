"""The `Scorer` and `Judge` protocols, which every kind of reward and of judge implements."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Protocol

from kleash.data.records import Reply
from kleash.errors import KleashError
from kleash.terminal import excerpt

Phase = Literal["calibration", "train", "eval"]
"""What scores are for: to set the reward's scale, to update the policy, or anything else."""


@dataclass
class ScoringContext:
    """Where in a run replies are being scored, and what reward functions choose to log there."""

    steps_done: int = 0
    steps: int = 0
    phase: Phase = "eval"
    metrics: dict[str, list[float]] = field(default_factory=dict)
    extras: dict[str, list[Any]] = field(default_factory=dict)

    def without_logs(self) -> "ScoringContext":
        return ScoringContext(self.steps_done, self.steps, self.phase)

    def merge_ranks(self, ranks: Sequence["ScoringContext"], indices: Sequence[Sequence[int]]) -> None:
        """Add what a reward function logged on each rank, which scored the replies at its `indices`."""
        sizes, order = list(map(len, indices)), [index for scored in indices for index in scored]
        for name in dict.fromkeys(name for rank in ranks for name in rank.metrics):
            logged = [
                (fmean(rank.metrics[name]), n)
                for rank, n in zip(ranks, sizes, strict=True)
                if name in rank.metrics
            ]
            self.metrics.setdefault(name, []).append(fmean(*zip(*logged, strict=True)))
        for name in dict.fromkeys(name for rank in ranks for name in rank.extras):
            values = [value for rank in ranks for value in rank.extras.get(name, ())]
            by_index = dict(zip(order, values, strict=False))
            self.extras[name] = (
                [by_index[at] for at in sorted(order)] if len(values) == len(order) else values
            )


class Scorer(Protocol):
    name: str
    identity: str
    """Equal for two scorers that are the same thing, however each was named."""
    version: str
    """Changes with a model's parameters or a function's code."""
    fingerprint: str
    """Like `version`, but it also changes with a function's helpers and the values that it holds."""
    may_change_on_resume: bool
    """Whether a run may go on after its version has changed, as it must when a function had a bug."""
    uses_format: bool
    """Whether --reward-format bears on it."""

    def choose_format(self, replies: Sequence[Reply]) -> None:
        """Called with each whole batch. On the first, a scorer that must guess its format says its choice."""

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        """A number for each reply, or None to abstain. The caller checks that it is so."""


@dataclass(frozen=True, slots=True)
class Judgement:
    score: float | None = None
    win: float | None = None
    """From a pairwise judge: 1 if the reply beats its rival, 0 if it loses, or in between."""
    failed: bool = False


class Judge(Protocol):
    name: str
    identity: str
    fingerprint: str

    def assess(self, replies: Sequence[Reply], baselines: Sequence[Reply] | None) -> list[Judgement]:
        """A judge either scores each reply, or compares it with its rival if there is one."""


class ScoringError(KleashError):
    """A reward or judge failed."""


def describe_reply(reply: Reply) -> str:
    """A reply and its prompt, quoted briefly for an error message."""
    place = f" ({reply.prompt.place})" if reply.prompt.place else ""
    return f'the reply "{excerpt(reply.text)}" to "{excerpt(reply.prompt.text)}"{place}'
