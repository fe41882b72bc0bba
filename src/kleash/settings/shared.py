"""Groups of settings that several commands take. Each group's docstring is its heading in `--help`."""

from collections.abc import Sequence
from dataclasses import field
from importlib.util import find_spec
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self, TypeAlias
from urllib.parse import urlsplit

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

from kleash.errors import InputError
from kleash.settings.base import (
    CONFIG,
    CodeSources,
    EnvironmentSource,
    Flag,
    OneOrMore,
    RubricSource,
    Texts,
    flag_name,
    is_chat_model,
    refuse_unused,
)

if TYPE_CHECKING:
    Trackers: TypeAlias = str | Sequence[str]
    Layers: TypeAlias = str | Sequence[str]
else:
    Layers = Annotated[tuple[str, ...], OneOrMore, Flag("NAME")]
    Trackers = Annotated[tuple[Literal["tensorboard", "wandb"], ...], OneOrMore, Flag("tensorboard|wandb")]

RewardFormat: TypeAlias = Literal["auto", "template", "pair", "transcript", "plain"]

LRSchedule: TypeAlias = Literal["linear", "cosine", "constant"]

Combination: TypeAlias = Literal["sum", "mean", "min", "mean-minus-spread", "average-weights"]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Running:
    """Device."""

    device: str = "auto"
    """Where models run: cpu, cuda, cuda:N or mps. auto takes the first that is available of cuda, mps and
    cpu."""
    dtype: Literal["auto", "float32", "bfloat16"] = "auto"
    """The precision of matrix multiplications. Trained parameters stay in float32. auto is bfloat16 on CUDA,
    and float32 elsewhere."""
    micro_batch_tokens: PositiveInt | None = None
    """The number of tokens in each micro-batch. It affects only memory and speed. By default it is 1024, or
    4096 on CUDA."""
    trust_remote_code: bool = False
    """Allow a model to run the custom Python code that comes with it."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _spelled_out(cls, dtype: Any) -> str:
        return dtype_name(dtype)


def dtype_name(dtype: Any) -> str:
    name = str(dtype).removeprefix("torch.")
    return {"fp32": "float32", "bf16": "bfloat16"}.get(name, name)


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Quantizing:
    """Quantization."""

    quantize: Literal["4bit"] | None = None
    """Hold the language model's frozen matrices in 4 bits (bitsandbytes NF4). Training is then LoRA, and the
    export is the adapters merged into the unquantized weights. It needs the pip extra bitsandbytes."""

    @model_validator(mode="after")
    def _can_quantize(self) -> Self:
        if self.quantize is None:
            return self
        if getattr(self, "lora_rank", None) == 0:
            raise ValueError(
                "--quantize freezes the weights, and --lora-rank 0 trains them all. Leave one out."
            )
        if getattr(self, "parallel", None) == "fsdp":
            raise ValueError("A 4-bit model cannot be sharded. Pass --parallel ddp, or leave out --quantize.")
        if find_spec("bitsandbytes") is None:
            raise ValueError(
                "--quantize needs bitsandbytes, which is not installed. Run: pip install bitsandbytes"
            )
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Spreading:
    """Several processes."""

    parallel: Literal["auto", "ddp", "fsdp"] = "auto"
    """How processes hold models under torchrun. ddp keeps whole models on each process, fsdp shards them,
    and auto shards only models that are too large."""
    stall_timeout: PositiveFloat = 1800.0
    """Under torchrun, stop with an error once every process has been blocked for this many seconds."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Prompting:
    """Prompt formatting."""

    tokenizer: Annotated[Any, Flag(python_only=True)] = None
    """The tokenizer of a loaded model. By default, the one saved where the model came from."""
    prompt_format: Literal["auto", "chat", "raw"] = "auto"
    """Whether a prompt string is a user turn (chat) or text to continue (raw). auto is chat if the model has
    a chat template."""
    template_options: Annotated[dict[str, Any], Flag("KEY=VALUE")] = field(default_factory=dict)
    """Keyword arguments for the chat template, such as enable_thinking=false."""
    system_prompt: str | None = None
    """A system message for every chat that has none of its own. Rewards and judges get the prompts without
    it."""

    @model_validator(mode="after")
    def _has_a_place_for_the_system_prompt(self) -> Self:
        if self.system_prompt is not None and not self.system_prompt.strip():
            raise ValueError("--system-prompt is empty. Give its text, or leave it out.")
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Stopping:
    """Stop sequences."""

    stop: Texts = ()
    """Stop sequences. A reply ends at the first of these, which is left out of it. On the command line, \\n
    is a newline."""

    @field_validator("stop")
    @classmethod
    def _has_text(cls, stop: tuple[str, ...]) -> tuple[str, ...]:
        if "" in stop:
            raise ValueError("an empty stop sequence would end every reply at once. Leave it out")
        return stop


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Sampling(Stopping, Prompting):
    """Sampling."""

    max_new_tokens: PositiveInt | None = None
    """The length limit of a reply, in tokens. By default it is 64, or less if the model's context has no room
    for that."""
    temperature: float = 1.0
    """The sampling temperature. Replies are sampled from the full softmax, with no top-k or top-p. Only
    `kleash generate` takes 0, for greedy decoding."""

    @field_validator("temperature")
    @classmethod
    def _is_random(cls, temperature: float) -> float:
        if temperature <= 0:
            greedy = ", or --eval-temperature 0 to evaluate greedily" * hasattr(cls, "eval_temperature")
            raise ValueError(f"it must be above 0, because replies are sampled. Try 0.7 or 1{greedy}")
        return temperature


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Acting:
    """Tools and environments."""

    tools: CodeSources = ()
    """Functions that the model may call (file.py:name or package.module:name), with type hints and
    docstrings. They run in this process, with no sandbox."""
    environment: EnvironmentSource | None = None
    """A class (file.py:Name or package.module:Name), of which each episode gets an instance. Its public
    methods are tools, apart from reset, respond and get_reward. With get_reward, --reward may be left out.
    With a dictionary of classes, each row's environment column names one."""
    max_turns: PositiveInt = 8
    """The most turns that the model may take in an episode. One that needs more ends as unfinished."""
    max_episode_tokens: PositiveInt | None = None
    """The length limit of a whole episode with its prompt, in tokens. One that needs more ends as unfinished.
    By default it is the model's context, or 32,768 if that is less."""
    max_tool_tokens: PositiveInt | None = None
    """The length limit of a tool's result, in tokens. In place of a longer one, the model gets an error. By
    default it is 2,048, or half of --max-episode-tokens if that is less."""
    tool_timeout: PositiveFloat = 30.0
    """How many seconds a tool call may take. After that, the model gets an error."""
    tool_threads: NonNegativeInt = 64
    """How many episodes may be running your code at once, in each process, apart from async code, which has
    no limit. 0 runs it on the main thread, one call at a time, where only async tools can be timed out."""

    @property
    def has_episodes(self) -> bool:
        return bool(self.tools) or self.environment is not None

    @model_validator(mode="after")
    def _has_something_to_act_on(self) -> Self:
        if not self.has_episodes:
            names = ("max_turns", "max_episode_tokens", "max_tool_tokens", "tool_timeout", "tool_threads")
            refuse_unused(self, names, "there are no --tools and no --environment")
        elif getattr(self, "max_staleness", 0):
            raise ValueError(
                "--max-staleness cannot be used with --tools or --environment, whose later turns cannot be "
                "sampled during the update. Leave it out."
            )
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Seeded:
    """Seed."""

    seed: Annotated[int, Field(ge=0, lt=2**63)] = 0
    """The random seed, which determines every random choice."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Calling(Running):
    """Servers."""

    server_timeout: PositiveFloat = 30.0
    """How many seconds a reward or judge server has for its whole answer, before the request is retried. A
    vLLM server may make no progress for this long."""


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Serving(Calling):
    """Sampler."""

    sampler: Annotated[str, Flag("local|vllm|URL")] = "local"
    """What samples the replies. local is kleash's own sampler. vllm starts the vllm command on PATH, and
    stops it at the end. A URL is a vLLM server that is running."""

    @field_validator("sampler")
    @classmethod
    def _is_a_sampler(cls, sampler: str) -> str:
        if sampler not in ("local", "vllm") and not _is_url(sampler):
            raise ValueError("give local, vllm, or a server's URL such as http://localhost:8000")
        return sampler

    @model_validator(mode="after")
    def _suits_vllm(self) -> Self:
        if self.sampler == "local":
            refuse_unused(self, ["max_staleness"], "the local sampler cannot work during the update")
            return self
        for name in ("temperature", "eval_temperature"):
            # vLLM refuses a higher one, and silently raises a lower one.
            if (value := getattr(self, name, None)) and not 0.01 <= value <= 2:
                raise ValueError(
                    f"{flag_name(name)} is {value:g}, and vLLM samples only at 0.01 to 2. Change it, or pass "
                    "--sampler local."
                )
        if getattr(self, "quantize", None):
            raise ValueError(
                "--quantize cannot be used with a server, which would hold other weights than the quantized "
                "ones that are trained on. Leave it out, or pass --sampler local."
            )
        return self


def _is_url(text: str) -> bool:
    try:
        parts = urlsplit(text)
        return (
            parts.scheme in ("http", "https")
            and bool(parts.hostname)
            and parts.port != 0
            and text.isprintable()
        )
    except ValueError:
        return False


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Scoring(Calling):
    """Rewards."""

    reward_format: RewardFormat = "auto"
    """How a prompt and its reply reach a classifier or a server: through a chat template, as a pair of texts,
    as a Human/Assistant transcript, or as plain prompt + reply. auto uses the format that a classifier was
    trained on if its files tell, and otherwise says what it chose. With template, a reward function gets
    messages even for string prompts."""
    rubric: RubricSource | None = None
    """The criteria by which a reward llm:MODEL@URL grades each reply: a file, or the name of a column that
    holds each row's own."""
    reward_weights: Annotated[tuple[float, ...], Flag("WEIGHT")] = ()
    """One weight for each --reward, in order. By default each weight is 1."""
    combine: Combination | None = None
    """How to combine an ensemble's members (by default, mean) or, if there is no ensemble, several rewards
    (by default, sum)."""
    spread_weight: NonNegativeFloat = 1.0
    """Under --combine mean-minus-spread, how many standard deviations between the members to subtract from
    their mean."""

    @model_validator(mode="after")
    def _has_something_to_combine(self) -> Self:
        if self.combine != "mean-minus-spread":
            refuse_unused(self, ["spread_weight"], "--combine is not mean-minus-spread")
        if not getattr(self, "reward", True):
            refuse_unused(self, ["combine", "reward_format"], "there is no --reward")
        return self

    @model_validator(mode="after")
    def _gives_a_chat_model_a_rubric(self) -> Self:
        if not any(map(is_chat_model, getattr(self, "reward", None) or ())):
            refuse_unused(self, ["rubric"], "no --reward is a chat model, llm:MODEL@URL")
        elif self.rubric is None:
            raise ValueError(
                "A chat model as a reward needs --rubric: a file of criteria, or the name of a column. To "
                "have it compare replies instead, pass it as --judge."
            )
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Judging(Calling):
    """Judge."""

    judge_format: RewardFormat = "auto"
    """How a prompt and its reply reach a judge that is a classifier, a server or a function. The formats are
    those of --reward-format."""
    judge_rubric: RubricSource | None = None
    """The criteria by which a judge llm:MODEL@URL compares two replies, in place of general quality: a file,
    or the name of a column."""

    @model_validator(mode="after")
    def _has_a_judge(self) -> Self:
        if getattr(self, "judge", True) is None:
            refuse_unused(self, ["judge_format"], "there is no --judge")
        if not is_chat_model(getattr(self, "judge", None)):
            refuse_unused(self, ["judge_rubric"], "--judge is not a chat model, llm:MODEL@URL")
        return self


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Training(Seeded, Quantizing, Running):
    """Training."""

    lr: NonNegativeFloat | None = None
    """The peak learning rate. The default depends on the model's hidden size and on whether LoRA is used."""
    lr_schedule: LRSchedule = "linear"
    """How the learning rate changes after warmup. linear and cosine decay toward 0 at the end of the run."""
    warmup_steps: NonNegativeInt | None = None
    """The number of steps over which the learning rate rises linearly to its peak. By default it is 0 for
    ppo, and 5% of the run for sft, reward and dpo."""
    weight_decay: NonNegativeFloat = 0.0
    """AdamW's decoupled weight decay, on trained matrices but not on biases and norms."""
    lora_rank: NonNegativeInt | None = None
    """The rank of the LoRA adapters; 0 is full fine-tuning. By default it is 16, or 0 for a model with under
    50 million parameters, unless --quantize or another LoRA setting is given."""
    lora_alpha: PositiveFloat | None = None
    """LoRA's alpha: an adapter's output is scaled by alpha / rank. By default it is twice the rank."""
    lora_targets: Layers = ()
    """The layers to adapt, by the ends of their names, such as q_proj v_proj. By default, every linear layer
    but the output layer."""
    max_grad_norm: PositiveFloat = 1.0
    """The threshold for gradient-norm clipping."""
    gradient_checkpointing: bool = False
    """Recompute activations in the backward pass. This saves much memory, and costs one more forward pass."""
    export_dtype: Literal["float32", "bfloat16"] = "float32"
    """The precision of the exported model's weights. bfloat16 halves its size, but rounds part of the update
    away; kleash measures how much."""
    checkpoint_every: PositiveInt | None = None
    """The number of steps between checkpoints. By default it is a tenth of the run."""
    keep_checkpoints: PositiveInt = 2
    """How many of the newest checkpoints to keep on disk."""
    trackers: Trackers = ()
    """Also log each step's metrics to these trackers. Each needs the pip extra of the same name."""

    def require_steps_after_warmup(self, steps: int) -> None:
        if (self.warmup_steps or 0) >= steps:
            raise InputError(
                f"--warmup-steps is {self.warmup_steps} and the run has {steps} steps, so the learning rate "
                "would never reach its peak. Lower it, or train for longer."
            )

    @field_validator("lora_targets")
    @classmethod
    def _split_at_commas(cls, targets: tuple[str, ...]) -> tuple[str, ...]:
        return tuple(name.strip() for target in targets for name in target.split(","))

    @model_validator(mode="after")
    def _has_adapters(self) -> Self:
        if self.lora_rank == 0:
            refuse_unused(self, ["lora_alpha", "lora_targets"], "--lora-rank 0 trains no adapters")
        return self

    @field_validator("export_dtype", mode="before")
    @classmethod
    def _export_dtype_spelled_out(cls, dtype: Any) -> str:
        return dtype_name(dtype)

    @field_validator("trackers")
    @classmethod
    def _are_installed(cls, trackers: tuple[str, ...]) -> tuple[str, ...]:
        if missing := [name for name in trackers if find_spec(name) is None]:
            raise ValueError(f"that is not installed. Run: pip install {' '.join(missing)}")
        return trackers


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class PolicyTraining(Training):
    """Starting adapter."""

    train_adapter: bool = False
    """Go on training the LoRA adapter that --policy comes with. By default that adapter is merged into the
    weights, and a new one is trained."""

    @model_validator(mode="after")
    def _keeps_the_adapter_as_it_is(self) -> Self:
        if self.train_adapter:
            refuse_unused(self, ["lora_rank", "lora_alpha", "lora_targets"], "the adapter has its own")
            if getattr(self, "sampler", "local") != "local":
                raise ValueError("--train-adapter needs --sampler local. Leave one out.")
        return self
