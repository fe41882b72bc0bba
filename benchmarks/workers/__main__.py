"""`python -m benchmarks.workers FOLDER`: do the job in FOLDER/job.json, and write FOLDER/result.json."""

import importlib
import json
import sys
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from benchmarks.job import Inputs, Job
from benchmarks.workers.meter import Done, Meter

_MODULES = {
    ("kleash", "ppo"): "kleash_ppo",
    ("kleash", "rloo"): "kleash_ppo",
    ("kleash", "dpo"): "kleash_pairs",
    ("kleash", "reward"): "kleash_pairs",
    ("kleash", "sampler"): "kleash_sampler",
    ("kleash", "help"): "kleash_help",
    ("kleash", "matmul"): "matmul",
    ("peer", "ppo"): "trl_ppo",
    ("peer", "rloo"): "trl_rloo",
    ("peer", "dpo"): "trl_pairs",
    ("peer", "reward"): "trl_pairs",
    ("peer", "sampler"): "transformers_sampler",
}


def _versions() -> dict[str, str]:
    found = {}
    for package in ("torch", "transformers", "peft", "trl", "vllm", "bitsandbytes"):
        with suppress(PackageNotFoundError):
            found[package] = version(package)
    return found


def measure(job: Job, inputs: Inputs, out: Path) -> dict[str, Any]:
    worker = importlib.import_module(f"benchmarks.workers.{_MODULES[job.side, job.task]}")
    meter = Meter(job)
    started = meter.now()
    with suppress(Done), register_optimizer_step_post_hook(lambda *_: meter.counts.update(optimizer_steps=1)):
        worker.run(job, inputs, meter, out)
    if not meter.reached and len(meter.steps) != job.steps:
        raise SystemExit(f"{len(meter.steps)} steps were measured, of {job.steps}.")
    return {
        "seconds": meter.now() - started,
        "peak": meter.peak(),
        "reached": meter.reached,
        "versions": _versions(),
        "steps": meter.steps,
    }


def main(folder: Path) -> None:
    order = json.loads((folder / "job.json").read_text(encoding="utf-8"))
    job, inputs = Job(**order["job"]), Inputs(**order["inputs"])
    torch.set_num_threads(job.threads)
    (folder / "result.json").write_text(json.dumps(measure(job, inputs, folder / "out")), encoding="utf-8")


if __name__ == "__main__":
    main(Path(sys.argv[1]))
