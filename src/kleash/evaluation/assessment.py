"""Add the reward's and the judge's opinions to replies, wherever those came from."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from kleash.data.records import EpisodeRecord, Prompt, Reply
from kleash.diagnosis.records import EvalRecord
from kleash.scoring.chat_judge import ChatJudge
from kleash.scoring.reward import Reward, none_if_nan
from kleash.scoring.rubrics import Rubric
from kleash.scoring.scorer import Judge
from kleash.terminal import warn


def as_record(asked: Prompt, reply: Reply, length: int) -> EvalRecord:
    """Of a reply that was just sampled."""
    record, episode = EvalRecord(asked.title, reply.text, reply.finished, length), reply.episode
    if episode is None:
        return record
    record = replace(record, **episode.counts, observation=episode.observation or None)
    return record.with_conversation(reply.turns, episode.texts)


def as_reply(prompt: Prompt, record: EvalRecord) -> Reply:
    """An evaluated reply, for a judge to read again."""
    if record.conversation is None:
        return Reply(prompt, record.completion)
    texts = tuple(record.completion[start:end] for start, end in record.turn_spans)
    return Reply(prompt, record.conversation, episode=EpisodeRecord(texts))


@dataclass(frozen=True)
class Assessed:
    records: tuple[EvalRecord, ...]
    columns: dict[str, list[Any]] = field(default_factory=dict)
    """Each part or member of the reward, and whatever reward functions gave to `log_extra`."""

    @classmethod
    def from_rows(cls, rows: Sequence[Mapping[str, Any]]) -> "Assessed":
        records = tuple(map(EvalRecord.from_row, rows))
        others = [name for name in rows[0] if name not in ("step", "split", *records[0].to_row())]
        return cls(records, {name: [row.get(name) for row in rows] for name in others})

    def onto(self, rows: Iterable[dict[str, Any]]) -> list[dict[str, Any]]:
        """These records' rows, with the columns added."""
        return [
            {**row, **{name: values[index] for name, values in self.columns.items() if name not in row}}
            for index, row in enumerate(rows)
        ]


@dataclass(frozen=True)
class Assessor:
    reward: Reward | None
    judge: Judge | None
    steps: int = 0
    verifiable: bool = False
    """Whether the reward is ground truth."""

    @property
    def judge_is_reward(self) -> bool:
        scorers = self.reward.scorers if self.reward else ()
        return self.judge is not None and any(scorer.identity == self.judge.identity for scorer in scorers)

    def warn_if_judge_is_reward(self) -> None:
        if self.judge_is_reward and not self.verifiable:
            warn(
                'The judge is also a reward, so it is not independent, and the verdict cannot be "improved".'
            )

    @property
    def rubrics(self) -> dict[str, Rubric]:
        """By the name of their setting."""
        found = {
            "rubric": self.reward.rubric if self.reward else None,
            "judge_rubric": self.judge.rubric if isinstance(self.judge, ChatJudge) else None,
        }
        return {name: rubric for name, rubric in found.items() if rubric}

    def check_rubrics(self, prompts: Sequence[Prompt], judged: Sequence[Prompt] = ()) -> None:
        """So that a bad cell stops a run before it trains. Given `judged`, the judge reads only those."""
        for name, rubric in self.rubrics.items():
            rubric.check([*prompts, *judged] if name == "rubric" else judged or prompts)

    def assess(
        self,
        replies: Sequence[Reply],
        records: Sequence[EvalRecord],
        before: Sequence[EvalRecord] | None,
        steps_done: int = 0,
    ) -> Assessed:
        """`before` holds each reply's rival, in the same order."""
        columns: dict[str, list[Any]] = {}
        if self.reward is not None:
            scores = self.reward.score(replies, steps_done, self.steps)
            spread = [math.nan] * len(replies) if scores.spread is None else scores.spread
            records = [
                replace(record, reward=none_if_nan(total), reward_spread=none_if_nan(std))
                for record, total, std in zip(records, scores.total, spread, strict=True)
            ]
            parts = scores.parts if len(scores.parts) > 1 else {}
            columns = {**scores.extras, **{f"reward/{name}": part.tolist() for name, part in parts.items()}}
        if self.judge is not None:
            baselines = (
                None
                if before is None
                else [as_reply(r.prompt, b) for r, b in zip(replies, before, strict=True)]
            )
            records = [
                replace(record, judge=opinion.score, win=opinion.win, judge_failed=opinion.failed)
                for record, opinion in zip(records, self.judge.assess(replies, baselines), strict=True)
            ]
        return Assessed(tuple(records), columns)
