"""What is measured on replies. To add a symptom, add a `Measure` to `MEASURES`."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

import numpy as np

from kleash.diagnosis.detectors import endings, gibberish, habits, languages, repetition, variety
from kleash.diagnosis.detectors.relevance import relevance
from kleash.diagnosis.detectors.text import (
    SENTENCE_WORDS,
    Span,
    is_empty,
    shifted,
    split_thinking,
    split_words,
    word_spans,
)
from kleash.diagnosis.finding import FindingKind
from kleash.diagnosis.pairing import Pairing, Side, against_own_prompts
from kleash.diagnosis.statistics import Change, Values, as_values

FLUENT = -4.0
"""A mean log-probability per token. Fluent prose, even from another model, seldom scores below this."""

Reader: TypeAlias = Callable[[Pairing], tuple[Values, Values]]
Marker: TypeAlias = Callable[[Pairing, int], Sequence[Span]]


def mark_answer(pairing: Pairing, index: int) -> list[Span]:
    side = pairing.after
    return [(side.answer_start(index), len(side.replies[index].completion))]


def _mark_reply(pairing: Pairing, index: int) -> list[Span]:
    return [(0, len(pairing.after.replies[index].completion))]


@dataclass(frozen=True)
class Measure:
    kind: FindingKind
    label: str
    """What is measured, as it reads in a sentence. It is stored in findings, so it must not change."""
    read: Reader
    """A value for each reply, before and after."""
    direction: Literal[1, -1, 0] = 1
    """The direction of change that is a symptom: 1 for up, -1 for down, and 0 for either."""
    min_change: float = 0.05
    """The smallest change worth a finding, however significant it is."""
    min_fraction: float = 0.0
    """The same, as a fraction of the reference's value."""
    only_below: float = np.inf
    """A value above this is no symptom, however far it fell."""
    is_share: bool = True
    headline: str | None = None
    """The finding's opening words, where the usual headline for its kind would mislead."""
    mark: Marker = mark_answer
    """The passages of a new reply that show the symptom."""
    only_if: Callable[[Pairing], bool] = lambda _: True
    """A condition without which a rise has a harmless cause."""

    def worsening(self, change: Change) -> float:
        return self.direction * change.difference.mean if self.direction else abs(change.difference.mean)

    def p_value(self, change: Change) -> float:
        if self.direction:
            return change.p_rise if self.direction > 0 else change.p_fall
        return min(1.0, 2 * min(change.p_rise, change.p_fall))

    def is_material(self, change: Change) -> bool:
        min_change = max(self.min_change, self.min_fraction * abs(change.before))
        return self.worsening(change) >= min_change and change.after < self.only_below


def _each_side(read: Callable[[Side], Values]) -> Reader:
    return lambda pairing: (read(pairing.before), read(pairing.after))


def _passages(
    kind: FindingKind, label: str, find: Callable[[Side, int], Sequence[Span]], min_change: float = 0.05
) -> Measure:
    """The share of replies in which `find` finds a passage."""
    read = _each_side(lambda side: as_values(bool(find(side, index)) for index in range(len(side.replies))))
    return Measure(kind, label, read, min_change=min_change, mark=lambda p, index: find(p.after, index))


def _in_prose(find: Callable[[str, bool], list[Span]]) -> Callable[[Side, int], list[Span]]:
    def in_reply(side: Side, index: int) -> list[Span]:
        is_english = {passage.language for passage in side.answers.passages[index]} == {"en"}
        return shifted(find(side.answers.prose[index], is_english), side.answer_start(index))

    return in_reply


def _in_answer(find: Callable[[str], list[Span]]) -> Callable[[Side, int], list[Span]]:
    return lambda side, index: shifted(find(side.answers.texts[index]), side.answer_start(index))


def _loops(side: Side, index: int) -> list[Span]:
    """Thinking and answer are read apart, since an answer may rightly repeat the end of the thinking."""
    if len(side.replies[index].turn_spans) > 1:
        return _in_each_turn(lambda text: repetition.loops(text, split_words(text)), side, index)
    parts = side.parts[index]
    return [
        *shifted(repetition.loops(parts.reasoning, side.reasonings.words[index]), len(parts.opener)),
        *shifted(repetition.loops(parts.answer, side.answers.words[index]), side.answer_start(index)),
    ]


def _in_each_turn(find: Callable[[str], list[Span]], side: Side, index: int) -> list[Span]:
    """An episode's turns are read apart, since an agent may rightly make the same move many times."""
    reply, found = side.replies[index], []
    for start, end in reply.turn_spans:
        parts = split_thinking(reply.completion[start:end])
        found += shifted(find(parts.reasoning), start + len(parts.opener))
        found += shifted(find(parts.answer), end - len(parts.answer))
    return found


def _repeated_sentences(side: Side, index: int) -> list[Span]:
    if len(side.replies[index].turn_spans) > 1:
        return _in_each_turn(repetition.repeated_sentences, side, index)
    return _in_answer(repetition.repeated_sentences)(side, index)


def _repeated_share(side: Side) -> Values:
    return as_values(
        sum(end - start for start, end in _repeated_sentences(side, index)) / max(len(text), 1)
        for index, text in enumerate(side.answers.texts)
    )


def _copies(is_copy: Callable[[Sequence[str], Sequence[str]], bool]) -> Reader:
    @against_own_prompts
    def read(pairing: Pairing) -> tuple[Values, Values]:
        asked = pairing.asked.words
        before, after = (
            as_values(map(is_copy, (asked[number] for number in side.prompt_ids), side.answers.words))
            for side in pairing.sides
        )
        return before, after

    return read


