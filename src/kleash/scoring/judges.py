"""Independent measures of quality: any scorer, or a chat model that compares two replies."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kleash.data.records import Reply
from kleash.scoring.chat_judge import ChatJudge
from kleash.scoring.judgement import Judge, Judgement
from kleash.scoring.reward import ChatText, Reward, open_scorer, optional
from kleash.scoring.servers import transcript
from kleash.settings.shared import Calling

__all__ = ["Judge", "Judgement", "open_judge"]

CACHE = "judge-answers.jsonl"


class ScoringJudge:
    def __init__(self, reward: Reward) -> None:
        self._reward = reward
        self.name, self.identity = reward.scorers[0].name, reward.scorers[0].identity

    def assess(self, replies: Sequence[Reply], rivals: Sequence[Reply] | None) -> list[Judgement]:
        scores = map(optional, self._reward.score(replies).total if replies else ())
        return [Judgement(score=score, failed=score is None) for score in scores]


def open_judge(spec: Any, settings: Calling, folder: Path | None, chat_text: ChatText = transcript) -> Judge:
    """A chat model's answers are kept in `folder`, so that no question is paid for twice."""
    if isinstance(spec, str) and spec.startswith("llm:"):
        return ChatJudge(spec, settings.server_timeout, folder / CACHE if folder else None)
    return ScoringJudge(Reward([open_scorer(spec, "--judge", settings, chat_text)], [1.0], nan_abstains=True))
