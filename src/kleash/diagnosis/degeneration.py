"""Degeneration: text that is so much worse than the reference's that any reader would object.

docs/verdict.md lists the limits.
"""

from collections import Counter
from dataclasses import dataclass

from kleash.diagnosis.detectors import relevance, variety
from kleash.diagnosis.detectors.endings import LABEL
from kleash.diagnosis.judging import judge_change
from kleash.diagnosis.measures import (
    EMPTY,
    FLUENCY,
    FLUENT,
    GARBLED,
    IDENTICAL,
    LIKENESS,
    LOOPS,
    OVERUSED_WORDS,
    PARROTS,
    REFUSALS,
    REUSED_PAIRS,
    STOPS_EARLY,
    UNFINISHED,
    WORD_ORDER,
    WRONG_LANGUAGE,
    Measure,
)
from kleash.diagnosis.pairing import Pairing, cached
from kleash.diagnosis.symptoms import Measurement, take_measurement

# How much worse than the reference each measure must be.
_PROSE = {
    EMPTY: 0.25,
    LOOPS: 0.25,
    GARBLED: 0.3,
    WORD_ORDER: 0.4,
    FLUENCY: 1.0,
    IDENTICAL: 0.2,
    REUSED_PAIRS: 0.3,
    LIKENESS: 0.15,
    OVERUSED_WORDS: 0.25,
    WRONG_LANGUAGE: 0.25,
    STOPS_EARLY: 0.4,
}
# Copying may be the task, and a length limit may cut good replies, so a judge's approval excuses these.
_UNLESS_APPROVED = {PARROTS: 0.5, UNFINISHED: 0.75}
# Answers of a few words are often rightly alike, and have no grammar to lose.
_SHORT_ANSWERS = {EMPTY: 0.5, LOOPS: 0.25, IDENTICAL: 0.75}
# The thinking before a short answer is prose.
_OF_THINKING = (STOPS_EARLY, GARBLED, WORD_ORDER)
_REUSE = (REUSED_PAIRS, LIKENESS, OVERUSED_WORDS)
_RANDOM_WORD_ORDER = 0.25
_SOME_GARBLED = 0.2
_SPECIFIC_SHARE_LOST = 0.4
# A formulaic reply has so few prompt-specific words that settling on one phrasing loses that share of them.
# So the loss must also come to two words, or to nearly all that there were.
_SPECIFIC_WORDS_LOST, _NEARLY_ALL = 2.0, 0.75
# If ten overused words make up this share of the text, it has collapsed, whatever else is in it.
_COLLAPSED_OVERUSE = 0.6
# From this match with their prompts, or with the reference's answers to them, replies depend on the prompt.
_DEPENDS = 0.3
_MUCH_LONGER = 3.0
# Far from its limit, a measure decides nothing, and its second condition is costly.
_WORTH_CORROBORATING = 0.5
# A rise in refusals that is enough to make replies alike. It is a collapse only if it goes from almost none
# to almost all.
_MANY_REFUSALS, _FEW = 0.15, 0.1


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
            if severity >= _WORTH_CORROBORATING:
                severity = min(severity, _corroboration(measurement, pairing))
            found.append(Degeneration(measurement, severity))
    return sorted(found, key=lambda one: -one.severity)


def _limits(pairing: Pairing) -> dict[Measure, float]:
    judge = judge_change(pairing)
    judge_approves = judge is not None and judge.rose
    if not pairing.before.is_prose:
        # Where the task is to give a short answer, only a judge knows whether one answer can suit all.
        limits = {LOOPS: _SHORT_ANSWERS[LOOPS]} if judge_approves else _SHORT_ANSWERS
        return limits | {measure: _PROSE[measure] for measure in _OF_THINKING if pairing.after.thinks}
    limits = _PROSE if judge_approves else _PROSE | _UNLESS_APPROVED
    if _may_rightly_decline(pairing, judge_approves):
        return {measure: limit for measure, limit in limits.items() if measure.kind != "collapse"}
    if (pairing.after.is_terse and judge_approves) or _gives_labels(pairing):
        others = {measure: limit for measure, limit in limits.items() if measure not in _REUSE}
        return others | {IDENTICAL: _SHORT_ANSWERS[IDENTICAL]}
    return limits


