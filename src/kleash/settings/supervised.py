"""Settings of `sft`, `reward` and `dpo`."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, Flag, ModelSource, PathSource, ScorerSource
from kleash.settings.reading import Comparisons
from kleash.settings.shared import (
    Judging,
    PolicyTraining,
    Prompting,
    RewardFormat,
    Sampling,
    Spreading,
    Training,
)


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Supervised(Comparisons, Spreading, Training):
    """Supervised training."""

    eval_data: DataSource | None = None
    """The data to evaluate on. By default a tenth of the prompts are held out."""
    epochs: PositiveInt = 1
    """The number of passes over the data."""
    batch_size: PositiveInt | None = None
    """The number of examples or pairs in each optimizer step. By default it is 16, rising to 128 for large
    datasets."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """The maximum sequence length, in tokens. A longer text loses the start of its prompt, then the end of
    its reply. By default it is the model's context length."""


@dataclass(frozen=True, config=CONFIG)
class SFTSettings(Prompting, Supervised, PolicyTraining):
    policy: ModelSource
    """The model to train: a hub name, a model or adapter folder, or an earlier run's folder."""
    data: DataSource
    """Prompts with replies, or conversations. From preference pairs, the chosen replies are used."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    chat_template: Annotated[PathSource | None, Flag("JINJA")] = None
    """A Jinja file with a chat template to train on, in place of the model's own. The export keeps it."""


@dataclass(frozen=True, config=CONFIG)
class RewardSettings(Supervised):
    base: ModelSource
    """The decoder or encoder to start from. An existing reward model keeps its head; any other model gets a
    new one."""
    data: DataSource
    """Preference data, in any layout that `kleash check` reports as pairs."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    tokenizer: Annotated[Any, Flag(python_only=True)] = None
    """The tokenizer of a loaded model. By default, the one saved where the model came from."""
    reward_format: RewardFormat = "auto"
    """How a prompt and its reply reach the model: template, pair, transcript or plain. The format is stored
    with the model, and used whenever it scores. auto is template if the base has a chat template, transcript
    for chats, and otherwise plain."""
    centring: NonNegativeFloat = 0.01
    """The coefficient of the penalty (chosen score + rejected score)^2, which keeps scores centred on 0."""
    members: PositiveInt = 1
    """Train an ensemble of this many models, each on its own bootstrap resample of the pairs. Under LoRA they
    share one base model."""
    implicit: bool = False
    """Fit no scoring head. Tune --base as a language model instead, and score a reply by how much likelier
    its tokens have become. Give the SFT model as --base."""
    augment: bool = False
    """Also train on counterfactual pairs, in which a reply beats a padded, flattering, repetitive, off-topic
    or cut-off version of itself. A plain model is fitted too, to compare with, so it takes about three times
    as long."""

    @model_validator(mode="after")
    def _exports_what_it_trains(self) -> Self:
        """An ensemble's scale is measured on its members as they were trained."""
        if self.members > 1 and (self.quantize or self.export_dtype != "float32"):
            raise ValueError(
                "An ensemble is trained unquantized and exported in float32. Leave out --members, or "
                "--quantize and --export-dtype."
            )
        return self

    @model_validator(mode="after")
    def _suits_an_implicit_reward(self) -> Self:
        """Its score is a small difference between two models, which rounding their weights would swamp."""
        if self.implicit and (self.members > 1 or self.quantize or self.export_dtype != "float32"):
            raise ValueError(
                "--implicit fits one model, trained unquantized and exported in float32. Leave out "
                "--members, --quantize and --export-dtype."
            )
        return self


@dataclass(frozen=True, config=CONFIG)
class DPOSettings(Judging, Sampling, Supervised, PolicyTraining):
    policy: ModelSource
    """The model to train: a hub name, a model or adapter folder, or an earlier run's folder."""
    data: DataSource
    """Preference data, in any layout that `kleash check` reports as pairs."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    reference: ModelSource | None = None
    """The frozen reference model, from which KL is measured. By default it is the starting policy."""
    beta: PositiveFloat = 0.1
    """DPO's beta, the coefficient of its implicit KL penalty. A larger beta keeps the policy closer to the
    reference."""
    judge: ScorerSource | None = None
    """An independent measure of quality. It takes any form that a reward does, or llm:MODEL@URL for a chat
    model."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations, which sample replies to measure KL. By default a run has 4
    evaluations."""
    eval_size: PositiveInt | None = None
    """The number of replies in each evaluation; the verdict uses twice as many. By default it is 8 to 256,
    depending on the run's size."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature of the replies that are evaluated; 0 is greedy decoding. By default it is
    --temperature, at which KL is always measured."""
