"""transformers' `generate`, on the whole softmax."""

from pathlib import Path

import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.job import Inputs, Job
from benchmarks.workers.meter import Meter
from benchmarks.workers.tokens import generated_tokens, prompt_ids


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(inputs.policy, padding_side="left")
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    model = AutoModelForCausalLM.from_pretrained(inputs.policy, dtype=job.dtype).to(job.device)
    settings = {"do_sample": True, "top_k": 0, "max_new_tokens": job.max_new_tokens, **job.options}
    torch.manual_seed(job.seed)
    for batch in inputs.batches:
        ids = {"input_ids": [prompt_ids(tokenizer, row) for row in batch]}
        prompts = tokenizer.pad(ids, return_tensors="pt").to(job.device)
        meter.begin_step("sampling")
        with torch.inference_mode():
            replies = model.generate(**prompts, **settings)[:, prompts["input_ids"].shape[1] :]
        meter.end_step(
            given=int(prompts["attention_mask"].sum()),
            generated=generated_tokens(replies, tokenizer.eos_token_id),
        )
