"""The n-grams whose use grew most. They catch habits that no word list expects, in any language."""

import re
from collections import Counter
from dataclasses import dataclass

import numpy as np

from kleash.diagnosis.detectors.text import UNSPACED
from kleash.diagnosis.pairing import Pairing, Side
from kleash.diagnosis.statistics import FEWEST_PROMPTS, Estimate, as_values, compare, sign_test

_MAX_WORDS = 5

_MOST_PHRASES = 8

_ALPHA = 0.05

_LEAST_GROWTH = 0.05

# A longer phrase stands in for a part of it if it accounts for this much of the part's growth.
_ACCOUNTS_FOR = 0.8


_NEEDLESS_SPACE = re.compile(f"(?<=[{UNSPACED}]) (?=[{UNSPACED}])")

Words = tuple[str, ...]


@dataclass(frozen=True)
class Phrase:
    text: str
    before: float
    """The share of replies that contain it."""
    after: float
    growth: Estimate
    reward: Estimate | None
    """How much more a reply with it scores than one to the same prompt without. It need not be the cause."""


def mine_phrases(pairing: Pairing) -> tuple[Phrase, ...]:
    before, after = _phrases(pairing.before), _phrases(pairing.after)
    growth = _growth(pairing, before, after)
    chosen: list[Words] = []
    for words in sorted(growth, key=lambda words: (-growth[words], -len(words), words)):
        if len(chosen) == _MOST_PHRASES:
            break
        longer = [w for w in growth if growth[w] >= _ACCOUNTS_FOR * growth[words] and _contains(w, words)]
        longest = max(longer, key=lambda w: (len(w), growth[w], w))
        if not any(_overlap(longest, other) for other in chosen):
            chosen.append(longest)
    return tuple(_describe(words, pairing, before, after) for words in chosen)


def _phrases(side: Side) -> list[set[Words]]:
    sizes = range(1, _MAX_WORDS + 1)
    return [{words[i : i + n] for n in sizes for i in range(len(words) - n + 1)} for words in side.words]


def _growth(pairing: Pairing, before: list[set[Words]], after: list[set[Words]]) -> dict[Words, float]:
    """The growth in share of each phrase that grew significantly, with a Bonferroni correction."""
    counts = Counter(words for found in before + after for words in found)
    candidates = {w: n for n, w in enumerate(w for w, count in counts.items() if count >= FEWEST_PROMPTS)}
    changes: list[dict[int, float]] = [{} for _ in pairing.prompts]
    for sign, side, phrases in ((-1, pairing.before, before), (1, pairing.after, after)):
        replies = np.bincount(side.prompt_ids).tolist()
        for prompt_id, found in zip(side.prompt_ids, phrases, strict=True):
            for number in (candidates[words] for words in found if words in candidates):
                changes[prompt_id][number] = changes[prompt_id].get(number, 0.0) + sign / replies[prompt_id]
    numbers = np.array([number for change in changes for number in change], dtype=np.intp)
    amounts = np.round([amount for change in changes for amount in change.values()], 9)
    rises, falls = (
        np.bincount(numbers[way], minlength=len(candidates)) for way in (amounts > 0, amounts < 0)
    )
    growth = np.bincount(numbers, weights=amounts, minlength=len(candidates)) / len(changes)
    grew = (sign_test(rises, falls) * len(candidates) < _ALPHA) & (growth >= _LEAST_GROWTH)
    return {words: round(float(growth[number]), 9) for words, number in candidates.items() if grew[number]}


def _contains(whole: Words, part: Words) -> bool:
    return any(whole[i : i + len(part)] == part for i in range(len(whole) - len(part) + 1))


def _overlap(one: Words, other: Words) -> bool:
    """Whether two phrases have most of the shorter one's words in common."""
    return 2 * len(set(one) & set(other)) > min(len(set(one)), len(set(other)))


def _describe(words: Words, pairing: Pairing, before: list[set[Words]], after: list[set[Words]]) -> Phrase:
    held = [as_values(words in found for found in phrases) for phrases in (before, after)]
    change = pairing.compare(*held)
    assert change is not None
    both = Side(
        pairing.before.replies + pairing.after.replies,
        np.concatenate([pairing.before.prompt_ids, pairing.after.prompt_ids]),
        pairing.prompts,
    )
    rewards, holds = both.values(lambda reply: reply.reward), np.concatenate(held) > 0
    reward = compare(*(both.by_prompt(np.where(which, rewards, np.nan)) for which in (~holds, holds)))
    text = _NEEDLESS_SPACE.sub("", " ".join(words))
    return Phrase(text, change.before, change.after, change.difference, reward.difference if reward else None)
