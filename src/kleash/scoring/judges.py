"""Independent measures of quality: any scorer, or a chat model that compares two replies."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kleash.data.records import Reply
from kleash.scoring.chat_judge import ChatJudge
from kleash.scoring.formats import Formatting
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.reward import Reward, none_if_nan
from kleash.scoring.rubrics import Rubric
from kleash.scoring.scorer import Judge, Judgement, Scorer
from kleash.scoring.specs import open_scorer
from kleash.scoring.versions import LAMBDA
from kleash.settings.base import is_chat_model
from kleash.settings.shared import Judging
from kleash.tokenization.chat import ChatTokenizer

CACHE = "judge-answers.jsonl"


class ScoringJudge:
    def __init__(self, scorer: Scorer, name: str) -> None:
        self._reward = Reward([scorer], [1.0], nan_abstains=True)
        self.name, self.identity, self.fingerprint = name, scorer.identity, scorer.fingerprint

    def assess(self, replies: Sequence[Reply], baselines: Sequence[Reply] | None) -> list[Judgement]:
        scores = map(none_if_nan, self._reward.score(replies).total if replies else ())
        return [Judgement(score=score, failed=score is None) for score in scores]


def judge_name(spec: Any, scorer: Scorer) -> str:
    """What its labels are recorded under.

    Many files have a function `score`, so the file is part of it. A lambda has only its text to be known by.
    """
    if isinstance(scorer, FunctionScorer) and isinstance(spec, str | os.PathLike):
        return Path(spec).name
    return f"<lambda {scorer.version[:8]}>" if scorer.name == LAMBDA else scorer.name


def open_judge(
    spec: Any, settings: Judging, folder: Path | None, policy: ChatTokenizer | None = None
) -> Judge:
    """A chat model's answers are kept in `folder`, so that no question is paid for twice."""
    formatting = Formatting("--judge", settings.judge_format, policy)
    if is_chat_model(spec):
        formatting.require_used(False)
        rubric = None if settings.judge_rubric is None else Rubric(settings.judge_rubric, "--judge-rubric")
        return ChatJudge(spec, settings.server_timeout, folder / CACHE if folder else None, rubric)
    scorer = open_scorer(spec, settings, formatting)
    formatting.require_used(scorer.uses_format)
    return ScoringJudge(scorer, judge_name(spec, scorer))
