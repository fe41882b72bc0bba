"""What kleash's workers share."""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from kleash.data.layouts.sample import Sample

from benchmarks.job import Job
from benchmarks.workers.arithmetic import Reading
from benchmarks.workers.meter import Meter, spy
from kleash.runs.folder import METRICS, Run


def training_settings(job: Job, out: Path) -> dict[str, Any]:
    """Anything not named here or by the caller is left at its default."""
    return {
        "out": out,
        "batch_size": job.batch_size,
        "lora_rank": job.lora_rank,
        "lr": job.lr,
        "seed": job.seed,
        "device": job.device,
        "dtype": "float32",
        "checkpoint_every": job.steps,
        **job.options,
    }


def on_each_step(take: Callable[[Mapping[str, Any]], None]) -> None:
    """`take` gets each row of metrics.jsonl as it is written."""

    def logging(run: Run, name: str, rows: Sequence[Mapping[str, Any]]) -> None:
        for row in rows if name == METRICS else ():
            take(row)

    spy(Run, "log", before=logging)


def count_samples(samples: Sequence[Sample], meter: Meter) -> Reading:
    generated = sum(len(sample.tokens) for sample in samples)
    meter.counts.update(generated=generated, given=sum(len(sample.source.tokens) for sample in samples))
    return Reading.of([(*sample.source.tokens, *sample.tokens[:-1]) for sample in samples], generated)
