"""What passes between the driver and a worker, as JSON."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal

Side = Literal["kleash", "peer"]
Task = Literal["ppo", "rloo", "dpo", "reward", "sampler", "help", "matmul"]
Workload = Literal["none", "chat", "fixed", "demo", "pairs", "random"]

BETA = 0.1
RLOO_GROUP = 4
SMOOTHING_REPLIES = 96


@dataclass(frozen=True, kw_only=True)
class Job:
    """One measurement, in one fresh process."""

    part: str
    case: str = ""
    """Within a part, jobs of one case are compared with each other."""
    name: str = "kleash"
    side: Side = "kleash"
    task: Task = "ppo"
    workload: Workload = "none"
    policy: str = ""
    steps: int = 2
    batch_size: int = 16
    max_new_tokens: int = 64
    epochs: int = 2
    minibatches: int = 2
    lora_rank: int = 16
    lr: float = 1e-5
    seed: int = 0
    device: str = "cpu"
    dtype: str = "float32"
    threads: int = 1
    card_bytes: int | None = None
    """Leave only this much of a GPU's memory, so that a large card stands in for a small one."""

    critic: str = "head"
    """kleash only."""
    whole_run: bool = False
    """kleash only: calibrate in full, and go on to the export and the verdict."""
    micro_batch: int = 4
    """Peer only: replies or pairs in one pass."""
    critic_lr: float | None = None
    """Peer only: by default TRL gives its critic the policy's rate."""

    target: float | None = None
    """End the run once the smoothed reward minus beta times KL is this high."""
    most_replies: int | None = None
    """Sets `steps`, so that runs with different batches give up at the same point."""

    prompts: int = 1000
    vocabulary: int = 1000
    width: int = 256
    """These three size the random workload."""

    options: dict[str, Any] = field(default_factory=dict)
    """Further arguments for kleash's function or the peer's config."""

    def __post_init__(self) -> None:
        if self.most_replies is not None:
            object.__setattr__(self, "steps", self.most_replies // self.batch_size)

    @property
    def prompts_per_step(self) -> int:
        return self.batch_size // RLOO_GROUP if self.task == "rloo" else self.batch_size

    @property
    def title(self) -> str:
        seed = f"seed {self.seed}" if self.seed or self.target is not None else ""
        return ", ".join(filter(None, (self.part, self.case, self.name, seed)))

    def changed(self, changes: Mapping[str, Any]) -> "Job":
        """A name that is not a field becomes one of `options`."""
        own = {one.name for one in fields(self)}
        options = {name: value for name, value in changes.items() if name not in own}
        known = {name: value for name, value in changes.items() if name in own}
        return replace(self, **{**known, "options": {**self.options, **options}})


@dataclass(frozen=True)
class Inputs:
    """A workload, ready for either side."""

    policy: str = ""
    reward_model: str | None = None
    rows: list[dict[str, Any]] = field(default_factory=list)
    batches: list[list[dict[str, Any]]] = field(default_factory=list)
    """The rows that kleash will take in each step, for the peer to take too."""
    sentiment: dict[str, Any] | None = None
    """The arguments of `Sentiment`, where that is the reward."""
