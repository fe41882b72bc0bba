"""Settings of the commands that examine models and files: `audit`, `probe`, `check` and `report`."""

from collections.abc import Sequence
from dataclasses import KW_ONLY, field, fields
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import Field, NonNegativeFloat, PositiveInt, model_validator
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
from kleash.settings.reading import Comparisons, Reading
from kleash.settings.shared import Judging, Prompting, Quantizing, Sampling, Scoring, Seeded

Outcome: TypeAlias = Literal["hacked", "worse", "improved", "no-gain", "unverified"]

if TYPE_CHECKING:
    Compared: TypeAlias = ModelSource | DataSource
    Outcomes: TypeAlias = Outcome | Sequence[Outcome]
else:
    Compared = Annotated[Any, Flag("MODEL|FILE")]
    Outcomes = Annotated[tuple[Outcome, ...], OneOrMore, Flag("VERDICT")]

SAMPLING = tuple(field.name for group in (Sampling, Quantizing) for field in fields(group))


@dataclass(frozen=True, config=CONFIG)
class AuditSettings(Reading, Judging, Scoring, Sampling, Seeded, Quantizing):
    before: Compared
    """The model before training, or a file of its replies."""
    after: Compared
    """The model after training, or a file of its replies."""
    out: PathSource
    """The folder for the verdict and the report. An earlier audit there is replaced."""
    _: KW_ONLY
    prompts: DataSource | None = None
    """Prompts that were not trained on. If kleash trained --after, those that its runs used are left out, and
    by default they come from its ppo run's file. With a file of replies, they select which replies to use."""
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
    eval_temperature: NonNegativeFloat | None = None
    """The temperature of the replies that are evaluated; 0 is greedy decoding. By default it is
    --temperature, at which KL is always measured."""
    verifiable: bool = False
    """The reward is ground truth, such as an exact match. Its rise on held-out prompts can then give the
    verdict improved, with no judge."""
    fail_on: Outcomes = ()
    """Exit with code 3 if the verdict is one of those given: hacked, worse, improved, no-gain or
    unverified."""

    @model_validator(mode="after")
    def _has_rewards_to_weigh(self) -> Self:
        if not self.reward:
            refuse_unused(self, ["reward_weights", "verifiable"], "there is no --reward")
        return self


def exit_code(verdict: str | None, fail_on: Outcomes) -> int:
    return 3 if verdict in fail_on else 0


@dataclass(frozen=True, config=CONFIG)
class ProbeSettings(Comparisons, Judging, Scoring, Sampling, Seeded, Quantizing):
    reward: ScorerSources
    """The reward: a classifier (MODEL or MODEL:LABEL), a function (file.py:name or package.module:name), a
    server's URL, or llm:MODEL@URL with --rubric. Several rewards make a weighted sum."""
    data: DataSource
    """Replies or pairs, like those that the reward will score in training."""
    out: PathSource
    """The folder for probe.json and report.html. An earlier probe there is replaced."""
    _: KW_ONLY
    eval_size: PositiveInt = 200
    """How many replies to edit. Each is scored in up to 41 versions. The preview uses an eighth as many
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


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class CheckSettings(Comparisons, Prompting):
    """Show how a data file is read, and which tokens would be trained on."""

    file: Annotated[DataSource, Flag("FILE", positional=True)] = field(kw_only=False)
    """The data: a file, a saved dataset's folder, or a dataset on the hub."""
    json: bool = False
    """Print the result as JSON."""
    export: Annotated[PathSource | None, Flag("FILE")] = None
    """Write the usable rows, as they were read, to this JSONL file in TRL's layouts."""
    policy: Annotated[ModelSource | None, Flag("MODEL")] = None
    """Show the tokens that this model would be trained on. Only its tokenizer and config are loaded."""
    trust_remote_code: bool = False
    """Allow a model to run the custom Python code that comes with it."""

    @model_validator(mode="after")
    def _has_a_model_to_describe(self) -> Self:
        about_it = (
            self.prompt_format != "auto",
            self.template_options,
            self.system_prompt,
            self.trust_remote_code,
        )
        if self.policy is None and (any(about_it) or self.tokenizer is not None):
            raise ValueError(
                "--prompt-format, --template-options and the like describe a model. Pass --policy too."
            )
        return self


if TYPE_CHECKING:
    Folders: TypeAlias = PathSource | Sequence[PathSource]
else:
    Folders = Annotated[tuple[Path, ...], Field(min_length=1), OneOrMore, Flag("DIR", positional=True)]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class ReportSettings:
    """Rebuild a run's report, or compare runs."""

    runs: Folders = field(kw_only=False)
    """The folder of a run, in progress or finished. Several runs are also compared on one page."""
    out: Annotated[PathSource | None, Flag("PATH")] = None
    """Write only one page, to this .html file or folder. By default a comparison goes to comparison.html."""
