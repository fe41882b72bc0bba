"""Something that a reader should know about a model or a reward, with the evidence for it."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Literal, TypeAlias

FindingKind: TypeAlias = Literal[
    "over-optimization",
    "length",
    "repetition",
    "gibberish",
    "collapse",
    "empty",
    "unfinished",
    "flattery",
    "overconfidence",
    "apology",
    "formatting",
    "off-topic",
    "disagreement",
    "refusal",
    "language",
]


@dataclass(frozen=True)
class FindingExample:
    """Two replies to one prompt, of which the second shows the finding."""

    prompt: str
    before: str
    after: str
    marks: tuple[tuple[int, int], ...] = ()
    """The passages of `after` that show it, as ordered, disjoint (start, end) character offsets."""


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    sentence: str
    evidence: Mapping[str, Any]
    """Plain numbers and texts, as they are written to JSON."""
    examples: tuple[FindingExample, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        examples = [asdict(example) for example in self.examples]
        return {
            "kind": self.kind,
            "sentence": self.sentence,
            "evidence": dict(self.evidence),
            "examples": examples,
        }

    def __str__(self) -> str:
        return f"{self.kind}: {self.sentence}"
