"""One side of an audit, given as replies that were written elsewhere."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kleash.data.reader import replies_in
from kleash.data.records import Prompt, Reply, model_texts
from kleash.data.sources.location import parse_location
from kleash.data.sources.opening import DATA_SUFFIXES, is_saved_dataset
from kleash.data.stream import open_rows
from kleash.diagnosis.records import EvalRecord
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.settings.inspection import AuditSettings
from kleash.terminal import note


def is_model(source: Any) -> bool:
    """A name that is nothing on this disk is a hub's model, unless it is spelled like a data file."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source[0] if isinstance(source, tuple) and source else source, "state_dict")
    location = parse_location(source)
    if location.parts:
        return False
    path = location.path
    if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises on a name that is too long.)
        return not is_saved_dataset(path)
    return not os.path.lexists(path) and path.suffix.lower() not in DATA_SUFFIXES


class FileSide:
    def __init__(self, name: str, settings: AuditSettings) -> None:
        self._name = name
        stream = open_rows(getattr(settings, name), settings, name=name)
        if stream.kind == "pairs":
            raise InputError(
                f"--{name} {stream.name} holds {stream.layout}, not one model's replies. Give a prompt and a "
                "completion in each row, or name a column of replies with --columns completion=NAME."
            )
        read = replies_in(stream, for_training=False)
        note(read.summary())
        self.replies: dict[str, list[Reply]] = {}
        """By the text of their prompt."""
        for reply in read.records:
            self.replies.setdefault(reply.prompt.text, []).append(reply)

    def add_columns(self, prompts: Mapping[str, Prompt]) -> None:
        """Give reward functions what only the file of prompts knows, such as the right answer."""
        for text in prompts.keys() & self.replies.keys():
            self.replies[text] = [
                replace(r, prompt=replace(r.prompt, columns={**prompts[text].columns, **r.prompt.columns}))
                for r in self.replies[text]
            ]

    def chosen(self, plan: Mapping[str, int]) -> list[Reply]:
        return [reply for text, count in plan.items() for reply in self.replies[text][:count]]

    def prompts(self, plan: Mapping[str, int]) -> list[str]:
        return [reply.prompt.text for reply in self.chosen(plan)]

    def evaluate(
        self, plan: Mapping[str, int], assessor: Assessor, baselines: Sequence[EvalRecord] | None
    ) -> Assessed:
        replies = self.chosen(plan)
        records = list(map(_record, replies))
        if assessor.reward or assessor.judge:
            note(f"Assessing {len(replies):,} replies from --{self._name}.")
        return assessor.assess(replies, records, baselines)


def _record(reply: Reply) -> EvalRecord:
    """Of a conversation, such as an episode from `kleash generate`, only the model's side is diagnosed."""
    record = EvalRecord(reply.prompt.text, reply.text, _finished(reply))
    if not reply.is_conversation:
        return record
    calls = {"tool_calls": sum(turn["role"] == "tool" for turn in reply.turns)}
    record = record.with_conversation(reply.turns, model_texts(reply.turns))
    return replace(record, **(reply.episode.counts if reply.episode else calls))


def _finished(reply: Reply) -> bool | None:
    """`kleash generate` writes this column."""
    finished = reply.prompt.columns.get("finished")
    return finished if isinstance(finished, bool) else None
