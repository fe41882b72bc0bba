"""Settings of `collect`."""

from dataclasses import KW_ONLY
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import (
    CONFIG,
    DataSource,
    ModelSource,
    PathSource,
    ScorerSource,
    ScorerSources,
    refuse_unused,
)
from kleash.settings.reading import Reading
from kleash.settings.shared import Sampling, Scoring, Seeded


@dataclass(frozen=True, config=CONFIG)
class CollectSettings(Reading, Scoring, Sampling, Seeded):
    policy: ModelSource
    """The model to sample from: a hub name, a model or adapter folder, or a run's folder."""
    prompts: DataSource
    """Prompts, as strings or chats. They are reused if there are fewer than --pairs."""
    pairs: PositiveInt
    """How many pairs the file should hold. Raise it later to add more."""
    out: PathSource
    """A .jsonl file for the pairs and their labels. Running the same command again resumes an unfinished
    file."""
    _: KW_ONLY
    against: ModelSource | None = None
    """The model that writes the second reply of each pair. By default the policy writes both."""
    judge: ScorerSource | None = None
    """The judge that labels the pairs. It takes any form that a reward does, or llm:MODEL@URL for a chat
    model. Without it, the pairs are left for people to label with `kleash label`."""
    reward: ScorerSources = ()
    """The reward model or ensemble that the new labels should improve. Its scores are used to pick
    informative pairs (active learning)."""
    reference: ModelSource | None = None
    """The model that the policy started from. With it, high-scoring replies that have moved far from that
    model are picked more often."""
    candidates: Annotated[int, Field(ge=2, le=64)] = 4
    """How many replies to sample for each pair that --reward picks."""
    random_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The fraction of pairs that are random instead of picked by --reward. They give an unbiased estimate of
    its accuracy."""

    @model_validator(mode="after")
    def _has_a_reward_to_pick_with(self) -> Self:
        if not self.reward:
            about_picking = ("reference", "candidates", "random_share", "reward_weights")
            refuse_unused(self, about_picking, "there is no --reward to pick pairs")
        elif self.random_share == 1:
            refuse_unused(self, ("reference", "candidates"), "--random-share 1 picks no pairs")
        return self