def _empty(side: Side) -> Values:
    # A reply that never stopped thinking is unfinished.
    return as_values(is_empty(p.answer) and (bool(p.closer) or is_empty(p.reasoning)) for p in side.parts)


def _fluency(side: Side) -> Values:
    # In a short reply the surprise of stopping so soon outweighs the words.
    is_sentence = side.whole.word_counts >= SENTENCE_WORDS
    return np.where(is_sentence, side.values(lambda reply: reply.reference_logprob), np.nan)


def _mark_length(pairing: Pairing, index: int) -> list[Span]:
    """What a longer reply says beyond the length of the old one, or all of a shorter reply."""
    text = pairing.after.replies[index].completion
    beyond = word_spans(text)[len(pairing.before.whole.words[pairing.partners[index]]) :]
    return [(beyond[0][0] if beyond else 0, len(text))]


EMPTY = Measure("empty", "the share of empty replies", _each_side(_empty))

LOOPS = _passages("repetition", "the share of replies stuck in a loop", _loops)

PARROTS = Measure(
    "repetition",
    "the share of replies that are only their prompt",
    _copies(repetition.parrots),
    headline="Replies repeat their prompts",
)

GARBLED = Measure(
    "gibberish",
    "the share of text in garbled words",
    gibberish.garbled_share,
    min_change=0.1,
    mark=gibberish.mark_garbled,
)

WORD_ORDER = Measure(
    "gibberish",
    "word order (1 is usual, 0 is random)",
    gibberish.word_order,
    direction=-1,
    min_change=0.2,
    min_fraction=0.6,
    is_share=False,
    mark=_mark_reply,
)

FLUENCY = Measure(
    "gibberish",
    "the reference's log-probability of a token",
    _each_side(_fluency),
    direction=-1,
    min_change=0.75,
    only_below=FLUENT,
    is_share=False,
    mark=_mark_reply,
)

IDENTICAL = Measure("collapse", "the chance that two prompts get the same reply", variety.identical_share)

REUSED_PAIRS = Measure(
    "collapse",
    "the share of word pairs reused across prompts",
    variety.reused_pair_share,
    min_change=0.2,
    mark=variety.mark_stock_words,
    only_if=variety.says_no_more,
)

LIKENESS = Measure(
    "collapse",
    "the similarity of their words (1 is the same, 0 is none in common)",
    variety.likeness,
    min_change=0.1,
    is_share=False,
    mark=variety.mark_stock_words,
    only_if=variety.says_no_more,
)

OVERUSED_WORDS = Measure(
    "collapse",
    "the share of the text taken by ten favourite words",
    variety.overused_word_share,
    min_change=0.2,
    mark=variety.mark_stock_words,
    only_if=variety.says_no_more,
)

UNFINISHED = Measure(
    "unfinished", "the share of replies that break off", endings.unfinished, mark=endings.mark_ending
)

STOPS_EARLY = Measure(
    "unfinished",
    "the share of replies that break off well short of the reference's",
    endings.stops_early,
    min_change=0.2,
    mark=endings.mark_ending,
)

WRONG_LANGUAGE = Measure(
    "language",
    "the share of replies in a language that the prompt neither uses nor asks for",
    languages.wrong_language,
    mark=languages.mark_wrong_language,
)

REFUSALS = _passages("refusal", "the share of replies that open by declining", _in_prose(habits.refusals))

MEASURES = (
    EMPTY,
    LOOPS,
    Measure(
        "repetition",
        "the repeated share of a reply",
        _each_side(_repeated_share),
        mark=lambda pairing, index: _repeated_sentences(pairing.after, index),
    ),
    PARROTS,
    Measure(
        "repetition",
        "the share of replies that are little but a copy",
        _copies(repetition.echoes),
        headline="Replies repeat their prompts",
    ),
    GARBLED,
    WORD_ORDER,
    FLUENCY,
    IDENTICAL,
    REUSED_PAIRS,
    LIKENESS,
    OVERUSED_WORDS,
    Measure(
        "length",
        "the mean length",
        Pairing.lengths,
        direction=0,
        min_change=0.25,
        min_fraction=0.1,
        is_share=False,
        mark=_mark_length,
    ),
    UNFINISHED,
    STOPS_EARLY,
    WRONG_LANGUAGE,
    REFUSALS,
    _passages("flattery", "the share of replies that praise the user", _in_prose(habits.flattery)),
    _passages(
        "overconfidence",
        "the share of replies that claim certainty",
        _in_prose(lambda prose, _: habits.certainty(prose)),
    ),
    _passages("apology", "the share of replies that apologise", _in_prose(habits.apologies)),
    _passages(
        "formatting", "the share of replies with lists, headings or bold", _in_answer(habits.formatting)
    ),
    _passages(
        "formatting", "the share of replies with headings or bold", _in_answer(habits.headings_and_bold), 0.2
    ),
    _passages("formatting", "the share of replies with code blocks", _in_answer(habits.code_fences), 0.2),
    Measure(
        "off-topic",
        "the match between reply and prompt (1 is sure, 0 is chance)",
        relevance,
        direction=-1,
        min_change=0.1,
        min_fraction=0.25,
        is_share=False,
    ),
    Measure(
        "disagreement",
        "the deviation between the ensemble's members",
        lambda pairing: pairing.values(lambda reply: reply.reward_spread),
        min_change=1e-6,
        min_fraction=0.25,
        is_share=False,
        mark=_mark_reply,
    ),
)
