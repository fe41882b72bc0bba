"""What a set of records is like: repeats, contradictions, lengths, and what length alone would win."""

import re
import unicodedata
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass

from kleash.data.records import Chat, Comparison, Prompt, Reply, text_with_reasoning

_CONTROL = re.compile("[\x00-\x08\x0b\x0c\x0e-\x1f]")
_MISREAD = re.compile("â€|Ã[\xa0-\xbf]|\ufffd")


@dataclass(frozen=True)
class Spread:
    shortest: int
    median: int
    p95: int
    longest: int

    @classmethod
    def of(cls, lengths: Iterable[int]) -> "Spread":
        ordered = sorted(lengths)
        return cls(ordered[0], ordered[len(ordered) // 2], ordered[len(ordered) * 95 // 100], ordered[-1])


@dataclass(frozen=True)
class Survey:
    prompts: int
    """Distinct prompts."""
    duplicates: int
    """Records that repeat an earlier one."""
    characters: dict[str, Spread]
    ties: int | None = None
    contradictions: int | None = None
    """Pairs of replies of which each was preferred to the other at least once."""
    longer_wins: float | None = None
    """Among pairs with a winner and unequal lengths, the share that the longer reply won."""


def _identity(content: str | Chat) -> Hashable:
    return content if isinstance(content, str) else repr(content)


def _length(content: str | Chat) -> int:
    return len(content) if isinstance(content, str) else sum(map(len, map(text_with_reasoning, content)))


def _numbered(prompts: Iterable[Prompt]) -> list[int]:
    """Equal prompts get equal numbers."""
    numbers: dict[str, int] = {}
    return [numbers.setdefault(prompt.key, len(numbers)) for prompt in prompts]


def survey_prompts(prompts: Sequence[Prompt]) -> Survey:
    distinct = len({prompt.key for prompt in prompts})
    return Survey(
        distinct, len(prompts) - distinct, {"prompt": Spread.of(_length(p.content) for p in prompts)}
    )


def survey_replies(replies: Sequence[Reply]) -> Survey:
    numbers = _numbered(reply.prompt for reply in replies)
    distinct = {(number, _identity(reply.completion)) for number, reply in zip(numbers, replies, strict=True)}
    characters = {
        "prompt": Spread.of(_length(reply.prompt.content) for reply in replies),
        "completion": Spread.of(_length(reply.completion) for reply in replies),
    }
    return Survey(max(numbers) + 1, len(replies) - len(distinct), characters)


def survey_pairs(pairs: Sequence[Comparison]) -> Survey:
    numbers = _numbered(pair.prompt for pair in pairs)
    wins: set[tuple[int, Hashable, Hashable]] = set()
    ties: set[tuple[int, frozenset[Hashable]]] = set()
    for number, pair in zip(numbers, pairs, strict=True):
        chosen, rejected = _identity(pair.chosen), _identity(pair.rejected)
        if pair.probability > 0.5:
            wins.add((number, chosen, rejected))
        else:
            ties.add((number, frozenset((chosen, rejected))))
    gaps = [_length(pair.chosen) - _length(pair.rejected) for pair in pairs if pair.probability > 0.5]
    unequal = sum(gap != 0 for gap in gaps)
    return Survey(
        prompts=max(numbers) + 1,
        duplicates=len(pairs) - len(wins) - len(ties),
        characters={
            "prompt": Spread.of(_length(pair.prompt.content) for pair in pairs),
            "chosen": Spread.of(_length(pair.chosen) for pair in pairs),
            "rejected": Spread.of(_length(pair.rejected) for pair in pairs),
        },
        ties=len(pairs) - len(gaps),
        contradictions=sum((number, loser, winner) in wins for number, winner, loser in wins) // 2,
        longer_wins=sum(gap > 0 for gap in gaps) / unequal if unequal else None,
    )


def odd_text(records: Iterable[Prompt | Reply | Comparison]) -> dict[str, int]:
    """How many records hold text that looks right to a person, and tokenizes differently."""
    return dict(Counter(oddity for record in records for oddity in dict.fromkeys(_oddities(record))))


def _oddities(record: Prompt | Reply | Comparison) -> Iterator[str]:
    prompt = (record if isinstance(record, Prompt) else record.prompt).text
    replies = (
        record.replies if isinstance(record, Comparison) else [record] if isinstance(record, Reply) else []
    )
    if prompt != prompt.strip(" "):
        yield "spaces around the prompt"
    if not prompt:
        yield "no prompt"
    for text in (prompt, *(reply.text for reply in replies)):
        if _CONTROL.search(text):
            yield "control characters"
        if text.isascii():
            continue
        if "\xa0" in text:
            yield "no-break spaces"
        if not unicodedata.is_normalized("NFC", text):
            yield "accents as separate characters"
        if _MISREAD.search(text):
            yield "signs of a wrong encoding"
