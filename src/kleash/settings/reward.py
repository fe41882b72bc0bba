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
    """The decoder or encoder to start from. An existing reward model keeps its head; any other model gets a
    new one."""
    data: DataSource
    """Preference data, in any layout that `kleash check` reports as pairs."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    tokenizer: Annotated[Any, Flag(python_only=True)] = None
    """The tokenizer of a loaded model. By default, the one saved where the model came from."""
    centring: NonNegativeFloat = 0.01
    """The coefficient of the penalty (chosen score + rejected score)^2, which keeps scores centred on 0."""
    members: PositiveInt = 1
    """Train an ensemble of this many models, each on its own bootstrap resample of the pairs. Under LoRA they
    share one base model."""
