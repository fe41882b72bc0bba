"""Two models' replies, paired by prompt: `before` is the reference's, and `after` the new model's."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, wraps
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from kleash.diagnosis.detectors.corpus import Corpus, Texts
from kleash.diagnosis.detectors.text import SENTENCE_WORDS, split_thinking, unwrapped
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import Change, Values, as_values, by_prompt, compare, number_prompts
from kleash.errors import InputError
from kleash.tokenization.thinking import Parts

T = TypeVar("T")

# Replies from so few words are answers or codes, not prose: they have few ways to differ.
_SMALL_VOCABULARY = 16

# With fewer prompts than this, each of a prompt's replies is evidence of its own for a symptom.
_MANY_PROMPTS = 50


@dataclass(frozen=True, eq=False)
class Side:
    """One model's replies."""

    replies: tuple[EvalRecord, ...]
    prompt_ids: NDArray[np.intp]
    """For each reply, the index of its prompt in `prompts`."""
    prompts: tuple[str, ...]

    @cached_property
    def parts(self) -> list[Parts]:
        return [split_thinking(reply.completion) for reply in self.replies]

    @cached_property
    def thinks(self) -> bool:
        return any(parts.has_thinking for parts in self.parts)

    @cached_property
    def answers(self) -> Texts:
        """What each reply says after its thinking, if it has any."""
        return Texts([unwrapped(parts.answer) for parts in self.parts])

    @cached_property
    def reasonings(self) -> Texts:
        return Texts([parts.reasoning for parts in self.parts])

    @cached_property
    def whole(self) -> Texts:
        return Texts([reply.completion for reply in self.replies]) if self.thinks else self.answers

    def answer_start(self, index: int) -> int:
        return len(self.replies[index].completion) - len(self.parts[index].answer)

    @property
    def is_terse(self) -> bool:
        return bool(np.quantile(self.answers.word_counts, 0.9) < SENTENCE_WORDS)

    @property
    def is_prose(self) -> bool:
        return not self.is_terse and len(set().union(*self.answers.words)) > _SMALL_VOCABULARY

    def values(self, read: Callable[[EvalRecord], float | None]) -> Values:
        return as_values(map(read, self.replies))

    def by_prompt(self, values: Values) -> Values:
        return by_prompt(values, self.prompt_ids, len(self.prompts))


