"""This machine's rate for large matrix products."""

from pathlib import Path

import torch

from benchmarks.job import Inputs, Job
from benchmarks.workers.meter import Meter


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    size = 2048 if job.device == "cpu" else 8192
    left, right, product = torch.randn(3, size, size, device=job.device, dtype=getattr(torch, job.dtype))
    for _ in range(job.steps):
        meter.begin_step("product")
        torch.mm(left, right, out=product)
        meter.end_step(flops=2 * size**3)
