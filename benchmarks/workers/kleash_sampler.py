"""`kleash.generate`, timed from its first pass over a prompt until its replies reach a reward function."""

from pathlib import Path
from typing import Any

import torch
from torch.nn.modules.module import register_module_forward_pre_hook
from transformers import AutoTokenizer

import kleash
from benchmarks.job import Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic
from benchmarks.workers.kleash_common import Ids, count_rollout
from benchmarks.workers.meter import Meter
from benchmarks.workers.tokens import prompt_ids


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    arithmetic, tokenizer = Arithmetic(inputs.policy, job), AutoTokenizer.from_pretrained(inputs.policy)
    settings = {"max_new_tokens": job.max_new_tokens, "device": job.device, "dtype": job.dtype, **job.options}

    def sample(step: int, batch: list[dict[str, Any]]) -> None:
        prompts, replies = [prompt_ids(tokenizer, row) for row in batch], []

        def begin(module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
            # Loading makes passes too, on random tokens.
            if isinstance(module, torch.nn.Embedding) and _holds_any(arguments[0], prompts):
                hook.remove()
                meter.begin_step("sampling")

        def watch(completion_ids: list[Ids]) -> list[float]:
            replies.extend(completion_ids)
            if len(replies) == len(prompts):
                counts, reading = count_rollout(prompts, replies)
                meter.end_step(flops=arithmetic.forward(reading), **counts)
            return [0.0] * len(completion_ids)

        with register_module_forward_pre_hook(begin) as hook:
            path = f"{out}-{step}.jsonl"
            kleash.generate(inputs.policy, batch, path, reward=watch, seed=job.seed + step, **settings)

    # One call for each batch, since a single call would decode more rows at once than the peer does.
    for step, batch in enumerate(inputs.batches):
        sample(step, batch)


def _holds_any(ids: torch.Tensor, prompts: list[list[int]]) -> bool:
    if ids.shape[-1] < min(map(len, prompts)):
        return False  # A decoding step, which may be inside a CUDA graph, where nothing can be read.
    row = ids.flatten().tolist()
    return any(row[start : start + len(prompt)] == prompt for prompt in prompts for start in range(len(row)))