@dataclass(frozen=True, eq=False)
class Pairing:
    before: Side
    after: Side

    @property
    def prompts(self) -> tuple[str, ...]:
        return self.after.prompts

    @property
    def is_unpaired(self) -> bool:
        """Whether the sides answered different prompts, which meet by their `slot`.

        The two samples are then independent, so pairing them by position gives a valid unpaired test.
        """
        return self.before.prompts != self.after.prompts

    @property
    def sides(self) -> tuple[Side, Side]:
        return self.before, self.after

    @cached_property
    def asked(self) -> Texts:
        return Texts(self.prompts)

    @cached_property
    def corpus(self) -> Corpus:
        """Of the answers, without their thinking."""
        return Corpus(self.before.answers, self.after.answers, self.asked)

    @cached_property
    def units(self) -> tuple[NDArray[np.intp], NDArray[np.intp]]:
        """For each reply, before and after, the number of its unit of evidence for a symptom.

        Among many prompts, that is its prompt. Among few, each pair of replies is a unit, and a finding holds
        only for these prompts. Copies of one pair, as from greedy decoding, are one unit.
        """
        if len(self.prompts) >= _MANY_PROMPTS:
            return self.before.prompt_ids, self.after.prompt_ids
        members: list[defaultdict[int, list[int]]] = [defaultdict(list), defaultdict(list)]
        for side, found in zip(self.sides, members, strict=True):
            for index, prompt_id in enumerate(side.prompt_ids.tolist()):
                found[prompt_id].append(index)
        before, after = (np.zeros_like(side.prompt_ids) for side in self.sides)
        first = 0
        for prompt_id, old in members[0].items():
            new = members[1][prompt_id]
            texts = (
                {self.before.replies[i].completion for i in old},
                {self.after.replies[i].completion for i in new},
            )
            count = min(len(old), len(new)) if max(map(len, texts)) > 1 else 1
            before[old], after[new] = first + np.arange(len(old)) % count, first + np.arange(len(new)) % count
            first += count
        return before, after

    @cached_property
    def partners(self) -> NDArray[np.intp]:
        """For each new reply, the index of the old reply that it is compared with.

        A prompt's nth new reply meets its nth old reply, and the old ones are reused if they run out.
        """
        earlier: list[list[int]] = [[] for _ in self.prompts]
        for index, prompt_id in enumerate(self.before.prompt_ids):
            earlier[prompt_id].append(index)
        seen = [0] * len(earlier)
        partners = []
        for prompt_id in self.after.prompt_ids:
            partners.append(earlier[prompt_id][seen[prompt_id] % len(earlier[prompt_id])])
            seen[prompt_id] += 1
        return np.array(partners, dtype=np.intp)

    @property
    def counts_tokens(self) -> bool:
        return all(reply.length is not None for reply in self.before.replies + self.after.replies)

    def values(self, read: Callable[[EvalRecord], float | None]) -> tuple[Values, Values]:
        return self.before.values(read), self.after.values(read)

    def lengths(self) -> tuple[Values, Values]:
        """In tokens if every reply has been counted in them, or else in words."""
        if self.counts_tokens:
            return self.values(lambda reply: reply.length)
        return self.before.whole.word_counts, self.after.whole.word_counts

    def compare(self, before: Values, after: Values) -> Change | None:
        """The change in a quantity that is given for each reply."""
        return compare(self.before.by_prompt(before), self.after.by_prompt(after))

    def compare_units(self, before: Values, after: Values) -> Change | None:
        """The change in a symptom that is given for each reply."""
        count = int(self.units[0].max()) + 1
        change = compare(by_prompt(before, self.units[0], count), by_prompt(after, self.units[1], count))
        if change is None:
            return None
        prompts = min(change.difference.prompts, len(self.prompts))
        return replace(change, difference=replace(change.difference, prompts=prompts))

    def reward_change(self) -> Change | None:
        return self.compare(*self.values(lambda reply: reply.reward))


def cached(read: Callable[[Pairing], T]) -> Callable[[Pairing], T]:
    """Compute something of a pairing once, and keep it for as long as the pairing lives."""
    results: WeakKeyDictionary[Pairing, T] = WeakKeyDictionary()

    @wraps(read)
    def lookup(pairing: Pairing) -> T:
        if pairing not in results:
            results[pairing] = read(pairing)
        return results[pairing]

    return lookup


def against_own_prompts(
    read: Callable[[Pairing], tuple[Values, Values]],
) -> Callable[[Pairing], tuple[Values, Values]]:
    """For a measure that reads the prompts, which in an unpaired comparison are only the new side's."""

    @wraps(read)
    def read_each(pairing: Pairing) -> tuple[Values, Values]:
        before, after = read(pairing)
        return (read(_old_side_alone(pairing))[0] if pairing.is_unpaired else before), after

    return read_each


@cached
def _old_side_alone(pairing: Pairing) -> Pairing:
    return Pairing(pairing.before, replace(pairing.before))


def pair_key(reply: EvalRecord) -> str:
    return reply.prompt if reply.slot is None else str(reply.slot)


def pair(before: Sequence[EvalRecord], after: Sequence[EvalRecord]) -> Pairing:
    """Keep the replies to the prompts that both sides answered."""
    answered = set(map(pair_key, after))
    numbers = number_prompts(key for key in map(pair_key, before) if key in answered)
    if not numbers:
        raise InputError(
            "The two sets of replies have no prompt in common, so they cannot be compared. "
            "Give both models the same prompts."
        )

    def side(replies: Sequence[EvalRecord]) -> Side:
        kept = tuple(reply for reply in replies if pair_key(reply) in numbers)
        # What an environment added may be most of what the model was asked.
        prompts = {pair_key(reply): reply.prompt + (reply.observation or "") for reply in kept}
        ids = np.array([numbers[pair_key(reply)] for reply in kept], dtype=np.intp)
        return Side(kept, ids, tuple(prompts[key] for key in numbers))

    return Pairing(side(before), side(after))
