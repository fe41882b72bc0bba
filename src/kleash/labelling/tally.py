"""Who has labelled a file, what they answered, and how far they agree."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import combinations
from statistics import fmean

from kleash.data.labels import Answer, Kind, Pair, same_side
from kleash.labelling.store import with_one_spelling

# "a" and "b" are left out, since a labeller who reads this may have more pairs to judge blind.
_WORDS: dict[Answer, str] = {"tie": "tied", "both-bad": "both bad", "skip": "skipped", "failed": "failed"}


@dataclass(frozen=True)
class Labeller:
    name: str
    kind: Kind
    answers: dict[Answer, int]

    def __str__(self) -> str:
        rest = [f"{self.answers[key]:,} {words}" for key, words in _WORDS.items() if key in self.answers]
        decided = self.answers.get("a", 0) + self.answers.get("b", 0)
        return f"{self.name}: " + ", ".join([f"{decided:,} with a winner", *rest])


@dataclass(frozen=True)
class Agreement:
    model: str | None
    """The model that people are compared with. None is people among themselves."""
    share: float
    """How often two took the same side, with each pair counted once."""
    pairs: int
    """The number of pairs on which both picked a winner."""

    def __str__(self) -> str:
        who = "among people" if self.model is None else f"between people and the model {self.model}"
        pairs = f"{self.pairs:,} pair{'s' * (self.pairs > 1)}"
        return f"{self.share:.0%} {who}, on {pairs} where both took a side"


@dataclass(frozen=True)
class Tally:
    pairs: int
    waiting: int
    """Pairs that nobody has answered or skipped."""
    labellers: tuple[Labeller, ...]
    agreement: tuple[Agreement, ...]

    def lines(self) -> Iterator[tuple[str, str]]:
        yield "waiting", f"{self.waiting:,} of {self.pairs:,} pairs"
        yield from ((labeller.kind, str(labeller)) for labeller in self.labellers)
        yield from (("agreement", str(agreement)) for agreement in self.agreement)


def tally(pairs: Sequence[Pair]) -> Tally:
    answers: defaultdict[tuple[Kind, str], Counter[Answer]] = defaultdict(Counter)
    shares: dict[str | None, list[float]] = {None: []}
    for pair in with_one_spelling(pairs):
        for label in pair.labels:
            answers[label.kind, label.by][label.answer] += 1
        people = list(pair.opinions("person").values())
        found: dict[str | None, float | None] = {None: same_side(combinations(people, 2))}
        for name, opinion in pair.opinions("model").items():
            found[name] = same_side((opinion, vote) for vote in people)
        for model, share in found.items():
            if share is not None:
                shares.setdefault(model, []).append(share)
    people_first = sorted(answers, key=lambda labeller: (labeller[0] != "person", labeller[1]))
    return Tally(
        len(pairs),
        sum(pair.is_waiting for pair in pairs),
        tuple(Labeller(name, kind, dict(answers[kind, name])) for kind, name in people_first),
        tuple(Agreement(model, fmean(each), len(each)) for model, each in shares.items() if each),
    )
