"""Find a model's lineage, whether it is named by a run, an export, a checkpoint, a hub name or an object."""

import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from huggingface_hub import try_to_load_from_cache

from kleash.data.records import Prompt
from kleash.models.places import split_revision, stored_file
from kleash.models.spec import ModelSpec
from kleash.runs.files import DamagedFile, read_json, read_jsonl
from kleash.runs.layout import LINEAGE, MODEL, RECORD, RESULT, SAMPLES, TRAINED_PROMPTS, run_around
from kleash.runs.lineage import Lineage, prompt_hash
from kleash.terminal import warn
from kleash.world import rank0_only

_UNKNOWN = Lineage(is_complete=False)


@rank0_only
def lineage_of(spec: ModelSpec) -> Lineage:
    """A loaded model is known by the place that it was loaded from, which is the spec's name."""
    lineage = Lineage()
    stored = [spec.base, *spec.adapters] if isinstance(spec.base, str) else []
    for place in dict.fromkeys([*stored, spec.name]):
        # An adapter's file covers its base too, unless another trainer made the adapter.
        lineage = replace(lineage, guarded=frozenset()) | lineage_at(place, hub=bool(stored))
    return lineage


def lineage_at(place: str | os.PathLike[str], hub: bool = False) -> Lineage:
    """It is empty if kleash did not train the model. Without `hub`, nothing is downloaded."""
    try:
        if (folder := Path(place).expanduser()).is_dir():
            return _in_folder(folder.resolve(), ())
        path = stored_file(os.fspath(place), LINEAGE) if hub else _cached(os.fspath(place), LINEAGE)
        return Lineage() if path is None else Lineage.read(path)
    except DamagedFile as damage:
        warn(f"{damage} Until then, it is not known which prompts {place} was trained on.")
        return _UNKNOWN


def _cached(name: str, file: str) -> Path | None:
    with suppress(ValueError):  # It is not spelled like a hub name.
        repository, revision = split_revision(name)
        if isinstance(found := try_to_load_from_cache(repository, file, revision=revision), str):
            return Path(found)
    return None


def _in_folder(folder: Path, descendants: tuple[Path, ...]) -> Lineage:
    if (folder / RECORD).is_file():
        return _in_folder(folder / MODEL, descendants)
    if (folder / LINEAGE).is_file():
        return Lineage.read(folder / LINEAGE)
    if (run := run_around(folder)) is None:
        return Lineage()
    has_own = (run / LINEAGE).is_file()
    lineage = Lineage.read(run / LINEAGE) if has_own else _of_older_run(run, descendants)
    result = read_json(run / RESULT) if (run / RESULT).is_file() else {}
    is_last = folder.name == f"step-{result.get('steps', 0):06d}" or folder.parent == run
    return lineage if is_last and result.get("ended_by") != "guard" else lineage.picked()


def _of_older_run(run: Path, descendants: tuple[Path, ...]) -> Lineage:
    """It has the hashes of its own prompts, if it finished, and only the name of its policy."""
    record = read_json(run / RECORD, settings=dict)
    if record.get("command") == "reward":
        return Lineage()
    if run in descendants or not (run / TRAINED_PROMPTS).is_file():
        return _UNKNOWN
    own = frozenset(read_json(run / TRAINED_PROMPTS, digests=list)["digests"])
    watched = {row["prompt"] for row in read_jsonl(run / SAMPLES) if row.get("split") == "watch"}
    guarded = frozenset(prompt_hash(Prompt(text)) for text in watched)
    start = record["settings"].get("policy")
    earlier = _of_start(start, (*descendants, run)) if isinstance(start, str) else Lineage()
    return replace(earlier, trained_on=earlier.trained_on | own, guarded=guarded)


def _of_start(name: str, descendants: tuple[Path, ...]) -> Lineage:
    """The name is relative to wherever that run's command was typed: most likely a folder above the run."""
    if name.startswith("<"):  # A loaded model, from nobody knows where.
        return Lineage()
    for above in (*descendants[-1].parents, Path.cwd()):
        if (folder := above / Path(name).expanduser()).is_dir():
            return _in_folder(folder.resolve(), descendants)
    return Lineage() if _cached(name, "config.json") else _UNKNOWN
