"""What kleash's workers share. They see what a user can: the run's files, reward calls and torch's hooks."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from benchmarks.workers.arithmetic import Reading

Ids = Sequence[int]


def training_settings(job: Job, out: Path) -> dict[str, Any]:
    """Anything not named here or by the caller is left at its default."""
    return {
        "out": out,
        "batch_size": job.batch_size,
        "lora_rank": job.lora_rank,
        "lr": job.lr,
        "seed": job.seed,
        "device": job.device,
        "dtype": job.dtype,
        "checkpoint_every": job.steps,
        **job.options,
    }


def logged(path: Path, index: int) -> dict[str, Any]:
    """One row of a run's log."""
    return json.loads(path.read_bytes().splitlines()[index])


def count_rollout(prompts: Sequence[Ids], replies: Sequence[Ids]) -> tuple[dict[str, int], Reading]:
    """Its tokens, and what one pass over it reads."""
    counts = {"given": sum(map(len, prompts)), "generated": sum(map(len, replies))}
    sequences = [(*prompt, *reply[:-1]) for prompt, reply in zip(prompts, replies, strict=True)]
    return counts, Reading.of(sequences, counts["generated"])
