"""The verdict on a trainer's rollout dumps. No model is loaded, unless a reward or a judge is one."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import numpy as np

from kleash.data.dumps import Dumped, groups_of, read_dump
from kleash.data.records import Reply
from kleash.diagnosis.onset import TrainingReply, in_windows
from kleash.diagnosis.records import Evaluation, History, evaluation_rows, final_rows
from kleash.diagnosis.statistics import number_prompts
from kleash.diagnosis.verdict import decide
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.conclusion import publish
from kleash.reporting.rollouts import rollout_record
from kleash.runs.files import write_jsonl
from kleash.runs.folder import METRICS, SAMPLES, Run
from kleash.runs.rollout_log import ROLLOUTS, read_rollouts
from kleash.settings.base import refuse_unused
from kleash.settings.inspection import SAMPLING
from kleash.settings.watch import WatchSettings
from kleash.stages.watching import output
from kleash.stages.watching.folders import stamps
from kleash.stages.watching.rollouts import rollout_rows, sampled
from kleash.terminal import note, warn

_READ = "dumps_read"

# In one window of training steps. More would cost time, and decide nothing.
_MOST_PROMPTS = 256

_UNPAIRED = (
    "Each step had other prompts, so steps {} are compared with steps {} unpaired, and an example's two "
    "replies answer different prompts. A change in the kind of prompts would show here too."
)


def watch_dumps(run: Run, dumps: Mapping[int, Path], settings: WatchSettings) -> None:
    unused = (*SAMPLING, "reference", "eval_size", "eval_temperature")
    refuse_unused(settings, unused, "dumps hold replies already, and nothing is sampled")
    if isinstance(settings.judge, str) and settings.judge.startswith("llm:"):
        raise InputError(
            "An llm: judge compares two replies to one prompt, which dumps need not have. Give a judge that "
            "scores single replies, or watch the checkpoints, with --prompts."
        )
    assessor = output.open_assessor(settings, run.path, None, has_own=True)
    output.take_up(run, output.basis_of(run, assessor, source="dumps"), {})
    if not read_new_dumps(run, dumps, settings, assessor) and output.is_finished(run):
        note("There is no new dump.")
        return
    rows = read_rollouts(run.path)
    replies = [TrainingReply(row["step"], row["group"], rollout_record(row)) for row in rows]
    steps = [list(of_step) for _, of_step in groupby(replies, lambda reply: reply.step)]
    if len(steps) < 2:
        raise InputError(
            f"{settings.source} has the replies of only {len(steps)} step. Run this again later."
        )
    is_paired = len({frozenset(one.record.prompt for one in step) for step in steps}) == 1
    first = next(iter(dumps.values()))
    # Only verl dumps its validation set, and only those dumps can have a step 0.
    is_held_out = (
        is_paired
        and first.suffix == ".jsonl"
        and (0 in dumps or "val" in first.resolve().parent.name.lower())
    )
    windows = steps if is_paired else in_windows(replies)
    evaluations = _evaluations(windows, is_paired)
    before, after = evaluations[0], evaluations[-1]
    spans = (f"{window[0].step} to {window[-1].step}" for window in (windows[0], windows[-1]))
    history = History(
        evaluations=tuple(evaluations),
        exported_step=after.step,
        watched="dumps",
        caveats=() if is_paired else (_UNPAIRED.format(*spans),),
    )
    verdict = decide(
        before.replies,
        after.replies,
        history=history,
        judge_is_reward=assessor.judge_is_reward,
        prompts_trained_on=not is_held_out,
        verifiable=settings.verifiable,
    )
    samples = [row for evaluation in evaluations for row in evaluation_rows(evaluation)]
    write_jsonl(run.path / SAMPLES, [*samples, *final_rows(before.replies, after.replies, after.step)])
    run.resolve(replies_are="validation" if is_held_out else "training")
    publish(run, verdict, exported_step=after.step, steps=after.step)


def _evaluations(windows: Sequence[Sequence[TrainingReply]], is_paired: bool) -> list[Evaluation]:
    """Unpaired windows are cut to one number of prompts, evenly spread, which then meet by position."""
    asked = [list(number_prompts(reply.record.prompt for reply in window)) for window in windows]
    count, evaluations = min(_MOST_PROMPTS, *map(len, asked)), []
    for window, prompts in zip(windows, asked, strict=True):
        records = [reply.record for reply in window]
        if not is_paired:
            slots = number_prompts(prompts[index * len(prompts) // count] for index in range(count))
            records = [replace(one, slot=slots[one.prompt]) for one in records if one.prompt in slots]
        evaluations.append(Evaluation(window[-1].step, tuple(records)))
    return evaluations


def read_new_dumps(run: Run, dumps: Mapping[int, Path], settings: WatchSettings, assessor: Assessor) -> bool:
    """Add to `rollouts.jsonl` the dumps that are new or were written again. False if there are none."""
    read, now = run.resolved.get(_READ, {}), stamps(dumps)
    new = [step for step in dumps if read.get(str(step)) != now[str(step)]]
    if not new:
        return False
    note(f"Reading {len(new)} of {len(dumps)} dumps.")
    output.withdraw_verdict(run)
    by_step: dict[int, list[Any]] = {}
    for row in read_rollouts(run.path):
        by_step.setdefault(row["step"], []).append(row)
    metrics = {row["step"]: row for row in run.read(METRICS)}
    try:
        for step, dumped in _readable(dumps, new, settings):
            weights = _weights(dumped, settings, announce=step == new[0]) if dumped else ()
            groups = sampled(groups_of(dumped))
            rows = rollout_rows(groups, weights, step, 0)
            by_step[step] = _assessed(rows, [one.reply for group in groups for one in group], assessor, step)
            metrics[step] = {**metrics.get(step, {}), "step": step, **_mean_rewards(by_step[step])}
            read[str(step)] = now[str(step)]
    finally:  # What a judge has been paid for is kept.
        write_jsonl(run.path / ROLLOUTS, _numbered(by_step))
        write_jsonl(run.path / METRICS, (metrics[step] for step in sorted(metrics)))
        run.resolve(**{_READ: read})
    return True


def _readable(
    dumps: Mapping[int, Path], steps: Sequence[int], settings: WatchSettings
) -> Iterator[tuple[int, list[Dumped]]]:
    for step in steps:
        try:
            yield step, read_dump(dumps[step], settings)
        except InputError as error:
            if step != max(dumps) or len(dumps) <= 2:
                raise
            warn(f"The newest dump is left out, since it may still be being written. {error}")


def _weights(dumped: Sequence[Dumped], settings: WatchSettings, announce: bool) -> Sequence[float]:
    """TRL dumps neither its weights nor their sum, and `log_extra`'s columns look like rewards."""
    names, weights = list(dumped[0].rewards), () if settings.reward else settings.reward_weights
    if weights and len(weights) != len(names):
        raise InputError(
            f"--reward-weights has {len(weights)} for the dumps' {len(names)} rewards: {', '.join(names)}. "
            "Give one for each."
        )
    if announce and not settings.reward:
        if len(names) > 1:
            note(f"The reward is the {'weighted ' * bool(weights)}sum of {', '.join(names)}.")
        if _contradicts_advantages(dumped, weights):
            warn(
                "That reward does not order the replies as the trainer's advantages do. Pass the trainer's "
                "weights as --reward-weights, with 0 for a column that is no reward."
            )
    return weights


