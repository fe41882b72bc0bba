"""The end of a run that has a verdict: its files, and the result that the caller gets."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kleash.diagnosis.records import final_rows
from kleash.diagnosis.verdict import Verdict
from kleash.evaluation.assessment import Assessed
from kleash.evaluation.cures import with_cure
from kleash.models.cards import write_cards
from kleash.reporting.notebook import inline
from kleash.reporting.reports import write_report, write_run_page
from kleash.runs.files import read_json, write_json
from kleash.runs.folder import Run
from kleash.runs.layout import MODEL, RECORD, REPORT, RESULT, SAMPLES, VERDICT, damage_in
from kleash.terminal import warn
from kleash.world import rank0_only


@dataclass(frozen=True, kw_only=True)
class VerdictResult:
    """What `verdict.json` says, and where the evidence is."""

    out: Path
    verdict: str
    """hacked, worse, improved, no-gain or unverified."""
    findings: list[dict[str, Any]] = field(repr=False)
    figures: dict[str, Any] = field(repr=False)
    _summary: str = field(repr=False)

    @property
    def report(self) -> Path:
        return self.out / REPORT

    def _repr_html_(self) -> str | None:
        return inline(self.report)

    def __str__(self) -> str:
        return f"{self._summary}\nReport: {self.report}"


@dataclass(frozen=True, kw_only=True)
class TuningResult(VerdictResult):
    steps: int
    """How many were taken."""
    exported_step: int
    metrics: list[dict[str, Any]] = field(repr=False)
    """The rows of `metrics.jsonl`."""

    @property
    def model(self) -> Path:
        return self.out / MODEL

    def __str__(self) -> str:
        return f"{super().__str__()}\nModel: {self.model}"


@rank0_only
def conclude(
    run: Run, before: Assessed, after: Assessed, verdict: Verdict, preface: str = "", **result: Any
) -> None:
    """Write the evidence, the verdict and the report, and mark the run finished."""
    rows = final_rows(before.records, after.records, verdict.exported_step or 0)
    count = len(before.records)
    run.log(SAMPLES, [*before.onto(rows[:count]), *after.onto(rows[count:])])
    publish(run, verdict, preface, **result)


@rank0_only
def publish(run: Run, verdict: Verdict, preface: str = "", **result: Any) -> None:
    """Write all that follows from a verdict, in place of any earlier one."""
    verdict = with_cure(verdict, run)
    write_json(run.path / VERDICT, verdict.to_dict())
    onsets = write_run_page(run.path, run.path / REPORT)
    if read_json(run.path / RECORD)["command"] == "watch":
        began = [{"kind": one.measure.kind, "measure": one.measure.label, "step": one.step} for one in onsets]
        write_json(run.path / VERDICT, {**verdict.to_dict(), "onsets": began})
    write_cards(run.path, result)
    run.finish({"summary": "\n".join(filter(None, [preface, str(verdict)])), **result})
    if run.resolved.get("verdict_is_stale"):
        run.resolve(verdict_is_stale=False)


@rank0_only
def verdict_fields(run: Run) -> Mapping[str, Any]:
    """The fields of a `VerdictResult`, from a finished run."""
    if damage := damage_in(run.path, [REPORT]):
        warn(f"In {run.path}, {damage}. It will be made again.")
        write_report(run.path)
    verdict = read_json(run.path / VERDICT, verdict=str, findings=list, figures=dict)
    result = read_json(run.path / RESULT, summary=str)
    stored = {name: verdict[name] for name in ("verdict", "findings", "figures")}
    return {"out": run.path, "_summary": result.pop("summary"), **stored, **result}
