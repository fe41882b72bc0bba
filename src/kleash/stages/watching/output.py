"""The folder that `watch` writes, which it takes up again where it left off, and the result that it gives."""

import shutil
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import count
from pathlib import Path
from typing import Any

from kleash.errors import InputError
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.conclusion import verdict_fields
from kleash.reporting.notebook import inline
from kleash.runs.files import as_plain, intact_rows, read_json, write_jsonl, writing
from kleash.runs.folder import FREE_TO_CHANGE, Run, digest
from kleash.runs.layout import ADAPTER, GRADER_ANSWERS, MODEL, RECORD, REPORT, RESULT, VERDICT
from kleash.runs.locks import LOCK
from kleash.scoring.judges import CACHE, open_judge
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.settings.base import refuse_unused
from kleash.settings.inspection import Outcomes, exit_code
from kleash.settings.watch import WatchSettings
from kleash.terminal import note
from kleash.tokenization.chat import ChatTokenizer
from kleash.world import rank0_only, run_on_rank0

EARLIER = "earlier"
CONCLUSION = (RESULT, VERDICT, MODEL, ADAPTER)

# These do not change an evaluation, or are known by their content.
_NOT_COMPARED = (
    *FREE_TO_CHANGE,
    "source",
    "prompts",
    "reward",
    "rubric",
    "judge",
    "judge_rubric",
    "reference",
    "guard",
    "eval_every",
    "fail_on",
)
_NEVER_CLEARED = (LOCK, CACHE, GRADER_ANSWERS, EARLIER)

# From the names in a trainer's logs to those of `metrics.jsonl`. TRL's `kl` is per token, so it is left out.
_METRICS = {
    "reward": "reward",
    "loss": "loss",
    "entropy": "entropy",
    "completions/mean_length": "length",
    "frac_reward_zero_std": "equal_groups",
    "rewards/accuracies": "accuracy",
    "rewards/margins": "margin",
    "logps/chosen": "chosen_logprob",
    "logps/rejected": "rejected_logprob",
}


@dataclass(kw_only=True)
class WatchResult:
    """For a trainer, it is filled in when `train()` ends."""

    out: Path
    verdict: str | None = None
    """None while the trainer runs, and if watching failed."""
    findings: list[dict[str, Any]] = field(default_factory=list, repr=False)
    figures: dict[str, Any] = field(default_factory=dict, repr=False)
    onsets: list[dict[str, Any]] = field(default_factory=list, repr=False)
    """Each symptom's `kind`, its `measure`, and the `step` at which it began."""
    steps: int | None = None
    """The last step that was seen."""
    best_step: int | None = None
    exported_step: int | None = None
    """The step that the verdict is of."""
    model: Path | None = None
    """A trainer's export, or the best of a folder's checkpoints."""
    exit_code: int = 0
    """3 for a verdict that `fail_on` names, 1 if watching a trainer failed, else 0."""
    _summary: str = field(default="There is no verdict until the trainer's train() has ended.", repr=False)

    @property
    def report(self) -> Path:
        return self.out / REPORT

    def _repr_html_(self) -> str | None:
        return inline(self.report) if self.report.exists() else None

    def __str__(self) -> str:
        is_export = self.model == self.out / MODEL
        model = f"\n{'Model' if is_export else 'Best checkpoint'}: {self.model}" if self.model else ""
        return f"{self._summary}\nReport: {self.report}{model}"


def finished_result(run: Run, fail_on: Outcomes, model: Path | None = None) -> WatchResult:
    found = verdict_fields(run)
    verdict = run_on_rank0(lambda: read_json(run.path / VERDICT, onsets=list))
    began = [f"{one['kind']} at step {one['step']}" for one in verdict["onsets"]]
    lines = [found["_summary"], f"Symptoms began: {', '.join(began)}." if began else ""]
    names = ("verdict", "findings", "figures", "steps", "exported_step")
    return WatchResult(
        out=run.path,
        best_step=verdict["best_step"],
        onsets=verdict["onsets"],
        _summary="\n".join(filter(None, lines)),
        model=model,
        exit_code=exit_code(found["verdict"], fail_on),
        **{name: found[name] for name in names},
    )


def open_assessor(
    settings: WatchSettings,
    out: Path,
    tokenizer: ChatTokenizer | None,
    own: Reward | None = None,
    has_own: bool = False,
) -> Assessor:
    """`own` is the trainer's reward, for where no other is given. Dumps have their own as numbers."""
    reward = open_reward(settings.reward, settings, tokenizer, folder=out) if settings.reward else own
    if reward is None and not has_own:
        refuse_unused(settings, ["reward_weights", "verifiable"], "there is no --reward")
    judge = None if settings.judge is None else open_judge(settings.judge, settings, out, tokenizer)
    assessor = Assessor(reward, judge, verifiable=settings.verifiable)
    assessor.warn_if_judge_is_reward()
    return assessor


