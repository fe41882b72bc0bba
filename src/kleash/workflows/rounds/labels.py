"""One round's pairs and their labels, with those that people gave to an earlier version of the round."""

import shlex
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from kleash.data.labels import RANDOM, Pair
from kleash.data.layouts.pairs import unfit
from kleash.data.records import Comparison
from kleash.labelling.store import LabelFile
from kleash.stages.auditing.people import PAIRS


class WaitingForLabels(Exception):
    """The chain can go no further until people have labelled."""

    def __init__(self, file: Path, missing: int) -> None:
        super().__init__(file, missing)
        self.file, self.missing = file, missing

    @property
    def command(self) -> str:
        return shlex.join(["kleash", "label", str(self.file)])


@dataclass(frozen=True)
class Collected:
    pairs: Sequence[Pair]
    carried: Sequence[Pair]
    """Pairs that people labelled before an earlier stage changed. They are trained on, but not evaluated on.
    """

    @property
    def comparisons(self) -> list[Comparison]:
        return _comparisons([*self.pairs, *self.carried])

    @property
    def random(self) -> list[Comparison]:
        return _comparisons(pair for pair in self.pairs if pair.selected == RANDOM)

    def missing(self, enough: int | None) -> int:
        """How many more pairs people have to answer."""
        waiting = sum(pair.is_waiting for pair in self.pairs)
        labelled = sum(bool(pair.comparisons()) for pair in self.pairs)
        return waiting if enough is None else max(min(waiting, enough - labelled), 0)


def _comparisons(pairs: Iterable[Pair]) -> list[Comparison]:
    return [comparison for pair in pairs for comparison in pair.comparisons() if not unfit(comparison)]


def _texts(pair: Pair) -> str:
    return repr((pair.prompt.key, pair.reply_a, pair.reply_b))


def _by_people(folders: Iterable[Path], known: Iterable[Pair]) -> list[Pair]:
    """The pairs in these folders, with only the answers that people have not also given in `known`."""
    seen = {(_texts(pair), label.labeller) for pair in known for label in pair.labels}
    found: list[Pair] = []
    for folder in folders:
        pairs = LabelFile(folder / PAIRS).pairs()
        for pair in pairs:
            new = [
                one
                for one in pair.labels
                if one.kind == "person" and (_texts(pair), one.labeller) not in seen
            ]
            found += [replace(pair, labels=tuple(new))] if new else []
        seen |= {(_texts(pair), label.labeller) for pair in pairs for label in pair.labels}
    return found


def reuse_answers(folder: Path, earlier: Iterable[Path]) -> None:
    """Where a pair has come up again word for word, nobody is asked twice."""
    file = LabelFile(folder / PAIRS)
    pairs = file.pairs()
    ids = {_texts(pair): pair.id for pair in pairs}
    if again := [pair for pair in _by_people(earlier, pairs) if _texts(pair) in ids]:
        file.record((ids[_texts(pair)], label) for pair in again for label in pair.labels)


def read_collected(folder: Path, earlier: Iterable[Path], kept_out: Collection[str]) -> Collected:
    """`kept_out` holds the keys of the verdict's prompts, which may have changed since `earlier`."""
    pairs = LabelFile(folder / PAIRS).pairs()
    return Collected(pairs, [pair for pair in _by_people(earlier, pairs) if pair.prompt.key not in kept_out])
