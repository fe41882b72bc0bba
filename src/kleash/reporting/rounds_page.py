"""The report of a recipe: its verdict, its rounds, and how each reward model kept up with the policy."""

from pathlib import Path

from kleash.reporting.comparison import link
from kleash.reporting.pages import write_page
from kleash.reporting.record import read_record, reading
from kleash.reporting.replies import side_by_side
from kleash.runs.files import read_json
from kleash.runs.folder import REPORT

ROUNDS = "rounds.json"


def write_rounds_report(folder: Path, out: Path | None = None) -> Path:
    """Whether the run is live, waiting for labels or finished."""
    page = out or folder / REPORT
    summary = read_json(folder / ROUNDS) if (folder / ROUNDS).exists() else None
    record = read_record(folder)
    with reading(folder):
        return write_page(
            "rounds.html",
            page,
            run=record,
            summary=summary,
            verdict=record.verdict if summary and summary["audit"] else None,
            pairs=side_by_side(record.before, record.after),
            link=lambda stage: link(folder / stage / REPORT, page),
        )
