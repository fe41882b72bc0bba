"""Add a judge to a run that began without one. It reads the stored replies, so nothing is sampled."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from kleash.diagnosis.records import EvalRecord
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.changes import scorer_fingerprints, stored_reply
from kleash.evaluation.holdout import Split
from kleash.runs.files import replacing_together, write_jsonl
from kleash.runs.folder import Run
from kleash.runs.layout import REPORT, RESULT, SAMPLES, VERDICT, damage_in
from kleash.scoring.scorer import Judge
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.training.checkpoints import evaluated_up_to, restate_checkpoints
from kleash.world import rank0_only

JUDGE_SETTINGS = ("judge", "judge_format", "judge_rubric")

Row = dict[str, Any]


def adds_judge(run: Run) -> bool:
    return run.has_progress and run.stored_settings["judge"] is None and run.settings["judge"] is not None


def awaits_new_verdict(run: Run) -> bool:
    """Whether a finished run's verdict is still the one from before its judge was added."""
    return run.result is not None and run.resolved.get("verdict_is_stale", False)


def add_judge(run: Run, judge: Judge, split: Split, tokenizer: ChatTokenizer) -> None:
    """Nothing is written until every reply is judged, so a judge that fails leaves the run as it was."""
    step, rows = _stored_rows(run)
    note(f"Judging the {len(rows)} replies that are stored in {run.path}.")
    baselines: dict[bool, Sequence[EvalRecord]] = {}
    judged: list[Row] = []
    for (name, *_), group in groupby(rows, lambda row: (row["split"], row["step"], row.get("exported"))):
        # Of the guard's replies and of the verdict's, the reference's come first.
        is_final, stored = name == "final", list(group)
        prompts = split.final if is_final else split.guard
        if [row["prompt"] for row in stored] != [one.prompt.title for one in prompts]:
            raise _damaged(run)
        unjudged = list(map(EvalRecord.from_row, stored))
        replies = [stored_reply(*one, tokenizer) for one in zip(prompts, unjudged, strict=True)]
        records = Assessor(None, judge).assess(replies, unjudged, baselines.get(is_final)).records
        baselines.setdefault(is_final, records)
        judged += (row | record.to_row() for row, record in zip(stored, records, strict=True))
    # A judge that compares is not asked about the reference's own replies, or about equal ones, which tie.
    has_answered = any(row.get("judge") is not None or row.get("win") not in (None, 0.5) for row in judged)
    if not has_answered and any(row.get("judge_failed") for row in judged):
        # Once it is recorded, no other judge could take its place.
        raise InputError(
            f"--judge gave no usable answer for the replies in {run.path}, so the run stays as it was. "
            "Fix the judge, or pass another."
        )
    _commit(run, judged, {**scorer_fingerprints(Assessor(None, judge)), "judge_added_after": step})


@rank0_only
def _stored_rows(run: Run) -> tuple[int, list[Row]]:
    """The last step that is saved, and the evaluations up to it. A resume would discard any later ones."""
    if (result := run.result) is not None:
        if damage_in(run.path, [SAMPLES]) or not (run.path / SAMPLES).exists():
            raise _damaged(run)
        return result["steps"], run.read(SAMPLES)
    if (saved := evaluated_up_to(run)) is None:
        raise _damaged(run)
    return saved


def _damaged(run: Run) -> InputError:
    return InputError(
        f"{run.path / SAMPLES} is damaged or missing, so --judge has no replies to read. Restore it, or "
        "judge new replies with kleash audit."
    )


@rank0_only
def _commit(run: Run, rows: Sequence[Row], resolved: Mapping[str, Any]) -> None:
    """The replies, the checkpoints' positions among them, and the run's record change as one."""
    with replacing_together(run.path) as staged:
        write_jsonl(staged / SAMPLES, rows)
        restate_checkpoints(run, staged)
        run.amend(
            {name: run.settings[name] for name in JUDGE_SETTINGS},
            {**resolved, "verdict_is_stale": True},
            rewritten=(SAMPLES, VERDICT, REPORT, RESULT),
            into=staged,
        )
