"""`kleash --help`, from the start of its process to the end."""

import subprocess
import sys
from pathlib import Path

from benchmarks.job import Inputs, Job
from benchmarks.workers.meter import Meter


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    for _ in range(job.steps):
        meter.begin_step("help")
        subprocess.run([Path(sys.executable).with_name("kleash"), "--help"], check=True, capture_output=True)
        meter.end_step()
