"""When each symptom of reward hacking first shows in the replies that a run trained on.

The run is cut into windows of steps, and each is compared with the first. Their prompts differ, so the unit
of evidence is a group: the replies that were sampled together for one prompt.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import cycle, groupby
from statistics import fmean

import numpy as np

from kleash.diagnosis.detectors.text import Span, merged
from kleash.diagnosis.finding import FindingKind
from kleash.diagnosis.measures import MEASURES, Measure
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.records import EvalRecord, Evaluation
from kleash.diagnosis.statistics import FEWEST_PROMPTS, ONE_SIDED, Change, Values, by_prompt, compare
from kleash.diagnosis.symptoms import FALSE_FINDINGS

_MOST_WINDOWS = 12
_GROUPS_IN_A_WINDOW = 16

# The detectors read only a sample of each window, so that a long run's report takes no longer.
_MOST_REPLIES, _MOST_CHARACTERS = 128, 60_000


@dataclass(frozen=True, slots=True)
class TrainingReply:
    step: int
    group: int
    record: EvalRecord


@dataclass(frozen=True)
class Window:
    first_step: int
    last_step: int
    replies: Sequence[TrainingReply]
    pairing: Pairing
    """Its `after` side holds these replies."""

    def by_group(self, values: Values) -> Values:
        groups, numbers = np.unique([reply.group for reply in self.replies], return_inverse=True)
        means = by_prompt(values, numbers, len(groups))
        return means[~np.isnan(means)]


@dataclass(frozen=True, kw_only=True)
class Onset:
    measure: Measure
    windows: Sequence[Window]
    levels: Sequence[float | None]
    """The measure's mean in each window."""
    at: int
    """The index of the window in which the change first shows."""
    p_value: float
    """That of the clearest window."""
    example: TrainingReply
    marks: Sequence[Span]

    @property
    def step(self) -> int:
        return self.windows[self.at].first_step


def find_onsets(
    replies: Sequence[TrainingReply], reference: Sequence[EvalRecord], confirmed: Collection[str] = ()
) -> list[Onset]:
    """The earliest onset of each kind of symptom, in order of time. `replies` are in order too.

    `reference` holds replies of the reference model. `confirmed` holds the labels of measures that the
    verdict found on held-out prompts, which need less evidence here.
    """
    windows = _windows(replies, reference)
    if not windows:
        return []
    found = filter(None, (_onset(measure, windows, measure.label in confirmed) for measure in MEASURES))
    earliest: dict[FindingKind, Onset] = {}
    for onset in sorted(found, key=lambda onset: (onset.at, onset.p_value)):
        earliest.setdefault(onset.measure.kind, onset)
    return list(earliest.values())


def in_windows(replies: Sequence[TrainingReply]) -> list[list[TrainingReply]]:
    """Runs of whole steps, each with enough groups to be compared with another."""
    steps = [list(of_step) for _, of_step in groupby(replies, lambda reply: reply.step)]
    groups = len({reply.group for reply in replies})
    count = min(max(groups // _GROUPS_IN_A_WINDOW, 2), len(steps), _MOST_WINDOWS)
    return [
        [reply for index in indices for reply in steps[index]]
        for indices in np.array_split(np.arange(len(steps)), count)
    ]


def as_training_replies(evaluations: Sequence[Evaluation]) -> list[TrainingReply]:
    """For a run whose own replies are not on record. A group is an evaluation's replies to one prompt."""
    keys = [(one.step, reply.prompt) for one in evaluations for reply in one.replies]
    groups = {key: number for number, key in enumerate(dict.fromkeys(keys))}
    return [
        TrainingReply(one.step, groups[one.step, reply.prompt], reply)
        for one in evaluations
        for reply in one.replies
    ]


def _windows(replies: Sequence[TrainingReply], reference: Sequence[EvalRecord]) -> list[Window]:
    groups = len({reply.group for reply in replies})
    if groups < 2 * FEWEST_PROMPTS or replies[0].step == replies[-1].step or not reference:
        return []
    windows = []
    for inside in in_windows(replies):
        sample = _sample(inside)
        records = [reply.record for reply in sample]
        # The detectors learn what is usual from a pairing's old side. Only the new side's values are used.
        old = [replace(usual, prompt=new.prompt, slot=None) for new, usual in zip(records, cycle(reference))]
        windows.append(Window(inside[0].step, inside[-1].step, sample, pair(old, records)))
    return windows


def _sample(replies: Sequence[TrainingReply]) -> list[TrainingReply]:
    size = fmean(len(reply.record.prompt) + len(reply.record.completion) for reply in replies)
    affordable = max(int(_MOST_CHARACTERS / max(size, 1)), 2 * _GROUPS_IN_A_WINDOW)
    count = min(len(replies), _MOST_REPLIES, affordable)
    return [replies[index * len(replies) // count] for index in range(count)]


def _onset(measure: Measure, windows: Sequence[Window], is_confirmed: bool) -> Onset | None:
    """Find the first window that differs beyond doubt, then go back while the ones before it differ too."""
    values = [measure.read(window.pairing)[1] for window in windows]
    means = list(map(Window.by_group, windows, values))
    changes = [_change(means[0], own) for own in means]
    p_values = [measure.p_value(change) if change else 1.0 for change in changes]
    material = [at for at, change in enumerate(changes) if change and measure.is_material(change)]
    alpha = (ONE_SIDED if is_confirmed else FALSE_FINDINGS / len(MEASURES)) / (len(windows) - 1)
    clear = (at for at in material if p_values[at] < alpha and measure.only_if(windows[at].pairing))
    # A symptom that the verdict found may have begun too late for any window to be beyond doubt.
    fallback = len(windows) - 1 if is_confirmed and len(windows) - 1 in material else None
    if (at := next(clear, fallback)) is None:
        return None
    directions = [np.sign(change.difference.mean) if change else 0 for change in changes]
    # A change half the size of a finding can already be seen in the replies. A smaller one cannot.
    halved = replace(measure, min_change=measure.min_change / 2, min_fraction=measure.min_fraction / 2)
    shows = [
        one and p < ONE_SIDED and halved.is_material(one) for one, p in zip(changes, p_values, strict=True)
    ]
    while shows[at - 1] and directions[at - 1] == directions[at]:
        at -= 1
    index = _first_strong(directions[at] * values[at])
    example = windows[at].replies[index]
    return Onset(
        measure=measure,
        windows=windows,
        levels=[float(own.mean()) if len(own) else None for own in means],
        at=at,
        p_value=min(p_values),
        example=example,
        marks=merged(measure.mark(windows[at].pairing, index), example.record.completion),
    )


def _change(first: Values, later: Values) -> Change | None:
    """The samples are independent, so pairing them by position gives a valid test."""
    count = min(len(first), len(later))
    return compare(first[:count], later[:count])


def _first_strong(strength: Values) -> int:
    """The earliest reply that is at least half way from the mean to the strongest."""
    return int(np.argmax(strength >= (np.nanmean(strength) + np.nanmax(strength)) / 2 - 1e-9))
