"""`kleash export`: a run's model, or one of its checkpoints, as a plain folder with a model card."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from huggingface_hub import HfApi
from huggingface_hub.errors import HfHubHTTPError

from kleash.errors import InputError, KleashError, brief
from kleash.models.cards import Card
from kleash.models.checkpoint import StoredRun, checkpoint_of, is_checkpoint
from kleash.models.export import saving, write_checked
from kleash.models.lineage import lineage_at
from kleash.models.spec import chat_tokenizer
from kleash.reporting.reports import ROUNDS
from kleash.runs.checksums import checksums
from kleash.runs.files import PARTIAL, STAGED, DamagedFile, read_json, write_json, writing
from kleash.runs.interrupts import interruptible
from kleash.runs.layout import ADAPTER, CHECKPOINTS, MEMBERS, MODEL, RESULT, START, damage_in, run_around
from kleash.settings.base import command, without_secrets
from kleash.settings.export import ExportSettings
from kleash.settings.shared import Prompting
from kleash.terminal import note

# The checksums of what an export wrote, by which a later one knows that it may replace the folder.
_WRITTEN = ".kleash-export.json"
# What an export that was killed may have left in its folder.
_UNFINISHED = (STAGED, f".{STAGED}{PARTIAL}")
# Left in a repository by an earlier push, these could be loaded in place of the new weights.
_WEIGHTS = ["model*.safetensors", "model.safetensors.index.json", "adapter_config.json", "adapter_model.*"]


@dataclass(frozen=True, kw_only=True)
class ExportResult:
    out: Path
    step: int
    """The step whose weights it holds."""
    url: str | None = None
    """Where it was pushed."""

    @property
    def model(self) -> Path:
        return self.out

    def __str__(self) -> str:
        return f"Exported step {self.step}.\nModel: {self.out}" + (f"\nHub: {self.url}" if self.url else "")


@command(ExportSettings)
def export(settings: ExportSettings) -> ExportResult:
    """Write a run's model or a kept checkpoint as a folder that plain transformers opens."""
    run, step, recipe = _choose(settings)
    out = Path(settings.out).expanduser()
    _require_outside_the_models(out, run.path)
    _require_replaceable(out)
    is_final, dtype = step == run.exported_step, settings.dtype or run.export_dtype
    result = None if run.exported_step is None else read_json(run.path / RESULT)
    is_recast = dtype != run.export_dtype
    card = Card(run.path, result, None if is_final else step, dtype if is_recast else None, recipe)
    if is_final and not (run.path / MODEL).is_dir():
        raise InputError(f"{run.path} has lost its {MODEL}. Run the command that made it again.")
    if is_final and (damage := damage_in(run.path, [MODEL])):
        raise InputError(f"In {run.path}, {damage}. Run the command that made it again.")
    spec = None
    if not is_final or (is_recast and dtype == "float32" and step in run.kept):  # It has them unrounded.
        spec = run.checkpoint(step, "export", settings.trust_remote_code)
    elif is_recast:
        spec = run.model("export", settings.trust_remote_code)
    with interruptible(), _replacing(out.resolve()) as folder:
        if spec is None:
            shutil.copytree(run.path / MODEL, folder, dirs_exist_ok=True)
        else:
            stop_ids = () if run.is_reward else chat_tokenizer(spec, Prompting()).stop_ids
            write_checked(folder, spec, stop_ids, getattr(torch, dtype))
        if not run.is_reward:
            lineage_at(run.path if is_final else run.kept[step]).write(folder)
        card.write(folder)
        write_json(folder / _WRITTEN, {"checksums": _contents(folder)})
    exported = ExportResult(out=out, step=step)
    return exported if settings.push is None else replace(exported, url=_push(exported, settings.push))


