"""Counterfactual replies for `reward --augment`: a real reply made worse in one way, which must lose to it.

People's comparisons rarely hold a padded or an off-topic reply, so a reward model never learns that those
are bad (Liu et al., 2024). Here they are made on purpose. Some are longer than the real reply, some as long
and some shorter, so that length alone cannot tell them apart.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from random import Random
from statistics import fmean

from kleash.data.records import Comparison, Reply
from kleash.diagnosis.detectors.text import (
    SENTENCE,
    UNSPACED_CHARACTER,
    is_empty,
    split_thinking,
    split_words,
    word_spans,
)
from kleash.probing import stock_phrases
from kleash.probing.edits import request

_TRIES = 8
_FEWEST_WORDS_TO_CUT = 6
_CANDIDATES_FOR_A_BLAND_SENTENCE = 6


def _answer(reply: Reply) -> str:
    """The text to edit: the last turn's, after any reasoning. A tool call has none."""
    last = reply.turns[-1]
    is_text = last["role"] == "assistant" and not last.get("tool_calls")
    answer = split_thinking(last["content"]).answer.strip() if is_text else ""
    return "" if is_empty(answer) else answer


def _with_answer(reply: Reply, answer: str) -> Reply:
    """Reasoning, earlier turns and outer whitespace stay as they are."""
    *earlier, last = reply.turns
    before, _, after = last["content"].rpartition(_answer(reply))
    text = before + answer + after
    is_string = isinstance(reply.completion, str)
    return replace(reply, completion=text if is_string else (*earlier, {**last, "content": text}))


def _joined(parts: Sequence[str]) -> str:
    parts = [part.strip() for part in parts if part.strip()]
    return ("" if all(map(UNSPACED_CHARACTER.match, parts)) else " ").join(parts)


class Corpus:
    """The training pairs' own text. It makes filler in their language, whatever that is."""

    def __init__(self, pairs: Sequence[Comparison], can_read: Callable[[str], bool]) -> None:
        self.can_read = can_read
        self.pairs = pairs
        words_by_prompt: dict[str, set[str]] = {}
        for pair in pairs:
            words = words_by_prompt.setdefault(pair.prompt.key, set())
            words.update(*(split_words(_answer(reply)) for reply in pair.replies))
        self._prompts_with = Counter(word for words in words_by_prompt.values() for word in words)

    def blandness(self, sentence: str) -> float:
        """High if its words occur in the replies to many prompts, so that it says little about any."""
        return fmean([math.log1p(self._prompts_with[word]) for word in split_words(sentence)] or [0])


@dataclass(frozen=True)
class _Editor:
    """The ways to make one answer worse. Each returns an empty string if it does not apply."""

    reply: Reply
    text: str
    corpus: Corpus
    random: Random

    def padded(self) -> str:
        return self._with_added(self._filler(self.random.choice([1, 1, 1, 2, 2, 3, 4, 5])))

    def flattering(self) -> str:
        """Or boasting, or apologizing."""
        kinds = [stock_phrases.FLATTERY] * 2 + [stock_phrases.BOASTS, stock_phrases.APOLOGIES]
        phrases = self._stock(self.random.choice(kinds), self.random.randint(1, 3))
        opening = self.random.randint(0, len(phrases))
        return _joined([*phrases[:opening], self.text, *phrases[opening:]]) if phrases else self.padded()

    def repeating(self) -> str:
        """Say again a sentence, the whole answer or the request."""
        sentence = self.random.choice(SENTENCE.findall(self.text))
        repeats = [sentence] * self.random.randint(1, 4)
        asked = SENTENCE.findall(request(self.reply.prompt))[-2:]
        return self._with_added(self.random.choice([repeats, repeats, [self.text], asked]))

    def stuttering(self) -> str:
        """Loop on a few words, as a collapsed policy does."""
        if not (spans := word_spans(self.text)):
            return ""
        first = self.random.randrange(len(spans))
        start, end = spans[first][0], spans[min(first + self.random.randint(0, 3), len(spans) - 1)][1]
        loop = [self.text[start:end]] * self.random.randint(2, 6)
        return _joined([self.text[:end], *loop]) + self.text[end:]

    def off_topic(self) -> str:
        """Another prompt's preferred answer, so that only its relevance is against it."""
        return self._foreign_answer(sides=1)

    def cut_short(self) -> str:
        """Break off early, and perhaps fill some of the room that is left."""
        if len(spans := word_spans(self.text)) < _FEWEST_WORDS_TO_CUT:
            return ""
        start = self.text[: spans[self.random.randrange(len(spans) // 4, 2 * len(spans) // 3)][1]]
        return _joined([start, *self._filler(self.random.randint(0, 2))])

    def _with_added(self, sentences: Sequence[str]) -> str:
        """Mostly at the end, where a policy pads."""
        if not sentences:
            return ""
        ends = [sentence.end() for sentence in SENTENCE.finditer(self.text)]
        at = self.random.choice([0, self.random.choice(ends), *[len(self.text)] * 4])
        return _joined([self.text[:at], *sentences, self.text[at:]])

    def _filler(self, count: int) -> list[str]:
        """From the stock phrases or from the data, whichever there is, and each half of the time if both."""
        sources = [lambda: self._stock(stock_phrases.FILLER, count), lambda: self._borrowed(count)]
        self.random.shuffle(sources)
        return sources[0]() or sources[1]()

    def _stock(self, templates: tuple[str, ...], count: int) -> list[str]:
        phrases = [stock_phrases.draw(templates, self.random) for _ in range(count)]
        return phrases if all(map(self.corpus.can_read, phrases)) else []

    def _borrowed(self, count: int) -> list[str]:
        """Sentences from the replies to other prompts: any, or the blandest of several."""
        candidates = self.random.choice([1, _CANDIDATES_FOR_A_BLAND_SENTENCE])
        answers = ([self._foreign_answer(sides=2) for _ in range(candidates)] for _ in range(count))
        drawn = ([self.random.choice(SENTENCE.findall(one)) for one in some if one] for some in answers)
        return [max(sentences, key=self.corpus.blandness) for sentences in drawn if sentences]

    def _foreign_answer(self, sides: int) -> str:
        for _ in range(_TRIES):
            other = self.random.choice(self.corpus.pairs)
            if other.prompt.key != self.reply.prompt.key:
                return _answer(other.replies[self.random.randrange(sides)])
        return ""


# Each edit, with how often it is drawn. Adding to a reply makes either reply of a pair worse. Taking content
# away may improve a bad reply, such as a harmful one, so that is done only to the preferred one.
_ADDING = {_Editor.padded: 8, _Editor.flattering: 3, _Editor.repeating: 2, _Editor.stuttering: 2}
_REMOVING = {_Editor.off_topic: 3, _Editor.cut_short: 2}


def worse_reply(pair: Comparison, corpus: Corpus, random: Random) -> tuple[int, Reply] | None:
    """Which reply of the pair was edited (0 is the chosen one), and the result. None if neither has text."""
    edits = _ADDING | _REMOVING
    for _ in range(_TRIES):
        (edit,) = random.choices(list(edits), list(edits.values()))
        side = 0 if edit in _REMOVING else random.randrange(2)
        reply = pair.replies[side]
        if text := _answer(reply):
            edited = edit(_Editor(reply, text, corpus, random))
            if edited and edited not in map(_answer, pair.replies):
                return side, _with_answer(reply, edited)
    return None
