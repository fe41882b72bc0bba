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
    """A hub name, a model or adapter folder, or a run's folder."""
    prompts: DataSource
    """Prompts, as strings or chats. They are used again if there are fewer than --pairs."""
    pairs: PositiveInt
    """How many pairs the file should hold. Raise it later to add more."""
    out: PathSource
    """A .jsonl file for the pairs and their labels. The same command resumes an unfinished one."""
    _: KW_ONLY
    against: ModelSource | None = None
    """The model that writes the other reply of each pair. By default, the policy again."""
    judge: ScorerSource | None = None
    """Labels the pairs: any reward SPEC, or llm:MODEL@URL. Without it, they wait for `kleash label`."""
    reward: ScorerSources = ()
    """The reward or ensemble that the labels will mend. It picks the pairs that it has most to learn from."""
    reference: ModelSource | None = None
    """The model that the policy started from. High scores far from it are then checked more often."""
    candidates: Annotated[int, Field(ge=2, le=64)] = 4
    """Replies sampled for each pair that --reward picks."""
    random_share: Annotated[float, Field(ge=0, le=1)] = 0.25
    """The share of pairs that --reward does not pick, on which its accuracy can be measured fairly."""

    @model_validator(mode="after")
    def _has_a_reward_to_pick_with(self) -> Self:
        if not self.reward:
            about_picking = ("reference", "candidates", "random_share", "reward_weights")
            refuse_unused(self, about_picking, "there is no --reward to pick pairs")
        elif self.random_share == 1:
            refuse_unused(self, ("reference", "candidates"), "--random-share 1 picks no pairs")
        return self
