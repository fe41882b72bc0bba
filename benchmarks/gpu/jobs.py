"""What is measured, most valuable first, since the deadline may cut off the last jobs."""

import random
import shutil
from dataclasses import replace
from importlib.util import find_spec
from itertools import islice, product
from pathlib import Path
from string import ascii_lowercase

from benchmarks.job import Inputs, Job

PROMPT_TOKENS = 128
SMALL_CARD_BYTES = 24 * 10**9

_WORDS_IN_PROMPTS = 700

# The first step pays for capturing graphs and for the allocator's growth, so a later one is reported.
_JOB = Job(part="", dtype="bfloat16", steps=2, max_new_tokens=256)

RATE = replace(_JOB, case="matrix products", task="matmul", steps=20)
SAMPLER = replace(_JOB, case="1.5B sampling", task="sampler", policy="1.5B", batch_size=256)
GENERATE = replace(SAMPLER, side="peer", name="transformers")
UPDATE = replace(_JOB, case="8B PPO", policy="8B", batch_size=64, max_new_tokens=192)
QUANTIZED = replace(
    UPDATE,
    case="8B PPO in 24 GB",
    name="kleash, 4-bit",
    batch_size=16,
    max_new_tokens=128,
    card_bytes=SMALL_CARD_BYTES,
    options={"quantize": "4bit", "gradient_checkpointing": True},
)
_RLOO = replace(_JOB, case="1.5B RLOO", task="rloo", policy="1.5B", batch_size=256, micro_batch=16)
_TRL = replace(_RLOO, side="peer", name="TRL")

JOBS = [
    RATE,
    SAMPLER,
    GENERATE,
    UPDATE,
    QUANTIZED,
    _RLOO,
    _TRL,
    replace(_JOB, case="0.5B PPO, every weight", policy="0.5B", batch_size=256, lora_rank=0),
    replace(_RLOO, name="kleash with vLLM", options={"sampler": "vllm"}),
    replace(_TRL, name="TRL with vLLM", options={"use_vllm": True, "vllm_mode": "colocate"}),
]


def missing_for(job: Job) -> list[str]:
    """What the job needs that is not installed."""
    uses_trl = job.side == "peer" and job.task == "rloo"
    needs = {
        "trl": uses_trl,
        "datasets": uses_trl,
        "vllm": "use_vllm" in job.options,
        "bitsandbytes": "quantize" in job.options,
    }
    missing = [package for package, is_needed in needs.items() if is_needed and not find_spec(package)]
    return missing + ["the vllm command"] * ("sampler" in job.options and not shutil.which("vllm"))


def rehearsed(job: Job) -> Job:
    """The same job at a size for a CPU. Its figures say nothing about a GPU."""
    return replace(job, policy=job.policy and "tiny", steps=2, batch_size=8, max_new_tokens=4)


def words(count: int) -> list[str]:
    """The random models' vocabulary: " a" to " z", then " aa", and so on."""
    spellings = (letters for length in range(1, 5) for letters in product(ascii_lowercase, repeat=length))
    return [" " + "".join(letters) for letters in islice(spellings, count)]


def prompts(count: int, seed: int) -> list[dict[str, str]]:
    """They have one length and little in common, so that any of them make an equal batch."""
    choices, known = random.Random(seed).choices, words(_WORDS_IN_PROMPTS)
    return [{"prompt": "".join(choices(known, k=PROMPT_TOKENS))} for _ in range(count)]


def inputs_for(job: Job, models: Path) -> Inputs:
    if not job.policy:
        return Inputs()
    rows, count = prompts(job.steps * job.prompts_per_step, job.seed), job.prompts_per_step
    batches = [rows[start : start + count] for start in range(0, len(rows), count)]
    return Inputs(str(models / job.policy), rows=rows, batches=batches)
