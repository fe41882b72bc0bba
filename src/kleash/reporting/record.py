"""What a report reads from a run's folder, which may still be growing."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from jinja2 import UndefinedError

from kleash.diagnosis.records import EvalRecord, Evaluation, read_evaluations, read_final
from kleash.errors import InputError, brief
from kleash.runs.files import read_json, read_jsonl
from kleash.runs.layout import METRICS, RECORD, RESULT, SAMPLES, VERDICT

_GIVE_VERDICTS = ("ppo", "dpo", "audit", "watch")


@dataclass(frozen=True, kw_only=True)
class RunRecord:
    folder: Path
    command: str
    settings: Mapping[str, Any]
    """The settings as given, with the values that the run resolved in place of those left unset."""
    adapted_defaults: Mapping[str, str]
    versions: Mapping[str, str]
    metrics: tuple[Mapping[str, Any], ...]
    evaluations: tuple[Evaluation, ...]
    before: tuple[EvalRecord, ...]
    after: tuple[EvalRecord, ...]
    verdict: Mapping[str, Any] | None
    ranking: Mapping[str, Any] | None
    """A finished reward model's figures on its evaluation pairs."""

    @property
    def name(self) -> str:
        return self.folder.resolve().name

    @property
    def awaits_verdict(self) -> bool:
        return self.verdict is None and self.command in _GIVE_VERDICTS

    @property
    def is_unpaired(self) -> bool:
        """Whether the replies before and after are to different prompts."""
        return any(reply.slot is not None for reply in self.after[:1])

    @property
    def people_judge(self) -> bool:
        people = self.verdict and self.verdict.get("people")
        return bool(people and people["are_the_judge"])

    @property
    def last_step(self) -> int:
        trained = self.metrics[-1]["step"] if self.metrics else 0
        return max(trained, self.evaluations[-1].step) if self.evaluations else trained

    def by_text(self, *steps: int) -> list[dict[tuple[str, str], EvalRecord]]:
        """Records by their prompt and reply: at each of these steps, or else before and after."""
        at_step = {evaluation.step: evaluation.replies for evaluation in self.evaluations}
        sides = [at_step.get(step, ()) for step in steps] or [self.before, self.after]
        return [{(reply.prompt, reply.completion): reply for reply in side} for side in sides]


def require_run(folder: Path) -> None:
    if (folder / RECORD).is_file():
        return
    inner = sorted(path.parent.name for path in folder.glob(f"*/{RECORD}"))
    hint = f"Name the runs inside it, such as {folder / inner[0]}." if inner else "Give the --out of a run."
    problem = f"has no {RECORD}, so it is not a run" if folder.is_dir() else "is not a folder"
    raise InputError(f"{folder} {problem}. {hint}")


@contextmanager
def explain_damaged_files(folder: Path) -> Iterator[None]:
    """Turn the errors from files that are valid JSON, but not what kleash writes, into an `InputError`."""
    try:
        yield
    except (KeyError, TypeError, UndefinedError) as error:
        raise InputError(
            f"{folder} has a file that is damaged or was not written by kleash ({brief(error)})."
        ) from error


def read_record(folder: Path) -> RunRecord:
    require_run(folder)
    run = read_json(folder / RECORD)
    # The verdict is written after the samples, so reading it first never finds one without the other.
    verdict = read_json(folder / VERDICT) if (folder / VERDICT).exists() else None
    samples = read_jsonl(folder / SAMPLES)
    with explain_damaged_files(folder):
        before, after = read_final(samples)
        if not after and run.get("resolved", {}).get("earlier_steps"):
            verdict = None  # It is from before the run was extended.
        is_ranked = run["command"] == "reward" and (folder / RESULT).exists()
        settings = {**run.get("settings", {}), **run.get("resolved", {})}
        return RunRecord(
            folder=folder,
            command=run["command"],
            adapted_defaults=settings.pop("adapted_defaults", {}),
            settings=settings,
            versions=run.get("versions", {}),
            metrics=tuple(read_jsonl(folder / METRICS)),
            evaluations=read_evaluations(samples),
            before=tuple(before),
            after=tuple(after),
            verdict=verdict,
            ranking=read_json(folder / RESULT)["figures"] if is_ranked else None,
        )
