"""Run one job in a fresh process."""

import json
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

import psutil

from benchmarks.job import Inputs, Job
from benchmarks.places import LOGS, ROOT
from benchmarks.results import Result

_LINES_OF_FAILURE = 12
_SECONDS_TO_DIE = 3


def launch(
    job: Job, inputs: Inputs, python: Path, logs: Path = LOGS, timeout: float | None = None
) -> Result | None:
    """None if it failed, which need not cost the other jobs their turn."""
    log, commit = log_of(job, logs), _commit()
    logs.mkdir(parents=True, exist_ok=True)
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(job.threads))
    with TemporaryDirectory(dir=logs.parent) as folder:
        order = {"job": asdict(job), "inputs": asdict(inputs)}
        Path(folder, "job.json").write_text(json.dumps(order), encoding="utf-8")
        with started([python, "-m", "benchmarks.workers", folder], log, **threads) as worker:
            if succeeds(worker, log, timeout):
                measured = json.loads(Path(folder, "result.json").read_text(encoding="utf-8"))
                return Result(job, commit, **measured)
    return None


def log_of(job: Job, logs: Path) -> Path:
    return logs / (re.sub(r"[^\w.=]+", "-", job.title)[:200] + ".log")


@contextmanager
def started(command: Sequence[str | Path], log: Path, **environment: str) -> Iterator[psutil.Popen]:
    """If it is still running when the block ends, it is killed, with any server that it started."""
    with log.open("wb") as output:
        process = psutil.Popen(
            command,
            cwd=ROOT,
            env={**os.environ, "HF_HUB_DISABLE_TELEMETRY": "1", **environment},
            stdout=output,
            stderr=subprocess.STDOUT,
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            family = [process, *process.children(recursive=True)]
            for member in family:
                with suppress(psutil.NoSuchProcess):
                    member.kill()
            psutil.wait_procs(family, _SECONDS_TO_DIE)


def succeeds(process: psutil.Popen, log: Path, timeout: float | None) -> bool:
    """Wait for it. If it fails or runs out of time, show the end of its output."""
    try:
        if (status := process.wait(timeout)) == 0:
            return True
        problem = f"It failed with status {status}"
    except psutil.TimeoutExpired:
        problem = f"It was stopped after {timeout:.0f} seconds"
    last = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LINES_OF_FAILURE:]
    print(*last, f"{problem}. All of its output is in {log}", sep="\n", file=sys.stderr)
    return False


def _commit() -> str:
    if shutil.which("git") is None:
        return "unknown"
    found = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return found.stdout.strip() or "unknown"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