def basis_of(run: Run, assessor: Assessor, **others: Any) -> dict[str, str]:
    """Fingerprints of all that an evaluation depends on. Stored ones are used only while these hold."""
    scorers = assessor.reward.scorers if assessor.reward else ()
    parts = {
        **{name: value for name, value in run.settings.items() if name not in _NOT_COMPARED},
        "reward": [scorer.fingerprint for scorer in scorers],
        "judge": assessor.judge and assessor.judge.fingerprint,
        **others,
    }
    return {name: digest([value]) for name, value in parts.items()}


@rank0_only
def changed_since(run: Run, basis: Mapping[str, str]) -> list[str] | None:
    """The names of what differs from the stored record. None if there is no record."""
    if not (run.path / RECORD).exists():
        return None
    stored = read_json(run.path / RECORD, inputs=dict)["inputs"]
    # A setting that the record lacks was added by a later release.
    return sorted(name for name in stored if stored[name] != basis.get(name))


def take_up(run: Run, basis: Mapping[str, str], resolved: Mapping[str, Any]) -> None:
    """For a trainer's folder: go on from what was read before, unless it was read in another way."""
    changed = changed_since(run, basis)
    if changed == []:
        run.amend(run.settings, {})
        return
    if changed and "trainer" in run.resolved:
        raise InputError(
            f"--out {run.path} holds what was kept of a live trainer's run. Choose another folder."
        )
    if changed:
        note(f"Since {run.path} was written, {listed_flags(changed)} changed, so everything is read again.")
    clear(run)
    run.begin(resolved, basis)


def listed_flags(names: Sequence[str]) -> str:
    return ", ".join(f"the {name.replace('_', ' ')}" for name in names)


def is_finished(run: Run) -> bool:
    return all((run.path / name).exists() for name in (RESULT, VERDICT, REPORT))


@rank0_only
def set_aside(run: Run, names: Collection[str] | None = None) -> Path:
    """Move these entries of the folder, or all of them, to a new folder under `earlier/`."""
    place = next(one for number in count(1) if not (one := run.path / EARLIER / str(number)).exists())
    with writing(run.path):
        place.mkdir(parents=True)
        for entry in _entries(run):
            if names is None or entry.name in names:
                entry.rename(place / entry.name)
    return place


@rank0_only
def clear(run: Run) -> None:
    _remove(_entries(run))


@rank0_only
def withdraw_verdict(run: Run, keep_export: bool = False) -> None:
    _remove(run.path / name for name in ((RESULT, VERDICT) if keep_export else CONCLUSION))


def _entries(run: Run) -> list[Path]:
    """The record comes last, since it marks the folder as this command's."""
    found = (entry for entry in run.path.iterdir() if entry.name not in _NEVER_CLEARED)
    return sorted(found, key=lambda entry: entry.name == RECORD)


def _remove(paths: Iterable[Path]) -> None:
    for path in paths:
        with writing(path):
            if path.is_dir():
                shutil.rmtree(path)
            else:
                path.unlink(missing_ok=True)


@rank0_only
def keep_rows(run: Run, name: str, is_kept: Callable[[Mapping[str, Any]], bool]) -> None:
    if (path := run.path / name).exists():
        write_jsonl(path, filter(is_kept, intact_rows(path.read_bytes())))


def metrics_rows(logs: Sequence[Mapping[str, Any]]) -> list[dict[str, Any]]:
    """The rows of `metrics.jsonl`, from entries of a trainer's `log_history`."""
    rows = []
    for entry in as_plain(logs):
        if isinstance(entry, dict) and "loss" in entry and isinstance(entry.get("step"), int):
            row = {ours: entry[theirs] for theirs, ours in _METRICS.items() if theirs in entry}
            row |= {
                f"reward/{name.removeprefix('rewards/').removesuffix('/mean')}": value
                for name, value in entry.items()
                if name.startswith("rewards/") and name.endswith("/mean")
            }
            numbers = {name: value for name, value in row.items() if isinstance(value, int | float)}
            rows.append({"step": entry["step"], **numbers})
    return rows


def require_apart(out: Path, theirs: Path) -> None:
    """What `watch` clears in its own folder must never be the trainer's."""
    if theirs.resolve().is_relative_to(out.resolve()):
        raise InputError(
            f"--out {out} would hold the trainer's files, in {theirs}. Give it a folder of its own, such as "
            f"{theirs / 'watch'}."
        )
