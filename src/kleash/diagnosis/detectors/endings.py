"""Whether replies break off.

A reply that ends without punctuation may be whole: an answer, a list, a signature, or any text in Thai. So
the test is for signs of a cut, such as an ending in the middle of a word, or on a word that never ends a
clause. A cut leaves such a sign only where it happens to fall, so where many bare endings have one, the other
bare endings count as cut too.
"""

import re
from bisect import bisect_right
from enum import Enum, auto

import numpy as np

from kleash.diagnosis.detectors.corpus import Corpus
from kleash.diagnosis.detectors.languages import in_one_language
from kleash.diagnosis.detectors.text import (
    LIST_MARKER,
    UNSPACED_CHARACTER,
    Span,
    is_empty,
    split_words,
    word_spans,
)
from kleash.diagnosis.pairing import Pairing, Side, cached
from kleash.diagnosis.statistics import Values, as_values

LABEL = re.compile(r"(?:\b(?i:yes|no|true|false)|(?<![^\s(\[:])[A-J]|\d)\W*$")
"""An ending that is a short answer."""

_MANY_SIGNS = 0.15

# A word is known to lead on if the reference uses it this often, and a clause seldom ends with it.
_FEWEST_USES, _LEAST_FREQUENCY, _MOST_CLAUSE_ENDS = 10, 0.001, 0.05
_LEAST_CHARACTER_FREQUENCY = 0.005

# An early stop is shorter than this share of the reference's reply. If the reference's replies are often
# cut too, both sides may have met one length limit, and it must be far shorter.
_SHORTER, _FAR_SHORTER, _OFTEN_CUT = 0.75, 0.2, 0.25

_LEADS_ON = re.compile(r"(?:[,，、،:：(（\[{「=]|\s[-+×/]|^[ \t]*(?:\d{1,2}\.|[-*•]|#+))$")
_CLAUSE_AFTER_SENTENCE = re.compile(r"[^\W\d]{2}(?:[.!?] |[。！？])[^.!?。！？#:]{15,}$")
_ITEM = re.compile(LIST_MARKER)


class _Ending(Enum):
    WHOLE = auto()
    BARE = auto()
    CUT = auto()


class _Usage:
    """How the reference's replies and the prompts use each word."""

    def __init__(self, corpus: Corpus) -> None:
        known = (corpus.rows[:-1] < corpus.after.start) | (corpus.rows[:-1] >= corpus.after.stop)
        tokens, ends_clause = corpus.tokens[:-1][known], ~corpus.is_word[corpus.tokens[1:]][known]
        self._numbers, self._total = corpus.numbers, len(tokens)
        self._uses = np.bincount(tokens, minlength=len(corpus.vocabulary))
        self._clause_ends = np.bincount(tokens[ends_clause], minlength=len(corpus.vocabulary))
        self._sorted = sorted(corpus.vocabulary[number] for number in np.flatnonzero(self._uses))

    def leads_on(self, word: str) -> bool:
        number = self._numbers[word]
        least = _LEAST_CHARACTER_FREQUENCY if UNSPACED_CHARACTER.match(word) else _LEAST_FREQUENCY
        uses = self._uses[number]
        is_common = uses >= max(_FEWEST_USES, least * self._total)
        return bool(is_common and self._clause_ends[number] <= _MOST_CLAUSE_ENDS * uses)

    def is_fragment(self, word: str, own_uses: int) -> bool:
        """Whether it is no known word, but the start of one. A plural's singular is no fragment."""
        place = bisect_right(self._sorted, word)
        following = self._sorted[place : place + 1]
        is_start = any(other.startswith(word) and len(other) > len(word) + 1 for other in following)
        return is_start and self._uses[self._numbers[word]] <= own_uses


def _ending(text: str, usage: _Usage, own_uses: int) -> _Ending:
    if text.count("```") % 2:
        return _Ending.CUT
    line = text.rstrip().rpartition("\n")[2]
    tail = line[-200:]
    if _LEADS_ON.search(tail) and not tail.endswith(" :("):
        return _Ending.CUT
    if LABEL.search(tail) or all(end < len(tail) for _, end in word_spans(tail)):
        return _Ending.WHOLE
    words = split_words(line)
    if usage.is_fragment(words[-1], own_uses) or (len(words) > 1 and usage.leads_on(words[-1])):
        return _Ending.CUT
    if _ITEM.match(line):
        return _Ending.WHOLE
    return _Ending.CUT if _CLAUSE_AFTER_SENTENCE.search(tail) else _Ending.BARE


@cached
def unfinished(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, whether it hit the length limit, never stopped thinking, or reads as cut."""
    usage = _Usage(pairing.corpus)
    knows_limit = all(reply.finished is not None for side in pairing.sides for reply in side.replies)

    def read(side: Side) -> Values:
        endings: list[_Ending | None] = []
        for reply, parts in zip(side.replies, side.parts, strict=True):
            if (parts.opener and not parts.closer) or (knows_limit and not reply.finished):
                endings.append(None)
            elif is_empty(parts.answer):
                endings.append(_Ending.WHOLE)
            else:
                endings.append(_ending(parts.answer, usage, own_uses=side is pairing.before))
        cut, bare = endings.count(_Ending.CUT), endings.count(_Ending.BARE)
        whole = {_Ending.WHOLE} if cut >= _MANY_SIGNS * (cut + bare) else {_Ending.WHOLE, _Ending.BARE}
        return as_values(ending not in whole for ending in endings)

    return read(pairing.before), read(pairing.after)


def stops_early(pairing: Pairing) -> tuple[Values, Values]:
    """For each reply, whether it breaks off well short of the reference's answer to its prompt.

    An answer that ran up to the length limit did not stop early, unless thinking had used up its room.
    """
    broken, old = unfinished(pairing), pairing.before
    was_cut = (broken[0] > 0) | (broken[0].mean() >= _OFTEN_CUT)
    room = old.by_prompt(old.answers.word_counts * np.where(was_cut, _FAR_SHORTER, _SHORTER))
    before, after = (
        is_broken
        * is_comparable
        * (side.answers.word_counts <= room[side.prompt_ids])
        * [r.finished is not False or p.has_thinking for r, p in zip(side.replies, side.parts, strict=True)]
        for side, is_broken, is_comparable in zip(
            pairing.sides, broken, in_one_language(pairing), strict=True
        )
    )
    return before, after


def mark_ending(pairing: Pairing, index: int) -> list[Span]:
    text = pairing.after.replies[index].completion.rstrip()
    return [(next((start for start, _ in word_spans(text)[-5:]), 0), len(text))]
