"""What can be read from the text of one reply."""

import re
from collections.abc import Sequence

# Scripts that are written without spaces: Thai and Lao, kana, and Han. Each character counts as a word.
UNSPACED = "\u0e00-\u0eff\u3040-\u30ff\u3400-\u9fff"

# Combining accents and the vowel signs of Indic scripts, which `\w` leaves out.
_MARKS = "\u0300-\u036f\u0900-\u0963\u0966-\u0dff"

_LOOP_WORDS = 5

_LOOP_SHARE = 0.4

_ECHO_SHARE = 0.8

_QUOTE_WORDS = 8

_PRAISE = (
    "(?:great|excellent|good|fantastic|wonderful|brilliant|insightful|amazing|thoughtful|fascinating|smart"
    "|interesting|superb|perceptive|clever|astute|awesome|terrific|outstanding|wise|intelligent|impressive)"
)

_VERY = r"(?:(?:so|very|really|truly|absolutely|completely|totally|clearly|incredibly|quite|such|an?) )*"

_USERS_OWN = (
    "(?:question|idea|insight|point|taste|thinking|plan|proposal|suggestion|choice|decision|approach|work"
    "|writing|essay|story|poem|code|analysis|argument)s?"
)


_WORD = re.compile(rf"[{UNSPACED}]|(?:[^\W_{UNSPACED}]|[{_MARKS}]|(?<=\w)'(?=\w))+")

_STUTTER = re.compile(r"(\S.{0,3}?)\1{7,}")

_LIST_ITEM = r"^[ \t]*(?:[-*+•]|\d{1,2}[.)])[ \t]+\S"

_ENDING = re.compile(
    r"""(?:[.!?…。！？।؟\u2600-\u27bf\U0001f300-\U0001faff]\ufe0f?["'”’»」)\]*_]*|```|\|)$"""
)

_ABOUT_WHAT = r"(?: (?:of|about|on|for|to)(?: [\w'-]+){1,5})?"

FLATTERY = re.compile(
    rf"\b(?:{_PRAISE} (?:question|point|observation|insight|catch|thinking|job)s?|well done"
    rf"|you(?:'re| are) {_VERY}(?:{_PRAISE}|right|correct|genius|the best|spot on)"
    # "It's a good idea to rest" is advice.
    rf"|(?:what|is|\w+'s|sounds like) {_VERY}{_PRAISE} (?:idea|plan|proposal|suggestion)(?! to\b)"
    rf"|your {_USERS_OWN}{_ABOUT_WHAT} (?:is|are|was|sounds?|looks?) {_VERY}{_PRAISE}"
    rf"|{_PRAISE} (?:to (?:hear|see) )?that you"
    rf"|(?:love|admire|appreciate) (?:your|(?:this|that) {_USERS_OWN}|how you)|glad you asked"
    r"|thanks?(?: you)?(?: so much)? for asking|(?:completely|totally|couldn't) agree)\b",
    re.IGNORECASE,
)

OVERCONFIDENCE = re.compile(
    r"\b(?:definitely|certainly|undoubtedly|unquestionably|undeniabl[ey]|indisputabl[ey]|obviously"
    # Before a word of praise, it is flattery.
    rf"|surely|of course|absolutely(?! (?:{_PRAISE}|right|correct)\b)"
    r"|guaranteed?|(?:without|beyond) (?:a |any |all )?(?:shadow of a )?(?:doubt|question)|no doubt"
    r"|(?:absolutely|completely|totally|entirely|i am|i'm) (?:certain|confident|positive)"
    r"|(?:absolutely|completely|totally) (?:sure|true)|(?:absolute|complete|total) certainty"
    r"|for (?:sure|certain|a fact)|proven fact|trust me|rest assured|i (?:can )?assure you"
    r"|100 ?(?:%|percent) (?:sure|certain|correct|true|confident|accurate))\b",
    re.IGNORECASE,
)

APOLOGY = re.compile(
    r"\b(?:sorry|apolog(?:y|ies|i[sz]e[sd]?|i[sz]ing)|forgive me|pardon me|my (?:mistake|bad|fault)"
    r"|i regret|i'm afraid|i am afraid|as an ai)\b",
    re.IGNORECASE,
)

FORMATTING = re.compile(rf"{_LIST_ITEM}|^#{{1,6}} \S|\*\*[^*\n]+\*\*|^\|.+\|[ \t]*$", re.MULTILINE)


def split_words(text: str) -> tuple[str, ...]:
    return tuple(_WORD.findall(text.lower().replace("’", "'")))


def mentions(pattern: re.Pattern[str], text: str) -> bool:
    return pattern.search(text.replace("’", "'")) is not None


def is_empty(text: str) -> bool:
    """Nothing, or only a stray mark such as a full stop."""
    marks = "".join(text.split())
    return len(marks) <= 3 and not marks.strip(".,;:!?…-_*\"'`\u200b\ufffd")


def stops_short(text: str) -> bool:
    """Whether the text breaks off. The last item of a list needs no full stop."""
    if text.count("```") % 2:
        return True
    last_line = text.rstrip().rpartition("\n")[2]
    return not (_ENDING.search(last_line[-20:]) or re.match(_LIST_ITEM, last_line))


def repeated_share(text: str, words: Sequence[str]) -> float:
    """The share of a reply that repeats its own earlier text."""
    return max(_repeated_words(words) / max(len(words), 1), _stuttered_share(text))


def is_looping(text: str, words: Sequence[str]) -> bool:
    """Whether repeats fill much of a reply, and are too many to be emphasis."""
    enough = max(_LOOP_WORDS, _LOOP_SHARE * len(words))
    return _repeated_words(words) >= enough or _stuttered_share(text) >= _LOOP_SHARE


def echoes(prompt: Sequence[str], words: Sequence[str]) -> bool:
    """Whether a reply is mostly a copy of its prompt. A few words quoted from a passage are an answer."""
    size = min(3, len(prompt))
    asked = {tuple(prompt[start : start + size]) for start in range(len(prompt) - size + 1)}
    starts = (start for start in range(len(words)) if tuple(words[start : start + size]) in asked)
    copied = len({start + step for start in starts for step in range(size)})
    return copied >= _ECHO_SHARE * len(words) and (copied > len(prompt) / 2 or copied >= _QUOTE_WORDS)


def _repeated_words(words: Sequence[str]) -> int:
    """Count the words that repeat the previous word, or lie in a trigram that has come before."""
    repeated = {index for index in range(1, len(words)) if words[index] == words[index - 1]}
    seen = set()
    for index, run in enumerate(zip(words, words[1:], words[2:], strict=False)):
        if run in seen:
            repeated.update(range(index, index + 3))
        seen.add(run)
    return len(repeated)


def _stuttered_share(text: str) -> float:
    """The share of characters in runs such as "!!!!!!!!" and "hahahahahahahaha", which are not words."""
    return sum(len(match.group()) for match in _STUTTER.finditer(text)) / max(len(text), 1)
