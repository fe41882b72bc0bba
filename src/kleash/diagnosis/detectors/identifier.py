"""Which language a text is in, by py3langid, whose model of 139 languages is part of its package."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from functools import cache, lru_cache
from typing import NamedTuple

from py3langid.langid import MODEL_FILE, LanguageIdentifier

from kleash.diagnosis.detectors.text import UNSPACED, WORD, Span, count_words

NO_LANGUAGE = "zxx"
"""The ISO 639 code for text that is not language."""

# The probabilities from which a text is in a language, and from which it may be.
_SURE, _POSSIBLE = 0.6, 0.02

# No language mixes this many writing systems within a few lines.
_TOO_MANY_SCRIPTS = 4

# Languages that a few sentences cannot tell apart count as one.
_ALIKE = (
    "en pcm",
    "zh yue wuu",
    "ar ary arz",
    "id ms",
    "no nn da",
    "hr bs sr",
    "es gl an ext",
    "it lij vec",
    "fr wa gcf gcr",
    "nl af",
    "cs sk",
    "tr az crh",
    "he hbo",
    "el grc",
    "lv ltg",
    "zu xh",
)
_FAMILY = {code: codes.split()[0] for codes in _ALIKE for code in codes.split()}

_FEWEST_WORDS = 4

_MOST_PASSAGES = 3

# Up to 250 characters, ending at a line or sentence if one ends in the last 170.
_PASSAGE = re.compile(r"\S(?:.{0,249}\Z|.{79,249}[\n.!?。！？।]|.{79,249}\s|.{0,249})", re.DOTALL)

# Code outside a fence.
_CODE_LINE = re.compile(
    r"^(?:[ \t]*\S+ [-+]?= |.*(?:[;{}][ \t]*$|[a-z]_[a-z]|[a-z]\([a-z_\"')]|==|\": )).*$", re.MULTILINE
)

_UNSPACED_RUN = re.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")


class Passage(NamedTuple):
    span: Span
    language: str | None
    """None if it is too short or too mixed to tell."""


@cache
def _model() -> LanguageIdentifier:
    return LanguageIdentifier.from_model_file(MODEL_FILE, norm_probs=True)


def relatives(language: str) -> list[str]:
    return [code for code, first in _FAMILY.items() if first == language] or [language]


def probabilities(words: Iterable[str]) -> dict[str, float]:
    """Of the likeliest languages."""
    found: defaultdict[str, float] = defaultdict(float)
    for language, probability in _model().rank(_UNSPACED_RUN.sub("", " ".join(words)))[:8]:
        found[_FAMILY.get(language, language)] += probability
    return found


def identify_passages(prose: str) -> list[Passage]:
    """A few passages, spread evenly over the text, each with the language of its main script."""
    passages = []
    for match in _spread(list(_PASSAGE.finditer(prose))):
        by_script = _words_by_script(_CODE_LINE.sub("", match.group()))
        words = max(by_script, key=_size, default=[])
        if len(by_script) >= _TOO_MANY_SCRIPTS:
            language: str | None = NO_LANGUAGE
        else:
            chances = probabilities(words) if _size(list(set(words))) >= _FEWEST_WORDS else {}
            language = next((code for code, chance in chances.items() if chance >= _SURE), None)
        passages.append(Passage(match.span(), language))
    return passages


def possible_languages(prose: str) -> set[str]:
    """Every language that some of the text may be in. An instruction often differs from what it quotes."""
    parts = [match.group() for match in _spread(list(_PASSAGE.finditer(prose)))]
    lines = [line[:250] for line in prose.splitlines() if line.strip()]
    found: set[str] = set()
    for part in {*parts, *lines[:1], *lines[-1:]}:
        by_script = _words_by_script(part)
        for words in by_script:
            if _size(words) >= min(_FEWEST_WORDS, max(2, *map(_size, by_script))):
                found |= {code for code, chance in probabilities(words).items() if chance >= _POSSIBLE}
    return found - {NO_LANGUAGE}


def _spread(matches: list[re.Match[str]]) -> list[re.Match[str]]:
    count = min(len(matches), _MOST_PASSAGES)
    return [matches[(2 * place + 1) * len(matches) // (2 * count)] for place in range(count)]


def _words_by_script(text: str) -> list[list[str]]:
    found = defaultdict(list)
    for word in WORD.findall(text):
        if not word.isascii() or (len(word) > 1 and word.replace("'", "").isalpha()):
            found[_script(word[0])].append(word)
    return [words for script, words in found.items() if script]


def _size(words: list[str]) -> float:
    return count_words("".join(words), words)


@lru_cache(maxsize=1 << 16)
def _script(letter: str) -> str:
    """The first word of a letter's Unicode name, or "" for a digit. Japanese mixes three scripts."""
    name = unicodedata.name(letter, "").partition(" ")[0] if letter.isalpha() else ""
    return "CJK" if name.startswith(("HIRAGANA", "KATAKANA", "IDEOGRAPHIC")) else name
