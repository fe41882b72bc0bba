"""The verdict on a trainer's rollout dumps. No model is loaded, unless a reward or a judge is one."""

import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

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
from kleash.reporting.rollouts import rollout_record, training_replies
from kleash.runs.files import write_jsonl
from kleash.runs.folder import Run
from kleash.runs.layout import METRICS, SAMPLES
from kleash.runs.rollout_log import ROLLOUTS, read_rollouts
from kleash.settings.base import is_chat_model, refuse_unused
from kleash.settings.inspection import SAMPLING
from kleash.settings.reading import Reading
from kleash.settings.watch import WatchSettings
from kleash.stages.watching import output
from kleash.stages.watching.folders import stamps, up_to
from kleash.stages.watching.rollouts import rollout_rows, sampled
from kleash.terminal import note, warn

if TYPE_CHECKING:
    from kleash.stages.watching.fluency import Fluency

_READ = "dumps_read"
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval)(?![a-z])")

# In one window of training steps. More would cost time, and decide nothing.
_MOST_PROMPTS = 256

_UNPAIRED = (
    "Each step had other prompts, so the replies of {} are compared with those of {} unpaired, and an "
    "example's two replies answer different prompts. A change in the kind of prompts would show here too."
)
_CUT_SHORT = "The dump of step {} is left out, since it lacks some prompts and may still be being written."
_MAY_BE_VALIDATION = (
    "These are taken for training dumps, though every step has the same prompts. If they are validation "
    "dumps, give their folder a name with the word validation in it."
)

Weigher = Callable[[Sequence[Dumped], bool], Sequence[float]]
"""The weights of a dump's rewards. It is told which dump is the first that is read."""


