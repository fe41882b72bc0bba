"""Which prompts are trained on, which the guard evaluates during a run, and which the verdict uses."""

from collections.abc import Sequence, Set, Sized
from dataclasses import dataclass, replace
from functools import cached_property

from kleash.diagnosis.statistics import FEWEST_PROMPTS
from kleash.randomness import Purpose, shuffled
from kleash.runs.lineage import NO_ANCESTORS, Ancestry, Lineage
from kleash.terminal import note, warn
from kleash.tokenization.prompts import EncodedPrompt

# With fewer prompts, a held-out set would be too small to show anything, and training needs them all.
_FEWEST_TO_HOLD_OUT = 20

MOST_REPLIES_TO_A_PROMPT = 16

_EARLIER = "An earlier run of this model, or --sft-data,"


@dataclass(frozen=True)
class Split:
    train: list[EncodedPrompt]
    guard: list[EncodedPrompt]
    """One entry for each reply of an evaluation, so a prompt may recur."""
    final: list[EncodedPrompt]
    ancestors: Lineage = NO_ANCESTORS
    """Of the runs that the policy comes from."""

    @cached_property
    def lineage(self) -> Lineage:
        """That of the model which this run trains."""
        return self.ancestors.followed_by((p.prompt for p in self.train), (p.prompt for p in self.guard))

    @property
    def final_was_trained_on(self) -> bool:
        return bool(self.final_known_to_ancestors) or not _keys(self.final).isdisjoint(_keys(self.train))

    @property
    def final_known_to_ancestors(self) -> set[str]:
        return {one.prompt.key for one in self.final if self.ancestors.was_trained_on(one.prompt)}

    @property
    def final_chose_an_ancestor(self) -> bool:
        return any(self.ancestors.chose_with(one.prompt) for one in self.final)

    @property
    def caveats(self) -> list[str]:
        if not (known := self.final_known_to_ancestors):
            return []
        return [
            f"{_EARLIER} trained on {len(known)} of the verdict's {len(_keys(self.final))} prompts. "
            "Give some prompts that this model has never been trained on."
        ]

    @property
    def final_overlaps_guard(self) -> bool:
        return not _keys(self.final).isdisjoint(_keys(self.guard))

    def without_repeats(self) -> "Split":
        """For greedy decoding, which has only one reply to a prompt."""
        guard, final = ({one.prompt.key: one for one in part} for part in (self.guard, self.final))
        return replace(self, guard=list(guard.values()), final=list(final.values()))


def _keys(prompts: Sequence[EncodedPrompt]) -> set[str]:
    return {encoded.prompt.key for encoded in prompts}


def distinct(prompts: Sequence[EncodedPrompt], seed: int) -> list[EncodedPrompt]:
    return shuffled(
        list({encoded.prompt.key: encoded for encoded in prompts}.values()), seed, Purpose.HOLDING_OUT
    )