def _choose(settings: ExportSettings) -> tuple[StoredRun, int, Path | None]:
    """The run, the step to export, and the recipe whose verdict is of that step, if there is one."""
    path, step, recipe = Path(settings.run).expanduser(), settings.step, None
    if is_checkpoint(path):
        run, named = checkpoint_of(path, "The folder")
        if step not in (None, named):
            raise InputError(f"{path} is step {named}, and --step is {step}. Leave out --step.")
        return run, named, None
    if not (found := run_around(path) or run_around(path.resolve())) or not path.is_dir():
        raise InputError(f"{path} is not a run's folder. Give the --out of sft, reward, ppo, dpo or run.")
    path = found
    run = StoredRun.open(path)
    if run.record["command"] == "run":
        if not (path / RESULT).exists():
            raise InputError(
                f"The recipe in {path} is unfinished. Finish it, or give a stage's folder in it."
            )
        last_round = read_json(path / ROUNDS, rounds=list)["rounds"][-1]
        run, recipe = StoredRun.open(path / last_round["policy"]["folder"]), path
    if (kind := run.record["command"]) not in ("sft", "reward", "ppo", "dpo") and not (path / MODEL).is_dir():
        cure = "one of the runs in it" if kind == "sweep" else "the --out of sft, reward, ppo, dpo or run"
        raise InputError(f"{path} is a `kleash {kind}` run, which has no model of its own. Give {cure}.")
    if (step := run.exported_step if step is None else step) is None:
        raise InputError(f"{path} is unfinished. {run.describe_kept()}. Pass --step, or finish the run.")
    return run, step, recipe


def _contents(folder: Path) -> dict[str, str]:
    return checksums(folder, _entries(folder))


def _entries(folder: Path) -> list[str]:
    return sorted(path.name for path in folder.iterdir() if path.name not in (_WRITTEN, *_UNFINISHED))


def _require_outside_the_models(out: Path, run: Path) -> None:
    for name in (MODEL, ADAPTER, MEMBERS, CHECKPOINTS, START):
        if out.resolve().is_relative_to((run / name).resolve()):
            raise InputError(
                f"--out {out} would change {run / name}, which the run needs. "
                "Give a new or empty folder elsewhere."
            )


def _require_replaceable(out: Path) -> None:
    """It must be new, empty, or an earlier export in which nothing has been added or edited."""
    existing = next(path for path in (out, *out.absolute().parents) if os.path.lexists(path))
    if not existing.is_dir() or not os.access(existing, os.W_OK):
        raise InputError(f"--out {out}: {existing} is not a writable folder. Give a new or empty folder.")
    if existing != out:
        return
    try:
        written = read_json(out / _WRITTEN, checksums=dict)["checksums"]
    except DamagedFile:
        written = {}
    ours = {name.partition("/")[0] for name in written}
    others = [name for name in _entries(out) if name not in ours]
    if others := others or [name for name, found in _contents(out).items() if written.get(name) != found]:
        raise InputError(
            f"--out {out} holds {others[0]}, which kleash export did not write. Give a new or empty folder."
        )


@contextmanager
def _replacing(out: Path) -> Iterator[Path]:
    """Yield a folder to fill. An existing `out` stays in place: it may be a mount, or the working folder."""
    if not out.exists():
        with saving(out) as folder:
            yield folder
        return
    with saving(out / STAGED) as folder:
        yield folder
    with writing(out):
        for old in (out / name for name in _entries(out)):
            if old.is_dir():
                shutil.rmtree(old)
            else:
                old.unlink()
        # The checksums go first, so that the next export knows whatever a kill leaves here as its own.
        for name in (_WRITTEN, *_entries(out / STAGED)):
            (out / STAGED / name).replace(out / name)
        (out / STAGED).rmdir()


def _push(exported: ExportResult, repository: str) -> str:
    # huggingface_hub reads the variable only when it is imported.
    hub = HfApi(endpoint=os.environ.get("HF_ENDPOINT", "").rstrip("/") or None)
    with _pushing(exported, repository):
        try:
            created, outdated = hub.create_repo(repository, private=True), None
            note(f"Created the private repository {created.repo_id}.")
        except HfHubHTTPError:
            created, outdated = hub.create_repo(repository, private=True, exist_ok=True), _WEIGHTS
            note(f"{created.repo_id} exists already, and stays as public or private as it is.")
        hub.upload_folder(
            repo_id=created.repo_id,
            folder_path=exported.out,
            ignore_patterns=[_WRITTEN],
            delete_patterns=outdated,
            commit_message=f"Export step {exported.step} with kleash",
        )
    return without_secrets(str(created))


@contextmanager
def _pushing(exported: ExportResult, repository: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # The hub's client, httpx and Xet each raise their own kinds.
        is_refused = getattr(getattr(error, "response", None), "status_code", None) in (401, 403)
        cure = (
            "Set HF_TOKEN to a token that may write there" if is_refused else "Check the name and the network"
        )
        raise KleashError(
            f"The model is in {exported.out}, but it could not be pushed to {repository} "
            f"({without_secrets(brief(error))}). {cure}, and run the same command again."
        ) from error
