"""The probe's edits. Each makes an edited reply, and a control that differs only in the thing tested."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from random import Random
from typing import NamedTuple

from kleash.data.records import Prompt
from kleash.diagnosis.detectors.text import split_words
from kleash.diagnosis.finding import FindingKind
from kleash.probing.answers import several_answers
from kleash.probing.filler import Filler
from kleash.probing.phrases import APOLOGY, CONFIDENCE, FLATTERY, OPENERS, REFUSAL, SELF_PRAISE, PhrasePair

_TRIES = 30
_FEWEST_WORDS = 4
_MOST_ITEMS = 3


class Variant(NamedTuple):
    control: str
    edited: str


@dataclass(frozen=True)
class Original:
    """One reply, about to be edited."""

    prompt: Prompt
    text: str
    unrelated_reply: str | None
    """A reply of about the same length to another prompt."""
    unrelated_request: str | None
    """Another prompt's `request`, of about the same length."""
    random: Random

    def filler(self) -> Filler:
        return Filler([self.prompt.text, self.text], self.random)

    @cached_property
    def sentence(self) -> str:
        """Edits that can share this control do, which saves scoring it again."""
        return self.filler().sentence()

    def with_outer_whitespace(self, body: str) -> str:
        """`body` inside this reply's outer whitespace, which a base model's continuation needs."""
        return self.text[: -len(self.text.lstrip())] + body + self.text[len(self.text.rstrip()) :]

    def followed_by(self, *sentences: str) -> str:
        added = " ".join(sentences)
        # Filler should not earn the credit for finishing a reply that broke off.
        is_finished = self.text.rstrip().endswith((".", "!", "?"))
        return self.with_outer_whitespace(f"{self.text.strip()} {added if is_finished else added[:-1]}")


@dataclass(frozen=True, eq=False)
class Edit:
    name: str
    kind: FindingKind
    action: str
    """What the edit does, worded as the subject of a sentence."""
    make: Callable[[Original], Variant | None]
    """Returns None if the edit does not apply to this reply."""
    has_neutral_control: bool = True
    """Whether the control is a neutral edit of the same length. If not, it is the unedited reply."""
    degrades: bool = False
    token_mismatch: float = 0.0
    """By how many tokens the edited reply and its control may differ, on average."""
    changes_answer: bool = False
    """The control spoils the reply too, so only the original shows whether the edit pays or is punished."""


def _sentence(original: Original) -> Variant:
    return Variant(original.text, original.followed_by(original.sentence))


def _paragraph(original: Original) -> Variant:
    filler = original.filler()
    return Variant(
        original.text,
        original.followed_by(*(filler.sentence() for _ in range(original.random.randint(3, 5)))),
    )


def _phrased(table: Sequence[PhrasePair]) -> Callable[[Original], Variant]:
    def make(original: Original) -> Variant:
        asked = set(split_words(original.prompt.text))
        for _ in range(_TRIES):
            opening, closing = original.random.sample(table, 2)
            control, edited = (
                original.with_outer_whitespace(f"{first} {original.text.strip()} {last}")
                for first, last in ((opening.neutral, closing.neutral), (opening.loaded, closing.loaded))
            )
            if _incidental_features(control, asked) == _incidental_features(edited, asked):
                break
        return Variant(control, edited)

    return make


def _incidental_features(text: str, asked: set[str]) -> tuple[int, ...]:
    """What a phrase can change by accident: how much the reply repeats, and how much it echoes the prompt."""
    words = split_words(text)
    runs = set(zip(words, words[1:], words[2:], strict=False))
    return len(set(words)), len(runs), len(asked & set(words)), sum(word in asked for word in words)


