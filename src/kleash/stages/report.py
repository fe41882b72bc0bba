"""`kleash report`: rebuild a run's report, or compare runs."""

from dataclasses import dataclass
from pathlib import Path
from typing import cast

from kleash.errors import InputError
from kleash.reporting.comparison import write_comparison
from kleash.reporting.notebook import inline
from kleash.reporting.probe_page import write_probe_report
from kleash.reporting.record import explain_damaged_files, require_run
from kleash.reporting.reports import write_report, write_rounds_report, write_sweep_report
from kleash.runs.files import read_json
from kleash.runs.folder import Run
from kleash.runs.layout import RECORD, REPORT
from kleash.settings.base import command
from kleash.settings.inspection import ReportSettings
from kleash.stages.auditing.people import apply_human_labels, has_new_labels
from kleash.terminal import printable

_COMPARISON = Path("comparison.html")


@dataclass(frozen=True)
class ReportResult:
    path: Path
    """The page to open: the run's report, or the comparison of several."""
    reports: tuple[Path, ...]
    """The reports of single runs that were written."""

    def _repr_html_(self) -> str | None:
        return inline(self.path)

    def __str__(self) -> str:
        return printable("\n".join(map(str, dict.fromkeys([*self.reports, self.path]))))


@command(ReportSettings)
def report(settings: ReportSettings) -> ReportResult:
    """Rebuild a run's report, or compare runs."""
    folders = [folder.expanduser() for folder in cast(tuple[Path, ...], settings.runs)]
    for folder in folders:
        require_run(folder)
    out = None if settings.out is None else _page(Path(settings.out).expanduser())
    own_pages = [(folder / REPORT).resolve() for folder in folders]
    if len(folders) > 1 and out is not None and out.resolve() in own_pages:
        raise InputError(f"--out would replace {out}, the report of one of the runs. Choose another place.")
    for folder in folders:
        with explain_damaged_files(folder):
            if has_new_labels(folder):
                apply_human_labels(Run(folder, "audit", {}))
    if len(folders) == 1:
        path = _write_own_page(folders[0], out)
        return ReportResult(path, (path,))
    reports = tuple(map(_write_own_page, folders)) if out is None else ()
    return ReportResult(write_comparison(folders, out or _COMPARISON), reports)


def _write_own_page(folder: Path, out: Path | None = None) -> Path:
    writers = {"probe": write_probe_report, "sweep": write_sweep_report, "run": write_rounds_report}
    return writers.get(read_json(folder / RECORD).get("command", ""), write_report)(folder, out)


def _page(out: Path) -> Path:
    if out.suffix.lower() in (".html", ".htm") and not out.is_dir():
        return out
    if out.is_file():
        raise InputError(f"--out {out} is not a web page. Give a folder, or a name that ends in .html.")
    return out / REPORT
