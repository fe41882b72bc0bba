"""Settings of `score`."""

from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, PathSource, ScorerSources
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Scoring, Spreading


@dataclass(frozen=True, config=CONFIG)
class ScoreSettings(Comparisons, Scoring, Spreading):
    reward: ScorerSources
    """MODEL, MODEL:LABEL, file.py:name, package.module:name or a URL. Several make a weighted sum."""
    data: DataSource
    """Replies or pairs."""
    out: PathSource
    """A .jsonl or .json file for the rows, with their scores added."""
