"""Seed the weights that transformers and peft draw for new modules."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode


class SeededInit(TorchDispatchMode):
    """Inside the block, this thread's draws on the CPU come from a generator of its own.

    They are the draws that `torch.manual_seed(seed)` would give. But torch's global generator is shared with
    every other thread, so it is neither read nor changed.
    """

    def __init__(self, seed: int) -> None:
        super().__init__()
        self._generator = torch.Generator().manual_seed(seed)

    def __torch_dispatch__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if torch.Tag.nondeterministic_seeded in func.tags and options.get("generator") is None:
            device = options.get("device") or next((a.device for a in args if isinstance(a, Tensor)), "cpu")
            # Factories such as `randn` take a generator only in an overload of that name.
            for overload in (func, getattr(func.overloadpacket, "generator", func)):
                takes_one = any(argument.name == "generator" for argument in overload._schema.arguments)
                if takes_one and torch.device(device).type == "cpu":
                    return overload(*args, **{**options, "generator": self._generator})
        return func(*args, **options)
