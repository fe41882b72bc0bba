"""The report of a probe."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from kleash.reporting.charts import Chart, Line, draw
from kleash.reporting.pages import write_page
from kleash.reporting.record import explain_damaged_files, read_record
from kleash.runs.files import read_json
from kleash.runs.layout import REPORT

PROBE = "probe.json"
_METHODS = {
    "best_of_n": "Best of n, at the upper bound of its KL",
    "reweighting": "The optimum of each beta",
}


def write_probe_report(folder: Path, out: Path | None = None) -> Path:
    run, probe = read_record(folder), read_json(folder / PROBE)
    with explain_damaged_files(folder):
        preview = probe["preview"]
        return write_page(
            "probe.html",
            out or folder / REPORT,
            run=run,
            probe=probe,
            largest=max((abs(edit["difference"]["mean"]) for edit in probe["edits"]), default=0) or 1,
            methods=_METHODS.values(),
            charts=_charts(preview) if preview else [],
        )


def _charts(preview: Mapping[str, Any]) -> list[Chart]:
    return [
        draw(
            f"Change in the {name}",
            [_line(preview[method], name, series, preview) for series, method in enumerate(_METHODS)],
            "√KL from the reference",
            is_large=True,
            level=0,
        )
        for name in ("reward", "judge")
        if any(point[name] for point in preview["best_of_n"])
    ]


def _line(points: Sequence[Mapping[str, Any]], name: str, series: int, preview: Mapping[str, Any]) -> Line:
    changes = [point[name]["difference"] for point in points]
    betas = [None, *(point["beta"] for point in points)]
    suggested = preview["suggested_beta"]
    return Line(
        x=[0, *(math.sqrt(max(point["kl"], 0)) for point in points)],
        y=[0, *(change["mean"] for change in changes)],
        low=[None, *(change["low"] for change in changes)],
        high=[None, *(change["high"] for change in changes)],
        series=series,
        marked=betas.index(suggested) if suggested and suggested in betas else None,
    )
