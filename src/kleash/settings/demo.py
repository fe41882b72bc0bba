"""Settings of `demo`."""

from pathlib import Path

from pydantic import PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, PathSource
from kleash.settings.shared import Seeded


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class DemoSettings(Seeded):
    out: PathSource = Path("runs/demo")
    """The folder for the two runs and their report."""
    steps: PositiveInt = 30
    """The number of PPO steps in each run."""
    device: str = "auto"
    """Where models run: cpu, cuda, cuda:N or mps."""
