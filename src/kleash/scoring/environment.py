"""An environment's `get_reward()` as one part of the reward."""

from collections.abc import Callable, Sequence
from typing import Any

from kleash.data.records import Prompt, Reply
from kleash.scoring.scorer import ScoringContext
from kleash.scoring.versions import code_version, function_fingerprint


class EnvironmentScorer:
    """Each episode was asked for its reward when it ended, on the process that holds its instance."""

    may_change_on_resume = True
    uses_format = False

    def __init__(self, kind: Any, kind_of: Callable[[Prompt], Any]) -> None:
        """It abstains on the episodes of other classes than `kind`."""
        self._kind, self._kind_of = kind, kind_of
        self.name: str = kind.__name__
        self.identity = f"environment {id(kind)}"
        self.version, self.fingerprint = code_version(kind), function_fingerprint(kind)

    def choose_format(self, replies: Sequence[Reply]) -> None:
        pass

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        return [
            reply.episode.reward if reply.episode and self._kind_of(reply.prompt) is self._kind else None
            for reply in replies
        ]
