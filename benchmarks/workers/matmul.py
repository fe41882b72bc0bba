"""This machine's rate for large matrix products, by the faster of torch's libraries."""

from pathlib import Path

import torch

from benchmarks.job import Inputs, Job
from benchmarks.workers.meter import Meter
from kleash.devices.matmul import product


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    size = 2048 if job.device == "cpu" else 8192
    left, right = torch.randn(2, size, size, device=job.device, dtype=getattr(torch, job.dtype))
    for _ in range(job.steps):
        meter.begin_step("product")
        product(left, right)
        meter.end_step(flops=2 * size**3)
