"""RLHF that tells you whether it worked.

The names in `__all__` are the public interface, and keep working from one release to the next.
Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kleash.errors import InputError, KleashError

if TYPE_CHECKING:
    from kleash.stages.audit import audit
    from kleash.stages.check import check
    from kleash.stages.collect import collect
    from kleash.stages.dpo import dpo
    from kleash.stages.export import export
    from kleash.stages.generate import generate
    from kleash.stages.label import label
    from kleash.stages.ppo import ppo
    from kleash.stages.probe import probe
    from kleash.stages.report import report
    from kleash.stages.reward import reward
    from kleash.stages.score import score
    from kleash.stages.sft import sft
    from kleash.workflows.demo import demo
    from kleash.workflows.run import run
    from kleash.workflows.sweep import sweep

__version__ = "0.1.0"

__all__ = [
    "InputError",
    "KleashError",
    "audit",
    "check",
    "collect",
    "demo",
    "dpo",
    "export",
    "generate",
    "label",
    "ppo",
    "probe",
    "report",
    "reward",
    "run",
    "score",
    "sft",
    "sweep",
]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'kleash' has no attribute {name!r}")
        # Imported on first use, since most commands import torch.
        package = "workflows" if name in ("demo", "run", "sweep") else "stages"
        return getattr(importlib.import_module(f"kleash.{package}.{name}"), name)

    def __dir__() -> list[str]:
        return __all__
