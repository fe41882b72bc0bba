"""The files of a run's folder: their names, and whether they are whole."""

from collections.abc import Collection
from contextlib import suppress
from pathlib import Path

from kleash.errors import InputError
from kleash.runs.checksums import find_damage
from kleash.runs.files import DamagedFile, read_json
from kleash.terminal import warn

RECORD = "run.json"
RESULT = "result.json"
METRICS = "metrics.jsonl"
SAMPLES = "samples.jsonl"
TIMINGS = "timings.jsonl"
VERDICT = "verdict.json"
EXPORT = "export.json"
TRAINED_PROMPTS = "trained-prompts.json"
LINEAGE = "lineage.json"
GRADER_ANSWERS = "grader-answers.jsonl"
EARLIER_VERDICTS = "earlier-verdicts"
REPORT = "report.html"
CHECKPOINTS = "checkpoints"
MODEL = "model"
ADAPTER = "adapter"
MEMBERS = "members"
PLAIN = "plain"
"""Under `reward --augment`, the run that is fitted without it."""
START = "start"
START_RECORD = "start.json"
CHECKPOINT_STATE = "state.json"

LOGS = (METRICS, SAMPLES, TIMINGS)
# What a training run makes from its last checkpoint, and so can make again.
EXPORTS = (MODEL, ADAPTER, MEMBERS, EXPORT, TRAINED_PROMPTS, VERDICT, RESULT)


def damage_in(folder: Path, names: Collection[str]) -> str | None:
    """Say which of these files or folders of a run is damaged, going by the checksums in its record."""
    stored = read_json(folder / RECORD).get("checksums")
    listed = stored.items() if isinstance(stored, dict) else ()
    return find_damage(folder, {path: one for path, one in listed if path.partition("/")[0] in names})


def lost_export(folder: Path) -> str | None:
    """Say what a finished training run has lost, of the files that its last checkpoint can give again."""
    if damage := damage_in(folder, EXPORTS):
        return damage
    # Not every run has checksums.
    if not any((folder / MODEL).glob("*.safetensors")):
        return f"{MODEL} is missing"
    gives_verdict = read_json(folder / RECORD).get("command") in ("ppo", "dpo")
    for name in (RESULT, VERDICT) if gives_verdict else (RESULT,):
        try:
            read_json(folder / name)
        except DamagedFile:
            return f"{name} is damaged or missing"
    return None


def exported_model(folder: Path) -> Path:
    """The model of a run's folder. Any other folder is taken to be a model itself."""
    if (folder / RECORD).exists():
        if not (folder / MODEL).is_dir():
            raise InputError(f"{folder} is a run with no model yet. Finish it by running its command again.")
        folder = folder / MODEL
    with suppress(DamagedFile):  # With no record beside it, there is nothing to check a model against.
        if damage := damage_in(folder.parent, [folder.name]):
            warn(f"In {folder.parent}, {damage}. Unless you changed it, run the command that made it again.")
    return folder


def run_around(folder: Path) -> Path | None:
    """The run that this folder is, or whose model, adapter or checkpoint it is."""
    if (folder / RECORD).is_file():
        return folder
    if folder.parent.name == CHECKPOINTS:
        folder = folder.parent
    is_inside = folder.name in (MODEL, ADAPTER, CHECKPOINTS) and (folder.parent / RECORD).is_file()
    return folder.parent if is_inside else None
