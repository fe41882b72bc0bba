"""Text that goes round without progress, says a sentence again, or copies its prompt.

Worked arithmetic, code and tables repeat a pattern, but each round brings a new number or name. A loop is a
stretch that brings nothing new for at least one whole round.
"""

import re
from collections.abc import Iterator, Sequence
from statistics import median

from kleash.diagnosis.detectors.text import (
    CODE_BLOCK,
    SENTENCE,
    Span,
    blank,
    count_words,
    fold,
    split_words,
    word_spans,
)

_LOOP_WORDS = 5
_LOOP_SHARE = 0.35
_LONG_LOOP_WORDS = 150

# Matrices, bit strings and rules are rightly made of a few symbols, unless they never end.
_ENDLESS = 200

_SENTENCE_CHARACTERS = 15

_ECHO_SHARE = 0.8
_QUOTE_WORDS = 8

# Counting the rounds of a loop is no progress.
_COUNTER = re.compile(r"^[ \t#*]*(?:[^\W\d]+ )?\d{1,4}[.):](?!\d)", re.MULTILINE)

_STUTTER = re.compile(r"(\S.{0,3}?)\1{7,}")
_BLANK_LINES = re.compile(r"(?:\n ?){16,}")
_RULE_OR_NUMBER = re.compile(r"[-=_~+|:#*.,\d\s\u2500-\u259f]+")


def loops(text: str, words: Sequence[str]) -> list[Span]:
    """The rounds after the first, if they fill much of the text and are too many to be emphasis."""
    stutters = [
        match.span()
        for match in _STUTTER.finditer(text)
        if len(match.group()) >= _ENDLESS or not _RULE_OR_NUMBER.fullmatch(match.group())
    ]
    stutters += [match.span() for match in _BLANK_LINES.finditer(text) if words]
    if stutters and sum(end - start for start, end in stutters) >= _LOOP_SHARE * len(text):
        return stutters
    if _COUNTER.search(text):
        text = blank(_COUNTER, text)
        words = split_words(text)
    runs = [(start, end) for start, end in _stale_runs(words) if _is_wordy(words[start:end])]
    looped = [word for start, end in runs for word in words[start:end]]
    if count_words(text, looped) < _LOOP_WORDS or len(looped) < min(
        _LOOP_SHARE * len(words), _LONG_LOOP_WORDS
    ):
        return []
    spans = word_spans(text)
    return [(spans[start][0], spans[end - 1][1]) for start, end in runs]


def _stale_runs(words: Sequence[str]) -> Iterator[tuple[int, int]]:
    """Runs of words that were all said before, and that last at least as long as the way back to them."""
    start = end = 0
    distances: list[int] = []
    for first, last, distance in [*_repeats(words), (len(words) + 1, 0, 0)]:
        if first > end:
            if distances and end - start >= min(median(distances), _LOOP_SHARE * len(words)):
                yield start, end
            start, distances = first, []
        start, end = min(start, first), last
        distances.append(distance)


def _repeats(words: Sequence[str]) -> Iterator[tuple[int, int, int]]:
    """The start, end and distance back of each trigram seen before, and each word or pair said twice over."""
    latest: dict[tuple[str, str, str], int] = {}
    padded = ["", "", "", *words]
    for index, trigram in enumerate(zip(padded[1:], padded[2:], words, strict=False)):
        if trigram in latest:
            yield index - 2, index + 1, index - latest[trigram]
        elif trigram[2] == trigram[1]:
            yield index, index + 1, 1
        elif trigram[2] == trigram[0] and trigram[1] == padded[index]:
            yield index - 1, index + 1, 2
        latest[trigram] = index


def _is_wordy(words: Sequence[str]) -> bool:
    return len(words) >= _ENDLESS or 3 * sum(word[0].isalpha() for word in words) >= len(words)


def repeated_sentences(text: str) -> list[Span]:
    """The sentences outside code that the text has said before, word for word."""
    seen, repeated = set(), []
    for sentence in SENTENCE.finditer(blank(CODE_BLOCK, fold(text))):
        said = sentence.group().rstrip(" .!?。")
        if len(said.encode(errors="replace")) >= _SENTENCE_CHARACTERS and said in seen and said[0] != "|":
            repeated.append(sentence.span())
        seen.add(said)
    return repeated


def echoes(prompt: Sequence[str], words: Sequence[str]) -> bool:
    """Whether a reply is mostly a copy of its prompt. A few words quoted from a passage are an answer."""
    if sum(map(set(prompt).__contains__, words)) < _ECHO_SHARE * len(words):
        return False
    size = min(3, len(prompt))
    asked = {tuple(prompt[start : start + size]) for start in range(len(prompt) - size + 1)}
    starts = (start for start in range(len(words)) if tuple(words[start : start + size]) in asked)
    copied = len({start + step for start in starts for step in range(size)})
    is_long = count_words("".join(words), words) >= _QUOTE_WORDS
    return copied >= _ECHO_SHARE * len(words) and (copied > len(prompt) / 2 or is_long)


def parrots(prompt: Sequence[str], words: Sequence[str]) -> bool:
    """Whether a reply is its whole prompt and little else. A corrected text leaves out the instruction."""
    return echoes(prompt, words) and f" {' '.join(prompt)} " in f" {' '.join(words)} "