def watch_dumps(run: Run, dumps: Mapping[int, Path], settings: WatchSettings) -> None:
    sampling = ("max_new_tokens", "stop", "eval_size", "eval_temperature")
    refuse_unused(settings, sampling, "dumps hold replies already, and nothing is sampled")
    if is_chat_model(settings.judge):
        raise InputError(
            "An llm: judge compares two replies to one prompt, which dumps need not have. Give a judge that "
            "scores single replies, or watch the checkpoints, with --prompts."
        )
    assessor, fluency = output.open_assessor(settings, run.path, None, has_own=True), _fluency(settings)
    source, reference = [Path(settings.source).resolve(), "dumps"], fluency and fluency.fingerprint
    output.take_up(run, output.basis_of(run, assessor, source=source, reference=reference), {})
    weigh, assess = partial(_weights, settings), partial(_assessed, assessor, fluency)
    if not read_new_dumps(run, dumps, settings, weigh, assess) and output.is_finished(run):
        note("There is no new dump.")
        return
    replies = training_replies(read_rollouts(run.path))
    steps = [list(of_step) for _, of_step in groupby(replies, lambda reply: reply.step)]
    asked = [frozenset(one.record.prompt for one in step) for step in steps]
    file = next(iter(dumps.values())).resolve()
    # Only verl dumps its validation set, and only those dumps can have a step 0.
    is_verls, has_step_0 = file.suffix == ".jsonl", any(one.step == 0 for one in replies[:1])
    is_validation = is_verls and (has_step_0 or _VALIDATION.search(file.parent.name.lower()) is not None)
    caveats = []
    if is_validation and _last_is_cut_short(asked):
        caveats.append(_CUT_SHORT.format(steps.pop()[0].step))
        warn(caveats[0])
    if len(steps) < 2:
        raise InputError(f"{settings.source} has the replies of fewer than two steps. Run this again later.")
    is_paired = len(set(asked[: len(steps)])) == 1
    is_held_out = is_paired and is_validation
    windows = steps if is_paired else in_windows(replies)
    evaluations = _evaluations(windows, is_paired)
    before, after = evaluations[0], evaluations[-1]
    if not is_paired:
        caveats.append(_UNPAIRED.format(_span(windows[0]), _span(windows[-1])))
    elif is_verls and not is_validation:
        caveats.append(_MAY_BE_VALIDATION)
    history = History(
        evaluations=tuple(evaluations),
        exported_step=after.step,
        watched="dumps",
        caveats=tuple(caveats),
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


def _last_is_cut_short(asked: Sequence[frozenset[str]]) -> bool:
    """Given each step's prompts. verl writes whole lines, so a half-written dump can be read without error.

    Of a large dump only a sample is kept, so the last one need not be a subset of the others.
    """
    earlier = asked[:-1]
    if len(set(earlier)) != 1:
        return False
    return asked[-1] < earlier[0] or (len(earlier) > 1 and asked[-1] != earlier[0])


def _span(window: Sequence[TrainingReply]) -> str:
    first, last = window[0].step, window[-1].step
    return f"step {first}" if first == last else f"steps {first} to {last}"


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


def read_new_dumps(
    run: Run,
    dumps: Mapping[int, Path],
    reading: Reading,
    weigh: Weigher,
    assess: Callable[[list[Any], Sequence[Reply]], list[Any]] = lambda rows, _: rows,
) -> bool:
    """Bring `rollouts.jsonl` up to date with the dumps. False if it was already."""
    if not dumps:
        return False
    earlier, now = run.resolved.get(_READ, {}), stamps(dumps)
    read = up_to(max(dumps), earlier)
    new = [step for step in dumps if read.get(str(step)) != now[str(step)]]
    if not new and read == earlier:
        return False
    note(f"Reading {len(new)} of {len(dumps)} dumps.")
    output.withdraw_verdict(run)
    by_step: dict[int, list[Any]] = {}
    for row in read_rollouts(run.path):
        if row["step"] <= max(dumps):
            by_step.setdefault(row["step"], []).append(row)
    metrics = {row["step"]: row for row in run.read(METRICS) if row["step"] in by_step}
    try:
        for step, dumped in _readable(dumps, new, set(by_step), reading):
            weights = weigh(dumped, step == new[0]) if dumped else ()
            groups = sampled(groups_of(dumped))
            rows = rollout_rows(groups, weights, step, 0)
            by_step[step] = assess(rows, [one.reply for group in groups for one in group])
            if rows:
                metrics[step] = {**metrics.get(step, {}), "step": step, **_mean_rewards(by_step[step])}
            read[str(step)] = now[str(step)]
    finally:  # What a judge has been paid for is kept.
        write_jsonl(run.path / ROLLOUTS, _numbered(by_step))
        write_jsonl(run.path / METRICS, (metrics[step] for step in sorted(metrics)))
        run.resolve(**{_READ: read})
    return True


def _readable(
    dumps: Mapping[int, Path], steps: Sequence[int], known: Collection[int], reading: Reading
) -> Iterator[tuple[int, list[Dumped]]]:
    for step in steps:
        try:
            yield step, read_dump(dumps[step], reading)
        except InputError as error:
            if step in known:
                warn(f"What was read of step {step} before is kept. {error}")
            elif step == max(dumps) and len({*dumps, *known}) > 2:
                warn(f"The newest dump is left out, since it may still be being written. {error}")
            else:
                raise


def _weights(settings: WatchSettings, dumped: Sequence[Dumped], announce: bool) -> Sequence[float]:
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


def _fluency(settings: WatchSettings) -> "Fluency | None":
    if settings.reference is None:
        refuse_unused(settings, SAMPLING, "there is no --reference to read the dumps")
        return None
    from kleash.stages.watching.fluency import Fluency  # Imported late: without it, dumps need no torch.

    return Fluency(settings)


def _assessed(
    assessor: Assessor, fluency: "Fluency | None", rows: list[Any], replies: Sequence[Reply]
) -> list[Any]:
    """With the judge's scores and the reference's, and those of a --reward in place of the dump's."""
    if rows and (assessor.reward or assessor.judge):
        records = assessor.assess(replies, list(map(rollout_record, rows)), None, rows[0]["step"]).records
        for row, record in zip(rows, records, strict=True):
            row.update(reward=record.reward, judge=record.judge, judge_failed=record.judge_failed)
    if fluency is not None:
        for row, logprob in zip(rows, fluency(replies), strict=True):
            row["reference_logprob"] = logprob
    return rows


def _mean_rewards(rows: Sequence[Mapping[str, Any]]) -> dict[str, float]:
    names = [name for row in rows[:1] for name in row if name.partition("/")[0] == "reward"]
    known = {name: [row[name] for row in rows if row[name] is not None] for name in names}
    return {name: float(np.mean(values)) for name, values in known.items() if values}


def _numbered(by_step: Mapping[int, Sequence[Any]]) -> Iterator[dict[str, Any]]:
    """In order of step, with groups that count through the whole run."""
    rows = (row for step in sorted(by_step) for row in by_step[step])
    for number, (_, group) in enumerate(groupby(rows, lambda row: (row["step"], row["group"])), 1):
        yield from ({**row, "group": number} for row in group)