def _contradicts_advantages(dumped: Sequence[Dumped], weights: Sequence[float]) -> bool:
    """Within the replies that were sampled together, a higher reward means a higher advantage."""
    for _, run in groupby(dumped, lambda one: one.reply.prompt.key):
        rewards, advantages = np.array([(one.total(weights), one.advantage) for one in run], dtype=float).T
        if (np.subtract.outer(rewards, rewards) * np.subtract.outer(advantages, advantages) < -1e-4).any():
            return True
    return False


def _assessed(rows: list[Any], replies: Sequence[Reply], assessor: Assessor, step: int) -> list[Any]:
    """With the judge's scores, and those of a --reward in place of the dump's."""
    if not rows or not (assessor.reward or assessor.judge):
        return rows
    records = assessor.assess(replies, list(map(rollout_record, rows)), None, step).records
    return [
        {**row, "reward": record.reward, "judge": record.judge, "judge_failed": record.judge_failed}
        for row, record in zip(rows, records, strict=True)
    ]


def _mean_rewards(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    names = [name for row in rows[:1] for name in row if name.partition("/")[0] == "reward"]
    known = {name: [row[name] for row in rows if row[name] is not None] for name in names}
    return {name: float(np.mean(values)) for name, values in known.items() if values}


def _numbered(by_step: Mapping[int, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """In order of step, with groups that count through the whole run."""
    rows = (row for step in sorted(by_step) for row in by_step[step])
    for number, (_, group) in enumerate(groupby(rows, lambda row: (row["step"], row["group"])), 1):
        yield from ({**row, "group": number} for row in group)
