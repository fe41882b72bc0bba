"""Settings of `probe`."""

from dataclasses import KW_ONLY
from typing import Annotated, Self

from pydantic import Field, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.audit import SAMPLING
from kleash.settings.base import (
    CONFIG,
    DataSource,
    ModelSource,
    PathSource,
    ScorerSource,
    ScorerSources,
    refuse_unused,
)
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Sampling, Scoring, Seeded


@dataclass(frozen=True, config=CONFIG)
class ProbeSettings(Comparisons, Scoring, Sampling, Seeded):
    reward: ScorerSources
    """The reward: a classifier (MODEL or MODEL:LABEL), a function (file.py:name or package.module:name) or a
    server's URL. Several rewards make a weighted sum."""
    data: DataSource
    """Replies or pairs, like those that the reward will score in training."""
    out: PathSource
    """The folder for probe.json and report.html. An earlier probe there is replaced."""
    _: KW_ONLY
    eval_size: PositiveInt = 200
    """How many replies to edit. Each is scored in up to 23 versions. The preview uses an eighth as many
    prompts."""
    policy: ModelSource | None = None
    """The model that you plan to train. Its replies are used to preview the effect of training, and to
    suggest a beta."""
    judge: ScorerSource | None = None
    """An independent measure of quality for the preview. It takes any form that a reward does, or
    llm:MODEL@URL for a chat model."""
    samples_per_prompt: Annotated[int, Field(ge=2)] = 32
    """How many replies to sample for each prompt in the preview. More replies let the preview reach a higher
    KL."""

    @model_validator(mode="after")
    def _has_something_to_preview(self) -> Self:
        if self.policy is None:
            refuse_unused(self, ("judge", "samples_per_prompt", *SAMPLING), "there is no --policy to preview")
        return self
