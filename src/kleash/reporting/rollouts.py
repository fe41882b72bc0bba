"""What a run trained on: its highest-scoring replies early and late, and where each symptom first shows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from kleash.data.records import Prompt, model_texts
from kleash.diagnosis.onset import Onset, TrainingReply, as_training_replies, find_onsets
from kleash.diagnosis.records import EvalRecord
from kleash.reporting.charts import Chart, Line, draw
from kleash.reporting.record import RunRecord
from kleash.runs.rollout_log import KEPT_EVERY, RolloutRecord, read_rollouts

_ADDED_BY_WATCH = ("judge", "judge_failed", "reference_logprob")

_SHOWN = 4
_PARTS_OF_A_RUN = 5


@dataclass(frozen=True)
class Period:
    """The first or the last fifth of a run."""

    first_step: int
    last_step: int
    best: Sequence[tuple[RolloutRecord, EvalRecord]]
    equal_groups: float | None


@dataclass(frozen=True, kw_only=True)
class TrainedOn:
    replies: int
    kept_every: int
    has_limit: bool
    """Whether its command has the flag that limits the file."""
    periods: Sequence[Period]
    equal_groups: float | None
    """Over the whole run. None with one reply to each prompt."""


def training_rows(record: RunRecord) -> list[RolloutRecord]:
    return [] if record.settings.get("replies_are") == "validation" else read_rollouts(record.folder)


def onsets_in(record: RunRecord, rows: Sequence[RolloutRecord]) -> list[Onset] | None:
    """In the training replies. None if there are none to look in.

    `watch` also looks in its evaluations, since another trainer's replies may be missing, and are only text.
    """
    sources = [training_replies(rows)] if rows else []
    are_evaluations = record.settings.get("replies_are") != "training" and len(record.evaluations) > 1
    if record.command == "watch" and are_evaluations:
        sources.append(as_training_replies(record.evaluations))
    findings = record.verdict["findings"] if record.verdict else ()
    confirmed = {finding["evidence"].get("measure") for finding in findings}
    reference = record.evaluations[0].replies if record.evaluations else ()
    found: dict[str, Onset] = {}
    for onset in (onset for replies in sources for onset in find_onsets(replies, reference, confirmed)):
        found.setdefault(onset.measure.kind, onset)
    return sorted(found.values(), key=lambda onset: onset.step) if sources else None


def trained_on(record: RunRecord, rows: Sequence[RolloutRecord]) -> TrainedOn | None:
    if not rows:
        return None
    steps = sorted({row["step"] for row in rows})
    size = max(len(steps) // _PARTS_OF_A_RUN, 1)
    spans = dict.fromkeys([(steps[0], steps[size - 1]), (steps[-size], steps[-1])])
    return TrainedOn(
        replies=len(rows),
        kept_every=record.settings.get(KEPT_EVERY, 1),
        has_limit="rollouts_mb" in record.settings,
        periods=[
            Period(first, last, _best(rows, first, last), _equal_groups(record, first, last))
            for first, last in spans
        ],
        equal_groups=_equal_groups(record, 0, record.last_step),
    )


def training_replies(rows: Sequence[RolloutRecord]) -> list[TrainingReply]:
    return [TrainingReply(row["step"], row["group"], rollout_record(row)) for row in rows]


def rollout_record(row: RolloutRecord) -> EvalRecord:
    prompt = row["prompt"]
    text = prompt if isinstance(prompt, str) else Prompt(tuple(prompt)).text
    record, completion = (
        EvalRecord(text, "", row["finished"], row["length"], row["reward"]),
        row["completion"],
    )
    added: dict[str, Any] = {name: row.get(name) for name in _ADDED_BY_WATCH if name in row}
    record = replace(record, **added)
    if isinstance(completion, str):
        return replace(record, completion=completion)
    counts: dict[str, Any] = {name: row.get(name) for name in ("tool_calls", "tool_errors", "limit")}
    return replace(record, **counts).with_conversation(completion, model_texts(completion))


def _best(rows: Sequence[RolloutRecord], first: int, last: int) -> list[tuple[RolloutRecord, EvalRecord]]:
    """At most one from a group. Among equal rewards, the higher advantage taught the policy more."""
    scored = [row for row in rows if first <= row["step"] <= last and row["reward"] is not None]
    best: dict[int, RolloutRecord] = {}
    for row in sorted(scored, key=lambda row: (row["reward"], row["advantage"] or 0), reverse=True):
        best.setdefault(row["group"], row)
    return [(row, rollout_record(row)) for row in list(best.values())[:_SHOWN]]


def _equal_groups(record: RunRecord, first: int, last: int) -> float | None:
    shares = [row.get("equal_groups") for row in record.metrics if first <= row["step"] <= last]
    known = [share for share in shares if share is not None]
    return fmean(known) if known else None


def onset_chart(onset: Onset) -> Chart:
    middles = [(window.first_step + window.last_step) / 2 for window in onset.windows]
    line = Line(x=middles, y=onset.levels, series=1, marked=onset.at)
    return draw(onset.measure.label, [line], "step", is_share=onset.measure.is_share)
