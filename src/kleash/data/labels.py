"""What a label file holds: pairs of replies, and what each person or model said of them."""

import unicodedata
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from statistics import fmean
from typing import Any, Literal, Self, TypeAlias

from kleash.data.records import Chat, Comparison, Prompt

Answer: TypeAlias = Literal["a", "b", "tie", "both-bad", "skip", "failed"]
Kind: TypeAlias = Literal["person", "model"]

RANDOM = "random"
_A_WINS: dict[Answer, float] = {"a": 1.0, "b": 0.0, "tie": 0.5, "both-bad": 0.5}


def identity(kind: Kind, name: str) -> tuple[Kind, str]:
    """Ann and ann are one person. A model's name may be a path, whose case matters."""
    return kind, unicodedata.normalize("NFKC", name).casefold() if kind == "person" else name


@dataclass(frozen=True, slots=True)
class Label:
    by: str
    kind: Kind
    """Anything that is not a person is a model, and so is a function."""
    answer: Answer
    probability: float | None = None
    """That reply A wins, for a soft label."""
    time: str | None = None

    @classmethod
    def from_judge(cls, by: str, a_wins: float | None) -> Self:
        """`a_wins` is None where the judge failed or abstained, which is no tie."""
        if a_wins is None or not 0 <= a_wins <= 1:
            return cls(by, "model", "failed")
        answer: Answer = "a" if a_wins > 0.5 else "b" if a_wins < 0.5 else "tie"
        return cls(by, "model", answer, None if a_wins == _A_WINS[answer] else float(a_wins))

    @property
    def a_wins(self) -> float | None:
        """None if the label says nothing about the replies."""
        if self.answer not in _A_WINS:
            return None
        return _A_WINS[self.answer] if self.probability is None else self.probability

    @property
    def labeller(self) -> tuple[Kind, str]:
        return identity(self.kind, self.by)


@dataclass(frozen=True, slots=True)
class Pair:
    id: str
    prompt: Prompt
    reply_a: str | Chat
    reply_b: str | Chat
    source_a: str | None = None
    """The model that wrote the reply."""
    source_b: str | None = None
    selected: str | None = None
    """`RANDOM`, or the reason for which it was chosen."""
    labels: tuple[Label, ...] = ()
    details: Mapping[str, Any] = field(default_factory=dict)
    """Whatever else its maker recorded."""

    @property
    def is_waiting(self) -> bool:
        """Nobody has answered or skipped it."""
        return all(label.answer == "failed" for label in self.labels)

    def label_of(self, kind: Kind, by: str) -> Label | None:
        return next((label for label in self.labels if label.labeller == identity(kind, by)), None)

    def opinions(self, kind: Kind) -> dict[str, float]:
        """That reply A wins, by the name of each person or each model that said so."""
        return {one.by: one.a_wins for one in self.labels if one.kind == kind and one.a_wins is not None}

    def comparisons(self) -> list[Comparison]:
        """One for each label that says something, so that every vote counts."""
        return [
            Comparison(self.prompt, self.reply_a, self.reply_b, wins)
            if wins >= 0.5
            else Comparison(self.prompt, self.reply_b, self.reply_a, round(1 - wins, 12))
            for label in self.labels
            if (wins := label.a_wins) is not None
        ]


def same_side(vote_pairs: Iterable[tuple[float, float]]) -> float | None:
    """How often two votes pick the same winner, leaving out ties. Chance is 0.5."""
    decided = [(one > 0.5) == (other > 0.5) for one, other in vote_pairs if 0.5 not in (one, other)]
    return fmean(decided) if decided else None
