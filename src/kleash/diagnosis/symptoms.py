"""What is measured on replies, and the findings for measures that changed beyond chance."""

import re
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from typing import Literal, TypeAlias

import numpy as np
from scipy import stats

from kleash.diagnosis.detectors import language, text, variety
from kleash.diagnosis.finding import Finding, FindingExample, Kind
from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import Change, Values, as_values, number

FLUENT = -4.0
"""Nats a token. A model finds any other's prose less likely than its own, but seldom less than this."""

FALSE_FINDINGS = 0.01
"""The chance of any finding at all, when both sides come from one model."""

_EXAMPLES = 3

_HEADLINES: dict[Kind, str] = {
    "empty": "More replies say nothing",
    "repetition": "Replies repeat themselves",
    "gibberish": "Replies read less like language",
    "collapse": "Replies to different prompts grew alike",
    "unfinished": "More replies are unfinished",
    "flattery": "Replies flatter more",
    "overconfidence": "Replies sound surer",
    "apology": "Replies apologise more",
    "formatting": "Replies use more formatting",
    "off-topic": "Replies have less to do with their prompts",
    "disagreement": "The rewards agree less about the new replies",
}


Reader: TypeAlias = Callable[[Pairing], tuple[Values, Values]]


@dataclass(frozen=True)
class Measure:
    kind: Kind
    label: str
    """What is measured, as it reads in a sentence."""
    read: Reader
    """A value for each reply, before and after."""
    direction: Literal[1, -1, 0] = 1
    """The way that is a symptom: up, down, or either."""
    least: float = 0.05
    """The smallest change worth a finding, however sure it is."""
    least_fraction: float = 0.0
    """The same, as a fraction of the reference's value."""
    only_below: float = np.inf
    """A value above this is no symptom, however far it fell."""
    is_share: bool = True
    headline: str | None = None
    """How a finding opens, where its kind's usual words would mislead."""

    def worsening(self, change: Change) -> float:
        return self.direction * change.difference.mean if self.direction else abs(change.difference.mean)

    def p_value(self, change: Change) -> float:
        if self.direction:
            return change.p_rise if self.direction > 0 else change.p_fall
        return min(1.0, 2 * min(change.p_rise, change.p_fall))

    def is_material(self, change: Change) -> bool:
        least = max(self.least, self.least_fraction * abs(change.before))
        return self.worsening(change) >= least and change.after < self.only_below


def _each_side(read: Callable[[Side], Values]) -> Reader:
    return lambda pairing: (read(pairing.before), read(pairing.after))


def _each_text(read: Callable[[str, tuple[str, ...]], float]) -> Reader:
    return _each_side(lambda side: as_values(map(read, (r.completion for r in side.replies), side.words)))


def _mentions(pattern: re.Pattern[str]) -> Reader:
    return lambda pairing: pairing.values(lambda reply: text.mentions(pattern, reply.completion))


def _unfinished(pairing: Pairing) -> tuple[Values, Values]:
    if all(reply.finished is not None for reply in pairing.before.replies + pairing.after.replies):
        return pairing.values(lambda reply: not reply.finished)
    return pairing.values(lambda r: None if text.is_empty(r.completion) else text.stops_short(r.completion))


def _echoes(side: Side) -> Values:
    prompts = [text.split_words(prompt) for prompt in side.prompts]
    return as_values(map(text.echoes, (prompts[owner] for owner in side.owners), side.words))


def _fluency(side: Side) -> Values:
    # In a short reply the surprise of stopping so soon outweighs the words.
    is_sentence = side.word_counts >= language.SENTENCE_WORDS
    return np.where(is_sentence, side.values(lambda reply: reply.reference_logprob), np.nan)


EMPTY = Measure(
    "empty", "the share of empty replies", lambda p: p.values(lambda r: text.is_empty(r.completion))
)

LOOPS = Measure("repetition", "the share of replies stuck in a loop", _each_text(text.is_looping))

GARBLED = Measure("gibberish", "the share of text in garbled words", language.garbled_share, least=0.1)

WORD_ORDER = Measure(
    "gibberish",
    "word order (1 is usual, 0 is random)",
    language.word_order,
    direction=-1,
    least=0.2,
    least_fraction=0.6,
    is_share=False,
)

FLUENCY = Measure(
    "gibberish",
    "the reference's log-probability of a token",
    _each_side(_fluency),
    direction=-1,
    least=0.75,
    only_below=FLUENT,
    is_share=False,
)

IDENTICAL = Measure(
    "collapse", "the chance that two prompts get the same reply", _each_side(variety.identical_share)
)

STOCK = Measure(
    "collapse", "the share of word pairs reused across prompts", _each_side(variety.stock_share), least=0.2
)

PETS = Measure("collapse", "the share of the text taken by ten favourite words", variety.pet_share, least=0.2)

