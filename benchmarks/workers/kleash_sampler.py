"""`kleash.generate`, timed from prompt ids to replies."""

from collections.abc import Sequence
from pathlib import Path

from kleash.data.layouts.sample import Sample

import kleash
from benchmarks.job import Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic
from benchmarks.workers.kleash_common import count_samples
from benchmarks.workers.meter import Meter, spy
from kleash.rollouts.trajectory import Sampler


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    arithmetic = Arithmetic(inputs.policy, job)

    def end(samples: Sequence[Sample]) -> None:
        meter.end_step(flops=arithmetic.forward(count_samples(samples, meter)))

    spy(Sampler, "sample", before=lambda *_, **__: meter.begin_step("sampling"), after=end)
    settings = {"max_new_tokens": job.max_new_tokens, "device": job.device, "dtype": "float32", **job.options}
    # One call for each batch, since a single call would decode more rows at once than the peer does.
    for step, batch in enumerate(inputs.batches):
        kleash.generate(inputs.policy, batch, f"{out}-{step}.jsonl", seed=job.seed + step, **settings)
