"""`kleash.dpo` and `kleash.reward`."""

from pathlib import Path
from typing import Any

from torch.optim.optimizer import register_optimizer_step_post_hook
from transformers import AutoTokenizer

import kleash
from benchmarks.job import BETA, Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic, Reading
from benchmarks.workers.kleash_common import logged, training_settings
from benchmarks.workers.meter import Meter
from benchmarks.workers.tokens import prompt_ids

_EVALUATION = [
    {
        "prompt": [{"role": "user", "content": "Ready?"}],
        "chosen": [{"role": "assistant", "content": "Yes."}],
        "rejected": [{"role": "assistant", "content": "No."}],
    }
]


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    memory: list[dict[str, int]] = []
    settings = {"eval_data": _EVALUATION, **training_settings(job, out)}
    with register_optimizer_step_post_hook(lambda *_: memory.append(meter.memory())):
        if job.task == "dpo":
            least_evaluation = {"eval_size": 1, "eval_every": job.steps, "max_new_tokens": 1}
            kleash.dpo(inputs.policy, inputs.rows, **{"beta": BETA, **least_evaluation, **settings})
        else:
            kleash.reward(inputs.policy, inputs.rows, **settings)

    arithmetic, tokenizer = Arithmetic(inputs.policy, job), AutoTokenizer.from_pretrained(inputs.policy)
    counts = [_count(job, batch, tokenizer, arithmetic) for batch in inputs.batches]
    for step, (counted, used) in enumerate(zip(counts, memory, strict=True)):
        phases = {"update": logged(out / "metrics.jsonl", step)["seconds"]}
        if job.task == "dpo":
            # The reference reads all the pairs before the first step. Each step bears its share, by length.
            share = counted["given"] / sum(one["given"] for one in counts)
            phases["reference"] = share * logged(out / "timings.jsonl", 0)["reference"]
        meter.add_step(seconds=sum(phases.values()), phases=phases, optimizer_steps=1, **counted, **used)


def _count(job: Job, batch: list[dict[str, Any]], tokenizer: Any, arithmetic: Arithmetic) -> dict[str, int]:
    sequences, predicted = [], 0
    for row in batch:
        for side in ("chosen", "rejected"):
            ids = tokenizer.apply_chat_template([*row["prompt"], *row[side]])["input_ids"]
            if job.task == "dpo":  # It reads up to the reply's end token, and a reward model reads it all.
                ids = ids[: len(ids) - ids[::-1].index(tokenizer.eos_token_id)]
                predicted += len(ids) - len(prompt_ids(tokenizer, row))
            sequences.append(ids)
    reading = Reading.of(sequences, predicted)
    flops = arithmetic.training(reading) + (arithmetic.forward(reading) if job.task == "dpo" else 0)
    return {"given": sum(map(len, sequences)), "flops": flops}
