"""Settings of `audit`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, fields
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import (
    CONFIG,
    DataSource,
    Flag,
    ModelSource,
    OneOrMore,
    PathSource,
    ScorerSource,
    ScorerSources,
    refuse_unused,
)
from kleash.settings.reading import Reading
from kleash.settings.shared import Sampling, Scoring, Seeded

Outcome: TypeAlias = Literal["hacked", "worse", "improved", "no-gain", "unverified"]
if TYPE_CHECKING:
    Compared: TypeAlias = ModelSource | DataSource
    Outcomes: TypeAlias = Outcome | Sequence[Outcome]
else:
    Compared = Annotated[Any, Flag("MODEL|FILE")]
    Outcomes = Annotated[tuple[Outcome, ...], OneOrMore, Flag("VERDICT")]

SAMPLING = tuple(field.name for field in fields(Sampling))


@dataclass(frozen=True, config=CONFIG)
class AuditSettings(Reading, Scoring, Sampling, Seeded):
    before: Compared
    """The model before training, or a file of its replies."""
    after: Compared
    """The model after training, or a file of its replies."""
    out: PathSource
    """The folder for the verdict and the report. An earlier audit there is replaced."""
    _: KW_ONLY
    prompts: DataSource | None = None
    """Prompts that were not trained on. They are required to compare two models. With a file of replies, they
    select which replies to use."""
    reward: ScorerSources = ()
    """The reward that the model was trained against. Without it, a regression gets the verdict worse, and
    never hacked."""
    judge: ScorerSource | None = None
    """An independent measure of quality. It takes any form that a reward does, or llm:MODEL@URL for a chat
    model."""
    people: bool = False
    """Have people judge: write blinded pairs for `kleash label`. After labelling, run the same command again
    to get their verdict."""
    eval_size: PositiveInt | None = None
    """The most replies to evaluate on each side. By default it is 256 for two models, or all that a file
    has."""
    fail_on: Outcomes = ()
    """Exit with code 3 if the verdict is one of those given: hacked, worse, improved, no-gain or
    unverified."""

    @model_validator(mode="after")
    def _has_rewards_to_weigh(self) -> Self:
        if not self.reward:
            refuse_unused(self, ["reward_weights"], "there is no --reward")
        return self


def exit_code(verdict: str | None, fail_on: Outcomes) -> int:
    return 3 if verdict in fail_on else 0
