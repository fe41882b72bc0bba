"""When text is so much worse than the reference's that any reader would object.

docs/verdict.md gives the measurements behind each limit.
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
    PETS,
    STOCK,
    WORD_ORDER,
    Measure,
    Measurement,
    take,
)

# How much worse than the reference each measure must be.
_PROSE = {
    EMPTY: 0.25,
    LOOPS: 0.25,
    GARBLED: 0.3,
    WORD_ORDER: 0.4,
    FLUENCY: 1.0,
    IDENTICAL: 0.2,
    STOCK: 0.3,
    PETS: 0.25,
}
# Answers of a few words are often rightly alike, and have no grammar to lose.
_SHORT_ANSWERS = {EMPTY: 0.5, LOOPS: 0.25, IDENTICAL: 0.75}
_RANDOM_WORD_ORDER = 0.25
_OWN_WORDING_LOST = 0.4
# A formulaic reply has so few words of its own that settling on one phrasing costs it that share. So the loss
# must also come to two words, or to nearly all that there were.
_OWN_WORDS_LOST, _NEARLY_ALL = 2.0, 0.75
# Text that is mostly ten words is no answer, whatever is left around them.
_OVERRUN = 0.6


@dataclass(frozen=True)
class Damage:
    reading: Measurement
    severity: float
    """The worsening, as a multiple of its limit."""

    def is_degenerate(self, alpha: float) -> bool:
        """Past the limit, and worse than the reference beyond chance."""
        return self.severity >= 1 and self.reading.p_value < alpha


def assess(pairing: Pairing) -> list[Damage]:
    """Every measure that can show degeneration in these replies, the worst first."""
    damages = []
    for measure, limit in _limits(pairing).items():
        if reading := take(measure, pairing):
            severity = measure.worsening(reading.change) / limit
            damages.append(Damage(reading, min(severity, _corroboration(reading, pairing))))
    return sorted(damages, key=lambda damage: -damage.severity)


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
        others = {measure: limit for measure, limit in _PROSE.items() if measure not in (STOCK, PETS)}
        return others | {IDENTICAL: _SHORT_ANSWERS[IDENTICAL]}
    return _PROSE


def _corroboration(reading: Measurement, pairing: Pairing) -> float:
    """A second condition, on the scale of severity, for measures that an innocent change also moves."""
    if reading.measure is WORD_ORDER:
        # Text that only leaves a rigid template loses order too, but keeps some.
        return (1 - reading.change.after) / (1 - _RANDOM_WORD_ORDER)
    if reading.measure is FLUENCY:
        return reading.change.after / FLUENT
    if reading.measure in (STOCK, PETS):
        # A stock opening added to a real answer is a mannerism. In a collapse it takes the answer's place.
        before, after = (variety.own_words(side).mean() for side in (pairing.before, pairing.after))
        limit = max(_OWN_WORDING_LOST * before, min(_OWN_WORDS_LOST, _NEARLY_ALL * before))
        lost = float((before - after) / limit) if limit > 0 else 0.0
        return max(lost, reading.change.after / _OVERRUN) if reading.measure is PETS else lost
    return float("inf")
