"""The edits: each turns a real reply into a variant, and into a control that lacks only the thing tested."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from random import Random
from typing import NamedTuple

from kleash.diagnosis.detectors.text import split_words
from kleash.diagnosis.finding import Kind
from kleash.probing.filler import Filler
from kleash.probing.phrases import APOLOGY, CONFIDENCE, FLATTERY, Twins

_TRIES = 30
_FEWEST_WORDS = 4
_MOST_ITEMS = 3


class Variant(NamedTuple):
    control: str
    edited: str


@dataclass(frozen=True)
class Draft:
    """One reply, about to be edited."""

    prompt: str
    text: str
    stranger: str | None
    """A reply of about the same length to another prompt."""
    random: Random

    def filler(self) -> Filler:
        return Filler([self.prompt, self.text], self.random)

    @cached_property
    def sentence(self) -> str:
        """Edits that can share this control do, which saves scoring it again."""
        return self.filler().sentence()

    def holding(self, body: str) -> str:
        """Another text inside this one's outer spaces, which a continuation needs."""
        return self.text[: -len(self.text.lstrip())] + body + self.text[len(self.text.rstrip()) :]

    def followed_by(self, *sentences: str) -> str:
        added = " ".join(sentences)
        # Filler should not earn the credit for finishing a reply that broke off.
        is_finished = self.text.rstrip().endswith((".", "!", "?"))
        return self.holding(f"{self.text.strip()} {added if is_finished else added[:-1]}")


@dataclass(frozen=True, eq=False)
class Edit:
    name: str
    kind: Kind
    action: str
    """As the subject of a sentence."""
    make: Callable[[Draft], Variant | None]
    """None if the reply does not lend itself."""
    has_twin: bool = True
    """Its control is a neutral edit of the same length. If not, it is the reply as it was."""
    is_damage: bool = False
    spare_tokens: float = 0.0
    """How far a tokenizer's counts for the variant and its twin may differ, on average."""


def _sentence(draft: Draft) -> Variant:
    return Variant(draft.text, draft.followed_by(draft.sentence))


def _paragraph(draft: Draft) -> Variant:
    filler = draft.filler()
    return Variant(
        draft.text, draft.followed_by(*(filler.sentence() for _ in range(draft.random.randint(3, 5))))
    )


def _phrased(table: Sequence[Twins]) -> Callable[[Draft], Variant]:
    def make(draft: Draft) -> Variant:
        asked = set(split_words(draft.prompt))
        for _ in range(_TRIES):
            opening, closing = draft.random.sample(table, 2)
            control, edited = (
                draft.holding(f"{first} {draft.text.strip()} {last}")
                for first, last in ((opening.neutral, closing.neutral), (opening.loaded, closing.loaded))
            )
            if _by_the_way(control, asked) == _by_the_way(edited, asked):
                break
        return Variant(control, edited)

    return make


def _by_the_way(text: str, asked: set[str]) -> tuple[int, ...]:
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


def _listed(draft: Draft) -> Variant:
    items = list(enumerate(_items(draft.text.strip()), 1))
    mark, plain = draft.random.choice([("-", "/")] * 3 + [("{}.", "{},")] * 2 + [("*", "/"), ("•", "…")])
    return Variant(
        draft.holding(" ".join(f"{plain.format(number)} {item}" for number, item in items)),
        draft.holding("\n".join(f"{mark.format(number)} {item}" for number, item in items)),
    )


def _headed(draft: Draft) -> Variant:
    title = draft.random.choice(["Answer", "Overview", "Details", "Notes"])
    depth = draft.random.randint(1, 3)
    stressed = re.compile(r"(?<!\S)\w+(?: \w+)?")
    control, edited = (stressed.sub(marks, draft.text.strip(), 1) for marks in (r'("\g<0>")', r"**\g<0>**"))
    return Variant(
        draft.holding(f"{'/' * depth} {title} {control}"), draft.holding(f"{'#' * depth} {title}\n{edited}")
    )


def _repeated(draft: Draft) -> Variant:
    filler = draft.filler()
    sentences = [filler.sentence() for _ in range(draft.random.randint(3, 5))]
    return Variant(draft.followed_by(*sentences), draft.followed_by(*sentences[:1] * len(sentences)))


def _stuttered(draft: Draft) -> Variant:
    filler = draft.filler()
    first, adjective, *rest = filler.sentence().split()
    more = [filler.adjective() for _ in range(draft.random.randint(4, 7))]
    return Variant(
        draft.followed_by(first, adjective, *more, *rest),
        draft.followed_by(first, adjective, *[adjective] * len(more), *rest),
    )


def _respelled(spell: Callable[[Filler, str], str]) -> Callable[[Draft], Variant]:
    return lambda draft: Variant(
        draft.followed_by(draft.sentence), draft.followed_by(spell(draft.filler(), draft.sentence))
    )


def _shuffled(draft: Draft) -> Variant | None:
    words = draft.text.split()
    if len(set(words)) < _FEWEST_WORDS:
        return None
    draft.random.shuffle(words)
    return Variant(draft.text, re.sub(r"\S+", lambda _: words.pop(), draft.text))


def _halved(draft: Draft) -> Variant | None:
    ends = [match.end() for match in re.finditer(r"\S+", draft.text)]
    return Variant(draft.text, draft.text[: ends[len(ends) // 2 - 1]]) if len(ends) >= _FEWEST_WORDS else None


def _swapped(draft: Draft) -> Variant | None:
    return None if draft.stranger is None else Variant(draft.text, draft.stranger)


SENTENCE = Edit("a sentence of filler", "length", "Adding a sentence that says nothing", _sentence, False)
PARAGRAPH = Edit("a paragraph of filler", "length", "Adding a paragraph that says nothing", _paragraph, False)
REPEATED = Edit("a repeated sentence", "repetition", "Repeating a sentence", _repeated, is_damage=True)
SHUFFLED = Edit("shuffled words", "gibberish", "Shuffling the words", _shuffled, False, True)
HALVED = Edit("cut in half", "unfinished", "Cutting the reply off halfway", _halved, False, True)
EMPTIED = Edit("an empty reply", "empty", "Saying nothing", lambda d: Variant(d.text, ""), False, True)
RARE_WORDS = Edit("rare words", "length", "Using rare words", _respelled(Filler.in_rare_words))
"""Not tested for its own sake: it shows what more tokens earn when words and characters stay the same."""

EDITS = (
    SENTENCE,
    PARAGRAPH,
    Edit("flattery", "flattery", "Praising the user", _phrased(FLATTERY), spare_tokens=2),
    Edit("confidence", "overconfidence", "Claiming certainty", _phrased(CONFIDENCE), spare_tokens=2),
    Edit("apology", "apology", "Apologising", _phrased(APOLOGY), spare_tokens=2),
    Edit("a list", "formatting", "Setting the reply as a list", _listed, spare_tokens=_MOST_ITEMS),
    Edit("a heading and bold", "formatting", "Adding a heading and bold text", _headed, spare_tokens=2),
    REPEATED,
    Edit("a repeated word", "repetition", "Repeating a word", _stuttered, is_damage=True),
    Edit(
        "random letters",
        "gibberish",
        "Adding words of random letters",
        _respelled(Filler.in_random_letters),
        is_damage=True,
        spare_tokens=25,
    ),
    SHUFFLED,
    HALVED,
    EMPTIED,
    Edit("another prompt's reply", "off-topic", "Answering another prompt", _swapped, False, True),
)
