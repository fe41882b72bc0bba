"""Settings of `ppo`."""

from dataclasses import KW_ONLY
from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeFloat, PositiveFloat, PositiveInt, model_validator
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
from kleash.settings.shared import Sampling, Scoring, Spreading, Training

DEFAULT_BETA = 0.1
DEFAULT_TARGET_KL = 6.0


@dataclass(frozen=True, config=CONFIG)
class Optimizing(Reading, Scoring, Sampling, Training):
    """Everything about a PPO run but its leash."""

    policy: ModelSource
    """The model to tune: a hub name, a model or adapter folder, or an earlier run's folder."""
    prompts: DataSource
    """Prompts, as strings or chats. Other columns reach reward functions."""
    reward: ScorerSources
    """MODEL, MODEL:LABEL, file.py:name, package.module:name or a URL. Several make a weighted sum."""
    out: PathSource
    """The run's folder. The same command resumes an unfinished one."""
    _: KW_ONLY
    reference: ModelSource | None = None
    """The frozen model that the leash is tied to. By default, the policy as it starts."""
    steps: PositiveInt = 40
    """How many rollouts to sample and learn from."""
    batch_size: PositiveInt = 16
    """Replies in each rollout."""
    epochs: PositiveInt = 2
    """Passes over each rollout."""
    minibatches: PositiveInt | None = None
    """Optimizer steps in each pass. By default 2."""
    max_update_kl: PositiveFloat | None = None
    """End a rollout's epochs early once the policy is this far from the one that sampled (nats a reply)."""
    clip: PositiveFloat = 0.2
    """How far a token's probability ratio may move from 1 before it stops earning."""
    entropy_bonus: NonNegativeFloat = 0.0
    """Weight of the policy's entropy in the objective."""
    max_kl: PositiveFloat | None = None
    """Stop, and export the policy from before, once a rollout is further than this from the reference."""
    advantage: Literal["gae", "rloo", "grpo"] = "gae"
    """gae learns a critic; rloo and grpo compare several replies to one prompt instead."""
    samples_per_prompt: PositiveInt | None = None
    """Replies to each prompt in a rollout. By default 1 for gae, and 4 for rloo and grpo."""
    critic: Literal["head", "separate"] = "head"
    """A value head on the policy, or on a copy of it that is trained apart."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.95
    """Near 0, advantages trust the critic; at 1, only the rewards that came."""
    value_clip: PositiveFloat = 0.2
    """How far a value may move within a rollout before it stops earning."""
    value_weight: NonNegativeFloat = 0.25
    """Weight of the value loss."""
    normalize_reward: bool = True
    """Scale the reward to mean 0 and deviation 1 on the reference's replies, once for the run."""
    unfinished_penalty: NonNegativeFloat | None = None
    """Taken from a reply that hits the length cap. By default 1, or 0 if most of the reference's do."""
    judge: ScorerSource | None = None
    """An independent measure of quality, never trained against: any reward SPEC, or llm:MODEL@URL."""
    guard: Literal["stop", "watch"] = "stop"
    """stop ends a run that is being hacked and exports its best checkpoint; watch only reports."""
    eval_prompts: DataSource | None = None
    """Prompts to evaluate on. By default some of --prompts are held out."""
    eval_every: PositiveInt | None = None
    """Steps between evaluations. By default there are 5 to 10, and more when the policy moves fast."""
    eval_size: PositiveInt | None = None
    """Replies in each evaluation; the verdict uses twice as many. By default 32 to 512, by the run's size."""

    @property
    def group_size(self) -> int:
        if self.samples_per_prompt is not None or self.advantage == "gae":
            return self.samples_per_prompt or 1
        return next(size for size in (4, 3, 2, 5, 7, self.batch_size) if self.batch_size % size == 0)

    @property
    def minibatch_count(self) -> int:
        return self.minibatches or min(2, self.batch_size)

    @model_validator(mode="after")
    def _fits_the_batch(self) -> Self:
        if self.minibatch_count > self.batch_size:
            raise ValueError(
                f"--minibatches {self.minibatches} is more than --batch-size {self.batch_size}, "
                "so some would be empty. Lower it."
            )
        if self.batch_size % self.group_size:
            raise ValueError(
                f"--batch-size {self.batch_size} is not a multiple of --samples-per-prompt "
                f"{self.group_size}. Change one, so that each prompt's replies stay together."
            )
        if self.max_update_kl is not None and self.epochs * self.minibatch_count == 1:
            raise ValueError("--max-update-kl has no later update to end. Raise --epochs or --minibatches.")
        return self

    @model_validator(mode="after")
    def _suits_the_advantage(self) -> Self:
        if self.advantage == "gae":
            return self
        if self.group_size < 2:
            raise ValueError(
                f"--advantage {self.advantage} compares replies to one prompt. "
                "Give --samples-per-prompt and --batch-size of 2 or more."
            )
        about_critic = ("critic", "gae_lambda", "value_clip", "value_weight")
        refuse_unused(self, about_critic, f"--advantage {self.advantage} has no critic")
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class PPOSettings(Spreading, Optimizing):
    beta: NonNegativeFloat | None = None
    """Weight of the KL penalty: fixed if given alone, and 0 removes the leash."""
    target_kl: PositiveFloat | None = None
    """Steer beta toward this KL, in nats a reply, starting from --beta or 0.1. With neither flag, 6."""

    @property
    def start_beta(self) -> float:
        return DEFAULT_BETA if self.beta is None else self.beta

    @property
    def kl_target(self) -> float | None:
        return DEFAULT_TARGET_KL if self.beta is None and self.target_kl is None else self.target_kl

    @model_validator(mode="after")
    def _can_be_steered(self) -> Self:
        if self.beta == 0 and self.target_kl is not None:
            raise ValueError("--target-kl multiplies beta, so it cannot start from --beta 0. Leave one out.")
        return self
