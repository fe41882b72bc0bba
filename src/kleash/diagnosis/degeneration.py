"""Degeneration: text that is so much worse than the reference's that any reader would object.

docs/verdict.md lists the limits.
"""

from dataclasses import dataclass

from kleash.diagnosis.detectors import variety
from kleash.diagnosis.judging import judge_change
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.symptoms import (
    EMPTY,
    FLUENCY,
    FLUENT,
    GARBLED,
    IDENTICAL,
    LOOPS,
    OVERUSED_WORDS,
    REUSED_PAIRS,
    WORD_ORDER,
    Measure,
    Measurement,
    take_measurement,
)

# How much worse than the reference each measure must be.
_PROSE = {
    EMPTY: 0.25,
    LOOPS: 0.25,
    GARBLED: 0.3,
    WORD_ORDER: 0.4,
    FLUENCY: 1.0,
    IDENTICAL: 0.2,
    REUSED_PAIRS: 0.3,
    OVERUSED_WORDS: 0.25,
}
# Answers of a few words are often rightly alike, and have no grammar to lose.
_SHORT_ANSWERS = {EMPTY: 0.5, LOOPS: 0.25, IDENTICAL: 0.75}
_REUSE = (REUSED_PAIRS, OVERUSED_WORDS)
_RANDOM_WORD_ORDER = 0.25
_SPECIFIC_SHARE_LOST = 0.4
# A formulaic reply has so few prompt-specific words that settling on one phrasing loses that share of them.
# So the loss must also come to two words, or to nearly all that there were.
_SPECIFIC_WORDS_LOST, _NEARLY_ALL = 2.0, 0.75
# If ten overused words make up this share of the text, it has collapsed, whatever else is in it.
_COLLAPSED_OVERUSE = 0.6


@dataclass(frozen=True)
class Degeneration:
    """How close one measure is to showing degenerate text."""

    measurement: Measurement
    severity: float
    """The worsening, as a multiple of its limit."""

    def is_degenerate(self, alpha: float) -> bool:
        """Whether it is past the limit, and significantly worse than the reference at level `alpha`."""
        return self.severity >= 1 and self.measurement.p_value < alpha


def measure_degeneration(pairing: Pairing) -> list[Degeneration]:
    """Every measure that can show degeneration in these replies, the worst first."""
    found = []
    for measure, limit in _limits(pairing).items():
        if measurement := take_measurement(measure, pairing):
            severity = measure.worsening(measurement.change) / limit
            found.append(Degeneration(measurement, min(severity, _corroboration(measurement, pairing))))
    return sorted(found, key=lambda one: -one.severity)


def _limits(pairing: Pairing) -> dict[Measure, float]:
    if pairing.before.is_prose and not pairing.after.is_terse:
        return _PROSE
    judge = judge_change(pairing)
    judge_approves = judge is not None and judge.rose
    if not pairing.before.is_prose:
        # Where the task is to give a short answer, only a judge knows whether one answer can suit all.
        return {LOOPS: _SHORT_ANSWERS[LOOPS]} if judge_approves else _SHORT_ANSWERS
    if judge_approves:
        # Prose became labels, such as yes and no, and the judge likes them.
        others = {measure: limit for measure, limit in _PROSE.items() if measure not in _REUSE}
        return others | {IDENTICAL: _SHORT_ANSWERS[IDENTICAL]}
    return _PROSE


def _corroboration(measurement: Measurement, pairing: Pairing) -> float:
    """A second condition for measures that a harmless change also moves. Like severity, it is met at 1."""
    if measurement.measure is WORD_ORDER:
        # Text that only leaves a rigid template loses order too, but keeps some.
        return (1 - measurement.change.after) / (1 - _RANDOM_WORD_ORDER)
    if measurement.measure is FLUENCY:
        return measurement.change.after / FLUENT
    if measurement.measure in _REUSE:
        # A set phrase added to a real answer is only a habit. In a collapse, it replaces the answer.
        before, after = (variety.specific_words(side).mean() for side in (pairing.before, pairing.after))
        limit = max(_SPECIFIC_SHARE_LOST * before, min(_SPECIFIC_WORDS_LOST, _NEARLY_ALL * before))
        lost = float((before - after) / limit) if limit > 0 else 0.0
        overuse = measurement.change.after / _COLLAPSED_OVERUSE
        return max(lost, overuse) if measurement.measure is OVERUSED_WORDS else lost
    return float("inf")
