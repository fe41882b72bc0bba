"""The device that models run on, the precision of their matrix products, and the size of a pass."""

import gc
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TypeVar

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from kleash.devices.kernels import use_fast_layers
from kleash.devices.memory import keep_freed_memory
from kleash.errors import InputError, KleashError, brief
from kleash.settings.shared import Running, Training
from kleash.terminal import warn
from kleash.world import world

LINEAR_LAYERS = (nn.Linear, Conv1D)

# For each token of a micro-batch. A cached token is far smaller than a token's activations.
_CACHED_TOKENS, _LOGITS = 16, 8000

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory")


T = TypeVar("T")

HOST = torch.device("cpu")


@dataclass
class Placement:
    device: torch.device
    dtype: torch.dtype
    micro_batch_tokens: int
    """Halved for good when a pass runs out of memory."""
    checkpointing: bool = False
    sharded: bool = False

    @classmethod
    def choose(cls, settings: Running) -> "Placement":
        device = _device(settings.device)
        if device == HOST:
            keep_freed_memory()
        if settings.dtype == "auto":
            is_half = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        else:
            is_half = settings.dtype == "bfloat16"
        tokens = settings.micro_batch_tokens or (4096 if device.type == "cuda" else 1024)
        checkpointing = isinstance(settings, Training) and settings.gradient_checkpointing
        return cls(device, torch.bfloat16 if is_half else torch.float32, tokens, checkpointing)

    @property
    def is_float32(self) -> bool:
        return self.dtype == torch.float32

    @property
    def recomputes(self) -> bool:
        """A backward pass keeps the half-precision copy of each weight, which would undo the sharding."""
        return self.checkpointing or (self.sharded and not self.is_float32)

    @property
    def cached_tokens(self) -> int:
        return _CACHED_TOKENS * self.micro_batch_tokens

    @property
    def logits(self) -> int:
        """However large the batch and the vocabulary, no more than this many exist in one tensor."""
        return _LOGITS * self.micro_batch_tokens

    @property
    def unsharded(self) -> "Placement":
        """Where a model is whole: a sharded one is so only on the host, when it is loaded and exported."""
        return replace(self, device=HOST, sharded=False) if self.sharded else self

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
        return torch.autocast(
            self.device.type, torch.bfloat16, enabled=not self.is_float32, cache_enabled=not self.sharded
        )

    def retrying(self, work: Callable[[], T]) -> T:
        """Do work that can start afresh, on smaller micro-batches for as long as memory runs out."""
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
                f"A sharded pass cannot be retried. Resume with --micro-batch-tokens {max(half, 1)}. {cause}"
            )
        if not half:
            raise KleashError(
                f"Memory ran out on a single sequence ({cause}). Use --gradient-checkpointing, "
                "--lora-rank or shorter texts."
            )
        self.micro_batch_tokens = half
        warn(f"Memory ran out, so trying again with --micro-batch-tokens {half}.", from_any_process=True)

    def place_frozen(self, network: nn.Module) -> None:
        """Move a model to the device, storing its matrices at the precision they will be used in.

        A matrix that this would round stays in float32, so that an export loses nothing.
        """
        network.eval().requires_grad_(False)
        embeddings = {id(module.weight) for module in network.modules() if isinstance(module, nn.Embedding)}
        for module in [] if self.is_float32 else network.modules():
            if isinstance(module, LINEAR_LAYERS) and id(module.weight) not in embeddings:
                narrow = module.weight.data.to(self.dtype)
                if torch.equal(narrow.float(), module.weight.data):
                    module.weight.data = narrow
        use_fast_layers(network)
        network.to(self.device)


def _device(name: str) -> torch.device:
    members = world()
    if name == "auto":
        has_mps = members.size == 1 and torch.backends.mps.is_available()
        name = "cuda" if torch.cuda.is_available() else "mps" if has_mps else "cpu"
    if members.size > 1 and name == "mps":
        raise InputError("Apple's MPS cannot be shared between processes. Launch one, or pass --device cpu.")
    if members.local_size > 1 and name.startswith("cuda:"):
        raise InputError(f"Processes cannot share --device {name}. Choose GPUs with CUDA_VISIBLE_DEVICES.")
    try:
        device = torch.device(f"cuda:{members.local_rank}" if name == "cuda" and members.size > 1 else name)
        torch.zeros(1, device=device).item()
    except (RuntimeError, AssertionError, ImportError) as error:
        raise InputError(
            f"--device {name} cannot be used here ({brief(error)}). Pass cpu, or leave the flag out."
        ) from None
    return device
