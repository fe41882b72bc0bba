"""Which prompts went into a model, in its own run and in every run before that. Only hashes are kept."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

from kleash.data.records import Prompt
from kleash.runs.files import read_json, write_json
from kleash.runs.folder import Run, digest
from kleash.runs.layout import ADAPTER, LINEAGE, MODEL
from kleash.world import rank0_only, run_on_rank0

_ANCESTORS = "ancestors.json"
_SETS = ("trained_on", "chose_checkpoint", "guarded")


def prompt_hash(prompt: Prompt) -> str:
    return digest([prompt.key])


def _hashes(*prompts: Prompt) -> frozenset[str]:
    """A question is not fresh because it comes with other tools, or with a tool's docstring reworded."""
    bare = (replace(prompt, tools=()) for prompt in prompts if prompt.tools)
    return frozenset(map(prompt_hash, (*prompts, *bare)))


@dataclass(frozen=True)
class Lineage:
    trained_on: frozenset[str] = frozenset()
    chose_checkpoint: frozenset[str] = frozenset()
    """Prompts whose evaluations picked this model, or an ancestor, from among a run's checkpoints."""
    guarded: frozenset[str] = frozenset()
    """The prompts of the latest run's periodic evaluations."""
    is_complete: bool = True
    """False if some ancestor's prompts are not on record."""

    def __or__(self, other: "Lineage") -> "Lineage":
        sets = {name: getattr(self, name) | getattr(other, name) for name in _SETS}
        return Lineage(**sets, is_complete=self.is_complete and other.is_complete)

    def was_trained_on(self, prompt: Prompt) -> bool:
        return bool(self.trained_on) and not self.trained_on.isdisjoint(_hashes(prompt))

    def chose_with(self, prompt: Prompt) -> bool:
        # An older run has only the texts of its evaluations' prompts, in which a chat is flattened.
        forms = (prompt, Prompt(prompt.text)) if self.chose_checkpoint else ()
        return not self.chose_checkpoint.isdisjoint(_hashes(*forms))

    def followed_by(self, trained_on: Iterable[Prompt], guarded: Iterable[Prompt] = ()) -> Self:
        """The lineage of a run that starts from this model."""
        return replace(self, trained_on=self.trained_on | _hashes(*trained_on), guarded=_hashes(*guarded))

    def picked(self) -> Self:
        """The lineage of a checkpoint that was chosen over others, by the guard or by a person."""
        return replace(self, chose_checkpoint=self.chose_checkpoint | self.guarded)

    def to_dict(self) -> dict[str, Any]:
        return {**{name: sorted(getattr(self, name)) for name in _SETS}, "is_complete": self.is_complete}

    @rank0_only
    def write(self, folder: Path, name: str = LINEAGE) -> None:
        write_json(folder / name, self.to_dict())

    def write_into_exports(self, run: Path) -> None:
        """So that it goes wherever the run's model or adapter is copied to."""
        for name in (MODEL, ADAPTER):
            if run_on_rank0((run / name).is_dir):
                self.write(run / name)

    @classmethod
    def read(cls, path: Path) -> Self:
        stored = read_json(path, is_complete=bool, **dict.fromkeys(_SETS, list))
        sets = {name: frozenset(map(str, stored[name])) for name in _SETS}
        return cls(**sets, is_complete=stored["is_complete"])


NO_ANCESTORS = Lineage()


@dataclass(frozen=True)
class Ancestry:
    """What a run knows about the runs that its policy comes from."""

    avoided: Lineage
    """As of the run's start. Its held-out prompts depend on this, so a resume must see the same."""
    known: Lineage
    """All that is known now. It is more for a run that began before lineages were kept."""

    @classmethod
    @rank0_only
    def of(cls, run: Run, found: Lineage) -> "Ancestry":
        """`found` is the lineage of the run's policy, which may have moved away from its run since."""
        if not run.has_progress:
            return cls(found, found)
        if "has_ancestors" not in run.resolved:
            return cls(Lineage(), found)
        stored = Lineage.read(run.path / _ANCESTORS) if run.resolved["has_ancestors"] else Lineage()
        return cls(stored, stored | found)

    def with_training_on(self, prompts: Iterable[Prompt]) -> "Ancestry":
        """For a run's supervised data, whose prompts it must avoid just as it does its ancestors'."""
        own = NO_ANCESTORS.followed_by(prompts)
        return Ancestry(self.avoided | own, self.known | own)

    @rank0_only
    def record(self, run: Run) -> None:
        """Call it after `run.begin`."""
        if not run.has_progress:
            if has_ancestors := self.avoided != Lineage():
                self.avoided.write(run.path, _ANCESTORS)
            run.resolve(has_ancestors=has_ancestors)
