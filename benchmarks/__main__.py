"""Measure kleash beside its peers, and print the results as Markdown. See docs/performance.md."""

import argparse
import json
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks import results
from benchmarks.data import require_data
from benchmarks.environments import python_for
from benchmarks.job import Job
from benchmarks.launch import cores, launch
from benchmarks.parts import MACHINE, PARTS
from benchmarks.places import DATA, RESULTS
from benchmarks.summary import summary


def _change(text: str) -> tuple[str, Any]:
    name, equals, value = text.partition("=")
    if not equals:
        raise argparse.ArgumentTypeError(f"give {text} as NAME=VALUE")
    try:
        return name, json.loads(value)
    except ValueError:
        return name, value


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="make bench ARGS=",
        description=__doc__,
        epilog="NAME is a field of benchmarks/job.py, or else a setting of kleash's or of the peer's.",
    )
    add = parser.add_argument
    add("--parts", nargs="+", choices=PARTS, default=list(PARTS), help="by default, all")
    add("--sides", nargs="+", choices=("kleash", "peer"), default=("kleash", "peer"), help="by default, both")
    add(
        "--only",
        default="",
        metavar="TEXT",
        help="only the jobs whose title holds this, such as 'value head'",
    )
    for side, whose in (("both", "both sides"), ("kleash", "kleash"), ("peer", "the peer")):
        add(
            f"--{side}",
            nargs="+",
            type=_change,
            default=[],
            metavar="NAME=VALUE",
            help=f"settings for {whose}",
        )
    add("--device", choices=("cpu", "cuda"), default="cpu")
    add("--threads", type=int, default=cores(), help="by default, one for each core")
    add("--data", type=Path, default=DATA, help="the folder of public data; by default ../shared/data")
    add("--results", type=Path, default=RESULTS, help="the file that results are appended to")
    add("--resume", action="store_true", help="skip jobs that have a result, from whichever commit")
    add("--summary", action="store_true", help="measure nothing: print the stored results")
    return parser.parse_args()


def _labelled(label: str, changes: list[tuple[str, Any]]) -> str:
    return " ".join(filter(None, [label, *(f"{name}={value}" for name, value in changes)]))


def _jobs(flags: argparse.Namespace) -> list[Job]:
    """Changed settings show in a job's title, so that its result stands beside the others."""
    placed = {"device": flags.device, "threads": flags.threads}
    jobs = []
    for job in (job for part in flags.parts for job in PARTS[part]()):
        if job.side in flags.sides and flags.only in job.title:
            own = flags.kleash if job.side == "kleash" else flags.peer
            job = replace(job, case=_labelled(job.case, flags.both), name=_labelled(job.name, own))
            jobs.append(job.changed({**placed, **dict(flags.both), **dict(own)}))
    if not jobs:
        raise SystemExit("No job fits --parts, --sides and --only.")
    return [MACHINE.changed(placed), *jobs]


def _measure(flags: argparse.Namespace) -> list[Job]:
    """Returns the jobs that failed."""
    done = [result.job for result in results.read(flags.results) if flags.resume]
    jobs = [job for job in _jobs(flags) if job not in done]
    require_data(jobs, flags.data)
    # Only here, so that a summary needs no torch.
    from benchmarks.workloads import inputs_for

    failed = []
    for number, job in enumerate(jobs, 1):
        print(f"{time.strftime('%H:%M:%S')} [{number}/{len(jobs)}] {job.title}", file=sys.stderr)
        if result := launch(job, inputs_for(job, flags.data), python_for(job)):
            results.append(flags.results, result)
            seconds = sum(result.column("seconds"))
            print(
                f"  {len(result.steps)} steps in {seconds:.1f} s, {result.peak / 1e9:.2f} GB", file=sys.stderr
            )
        else:
            failed.append(job)
    return failed


def main() -> None:
    flags = _flags()
    failed = [] if flags.summary else _measure(flags)
    print(summary(results.read(flags.results), flags.parts) or f"{flags.results} holds no results.")
    if failed:
        raise SystemExit("Failed: " + "; ".join(job.title for job in failed))


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Stopped. --resume goes on from here.") from None
