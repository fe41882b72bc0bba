"""Settings of the commands that write replies, scores or labels: `generate`, `score`, `collect`, `label`."""

from dataclasses import KW_ONLY, field
from typing import Annotated, Self

from pydantic import Field, PositiveInt, StringConstraints, field_validator, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import (
    CONFIG,
    DataSource,
    Flag,
    ModelSource,
    PathSource,
    ScorerSource,
    ScorerSources,
    refuse_unused,
)
from kleash.settings.reading import Comparisons, Reading
from kleash.settings.shared import Acting, Judging, Quantizing, Sampling, Scoring, Seeded, Serving, Spreading


@dataclass(frozen=True, config=CONFIG)
class GenerateSettings(Reading, Serving, Scoring, Acting, Sampling, Seeded, Quantizing, Spreading):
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
    package.module:name), a server's URL, or llm:MODEL@URL with --rubric."""

    @field_validator("temperature")
    @classmethod
    def _is_random(cls, temperature: float) -> float:
        """In place of the inherited check: nothing is trained here, so greedy decoding is allowed."""
        if temperature < 0:
            raise ValueError("it cannot be negative. Give 0 for greedy decoding, or try 0.7 or 1")
        return temperature

    @model_validator(mode="after")
    def _can_choose(self) -> Self:
        if self.temperature == 0:
            refuse_unused(self, ["best_of"], "at --temperature 0 every reply to a prompt is the same")
        if ((self.best_of > 1 and self.environment is None) or self.reward_weights) and not self.reward:
            raise ValueError("--best-of and --reward-weights need a --reward. Give one, or leave them out.")
        return self


@dataclass(frozen=True, config=CONFIG)
class ScoreSettings(Comparisons, Scoring, Spreading):
    reward: ScorerSources
    """The reward: a classifier (MODEL or MODEL:LABEL), a function (file.py:name or package.module:name), a
    server's URL, or llm:MODEL@URL with --rubric. Several rewards make a weighted sum."""
    data: DataSource
    """The replies or pairs to score."""
    out: PathSource
    """A .jsonl or .json file for the rows, with their scores added."""


@dataclass(frozen=True, config=CONFIG)
class CollectSettings(Reading, Judging, Scoring, Sampling, Seeded, Quantizing):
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


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class LabelSettings(Comparisons):
    file: Annotated[DataSource, Flag("FILE", positional=True)] = field(kw_only=False)
    """The pairs to label: a file from collect or audit, or your own JSONL with prompt, reply_a and
    reply_b."""
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """The labeller's name. On the web page it defaults to your login name."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port of the web page; 0 takes any free port. By default it is 8737, or a free port if that is
    busy."""
    out: Annotated[PathSource | None, Flag("FILE")] = None
    """Copy the pairs to this JSONL file and store the labels there, leaving FILE unchanged."""
    export: Annotated[PathSource | None, Flag("FILE")] = None
    """Instead of serving the page, write blinded pairs to a .xlsx or .csv sheet, or to a .json file for Label
    Studio."""
    answers: DataSource | None = None
    """Instead of serving the page, import the answers from a filled-in sheet or from a Label Studio
    export."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.out is None:
            refuse_unused(self, ["winners"], "existing winners are read only when copying to an --out")
        if self.export is not None:
            refuse_unused(self, ["port", "name"], "--export only writes the pairs out")
            if self.answers is not None:
                raise ValueError("Give --export or --answers, not both.")
        if self.answers is not None:
            refuse_unused(self, ["port"], "--answers serves no page")
        return self
