"""An environment's `get_reward()` as one part of the reward."""

from collections.abc import Sequence
from typing import Any

from kleash.data.records import Reply
from kleash.scoring.scorer import ScoringContext
from kleash.scoring.versions import code_version, function_fingerprint


class EnvironmentScorer:
    """Each episode was asked for its reward when it ended, on the process that holds its instance."""

    may_change_on_resume = True
    uses_format = False

    def __init__(self, kind: Any) -> None:
        self.name: str = kind.__name__
        self.identity = f"environment {id(kind)}"
        self.version, self.fingerprint = code_version(kind), function_fingerprint(kind)

    def choose_format(self, replies: Sequence[Reply]) -> None:
        pass

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        return [reply.episode and reply.episode.reward for reply in replies]
