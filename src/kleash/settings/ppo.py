"""Settings of `ppo` and `sweep`."""

import inspect
from collections.abc import Callable, Sequence
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    WrapValidator,
    model_validator,
)
from pydantic.dataclasses import dataclass
from pydantic_core import ArgsKwargs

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
from kleash.settings.shared import Acting, Judging, PolicyTraining, Sampling, Scoring, Serving, Spreading

DEFAULT_BETA = 0.1

DEFAULT_TARGET_KL = 6.0

DEFAULT_ROLLOUTS_MB = 50.0


def _require_plain_function(callback: Any) -> Any:
    if not callable(callback):  # Such as a TrainerCallback of transformers.
        raise ValueError("give a function, which is called with a kleash.StepRecord after each step")
    if inspect.iscoroutinefunction(callback):
        raise ValueError("it must be a plain function, not an async one")
    return callback


AdvantageFunction: TypeAlias = Callable[[Any], Any]

if TYPE_CHECKING:
    from kleash.stages.callbacks import StepRecord

    Advantage: TypeAlias = Literal["gae", "rloo", "grpo"] | AdvantageFunction
    Callbacks: TypeAlias = Sequence[Callable[[StepRecord], object]]
else:
    _or_a_function = WrapValidator(lambda value, validate: value if callable(value) else validate(value))
    Advantage = Annotated[Literal["gae", "rloo", "grpo"], _or_a_function]
    _Callback = Annotated[Any, AfterValidator(_require_plain_function)]
    Callbacks = Annotated[tuple[_Callback, ...], OneOrMore, Flag(python_only=True)]


