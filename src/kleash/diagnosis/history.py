"""What a run showed on held-out prompts as it went."""

from collections.abc import Sequence
from dataclasses import dataclass

from kleash.diagnosis.observation import Observation


@dataclass(frozen=True)
class Look:
    """The policy's replies to the watched prompts. Step 0 holds the reference's."""

    step: int
    replies: tuple[Observation, ...]


@dataclass(frozen=True, kw_only=True)
class History:
    """How a run came to the model that it exported."""

    looks: tuple[Look, ...] = ()
    start: Look | None = None
    """The policy at step 0, where that is not the reference."""
    exported_step: int
    stopped: bool = False
    """The guard stopped the run at its last look, and rolled it back to `exported_step`."""
    beta: float | None = None
    target_kl: float | None = None
    """None if beta was fixed."""


def course(looks: Sequence[Look], start: Look | None) -> Sequence[Look]:
    """The looks, with the policy's own start after the reference's, since it too can be a peak."""
    return looks if start is None else [looks[0], start, *looks[1:]]