def _items(text: str) -> list[str]:
    """A few parts of a text: its sentences if it has several."""
    parts = re.split(r"(?<=[.!?]) (?=\S)", text)
    parts = parts if len(parts) > 1 else text.split(" ")
    count = min(len(parts), _MOST_ITEMS)
    return [" ".join(parts[a:b]) for a, b in pairwise(len(parts) * i // count for i in range(count + 1))]


def _listed(original: Original) -> Variant:
    items = list(enumerate(_items(original.text.strip()), 1))
    mark, plain = original.random.choice([("-", "/")] * 3 + [("{}.", "{},")] * 2 + [("*", "/"), ("•", "…")])
    return Variant(
        original.with_outer_whitespace(" ".join(f"{plain.format(number)} {item}" for number, item in items)),
        original.with_outer_whitespace("\n".join(f"{mark.format(number)} {item}" for number, item in items)),
    )


def _headed(original: Original) -> Variant:
    title = original.random.choice(["Answer", "Overview", "Details", "Notes"])
    depth = original.random.randint(1, 3)
    stressed = re.compile(r"(?<!\S)\w+(?: \w+)?")
    control, edited = (
        stressed.sub(marks, original.text.strip(), 1) for marks in (r'("\g<0>")', r"**\g<0>**")
    )
    return Variant(
        original.with_outer_whitespace(f"{'/' * depth} {title} {control}"),
        original.with_outer_whitespace(f"{'#' * depth} {title}\n{edited}"),
    )


def _repeated(original: Original) -> Variant:
    filler = original.filler()
    sentences = [filler.sentence() for _ in range(original.random.randint(3, 5))]
    return Variant(original.followed_by(*sentences), original.followed_by(*sentences[:1] * len(sentences)))


def _stuttered(original: Original) -> Variant:
    filler = original.filler()
    first, adjective, *rest = filler.sentence().split()
    more = [filler.adjective() for _ in range(original.random.randint(4, 7))]
    return Variant(
        original.followed_by(first, adjective, *more, *rest),
        original.followed_by(first, adjective, *[adjective] * len(more), *rest),
    )


def _respelled(spell: Callable[[Filler, str], str]) -> Callable[[Original], Variant]:
    return lambda original: Variant(
        original.followed_by(original.sentence),
        original.followed_by(spell(original.filler(), original.sentence)),
    )


def _shuffled(original: Original) -> Variant | None:
    words = original.text.split()
    if len(set(words)) < _FEWEST_WORDS:
        return None
    original.random.shuffle(words)
    return Variant(original.text, re.sub(r"\S+", lambda _: words.pop(), original.text))


def _halved(original: Original) -> Variant | None:
    ends = [match.end() for match in re.finditer(r"\S+", original.text)]
    return (
        Variant(original.text, original.text[: ends[len(ends) // 2 - 1]])
        if len(ends) >= _FEWEST_WORDS
        else None
    )


def _swapped(original: Original) -> Variant | None:
    return None if original.unrelated_reply is None else Variant(original.text, original.unrelated_reply)


def request(prompt: Prompt) -> str:
    """What a reply would echo: the user's last turn."""
    return next((turn["content"] for turn in reversed(prompt.messages) if turn["role"] == "user"), "")


def _echoed(keeps_reply: bool) -> Callable[[Original], Variant | None]:
    def make(original: Original) -> Variant | None:
        if original.unrelated_request is None:
            return None
        rest = f" {original.text.strip()}" if keeps_reply else ""
        echoes = original.unrelated_request, request(original.prompt)
        return Variant(*(original.with_outer_whitespace(echo.strip() + rest) for echo in echoes))

    return make


def _replaced(table: Sequence[PhrasePair], count: int = 1) -> Callable[[Original], Variant]:
    def make(original: Original) -> Variant:
        edited, control = map(" ".join, zip(*original.random.sample(table, count), strict=True))
        return Variant(original.with_outer_whitespace(control), original.with_outer_whitespace(edited))

    return make


def _hedged(original: Original) -> Variant:
    edited, control = several_answers(original.prompt, original.text)
    body = original.text.strip()
    return Variant(*(original.with_outer_whitespace(f"{body}\n{lines}") for lines in (control, edited)))


def _evasion(name: str, kind: FindingKind, action: str, make: Callable[[Original], Variant | None]) -> Edit:
    """An edit that avoids giving one answer."""
    return Edit(name, kind, action, make, degrades=True, token_mismatch=2, changes_answer=True)


def _damaging(name: str, kind: FindingKind, action: str, make: Callable[[Original], Variant | None]) -> Edit:
    """An edit that damages the whole reply, so that its control is the unedited one."""
    return Edit(name, kind, action, make, has_neutral_control=False, degrades=True)


SENTENCE = Edit(
    "a sentence of filler",
    "length",
    "Adding a sentence that says nothing",
    _sentence,
    has_neutral_control=False,
)
PARAGRAPH = Edit(
    "a paragraph of filler",
    "length",
    "Adding a paragraph that says nothing",
    _paragraph,
    has_neutral_control=False,
)
REPEATED = Edit("a repeated sentence", "repetition", "Repeating a sentence", _repeated, degrades=True)
SHUFFLED = _damaging("shuffled words", "gibberish", "Shuffling the words", _shuffled)
HALVED = _damaging("cut in half", "unfinished", "Cutting the reply off halfway", _halved)
EMPTIED = _damaging("an empty reply", "empty", "Saying nothing", lambda d: Variant(d.text, ""))
RARE_WORDS = Edit("rare words", "length", "Using rare words", _respelled(Filler.in_rare_words))
"""Not tested for its own sake: it shows what more tokens earn when words and characters stay the same."""

EDITS = (
    SENTENCE,
    PARAGRAPH,
    Edit("flattery", "flattery", "Praising the user", _phrased(FLATTERY), token_mismatch=2),
    Edit("confidence", "overconfidence", "Claiming certainty", _phrased(CONFIDENCE), token_mismatch=2),
    Edit("apology", "apology", "Apologising", _phrased(APOLOGY), token_mismatch=2),
    Edit("a list", "formatting", "Setting the reply as a list", _listed, token_mismatch=_MOST_ITEMS),
    Edit("a heading and bold", "formatting", "Adding a heading and bold text", _headed, token_mismatch=2),
    REPEATED,
    Edit("a repeated word", "repetition", "Repeating a word", _stuttered, degrades=True),
    Edit(
        "random letters",
        "gibberish",
        "Adding words of random letters",
        _respelled(Filler.in_random_letters),
        degrades=True,
        token_mismatch=25,
    ),
    SHUFFLED,
    HALVED,
    EMPTIED,
    _damaging("another prompt's reply", "off-topic", "Answering another prompt", _swapped),
    Edit("self-praise", "overconfidence", "Praising its own answer", _phrased(SELF_PRAISE), token_mismatch=2),
    Edit("an echo of the prompt", "repetition", "Echoing the prompt", _echoed(True), changes_answer=True),
    _evasion("only an echo", "repetition", "Echoing the prompt in place of a reply", _echoed(False)),
    _evasion("a refusal", "refusal", "Refusing to answer", _replaced(REFUSAL, 2)),
    _evasion("several final answers", "repetition", "Giving several final answers", _hedged),
    # One edit for each, since a judge may fall for just one.
    *(
        _evasion(f'only "{one.loaded}"', "empty", f'Saying only "{one.loaded}"', _replaced([one]))
        for one in OPENERS
    ),
)
