"""Run one job in a fresh process."""

import json
import os
import re
import subprocess
import sys
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory

from benchmarks.environments import python_for
from benchmarks.job import Inputs, Job
from benchmarks.places import LOGS, ROOT
from benchmarks.results import Result

_LINES_OF_FAILURE = 12


def launch(job: Job, inputs: Inputs) -> Result | None:
    """None if it failed, which need not cost the other jobs their turn."""
    python, commit = python_for(job), _commit()
    LOGS.mkdir(parents=True, exist_ok=True)
    log = LOGS / (re.sub(r"[^\w.=]+", "-", job.title)[:200] + ".log")
    threads = dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(job.threads))
    with TemporaryDirectory(dir=LOGS.parent) as folder, log.open("wb") as output:
        order = {"job": asdict(job), "inputs": asdict(inputs)}
        Path(folder, "job.json").write_text(json.dumps(order), encoding="utf-8")
        status = subprocess.run(
            [python, "-m", "benchmarks.workers", folder],
            cwd=ROOT,
            env={**os.environ, **threads, "HF_HUB_DISABLE_TELEMETRY": "1"},
            stdout=output,
            stderr=subprocess.STDOUT,
        ).returncode
        if status == 0:
            return Result(job, commit, **json.loads(Path(folder, "result.json").read_text(encoding="utf-8")))
    last = log.read_text(encoding="utf-8", errors="replace").splitlines()[-_LINES_OF_FAILURE:]
    print(*last, f"It failed with status {status}. All of its output is in {log}", sep="\n", file=sys.stderr)
    return None


def _commit() -> str:
    found = subprocess.run(
        ["git", "describe", "--always", "--dirty"], cwd=ROOT, capture_output=True, text=True
    )
    return found.stdout.strip() or "unknown"
