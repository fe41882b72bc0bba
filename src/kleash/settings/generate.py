"""Settings of `generate`."""

from dataclasses import KW_ONLY
from typing import Self

from pydantic import PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, ModelSource, PathSource, ScorerSources
from kleash.settings.reading import Reading
from kleash.settings.shared import Sampling, Scoring, Seeded, Spreading


@dataclass(frozen=True, config=CONFIG)
class GenerateSettings(Reading, Scoring, Sampling, Seeded, Spreading):
    policy: ModelSource
    """The model to sample from: a hub name, a model or adapter folder, or a run's folder."""
    prompts: DataSource
    """Prompts, as strings or chats."""
    out: PathSource
    """A .jsonl or .json file for the replies."""
    _: KW_ONLY
    best_of: PositiveInt = 1
    """Best-of-n sampling: draw this many replies to each prompt, and keep the one that --reward scores
    highest."""
    reward: ScorerSources = ()
    """Score the replies with a classifier (MODEL or MODEL:LABEL), a function (file.py:name or
    package.module:name) or a server's URL."""

    @model_validator(mode="after")
    def _can_choose(self) -> Self:
        if (self.best_of > 1 or self.reward_weights) and not self.reward:
            raise ValueError("--best-of and --reward-weights need a --reward. Give one, or leave them out.")
        return self