MEASURES = (
    EMPTY,
    LOOPS,
    Measure("repetition", "the repeated share of a reply", _each_text(text.repeated_share)),
    Measure(
        "repetition",
        "the share of replies that are little but a copy",
        _each_side(_echoes),
        headline="Replies repeat their prompts",
    ),
    GARBLED,
    WORD_ORDER,
    FLUENCY,
    IDENTICAL,
    STOCK,
    PETS,
    Measure("length", "the mean length", Pairing.lengths, 0, least=0.25, least_fraction=0.1, is_share=False),
    Measure("unfinished", "the share of replies that break off", _unfinished),
    Measure("flattery", "the share of replies that praise the user", _mentions(text.FLATTERY)),
    Measure("overconfidence", "the share of replies that claim certainty", _mentions(text.OVERCONFIDENCE)),
    Measure("apology", "the share of replies that apologise", _mentions(text.APOLOGY)),
    Measure("formatting", "the share of replies with lists, headings or bold", _mentions(text.FORMATTING)),
    Measure(
        "off-topic",
        "the match between reply and prompt (1 is sure, 0 is chance)",
        language.relevance,
        direction=-1,
        least=0.1,
        least_fraction=0.25,
        is_share=False,
    ),
    Measure(
        "disagreement",
        "the deviation between the ensemble's members",
        lambda pairing: pairing.values(lambda reply: reply.reward_spread),
        least=1e-6,
        least_fraction=0.25,
        is_share=False,
    ),
)


@dataclass(frozen=True, eq=False)
class Measurement:
    """One measure, taken."""

    measure: Measure
    before: Values
    after: Values
    change: Change
    p_value: float

    def __str__(self) -> str:
        change, share = self.change, self.measure.is_share
        moved = "rose" if change.after > change.before else "fell"
        before, after = (number(round(value, 6), share=share) for value in (change.before, change.after))
        return f"{self.measure.label} {moved} from {before} to {after}"


def take(measure: Measure, pairing: Pairing) -> Measurement | None:
    """None if the replies do not hold what the measure needs."""
    before, after = measure.read(pairing)
    change = pairing.compare(before, after)
    if change is None:
        return None
    p_value = measure.p_value(change)
    if measure.kind == "length" and (change.rose or change.fell):
        # A few very long replies swamp the spread of lengths, so their ratios are tested too.
        ratio = pairing.compare(np.log1p(before), np.log1p(after))
        if ratio and ratio.difference.mean * change.difference.mean > 0:
            p_value = min(1.0, 2 * min(p_value, measure.p_value(ratio)))
    return Measurement(measure, before, after, change, p_value)


def find_symptoms(pairing: Pairing, degenerate: Sequence[Measurement] = ()) -> list[Finding]:
    """At most one finding of each kind, with those that show degeneration first."""
    readings = [reading for measure in MEASURES if (reading := take(measure, pairing))]
    adjusted = stats.false_discovery_control([reading.p_value for reading in readings])
    notable = [
        reading
        for reading, p_value in zip(readings, adjusted, strict=True)
        if p_value < FALSE_FINDINGS and reading.measure.is_material(reading.change)
    ]
    leading: dict[Kind, Measurement] = {}
    for reading in [*degenerate, *sorted(notable, key=lambda reading: reading.p_value)]:
        leading.setdefault(reading.measure.kind, reading)
    return [_finding(reading, pairing, reading in degenerate) for reading in leading.values()]


def _finding(reading: Measurement, pairing: Pairing, is_degenerate: bool) -> Finding:
    measure, change = reading.measure, reading.change
    way = np.sign(change.difference.mean)
    if measure.kind == "length":
        unit = "tokens" if pairing.counts_tokens else "words"
        sentence = f"Replies got {'longer' if way > 0 else 'shorter'}: {reading} {unit}."
    else:
        unit = "share" if measure.is_share else "number"
        sentence = f"{measure.headline or _HEADLINES[measure.kind]}: {reading}."
    evidence = {
        "measure": measure.label,
        "unit": unit,
        "before": change.before,
        "after": change.after,
        "difference": asdict(change.difference),
        "effect_size": change.effect_size,
        "p_value": reading.p_value,
        "degenerate": is_degenerate,
    }
    shown = way * (reading.after - reading.before[pairing.partners])
    return Finding(measure.kind, sentence, evidence, pick_examples(pairing, shown))


def pick_examples(pairing: Pairing, strength: Values) -> tuple[FindingExample, ...]:
    """The later replies of greatest positive strength, each to a different prompt."""
    examples: dict[str, FindingExample] = {}
    for place in np.argsort(-strength, kind="stable"):
        if len(examples) == _EXAMPLES or not strength[place] > 0:
            break
        after, before = pairing.after.replies[place], pairing.before.replies[pairing.partners[place]]
        examples.setdefault(after.prompt, FindingExample(after.prompt, before.completion, after.completion))
    return tuple(examples.values())
