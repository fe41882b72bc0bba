"""Settings of `score`."""

from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, PathSource, ScorerSources
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Scoring, Spreading


@dataclass(frozen=True, config=CONFIG)
class ScoreSettings(Comparisons, Scoring, Spreading):
    reward: ScorerSources
    """The reward: a classifier (MODEL or MODEL:LABEL), a function (file.py:name or package.module:name) or a
    server's URL. Several rewards make a weighted sum."""
    data: DataSource
    """The replies or pairs to score."""
    out: PathSource
    """A .jsonl or .json file for the rows, with their scores added."""
