"""`kleash score`: add a reward's score to every row of a file."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from heapq import nsmallest
from pathlib import Path
from typing import Any

from kleash.data.reader import counted
from kleash.data.records import Comparison, Reply
from kleash.data.stream import Row, open_rows
from kleash.devices.launch import distributed
from kleash.errors import InputError
from kleash.runs.folder import digest
from kleash.runs.output import batches, checked_output, require_same_rows, row_writer
from kleash.scoring.chat_answers import answers_beside, answers_until_written
from kleash.scoring.grader import CRITERIA_MET
from kleash.scoring.reward import none_if_nan
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.inference import ScoreSettings
from kleash.terminal import note, progress, warn
from kleash.world import world

_ROWS_AT_ONCE = 128
_REPLIES_FOR_A_SCALE = 512


@dataclass(frozen=True, kw_only=True)
class ScoreResult:
    out: Path
    rows: int
    mean: float | None
    """The mean score of all replies."""
    accuracy: float | None
    """For pairs that have a winner: how often it scored higher."""

    def __str__(self) -> str:
        mean = "" if self.mean is None else f" The mean score is {self.mean:.4g}."
        accuracy = (
            ""
            if self.accuracy is None
            else f" The chosen reply scores higher in {self.accuracy:.1%} of pairs."
        )
        return f"Scored {self.rows:,} rows.{mean}{accuracy}\nScores: {self.out}"


@command(ScoreSettings)
@distributed
def score(settings: ScoreSettings) -> ScoreResult:
    """Add a reward's score to each row of replies or pairs, keeping their order."""
    out = checked_output(settings.out, settings.data)
    stream = open_rows(settings.data, settings)
    if stream.kind == "prompts":
        raise InputError(
            f"{stream.name} holds {stream.layout}, with no reply to score. Name the replies' column with "
            "--columns completion=NAME, or sample some with `kleash generate`."
        )
    require_same_rows(settings, "data", (row.raw for row in stream))
    # Read every row first, so that a bad one stops the command before the long work and not in the middle.
    unscored = Counter("" if row.records or row.is_joined else row.skipped or "no reply" for row in stream)
    rows = unscored.total()
    note("; ".join([f"{stream.name}: {stream.layout}; {rows:,} rows", *stream.notes]))
    if not unscored.pop("", 0):
        raise InputError(f"No row of {stream.name} has a reply to score: {counted(unscored)}.")
    if unscored:
        warn(f"Rows that get null for a score: {counted(unscored)}.")

    reward = open_reward(settings.reward, settings, folder=answers_beside(out))
    if reward.rubric:
        reward.rubric.check(reply.prompt for row in stream for reply in _replies(row).values())
    if reward.needs_scale:
        # Picked by their content, so that the order of the rows changes no score.
        every = (item for row in stream for item in _replies(row).items())
        picked = nsmallest(_REPLIES_FOR_A_SCALE, every, key=lambda one: digest(one[:1]))
        reward.score([reply for _, reply in picked], phase="calibration")
    tally: defaultdict[str, float] = defaultdict(float)
    with answers_until_written(out), row_writer(out) as write, progress("row", rows) as bar:
        for batch in batches(stream, _ROWS_AT_ONCE * world().size):
            replies = [_replies(row) for row in batch]
            flat = [reply for own in replies for reply in own.values()]
            scored = reward.score(flat) if flat else None
            scores = iter(scored.total if scored else ())
            logged = scored.extras if scored else {}
            grades = {name: iter(logged[name]) for name in logged if name.partition("#")[0] == CRITERIA_MET}
            for row, own in zip(batch, replies, strict=True):
                known = {key: none_if_nan(next(scores)) for key in own}
                columns = _columns(row, own, known, stream.kind == "pairs")
                for name, graded in grades.items():
                    met = {key: next(graded) for key in own}
                    columns |= _first_record(row, met, stream.kind == "pairs", name)
                write({**_as_mapping(row.raw), **columns})
                for name, amount in _counts(row, known):
                    tally[name] += amount
            bar.advance(len(batch))
    mean, accuracy = (
        tally[total] / tally[count] if tally[count] else None
        for total, count in (("sum", "scores"), ("right", "pairs"))
    )
    return ScoreResult(out=out, rows=rows, mean=mean, accuracy=accuracy)


def _key(reply: Reply) -> str:
    return repr((reply.prompt.content, reply.completion))


def _replies(row: Row) -> dict[str, Reply]:
    """Each once: in a ranked list, a reply is in many pairs."""
    listed = [r for one in row.records if isinstance(one, Comparison) for r in one.replies]
    return {
        _key(reply): reply for reply in (*listed, *(one for one in row.records if isinstance(one, Reply)))
    }


def _as_mapping(raw: Any) -> Mapping[str, Any]:
    return raw if isinstance(raw, Mapping) else {"messages" if isinstance(raw, list | tuple) else "row": raw}


def _columns(
    row: Row, replies: dict[str, Reply], scores: dict[str, float | None], is_pairs: bool
) -> dict[str, Any]:
    """A row with several replies or pairs has its first in the usual columns, and all in a list."""
    columns = _first_record(row, scores, is_pairs, "score")
    if len(row.records) > 1:
        columns["scored_replies"] = [
            {"completion": reply.text, "score": scores[key]} for key, reply in replies.items()
        ]
    return columns


def _first_record(row: Row, values: Mapping[str, Any], is_pairs: bool, name: str) -> dict[str, Any]:
    first = row.records[0] if row.records else None
    if isinstance(first, Comparison):
        chosen, rejected = first.replies
        return {f"chosen_{name}": values[_key(chosen)], f"rejected_{name}": values[_key(rejected)]}
    if is_pairs:
        return {f"chosen_{name}": None, f"rejected_{name}": None}
    return {name: next(iter(values.values()), None)}


def _counts(row: Row, scores: dict[str, float | None]) -> Iterator[tuple[str, float]]:
    for value in scores.values():
        if value is not None:
            yield from (("sum", value), ("scores", 1))
    for pair in row.records:
        if isinstance(pair, Comparison) and pair.probability > 0.5 and not row.skipped:
            chosen, rejected = (scores[_key(reply)] for reply in pair.replies)
            if chosen is not None and rejected is not None:
                yield from (("right", 0.5 if chosen == rejected else chosen > rejected), ("pairs", 1))
