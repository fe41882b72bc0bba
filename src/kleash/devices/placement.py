"""The device that models run on, the precision of their matrix products, and the size of a micro-batch."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from kleash.devices.memory import free_memory, keep_freed_memory
from kleash.errors import InputError, KleashError, brief
from kleash.settings.shared import Running, Training
from kleash.terminal import warn
from kleash.world import world

LINEAR_LAYERS = (nn.Linear, Conv1D)

# The logits allowed per micro-batch token. They are far smaller than its activations.
_LOGITS = 8000

_CACHED_TOKENS = 16_384
# On a CPU, bf16 is chosen to save memory, so the KV cache is kept small beside the weights.
_HOST_BF16_CACHE_BYTES = 2**29
# The share of free memory that the KV cache may take. The rest is for reading prompts, and for logits.
_CACHE_SHARE = 0.7

KEPT_HIDDEN_BYTES = 2**29
"""The most that the sampler keeps of its float32 hidden states. No other pass keeps a whole rollout's."""

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


T = TypeVar("T")

HOST = torch.device("cpu")


@dataclass
class TokenBudget:
    """The tokens in a micro-batch. It is halved, for every model that shares it, when memory runs out."""

    tokens: int


@dataclass(frozen=True)
class Placement:
    device: torch.device
    dtype: torch.dtype
    budget: TokenBudget
    checkpointing: bool = False
    sharded: bool = False
    quantized: bool = False
    """Whether the frozen matrices of the blocks are held in 4 bits."""
    streamed: bool = False
    """Whether matrices stay in their files, and are read for each use. A model is so until it is sharded."""

    @classmethod
    def choose(
        cls, settings: Running, quantize: str | None = None, planned: torch.device | None = None
    ) -> "Placement":
        """`planned` is a GPU that this machine lacks, for a memory estimate."""
        device = planned or _device(settings.device)
        if device == HOST:
            keep_freed_memory()
        if settings.dtype == "auto":
            is_bf16 = device.type == "cuda" and (
                planned is not None or torch.cuda.is_bf16_supported(including_emulation=False)
            )
        else:
            is_bf16 = settings.dtype == "bfloat16"
        tokens = settings.micro_batch_tokens or (4096 if device.type == "cuda" else 1024)
        checkpointing = isinstance(settings, Training) and settings.gradient_checkpointing
        dtype = torch.bfloat16 if is_bf16 else torch.float32
        return cls(device, dtype, TokenBudget(tokens), checkpointing, quantized=quantize is not None)

    @property
    def micro_batch_tokens(self) -> int:
        return self.budget.tokens

    @property
    def is_float32(self) -> bool:
        return self.dtype == torch.float32

    def cached_tokens(self, bytes_per_token: int) -> int:
        """The size of KV cache to plan memory for. The real one adapts: see `cache_capacity`."""
        if self.device == HOST and not self.is_float32:
            return min(_CACHED_TOKENS, _HOST_BF16_CACHE_BYTES // max(bytes_per_token, 1))
        return _CACHED_TOKENS

    def cache_capacity(self, bytes_per_token: int) -> int:
        """The tokens that a KV cache may hold now. Only on CUDA do ever more rows decode ever faster."""
        fitting = int(_CACHE_SHARE * free_memory(self.device)) // max(bytes_per_token, 1)
        return fitting if self.device.type == "cuda" else min(fitting, self.cached_tokens(bytes_per_token))

    def room_for_histories(self, bytes_per_token: int) -> int:
        """The tokens that may be kept between turns: half of the memory that a full KV cache leaves."""
        return int((1 - _CACHE_SHARE) / 2 * free_memory(self.device)) // max(bytes_per_token, 1)

    @property
    def logits(self) -> int:
        """The most logits in one tensor, however large the batch and the vocabulary are."""
        return _LOGITS * self.micro_batch_tokens

    @property
    def unsharded(self) -> "Placement":
        """How a model runs in one process. One that is too large for that is streamed through the device."""
        return replace(self, sharded=False, streamed=True) if self.sharded else self

    @property
    def resolved(self) -> dict[str, object]:
        dtype = str(self.dtype).removeprefix("torch.")
        return {
            "device": str(self.device),
            "dtype": dtype,
            "processes": world().size,
            "sharded": self.sharded,
        }

    def autocast(self) -> torch.autocast:
        if not torch.is_autocast_enabled(self.device.type):
            # Inside a caller's own autocast block, torch would keep bf16 copies from before the last update.
            torch.clear_autocast_cache()
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=not self.is_float32, cache_enabled=not self.sharded
        )

    def retry_on_oom(self, work: Callable[[], T]) -> T:
        """Call `work`, which must be safe to repeat, halving the micro-batch each time memory runs out."""
        while True:
            try:
                return work()
            except (RuntimeError, MemoryError) as error:
                if isinstance(error, RuntimeError) and not any(text in str(error) for text in _OUT_OF_MEMORY):
                    raise
                cause = brief(error)
            # Outside the handler, whose traceback holds the failed pass's tensors.
            self._halve(cause)
            gc.collect()

    def _halve(self, cause: str) -> None:
        half = self.micro_batch_tokens // 2
        if self.sharded:
            # Not a KleashError: the others are waiting inside a pass, where they cannot be told.
            raise MemoryError(
                "Under FSDP a forward pass cannot be retried. "
                f"Resume with --micro-batch-tokens {max(half, 1)}. {cause}"
            )
        if not half:
            raise KleashError(
                f"Memory ran out on a single sequence ({cause}). Use --gradient-checkpointing, "
                "--lora-rank or shorter texts."
            )
        self.budget.tokens = half
        warn(f"Memory ran out, so trying again with --micro-batch-tokens {half}.", from_any_process=True)


def _device(name: str) -> torch.device:
    processes = world()
    if name == "auto":
        has_mps = processes.size == 1 and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if processes.size > 1 and name == "mps":
        raise InputError("Apple's MPS cannot be shared between processes. Launch one, or pass --device cpu.")
    if processes.local_size > 1 and name.startswith("cuda:"):
        raise InputError(f"Processes cannot share --device {name}. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    try:
        device = torch.device(
            f"cuda:{processes.local_rank}" if name == "cuda" and processes.size > 1 else name
        )
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used here ({brief(error)}). Pass cpu, or leave the flag out."
        ) from None
    return device
