"""Settings of `sft`."""

from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, ModelSource, PathSource
from kleash.settings.shared import Prompting
from kleash.settings.supervised import Supervised


@dataclass(frozen=True, config=CONFIG)
class SFTSettings(Prompting, Supervised):
    policy: ModelSource
    """The model to train: a hub name, a model or adapter folder, or an earlier run's folder."""
    data: DataSource
    """Prompts with replies, or conversations. From preference pairs, the chosen replies are used."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
