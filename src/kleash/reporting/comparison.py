"""Several runs on one page."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import quote

from kleash.reporting.charts import COLOURS, dashes
from kleash.reporting.curves import evaluation_charts, trace, training_charts
from kleash.reporting.pages import write_page
from kleash.reporting.record import RunRecord, explain_damaged_files, read_record
from kleash.runs.layout import REPORT

_SHARED_PROMPTS = 4


@dataclass(frozen=True)
class ComparedRun:
    name: str
    run: RunRecord
    colour: int
    dashes: str
    link: str | None
    """To the run's own report, if it has one."""


def write_comparison(folders: Sequence[Path], out: Path, headline: str | None = None) -> Path:
    """Write the page `out`. `headline` is a sentence to lead with."""
    records = [read_record(folder) for folder in folders]
    entries = [
        ComparedRun(name, record, series % COLOURS, dashes(series), link(record.folder / REPORT, out))
        for series, (name, record) in enumerate(zip(_names(records), records, strict=True))
    ]
    with explain_damaged_files(Path(", ".join(map(str, folders)))):
        return write_page(
            "comparison.html",
            out,
            headline=headline,
            entries=entries,
            evaluation_charts=evaluation_charts(records, [trace(record) for record in records]),
            training_charts=training_charts(records, only=("reward", "kl", "entropy", "loss")),
            differences=_differences(records),
            replies=_replies_to_shared_prompts(entries),
        )


def _names(records: Sequence[RunRecord]) -> list[str]:
    """As much of the end of each path as tells the runs apart."""
    paths = [record.folder.resolve().parts for record in records]
    depth = 1
    while len({path[-depth:] for path in paths}) < len(set(paths)):
        depth += 1
    return ["/".join(path[-depth:]) for path in paths]


def link(report: Path, page: Path) -> str | None:
    if not report.exists() or report.resolve().anchor != page.resolve().anchor:
        return None
    return quote(os.fsencode(Path(os.path.relpath(report.resolve(), page.resolve().parent)).as_posix()))


def _differences(records: Sequence[RunRecord]) -> dict[str, list[object]]:
    names = dict.fromkeys(name for record in records for name in record.settings if name != "out")
    values = {name: [record.settings.get(name) for record in records] for name in names}
    return {name: row for name, row in values.items() if any(value != row[0] for value in row)}


def _replies_to_shared_prompts(
    entries: Sequence[ComparedRun],
) -> list[tuple[str, str, list[tuple[ComparedRun, str]]]]:
    """The first prompts that every finished run answered: each with a reply from before, and each run's."""
    finished = [entry for entry in entries if entry.run.before and entry.run.after]
    if not finished:
        return []
    answers = [{r.prompt: r.completion for r in reversed(entry.run.after)} for entry in finished]
    starts = {reply.prompt: reply.completion for reply in reversed(finished[0].run.before)}
    shared = [prompt for prompt in reversed(starts) if all(prompt in found for found in answers)]
    return [
        (
            prompt,
            starts[prompt],
            [(entry, found[prompt]) for entry, found in zip(finished, answers, strict=True)],
        )
        for prompt in shared[:_SHARED_PROMPTS]
    ]