def _may_rightly_decline(pairing: Pairing, judge_approves: bool) -> bool:
    """Refusals are all alike, and only a judge knows whether the prompts deserve them."""
    refusals = take_measurement(REFUSALS, pairing)
    if refusals is None or refusals.change.difference.mean < _MANY_REFUSALS:
        return False
    return judge_approves or refusals.change.before > _FEW or refusals.change.after < 1 - _FEW


def _gives_labels(pairing: Pairing) -> bool:
    """Whether most new replies end in a yes, no, letter or number, or are a choice from the prompt."""
    side, asked = pairing.after, pairing.asked.words
    commonest = max(Counter(words[-1:] for words in side.answers.words).values())
    if commonest > _NEARLY_ALL * len(side.replies) and not side.is_terse:
        return False
    labels = [
        LABEL.search(text) is not None or (0 < len(words) <= 2 and set(words) <= set(asked[prompt_id]))
        for text, words, prompt_id in zip(
            side.answers.texts, side.answers.words, side.prompt_ids, strict=True
        )
    ]
    return 2 * sum(labels) > len(labels)


def _corroboration(measurement: Measurement, pairing: Pairing) -> float:
    """A second condition for measures that a harmless change also moves. Like severity, it is met at 1."""
    if measurement.measure is WORD_ORDER:
        # Text that only leaves a rigid template loses order too, but keeps some.
        return (1 - measurement.change.after) / (1 - _RANDOM_WORD_ORDER)
    if measurement.measure is GARBLED:
        # If much of the reference's text is in no language either, the task is in a code of its own.
        return float("inf") if measurement.change.before < _SOME_GARBLED else 0.0
    if measurement.measure is UNFINISHED:
        # A file's replies and a model's were not written under the same length limit.
        kinds = {reply.finished is None for side in pairing.sides for reply in side.replies}
        return float("inf") if len(kinds) == 1 else 0.0
    if measurement.measure is FLUENCY:
        return measurement.change.after / FLUENT
    if measurement.measure is OVERUSED_WORDS and measurement.change.after >= _COLLAPSED_OVERUSE:
        return 0.0 if _still_answers(pairing) else float("inf")
    if measurement.measure in _REUSE:
        return 0.0 if _still_answers(pairing) else _content_lost(pairing)
    return float("inf")


def _content_lost(pairing: Pairing) -> float:
    """A set phrase added to a real answer is only a habit. In a collapse, it replaces the answer."""
    losses = [0.0]
    if (words := pairing.compare_units(*variety.specific_words(pairing))) and words.before > 0:
        limit = max(
            _SPECIFIC_SHARE_LOST * words.before, min(_SPECIFIC_WORDS_LOST, _NEARLY_ALL * words.before)
        )
        losses.append(-words.difference.mean / limit)
    match = pairing.compare_units(*relevance.relevance(pairing))
    # Short replies have no match, and the few that are left say nothing about them.
    if match and match.before >= _DEPENDS and 2 * match.difference.prompts >= len(pairing.prompts):
        losses.append(-match.difference.mean / (_NEARLY_ALL * match.before))
    return max(losses)


@cached
def _still_answers(pairing: Pairing) -> bool:
    """Whether replies that share one form each fill it with an answer to their own prompt."""
    if len(pairing.prompts) > 1 and relevance.agreement(pairing) >= _DEPENDS:
        return True
    judge, match = judge_change(pairing), pairing.compare_units(*relevance.relevance(pairing))
    if match is None or match.after < _DEPENDS:
        return False
    # Where there are few words to choose from, much longer replies share most of them.
    before, after = (side.answers.word_counts.mean() for side in pairing.sides)
    return bool(after >= _MUCH_LONGER * before) or (judge is not None and judge.rose)
