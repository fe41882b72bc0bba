"""Settings of `reward`."""

from dataclasses import KW_ONLY
from typing import Annotated, Any

from pydantic import NonNegativeFloat, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, Flag, ModelSource, PathSource
from kleash.settings.supervised import Supervised


@dataclass(frozen=True, config=CONFIG)
class RewardSettings(Supervised):
    base: ModelSource
    """The decoder or encoder to start from. A reward model keeps its head; any other gets a new one."""
    data: DataSource
    """Comparisons, in any layout that `kleash check` calls pairs."""
    out: PathSource
    """The run's folder. The same command resumes an unfinished one."""
    _: KW_ONLY
    tokenizer: Annotated[Any, Flag(python_only=True)] = None
    """The tokenizer of a loaded model. By default, the one saved where the model came from."""
    centring: NonNegativeFloat = 0.01
    """Weight of (chosen + rejected)^2, which keeps scores near 0."""
    members: PositiveInt = 1
    """Fit an ensemble of this many models, each to its own resample of the pairs. Cheap under LoRA."""
