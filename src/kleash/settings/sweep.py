"""Settings of `sweep`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated, TypeAlias

from pydantic import Field, NonNegativeFloat
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag, OneOrMore
from kleash.settings.ppo import Optimizing

if TYPE_CHECKING:
    Betas: TypeAlias = float | Sequence[float]
else:
    Betas = Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1), OneOrMore, Flag("BETA")]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class SweepSettings(Optimizing):
    betas: Betas
    """The KL coefficients to try. Each gets a ppo run with that fixed beta, in its own folder under --out."""
