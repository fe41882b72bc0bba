"""`kleash.dpo` and `kleash.reward`."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import kleash
from benchmarks.job import BETA, Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic, Reading
from benchmarks.workers.kleash_common import on_each_step, training_settings
from benchmarks.workers.meter import Meter, spy
from kleash.stages import dpo

_EVALUATION = [
    {
        "prompt": [{"role": "user", "content": "Ready?"}],
        "chosen": [{"role": "assistant", "content": "Yes."}],
        "rejected": [{"role": "assistant", "content": "No."}],
    }
]


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    arithmetic = Arithmetic(inputs.policy, job)
    reference_seconds = 0.0

    def add_to_reference(sign: int) -> None:
        nonlocal reference_seconds
        reference_seconds += sign * meter.now()

    def begin(objective: Any, pairs: Sequence[Any], *_: Any, **__: Any) -> None:
        meter.begin_step("update")
        sequences = [tokens for pair in pairs for tokens in objective.sequences(pair)]
        examples = [one for pair in pairs for one in (*pair.chosen, *pair.rejected) if job.task == "dpo"]
        reading = Reading.of(sequences, sum(len(example.trained) for example in examples))
        flops = arithmetic.training(reading) + (arithmetic.forward(reading) if examples else 0)
        meter.counts.update(given=sum(map(len, sequences)), flops=flops)

    def end(row: Mapping[str, Any]) -> None:
        phases = {"update": row["seconds"]}
        if job.task == "dpo":
            # The reference reads all the pairs before the first step. Each step bears its share, by length.
            phases["reference"] = reference_seconds * len(str(inputs.batches[row["step"] - 1])) / length
        meter.end_step(seconds=sum(phases.values()), phases=phases)

    length = sum(len(str(batch)) for batch in inputs.batches)
    spy(dpo, "with_reference_logprobs", lambda *_, **__: add_to_reference(-1), lambda _: add_to_reference(1))
    spy(supervised, "means", before=begin)
    on_each_step(end)

    settings = {"eval_data": _EVALUATION, **training_settings(job, out)}
    if job.task == "dpo":
        least_evaluation = {"eval_size": 1, "eval_every": job.steps, "max_new_tokens": 1}
        kleash.dpo(inputs.policy, inputs.rows, **{"beta": BETA, **least_evaluation, **settings})
    else:
        kleash.reward(inputs.policy, inputs.rows, **settings)
