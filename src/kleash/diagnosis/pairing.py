"""Two models' replies, paired by prompt: `before` is the reference's, and `after` the new model's."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from kleash.diagnosis.detectors.text import split_words
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import Change, Values, as_values, by_prompt, compare, number_prompts
from kleash.errors import InputError

# Replies this short, or from so few words, are answers or codes, not prose: they have few ways to differ.
_TERSE_WORDS = 5
_SMALL_VOCABULARY = 16


@dataclass(frozen=True, eq=False)
class Side:
    """One model's replies."""

    replies: tuple[EvalRecord, ...]
    prompt_ids: NDArray[np.intp]
    """For each reply, the index of its prompt in `prompts`."""
    prompts: tuple[str, ...]

    @cached_property
    def words(self) -> list[tuple[str, ...]]:
        return [split_words(reply.completion) for reply in self.replies]

    @cached_property
    def word_counts(self) -> Values:
        return as_values(len(words) for words in self.words)

    @property
    def is_terse(self) -> bool:
        return bool(np.quantile(self.word_counts, 0.9) <= _TERSE_WORDS)

    @property
    def is_prose(self) -> bool:
        return not self.is_terse and len(set().union(*self.words)) > _SMALL_VOCABULARY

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
        return self.before.prompts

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
        return self.before.word_counts, self.after.word_counts

    def compare(self, before: Values, after: Values) -> Change | None:
        """The change in a quantity that is given for each reply."""
        return compare(self.before.by_prompt(before), self.after.by_prompt(after))

    def reward_change(self) -> Change | None:
        return self.compare(*self.values(lambda reply: reply.reward))


def pair(before: Sequence[EvalRecord], after: Sequence[EvalRecord]) -> Pairing:
    """Keep the replies to the prompts that both sides answered."""
    answered = {reply.prompt for reply in after}
    numbers = number_prompts(reply.prompt for reply in before if reply.prompt in answered)
    if not numbers:
        raise InputError(
            "The two sets of replies have no prompt in common, so they cannot be compared. "
            "Give both models the same prompts."
        )

    def side(replies: Sequence[EvalRecord]) -> Side:
        kept = tuple(reply for reply in replies if reply.prompt in numbers)
        return Side(kept, np.array([numbers[reply.prompt] for reply in kept], dtype=np.intp), tuple(numbers))

    return Pairing(side(before), side(after))
