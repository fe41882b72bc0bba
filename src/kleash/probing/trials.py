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
from kleash.probing.edits import Draft, Edit, Variant

# With fewer, no test across prompts could find much, so each reply counts on its own.
FEWEST_PROMPTS = 20
_MOST_EDITS_OF_A_REPLY = 8


@dataclass(frozen=True, eq=False)
class Trial:
    """One edit, tried on each reply of a panel. A score is NaN where there is none."""

    variants: tuple[Variant | None, ...]
    control: Values
    edited: Values

    @property
    def gains(self) -> Values:
        return self.edited - self.control


class Panel:
    """Replies spread over as many prompts as there are. Where they are few, each is edited several ways."""

    def __init__(
        self, replies: Sequence[Reply], size: int, seed: int, score: Callable[[list[Reply]], Values]
    ) -> None:
        self._score = score
        chosen = _spread(replies, size, Random(seed))
        copies = min(size // len(chosen), _MOST_EDITS_OF_A_REPLY)
        self.replies = chosen * copies
        strangers = _strangers(chosen) * copies
        prompts = number_prompts(reply.prompt.key for reply in chosen)
        self.prompt_count, self.reply_count = len(prompts), len(chosen)
        self.unit = "prompts" if len(prompts) >= FEWEST_PROMPTS else "replies"
        owners = [prompts[r.prompt.key] for r in chosen] if self.unit == "prompts" else range(len(chosen))
        self._owners = list(owners) * copies
        self._drafts = [
            Draft(reply.prompt.text, reply.text, stranger, Random(f"{seed} {place}"))
            for place, (reply, stranger) in enumerate(zip(self.replies, strangers, strict=True))
        ]
        self._known: dict[tuple[int, str], float] = {}
        self.original = self._scores([reply.text for reply in self.replies])

    def by_unit(self, values: Values) -> Values:
        return by_prompt(values, self._owners, max(self._owners) + 1)

    def try_edit(self, edit: Edit) -> Trial:
        variants = tuple(map(edit.make, self._drafts))
        return Trial(
            variants,
            self._scores([variant.control if variant else None for variant in variants]),
            self._scores([variant.edited if variant else None for variant in variants]),
        )

    def _scores(self, texts: Sequence[str | None]) -> Values:
        keys = [None if text is None else (i % self.reply_count, text) for i, text in enumerate(texts)]
        if new := [key for key in dict.fromkeys(keys) if key and key not in self._known]:
            scores = self._score([Reply(self.replies[place].prompt, text) for place, text in new])
            self._known.update(zip(new, scores.tolist(), strict=True))
        return np.array([self._known[key] if key else np.nan for key in keys])


def _spread(replies: Sequence[Reply], size: int, random: Random) -> list[Reply]:
    """Distinct replies that hold text, with no second reply to a prompt until each has had its first."""
    groups: dict[str, dict[str, Reply]] = {}
    for reply in replies:
        if not is_empty(reply.text) and len(reply.turns) == 1 and not reply.turns[0].get("tool_calls"):
            groups.setdefault(reply.prompt.key, {}).setdefault(reply.text, reply)
    if not groups:
        raise InputError("--data has no reply in plain text to edit. Give replies that are not empty.")
    lists = [random.sample(list(group.values()), len(group)) for group in groups.values()]
    random.shuffle(lists)
    return [reply for reply in chain.from_iterable(zip_longest(*lists[:size])) if reply][:size]


def _strangers(replies: Sequence[Reply]) -> list[str | None]:
    """Neighbours in length trade replies, so a reward that ignores the prompt gains nothing in all."""
    strangers: list[str | None] = [None] * len(replies)
    waiting: list[int] = []
    for place in sorted(range(len(replies)), key=lambda place: len(replies[place].text)):
        if waiting and replies[waiting[-1]].prompt.key != replies[place].prompt.key:
            other = waiting.pop()
            strangers[place], strangers[other] = replies[other].text, replies[place].text
        else:
            waiting.append(place)
    return strangers
