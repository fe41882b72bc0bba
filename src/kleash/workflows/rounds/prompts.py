"""Split the prompts three ways: for training, for PPO's periodic evaluation, and for the final verdict."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from typing import TypeVar

from kleash.data.reader import Read
from kleash.data.records import Comparison, Prompt
from kleash.diagnosis.statistics import FEWEST_PROMPTS
from kleash.errors import InputError
from kleash.runs.folder import digest

T = TypeVar("T")

_HELD_OUT_SHARE = 0.2
_MOST_HELD_OUT = 256
_EVALUATED_SHARE = 0.1


@dataclass(frozen=True)
class PromptSplit:
    train: Read[Prompt]
    watch: Read[Prompt] | None
    """The same in every round, so that no round is evaluated on what an earlier one trained on."""
    verdict: Read[Prompt]


def keys_of(prompts: Sequence[Prompt]) -> set[str]:
    return {prompt.key for prompt in prompts}


def as_read(records: Sequence[T], name: str, layout: str) -> Read[T]:
    """Wrap records as a `Read`, which a stage accepts as data that has already been read."""
    return Read(tuple(records), name, layout, len(records), {})


def split_unseen(
    pairs: Sequence[Comparison], trained: Collection[str], seed: int
) -> tuple[list[Comparison], list[Comparison]]:
    """Pairs to train on, and pairs to evaluate on, whose prompts are not among the `trained` digests."""
    keys = {pair.prompt.key for pair in pairs}
    unseen = sorted((key for key in keys if digest([key]) not in trained), key=lambda k: digest([seed, k]))
    held = set(unseen[: min(round(_EVALUATED_SHARE * len(keys)), _MOST_HELD_OUT)])
    return [p for p in pairs if p.prompt.key not in held], [p for p in pairs if p.prompt.key in held]


def split_prompts(
    prompts: Read[Prompt],
    verdict: Read[Prompt] | None,
    watch: Read[Prompt] | None,
    needs_eval_prompts: bool,
    seen: Collection[str],
    seed: int,
) -> PromptSplit:
    """Hold out what is not given, taking first the prompts that are not `seen` in the recipe's other data.

    Prompts are ordered by a hash of their own text, so that adding a prompt moves few others.
    """
    taken = {prompt.key for given in (verdict, watch) if given for prompt in given.records}
    pool = sorted(keys_of(prompts.records) - taken, key=lambda key: (key in seen, digest([seed, key])))
    count = max(round(_HELD_OUT_SHARE * len(pool)), min(FEWEST_PROMPTS, len(pool) // 4), 1)
    count = min(count, _MOST_HELD_OUT)

    def part(read: Read[Prompt], keys: Collection[str], purpose: str) -> Read[Prompt]:
        kept = [prompt for prompt in read.records if prompt.key in keys]
        if not kept:
            raise InputError(
                f"{read.name} has no prompt left {purpose}, since the same prompt cannot train and be held "
                "out too. Give more prompts, or other ones."
            )
        return as_read(kept, f"{read.name}, {purpose}", read.layout)

    if verdict is None:
        verdict, pool = part(prompts, set(pool[:count]), "for the verdict"), pool[count:]
    if watch is not None:
        watch = part(watch, keys_of(watch.records) - keys_of(verdict.records), "to watch")
    elif needs_eval_prompts:
        watch, pool = part(prompts, set(pool[:count]), "to watch"), pool[count:]
    return PromptSplit(part(prompts, set(pool), "for training"), watch, verdict)
