"""What is known about one evaluated reply: a row of `samples.jsonl`."""

from collections.abc import Mapping
from dataclasses import dataclass, fields
from typing import Any


@dataclass(frozen=True, slots=True)
class Observation:
    """Anything but the two texts may be unknown, as when replies come from a file."""

    prompt: str
    completion: str
    finished: bool | None = None
    """False if it hit the length cap."""
    length: int | None = None
    """In the policy's tokens."""
    reward: float | None = None
    """Raw, as the reward gave it."""
    reward_spread: float | None = None
    """Deviation between the members of an ensemble."""
    judge: float | None = None
    """The score from a judge that scores single replies."""
    win: float | None = None
    """From a judge that compares: 1 if this beat the reference's reply, 0 if it lost, 0.5 for a tie."""
    judge_failed: bool = False
    people: float | None = None
    """The same as `win`, as the mean of people's answers."""
    kl: float | None = None
    """Exact KL(policy || reference), summed over the reply's tokens."""
    reference_logprob: float | None = None
    """The reference's mean log-probability of a token of this reply."""
    tokens: tuple[str, ...] | None = None
    """The reply in pieces, one for each token, which join to `completion`."""
    log_ratios: tuple[float, ...] | None = None
    """log policy - log reference, for each piece."""

    def to_row(self) -> dict[str, Any]:
        known = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: value for name, value in known.items() if value is not None}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "Observation":
        known = {field.name: row[field.name] for field in fields(cls) if field.name in row}
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})  # type: ignore[arg-type]