@dataclass(frozen=True, config=CONFIG)
class Optimizing(Reading, Serving, Judging, Scoring, Acting, Sampling, PolicyTraining):
    """Every setting of a PPO run except its KL coefficient, which `sweep` varies."""

    policy: ModelSource
    """The model to train: a hub name, a model or adapter folder, or an earlier run's folder."""
    prompts: DataSource
    """Prompts, as strings or chats. The file's other columns are passed to reward functions."""
    reward: ScorerSources
    """The reward: a classifier (MODEL or MODEL:LABEL), a function (file.py:name or package.module:name), a
    server's URL, or llm:MODEL@URL with --rubric. Several rewards make a weighted sum."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    reference: ModelSource | None = None
    """The frozen reference model, from which KL is measured. By default it is the starting policy."""
    steps: PositiveInt = 40
    """The number of PPO steps. Each samples one rollout (a batch of replies) and trains on it. A larger
    number than before extends the run in --out."""
    batch_size: PositiveInt = 16
    """The number of replies in each rollout, over all processes."""
    epochs: PositiveInt = 2
    """The number of PPO epochs: passes over each rollout."""
    minibatches: PositiveInt | None = None
    """The number of minibatches in each epoch. Each is one optimizer step. By default it is 2."""
    max_staleness: Annotated[int, Field(ge=0, le=1)] = 0
    """With a server as --sampler, 1 samples the next rollout during this update, so that it comes from a
    policy that is one step old."""
    max_update_kl: PositiveFloat | None = None
    """Stop a rollout's epochs early once the approximate KL between the old and the current policy exceeds
    this, in nats per reply."""
    clip: PositiveFloat = 0.2
    """The PPO clip range (epsilon): probability ratios are clipped to within this distance of 1."""
    clip_high: PositiveFloat | None = None
    """A separate upper clip range, as in DAPO: ratios are clipped to between 1 - --clip and 1 + this. By
    default it equals --clip."""
    entropy_bonus: NonNegativeFloat = 0.0
    """The coefficient of the entropy bonus."""
    sft_data: DataSource | None = None
    """Demonstrations, in any layout that sft reads. Their supervised loss is added to PPO's, so that the
    policy keeps what they show. Each step takes --batch-size of them."""
    sft_weight: NonNegativeFloat = 0.5
    """The coefficient of the loss on --sft-data. At 0 that loss is only logged."""
    max_kl: PositiveFloat | None = None
    """End the run once a rollout's KL from the reference exceeds this, in nats per reply, and export the
    policy from before the last update."""
    advantage: Advantage = "gae"
    """The advantage estimator. gae trains a critic. rloo and grpo need none: they compare several replies to
    the same prompt. In Python, it may be a function of each group's rewards."""
    samples_per_prompt: PositiveInt | None = None
    """The group size: how many replies to sample for each prompt. By default it is 1 for gae, and 4 for rloo
    and grpo."""
    critic: Literal["head", "separate"] = "head"
    """The critic is a value head on the policy (head), or on a separately trained copy of it (separate)."""
    gae_lambda: Annotated[float, Field(ge=0, le=1)] = 0.95
    """The GAE lambda. 0 gives one-step TD advantages, and 1 gives Monte Carlo returns minus the critic's
    value."""
    value_clip: PositiveFloat = 0.2
    """The clip range of the value loss, around the critic's predictions before the update."""
    value_weight: NonNegativeFloat = 0.25
    """The coefficient of the value loss."""
    normalize_reward: bool = True
    """Normalize the reward to mean 0 and standard deviation 1 on the reference's replies. The scale is set
    once, before training."""
    unfinished_penalty: NonNegativeFloat | None = None
    """The penalty subtracted from the normalized reward of a reply that hits --max-new-tokens. By default it
    is 1, or 0 if most of the reference's replies hit that limit."""
    judge: ScorerSource | None = None
    """An independent measure of quality, which is never trained against. It takes any form that a reward
    does, or llm:MODEL@URL for a chat model. It can be added to a run that had none."""
    guard: Literal["stop", "watch"] = "stop"
    """What to do when an evaluation shows reward hacking. stop ends the run and exports its best checkpoint;
    watch only reports it."""
    eval_prompts: DataSource | None = None
    """The prompts to evaluate on. By default some of --prompts are held out."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations. By default a run has 5 to 10 evaluations, and more if KL grows
    fast."""
    eval_size: PositiveInt | None = None
    """The number of replies in each evaluation; the verdict uses twice as many. By default it is 32 to 512,
    depending on the run's size."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature of the replies that are evaluated; 0 is greedy decoding. By default it is
    --temperature, at which KL is always measured."""
    verifiable: bool = False
    """The reward is ground truth, such as an exact match. Its rise on held-out prompts can then give the
    verdict improved, with no judge."""
    rollouts_mb: NonNegativeFloat = DEFAULT_ROLLOUTS_MB
    """The size limit of rollouts.jsonl, the log of training replies, in megabytes. Each time that it is
    passed, every other group of replies is dropped. 0 writes no such file."""

    @property
    def group_size(self) -> int:
        if self.samples_per_prompt is not None or self.advantage == "gae":
            return self.samples_per_prompt or 1
        return next(size for size in (4, 3, 2, 5, 7, self.batch_size) if self.batch_size % size == 0)

    @property
    def minibatch_count(self) -> int:
        return self.minibatches or min(2, self.batch_size)

    @model_validator(mode="before")
    @classmethod
    def _may_lack_a_reward(cls, given: Any) -> Any:
        """An environment may give the reward. The argument has no default, since `out` comes after it."""
        named = isinstance(given, ArgsKwargs) and len(given.args) < 3 and given.kwargs
        if named and named.get("environment") is not None and named.get("reward") is None:
            return ArgsKwargs(given.args, {**named, "reward": ()})
        return given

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
            raise ValueError(
                "--max-update-kl has nothing to stop early, since each rollout gets only one optimizer step. "
                "Raise --epochs or --minibatches."
            )
        if self.epochs * self.minibatch_count == 1:
            refuse_unused(self, ["clip_high"], "every ratio is 1 when a rollout gets only one optimizer step")
        return self

    @model_validator(mode="after")
    def _outlasts_the_warmup(self) -> Self:
        self.require_steps_after_warmup(self.steps)
        return self

    @model_validator(mode="after")
    def _has_data_to_weigh(self) -> Self:
        if self.sft_data is None:
            refuse_unused(self, ("sft_weight",), "there is no --sft-data")
        return self

    @model_validator(mode="after")
    def _suits_the_advantage(self) -> Self:
        if self.advantage == "gae":
            return self
        chosen = "an advantage function" if callable(self.advantage) else f"--advantage {self.advantage}"
        if self.group_size < 2:
            raise ValueError(
                f"{chosen[0].upper()}{chosen[1:]} compares replies to one prompt. "
                "Give --samples-per-prompt and --batch-size of 2 or more."
            )
        about_critic = ("critic", "gae_lambda", "value_clip", "value_weight")
        refuse_unused(self, about_critic, f"{chosen} has no critic")
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class PPOSettings(Spreading, Optimizing):
    beta: NonNegativeFloat | None = None
    """The coefficient of the KL penalty (the leash); 0 removes the penalty. Beta stays fixed unless
    --target-kl is also given."""
    target_kl: PositiveFloat | None = None
    """The target of the adaptive KL controller, in nats per reply. Beta starts at --beta, or else 0.1. With
    neither flag, the target is 6."""
    target_kl_per_token: PositiveFloat | None = None
    """Instead of --target-kl, a target that scales with length: this many nats for each token of the
    reference's mean reply. For long replies, start with 0.1."""
    callbacks: Callbacks = ()
    """Functions that get a StepRecord after each step, and end the run by returning True."""

    @property
    def start_beta(self) -> float:
        return DEFAULT_BETA if self.beta is None else self.beta

    @property
    def effective_target_kl(self) -> float | None:
        """None if beta is fixed, or if the target depends on the length of the replies."""
        is_default = self.beta is None and self.target_kl is None and self.target_kl_per_token is None
        return DEFAULT_TARGET_KL if is_default else self.target_kl

    @model_validator(mode="after")
    def _can_be_steered(self) -> Self:
        if self.target_kl is not None and self.target_kl_per_token is not None:
            raise ValueError("--target-kl and --target-kl-per-token both set the target KL. Leave one out.")
        if self.beta == 0 and (self.target_kl or self.target_kl_per_token):
            raise ValueError(
                "The adaptive KL controller multiplies beta, so it cannot start from --beta 0. "
                "Leave out --beta or the target KL."
            )
        return self


if TYPE_CHECKING:
    Betas: TypeAlias = float | Sequence[float]
else:
    Betas = Annotated[tuple[NonNegativeFloat, ...], Field(min_length=1), OneOrMore, Flag("BETA")]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class SweepSettings(Optimizing):
    betas: Betas
    """The KL coefficients to try. Each gets a ppo run with that fixed beta, in its own folder under --out."""
