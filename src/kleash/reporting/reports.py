"""Write the HTML report of a single run, of a recipe's rounds, or of a sweep."""

from pathlib import Path

from kleash.diagnosis.onset import Onset
from kleash.reporting.comparison import link, write_comparison
from kleash.reporting.curves import evaluation_charts, kl_falls_back, trace, training_charts
from kleash.reporting.pages import write_page
from kleash.reporting.record import explain_damaged_files, read_record
from kleash.reporting.replies import side_by_side
from kleash.reporting.rollouts import onset_chart, onsets_in, trained_on, training_rows
from kleash.runs.files import read_json
from kleash.runs.layout import REPORT

ROUNDS = "rounds.json"

SWEEP = "sweep.json"


def write_report(folder: Path, out: Path | None = None) -> Path:
    """Write `report.html` from a run's files, whether it is live or finished."""
    write_run_page(folder, page := out or folder / REPORT)
    return page


def write_run_page(folder: Path, page: Path) -> list[Onset]:
    """Return the onsets that the page shows, since searching for them again would be slow."""
    record = read_record(folder)
    before, after, shown_step = record.before, record.after, None
    if not after and len(record.evaluations) > 1:
        first, latest = record.evaluations[0], record.evaluations[-1]
        before, after, shown_step = first.replies, latest.replies, latest.step
    with explain_damaged_files(folder):
        curve = trace(record) if record.evaluations else []
        rows = training_rows(record)
        # `watch` redraws a live report inside another trainer's loop, and this search takes longest.
        is_routine = record.command == "watch" and record.awaits_verdict and not record.settings.get("alarm")
        onsets = None if is_routine else onsets_in(record, rows)
        write_page(
            "run.html",
            page,
            run=record,
            verdict=record.verdict,
            evaluation_charts=evaluation_charts([record], [curve]),
            by_step=kl_falls_back(curve),
            training_charts=training_charts([record]),
            pairs=None if record.is_unpaired else side_by_side(before, after, record.people_judge),
            shown_step=shown_step,
            trained_on=trained_on(record, rows),
            onsets=onsets and [(onset, onset_chart(onset)) for onset in onsets],
        )
    return onsets or []


def write_rounds_report(folder: Path, out: Path | None = None) -> Path:
    """Write a recipe's report, whether it is live, waiting for labels or finished."""
    page = out or folder / REPORT
    summary = read_json(folder / ROUNDS) if (folder / ROUNDS).exists() else None
    record = read_record(folder)
    with explain_damaged_files(folder):
        return write_page(
            "rounds.html",
            page,
            run=record,
            summary=summary,
            verdict=record.verdict if summary and summary["audit"] else None,
            pairs=side_by_side(record.before, record.after, record.people_judge),
            link=lambda stage: link(folder / stage / REPORT, page),
        )


def write_sweep_report(folder: Path, out: Path | None = None) -> Path:
    sweep = read_json(folder / SWEEP)
    with explain_damaged_files(folder):
        runs = [folder / run["folder"] for run in sweep["runs"]]
        return write_comparison(runs, out or folder / REPORT, sweep["sentence"])
