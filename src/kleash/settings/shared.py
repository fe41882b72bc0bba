"""Groups of settings that several commands take."""

from collections.abc import Sequence
from dataclasses import field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag, OneOrMore, Texts, refuse_unused

if TYPE_CHECKING:
    Trackers: TypeAlias = str | Sequence[str]
else:
    Trackers = Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMore, Flag("tensorboard|wandb")]

Combination: TypeAlias = Literal["sum", "mean", "min", "mean-minus-spread", "average-weights"]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Running:
    """Where and how models run."""

    device: str = "auto"
    """cpu, cuda, cuda:N or mps. auto takes the first of cuda, mps and cpu that is there."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """Precision of matrix products; trained weights stay float32. auto is bfloat16 on CUDA, else float32."""
    micro_batch_tokens: PositiveInt | None = None
    """Tokens in one pass through a model: memory and speed only. By default 1024, or 4096 on CUDA."""
    trust_remote_code: bool = False
    """Let a model run the Python code that comes with it."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _spelled_out(cls, dtype: Any) -> str:
        name = str(dtype).removeprefix("torch.")
        return {"fp32": "float32", "bf16": "bfloat16"}.get(name, name)


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Spreading:
    """What the commands take that run on several processes."""

    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """Under torchrun, whole models on each process (ddp), or shards (fsdp). auto shards what is too big."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Prompting:
    """How prompts become a policy's tokens."""

    tokenizer: Annotated[Any, Flag(python_only=True)] = None
    """The tokenizer of a loaded model. By default, the one saved where the model came from."""
    prompt_format: Literal["auto", "chat", "raw"] = "auto"
    """A prompt string is a user turn (chat) or text to continue (raw). auto: chat, given a template."""
    template_options: Annotated[dict[str, Any], Flag("KEY=VALUE")] = field(default_factory=dict)
    """Options for the chat template, such as enable_thinking=false."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Sampling(Prompting):
    """How replies are drawn."""

    max_new_tokens: PositiveInt | None = None
    """The most tokens in a reply. By default 64, or fewer if the model's context needs it."""
    temperature: float = 1.0
    """Divides the logits. Replies come from the whole softmax, with no top-k or top-p."""
    stop: Texts = ()
    """End a reply at this text, which is left out of it. On the command line, \\n is a new line."""

    @field_validator("temperature")
    @classmethod
    def _is_random(cls, temperature: float) -> float:
        if temperature <= 0:
            raise ValueError("it must be above 0, because replies are sampled. Try 0.7 or 1")
        return temperature

    @field_validator("stop")
    @classmethod
    def _has_text(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty text would end every reply at once. Leave it out")
        return stop


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Seeded:
    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """Decides every random choice."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Calling(Running):
    """How a reward or judge is called."""

    server_timeout: PositiveFloat = 30.0
    """Seconds to wait for a reward or judge server before trying again."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Scoring(Calling):
    """How several rewards combine."""

    reward_weights: Annotated[tuple[float, ...], Flag("WEIGHT")] = ()
    """One weight for each --reward, in order. By default each is 1."""
    combine: Combination | None = None
    """How an ensemble's members combine (by default, mean) or, with no ensemble, several rewards (sum)."""
    spread_weight: NonNegativeFloat = 1.0
    """How many times the members' standard deviation mean-minus-spread takes away."""

    @model_validator(mode="after")
    def _has_something_to_combine(self) -> Self:
        if self.combine != "mean-minus-spread":
            refuse_unused(self, ["spread_weight"], "--combine is not mean-minus-spread")
        if not getattr(self, "reward", True):
            refuse_unused(self, ["combine"], "there is no --reward")
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Training(Seeded, Running):
    """What every training command takes."""

    lr: NonNegativeFloat | None = None
    """Peak learning rate, annealed toward 0. By default it follows the model's width and --lora-rank."""
    lora_rank: NonNegativeInt | None = None
    """Rank of the LoRA adapters; 0 trains every weight. By default 16, or 0 below 50 million weights."""
    max_grad_norm: PositiveFloat = 1.0
    """A gradient longer than this is scaled down to it."""
    gradient_checkpointing: bool = False
    """Compute each layer again in the backward pass: far less memory, for one more forward pass."""
    checkpoint_every: PositiveInt | None = None
    """Steps between checkpoints. By default a tenth of the run."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints stay on disk."""
    trackers: Trackers = ()
    """Also send each step's metrics here. Each needs the extra of its name."""

    @field_validator("trackers")
    @classmethod
    def _are_installed(cls, trackers: tuple[str, ...]) -> tuple[str, ...]:
        if missing := [name for name in trackers if find_spec(name) is None]:
            raise ValueError(f"that is not installed. Run: pip install {' '.join(missing)}")
        return trackers