def filled(prompts: Sequence[EncodedPrompt], replies: int) -> list[EncodedPrompt]:
    """Up to that many entries. Where prompts are few, each gets several replies."""
    copies = min(max(replies // len(prompts), 1), MOST_REPLIES_TO_A_PROMPT)
    return [encoded for encoded in prompts[:replies] for _ in range(copies)]


def unused_by(ancestors: Lineage, pool: Sequence[EncodedPrompt]) -> list[EncodedPrompt]:
    """The prompts that no ancestor trained on, or the whole pool if those are too few for a verdict.

    Those that chose an ancestor's checkpoint come last, since only the guard can use them.
    """
    fresh = [one for one in pool if not ancestors.was_trained_on(one.prompt)]
    if len(fresh) < len(pool):
        used = f"{_EARLIER} trained on {len(pool) - len(fresh)} of {len(pool)} prompts"
        if not are_enough_for_a_verdict(fresh, pool):
            warn(f'{used}. Too few others are left to evaluate on, so the verdict cannot be "improved".')
            return list(pool)
        note(f"{used}. Evaluation uses only the others.")
    return sorted(fresh, key=lambda one: ancestors.chose_with(one.prompt))


def split_prompts(
    prompts: Sequence[EncodedPrompt],
    given: Sequence[EncodedPrompt] | None,
    size: int,
    seed: int,
    ancestry: Ancestry = Ancestry(NO_ANCESTORS, NO_ANCESTORS),  # noqa: B008 (It is frozen.)
) -> Split:
    """An evaluation has `size` replies, and the verdict twice as many."""
    return replace(_split(prompts, given, size, seed, ancestry.avoided), ancestors=ancestry.known)


def _split(
    prompts: Sequence[EncodedPrompt],
    given: Sequence[EncodedPrompt] | None,
    size: int,
    seed: int,
    ancestors: Lineage,
) -> Split:
    train, trained = list(prompts), _keys(prompts)
    pool = distinct(given or prompts, seed)
    if given:
        pool = unused_by(ancestors, _without_overlap(pool, trained, "--eval-prompts overlap with --prompts"))
    elif len(pool) < _FEWEST_TO_HOLD_OUT:
        warn(
            f"{len(pool)} distinct prompts are too few to hold any out, so evaluation uses the training "
            f"prompts. Give {_FEWEST_TO_HOLD_OUT} or more, or --eval-prompts."
        )
        return Split(train, filled(pool, size), filled(pool, 2 * size))
    else:
        pool = unused_by(ancestors, pool)[: min(3 * size, max(len(pool) // 4, FEWEST_PROMPTS))]
        held_out = _keys(pool)
        train = [encoded for encoded in prompts if encoded.prompt.key not in held_out]
    return _divided(train, pool, size, ancestors, f"Training on {len(train)} prompts. ")


def split_held_out(
    given: Sequence[EncodedPrompt], trained: Set[str], size: int, seed: int, ancestors: Lineage
) -> Split:
    """For another trainer's run. `trained` has the keys of those given prompts that are in its data."""
    pool = _without_overlap(distinct(given, seed), trained, "held-out prompts are in the training data")
    train = [one for one in given if one.prompt.key in trained]
    return replace(_divided(train, unused_by(ancestors, pool), size, ancestors), ancestors=ancestors)


def _without_overlap(pool: list[EncodedPrompt], trained: Set[str], problem: str) -> list[EncodedPrompt]:
    fresh = [encoded for encoded in pool if encoded.prompt.key not in trained]
    if len(fresh) == len(pool):
        return pool
    can_drop = are_enough(fresh, pool)
    outcome = "They are left out of evaluation" if can_drop else "Evaluation will flatter the policy"
    warn(f"{len(pool) - len(fresh)} of {len(pool)} {problem}. {outcome}.")
    return fresh if can_drop else pool


def _divided(
    train: list[EncodedPrompt], pool: list[EncodedPrompt], size: int, ancestors: Lineage, lead: str = ""
) -> Split:
    """Share the held-out prompts between the guard and the verdict."""
    chose = [one for one in pool if ancestors.chose_with(one.prompt)]
    clean = [one for one in pool if not ancestors.chose_with(one.prompt)]
    if len(clean) < FEWEST_PROMPTS:
        chose, clean = [], pool
    if len(pool) < 2 * FEWEST_PROMPTS:
        # Halved, neither part could tell a change from luck.
        warn(
            f"{len(pool)} held-out prompts are too few to divide, so the guard and the verdict share them. "
            "Give more prompts."
        )
        return Split(train, filled(pool, size), filled(clean, 2 * size))
    pool = [*chose, *clean]
    guarded = max(min(size, len(pool) // 2), len(chose))
    guard, final = filled(pool[:guarded], size), filled(pool[guarded:], 2 * size)
    note(f"{lead}Held out: {len(_keys(guard))} for the guard, and {len(_keys(final))} for the verdict.")
    return Split(train, guard, final)


def are_enough(fresh: Sized, given: Sized) -> bool:
    """Whether enough evaluation prompts remain once those that were trained on are left out."""
    return len(fresh) >= len(given) / 2


def are_enough_for_a_verdict(fresh: Sized, given: Sized) -> bool:
    """The same where `given` may be an earlier run's whole file, of which it held out only a small part."""
    return len(fresh) >= FEWEST_PROMPTS or are_enough(fresh, given)
