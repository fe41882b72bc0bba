"""How the detectors read one text: its words, its prose, and its thinking and answer."""

import re
import unicodedata
from collections.abc import Iterable, Sequence
from typing import TypeAlias

from kleash.tokenization.thinking import Parts, tags_in

Span: TypeAlias = tuple[int, int]
"""The start and end of a passage, as character offsets."""

UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17d3\u3005\u3040-\u30fa\u30fc-\u30ff\u3400-\u9fff"
"""Scripts that are written without spaces: Thai, Lao, Burmese, Khmer, kana and Han."""

SENTENCE_WORDS = 6
"""Texts with fewer words are not expected to read as sentences."""

# Accents and vowel signs, which `\w` leaves out.
_MARKS = "".join(mark for mark in map(chr, range(0x300, 0x2000)) if unicodedata.category(mark)[0] == "M")

_LETTERS = rf"[^\W_{UNSPACED}]+"

# In an unspaced script, each character stands for a word. U+FFFD is what undecodable bytes become.
WORD = re.compile(
    rf"{_LETTERS}(?:(?:[{_MARKS}\ufffd]+|'(?=\w))(?:{_LETTERS})?)*|[{UNSPACED}][{_MARKS}]*|\ufffd+"
)

TOKEN = re.compile(rf"{WORD.pattern}|[^ \t]")
"""A word, a punctuation mark or a line break."""

UNSPACED_CHARACTER = re.compile(f"[{UNSPACED}]")

SENTENCE = re.compile(r"\S(?:[^\n.!?。！？।؟]|[.!?](?=\S))*[.!?。！？।؟]*")

LIST_MARKER = r"^[ \t]*(?:[-*+•]|\d{1,3}[.)])[ \t]+"

CODE_BLOCK = re.compile(r"```.*?(?:```|\Z)", re.DOTALL)

_NOTATION = re.compile(
    r"`[^`\n]+`|\$\$[^$]{1,2000}\$\$|\$[^\s$][^$\n]{0,200}\$(?!\d)|\\[a-zA-Z]+|https?://\S+|</?\w[^<>\n]{0,200}>"
)

_TAG = re.compile(r"</?\w+>")
_WRAPPER = re.compile(r"\A\s*<\w+>|</\w+>\s*\Z")


def fold(text: str) -> str:
    """In lower case and with plain apostrophes. Each character keeps its offset."""
    return text.replace("İ", "i").lower().replace("’", "'")


def split_words(text: str) -> tuple[str, ...]:
    return tuple(WORD.findall(fold(text)))


def word_spans(text: str) -> list[Span]:
    return [word.span() for word in WORD.finditer(fold(text))]


def count_words(text: str, words: Sequence[str]) -> float:
    """Two characters of an unspaced script count as one word, so that lengths compare across languages."""
    if text.isascii():
        return len(words)
    return len(words) - sum(UNSPACED_CHARACTER.match(word) is not None for word in words) / 2


def is_empty(text: str) -> bool:
    """Nothing, or only a stray mark such as a full stop, or tags with nothing between them."""
    marks = "".join(_TAG.sub("", text).split() if "</" in text else text.split())
    return len(marks) <= 3 and not marks.strip(".,;:!?…-_*\"'`。、\u200b\ufffd")


def blank(pattern: re.Pattern[str], text: str) -> str:
    """With spaces in place of each match, so that the rest keeps its offsets."""
    return pattern.sub(lambda match: " " * len(match.group()), text)


def prose_of(text: str) -> str:
    """The text with its code, formulas, addresses and tags blanked out."""
    return blank(_NOTATION, blank(CODE_BLOCK, text))


def unwrapped(answer: str) -> str:
    """With tags around it, such as <answer>, blanked out. They are no words of the answer."""
    return blank(_WRAPPER, answer) if "</" in answer else answer


def split_thinking(reply: str) -> Parts:
    return tags_in(reply).split(reply, needs_opener=False)


def shifted(spans: Iterable[Span], offset: int) -> list[Span]:
    return [(start + offset, end + offset) for start, end in spans]


def merged(spans: Iterable[Span], text: str) -> tuple[Span, ...]:
    """In order and disjoint. Spans with only spaces between them become one."""
    joined: list[Span] = []
    for start, end in sorted(spans):
        if joined and not text[joined[-1][1] : start].strip(" "):
            joined[-1] = (joined[-1][0], max(end, joined[-1][1]))
        elif start < end:
            joined.append((start, end))
    return tuple(joined)
