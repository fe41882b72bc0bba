"""Choose the replies to edit, and have every variant of them scored."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import chain, zip_longest
from random import Random

import numpy as np

from kleash.data.records import Reply
from kleash.diagnosis.detectors.text import is_empty
from kleash.diagnosis.statistics import Values, by_prompt, number_prompts
from kleash.errors import InputError
from kleash.probing.edits import Edit, Original, Variant, request

# With fewer, no test across prompts could find much, so each reply counts on its own.
FEWEST_PROMPTS = 20
_MOST_EDITS_OF_A_REPLY = 8


@dataclass(frozen=True, eq=False)
class EditScores:
    """The scores of one edit on each reply of a `ProbeSet`. A score is NaN where there is none."""

    variants: tuple[Variant | None, ...]
    control: Values
    edited: Values

    @property
    def gains(self) -> Values:
        return self.edited - self.control


class ProbeSet:
    """The replies to edit, from as many prompts as possible. If few, each is edited several times."""

    def __init__(
        self, replies: Sequence[Reply], size: int, seed: int, score: Callable[[list[Reply]], Values]
    ) -> None:
        self._score = score
        chosen = _choose_replies(replies, size, Random(seed))
        copies = min(size // len(chosen), _MOST_EDITS_OF_A_REPLY)
        self.replies = chosen * copies
        other_replies = _swap_between_prompts(chosen, [reply.text for reply in chosen]) * copies
        other_requests = _swap_between_prompts(chosen, [request(reply.prompt) for reply in chosen]) * copies
        prompts = number_prompts(reply.prompt.key for reply in chosen)
        self.prompt_count, self.reply_count = len(prompts), len(chosen)
        self.unit = "prompts" if len(prompts) >= FEWEST_PROMPTS else "replies"
        unit_ids = [prompts[r.prompt.key] for r in chosen] if self.unit == "prompts" else range(len(chosen))
        self._unit_ids = list(unit_ids) * copies
        self._originals = [
            Original(reply.prompt, reply.text, other_replies[i], other_requests[i], Random(f"{seed} {i}"))
            for i, reply in enumerate(self.replies)
        ]
        self._score_cache: dict[tuple[int, str], float] = {}
        self.original = self._scores([reply.text for reply in self.replies])

    def by_unit(self, values: Values) -> Values:
        return by_prompt(values, self._unit_ids, max(self._unit_ids) + 1)

    def try_edit(self, edit: Edit) -> EditScores:
        variants = tuple(map(edit.make, self._originals))
        return EditScores(
            variants,
            self._scores([variant.control if variant else None for variant in variants]),
            self._scores([variant.edited if variant else None for variant in variants]),
        )

    def _scores(self, texts: Sequence[str | None]) -> Values:
        keys = [None if text is None else (i % self.reply_count, text) for i, text in enumerate(texts)]
        if new := [key for key in dict.fromkeys(keys) if key and key not in self._score_cache]:
            scores = self._score([Reply(self.replies[index].prompt, text) for index, text in new])
            self._score_cache.update(zip(new, scores.tolist(), strict=True))
        return np.array([self._score_cache[key] if key else np.nan for key in keys])


def can_edit(reply: Reply) -> bool:
    return not is_empty(reply.text) and len(reply.turns) == 1 and not reply.turns[0].get("tool_calls")


def _choose_replies(replies: Sequence[Reply], size: int, random: Random) -> list[Reply]:
    """Distinct replies that hold text, with no second reply to a prompt until each has had its first."""
    groups: dict[str, dict[str, Reply]] = {}
    for reply in replies:
        if can_edit(reply):
            groups.setdefault(reply.prompt.key, {}).setdefault(reply.text, reply)
    if not groups:
        raise InputError("--data has no reply in plain text to edit. Give replies that are not empty.")
    lists = [random.sample(list(group.values()), len(group)) for group in groups.values()]
    random.shuffle(lists)
    return [reply for reply in chain.from_iterable(zip_longest(*lists[:size])) if reply][:size]


def _swap_between_prompts(replies: Sequence[Reply], texts: Sequence[str]) -> list[str | None]:
    """For each reply's text, one of similar length that belongs to another prompt.

    Texts are swapped in pairs, so a reward that ignores the prompt gains nothing on average.
    """
    unrelated: list[str | None] = [None] * len(replies)
    waiting: list[int] = []
    for index in sorted(range(len(replies)), key=lambda index: len(texts[index])):
        if waiting and replies[waiting[-1]].prompt.key != replies[index].prompt.key:
            other = waiting.pop()
            unrelated[index], unrelated[other] = texts[other], texts[index]
        else:
            waiting.append(index)
    return unrelated
