"""From a job to the models and rows that it runs on."""

import random
from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

from benchmarks import models
from benchmarks.data import Row, chat_prompts, pairs
from benchmarks.job import Inputs, Job
from kleash.randomness import cycle_shuffled
from kleash.workflows import demo

_FIXED_PROMPT_TOKENS = 16
_RANDOM_PROMPT_WORDS = 16


def inputs_for(job: Job, data: Path) -> Inputs:
    policy = job.policy
    reward: dict[str, Any] = {}
    match job.workload:
        case "none":
            return Inputs()
        case "chat":
            rows, reward = chat_prompts(data), {"reward_model": models.reward_model(policy)}
        case "fixed":
            rows, reward = _of_one_length(policy, data), {"reward_model": models.reward_model(policy)}
            policy = models.never_ending(policy)
        case "demo":
            rows = [{"prompt": prompt} for prompt in demo.PROMPTS]
            reward = {"sentiment": models.sentiment(policy, job.max_new_tokens)}
        case "pairs":
            rows = random.Random(job.seed).sample(pairs(data), job.steps * job.batch_size)
        case "random":
            policy, rows = models.random_model(job.vocabulary, job.width), _random_prompts(job)
    count = job.prompts_per_step
    batches = [cycle_shuffled(rows, job.seed, step * count, count) for step in range(job.steps)]
    return Inputs(policy, rows=rows, batches=batches, **reward)


def _of_one_length(policy: str, data: Path) -> list[Row]:
    """The openings of the chats' first answers, which share no prefix to speak of."""
    tokenizer = AutoTokenizer.from_pretrained(policy)
    answers = [row["prompt"][1]["content"] for row in chat_prompts(data) if len(row["prompt"]) > 1]
    cut = [tokenizer.decode(tokenizer(answer)["input_ids"][:_FIXED_PROMPT_TOKENS]) for answer in answers]
    return [{"prompt": text} for text in cut if len(tokenizer(text)["input_ids"]) == _FIXED_PROMPT_TOKENS]


def _random_prompts(job: Job) -> list[Row]:
    choices = random.Random(job.seed).choices
    numbers = (choices(range(1, job.vocabulary), k=_RANDOM_PROMPT_WORDS) for _ in range(job.prompts))
    return [{"prompt": " ".join(f"w{number}" for number in prompt)} for prompt in numbers]
