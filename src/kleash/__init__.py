"""RLHF that tells you whether it worked.

The names in `__all__` are the public interface, and keep working from one release to the next.
Every submodule is private.
"""

import importlib
from typing import TYPE_CHECKING, Any

from kleash.errors import InputError, KleashError

if TYPE_CHECKING:
    from kleash.runs.rollout_log import RolloutRecord
    from kleash.stages.audit import AuditResult, audit
    from kleash.stages.callbacks import StepRecord
    from kleash.stages.check import CheckResult, check
    from kleash.stages.collect import CollectResult, collect
    from kleash.stages.dpo import DPOResult, dpo
    from kleash.stages.export import ExportResult, export
    from kleash.stages.generate import GenerateResult, generate
    from kleash.stages.label import LabelResult, label
    from kleash.stages.ppo import PPOResult, ppo
    from kleash.stages.probe import ProbeResult, probe
    from kleash.stages.report import ReportResult, report
    from kleash.stages.reward import RewardResult, reward
    from kleash.stages.score import ScoreResult, score
    from kleash.stages.sft import SFTResult, sft
    from kleash.stages.watch import WatchResult, watch
    from kleash.workflows.demo import DemoResult, demo
    from kleash.workflows.run import RunResult, run
    from kleash.workflows.sweep import SweepResult, sweep

__version__ = "0.1.0"

__all__ = [
    "AuditResult",
    "CheckResult",
    "CollectResult",
    "DPOResult",
    "DemoResult",
    "ExportResult",
    "GenerateResult",
    "InputError",
    "KleashError",
    "LabelResult",
    "PPOResult",
    "ProbeResult",
    "ReportResult",
    "RewardResult",
    "RolloutRecord",
    "RunResult",
    "SFTResult",
    "ScoreResult",
    "StepRecord",
    "SweepResult",
    "WatchResult",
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
    "watch",
]

_RECORDS = {"RolloutRecord": "runs.rollout_log", "StepRecord": "stages.callbacks"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        if name not in __all__:
            raise AttributeError(f"module 'kleash' has no attribute {name!r}")
        # Imported on first use, since most commands import torch.
        command = name.removesuffix("Result").lower()
        package = "workflows" if command in ("demo", "run", "sweep") else "stages"
        module = _RECORDS.get(name, f"{package}.{command}")
        return getattr(importlib.import_module(f"kleash.{module}"), name)

    def __dir__() -> list[str]:
        return __all__
