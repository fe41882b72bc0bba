"""How kleash's time and memory grow with the work."""

from collections.abc import Sequence
from statistics import fmean, median

from benchmarks.results import Result
from benchmarks.summary.tables import Row, figure, gigabytes, spread, table

_STEPS_FOR_A_TREND = 50


def scaling_tables(results: Sequence[Result]) -> list[str]:
    runs = [one for one in results if one.job.task != "help"]
    blocks = [table([_row(run) for run in runs])] if runs else []
    for one in results:
        if one.job.task == "help":
            seconds = one.column("seconds")
            blocks.append(f"`kleash --help` takes {spread(median(seconds), seconds)} seconds.")
        elif len(one.steps) >= _STEPS_FOR_A_TREND:
            blocks.append(_trend(one))
    return blocks


def _row(run: Result) -> Row:
    seconds = run.column("seconds")
    return {
        "Run": ", ".join(filter(None, (run.job.name, run.job.case))),
        "Tokens generated a step": figure(fmean(run.column("generated"))),
        "Seconds a step": spread(median(seconds), seconds),
        "Seconds in all": figure(run.seconds),
        "Peak GB": gigabytes(run.peak),
    }


def _trend(run: Result) -> str:
    memory = run.column("memory")
    fifth = len(memory) // 5
    means = (f"{fmean(memory[part * fifth : (part + 1) * fifth]) / 1e6:,.0f}" for part in range(5))
    return f"Memory in each fifth of {len(memory)} steps: {', '.join(means)} MB."
