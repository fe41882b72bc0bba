"""`kleash.ppo`, with a critic or with RLOO."""

from pathlib import Path
from typing import Any

from transformers import AutoTokenizer

import kleash
from benchmarks.job import BETA, RLOO_GROUP, Inputs, Job
from benchmarks.workers.arithmetic import Arithmetic
from benchmarks.workers.kleash_common import Ids, count_rollout, logged, training_settings
from benchmarks.workers.meter import Meter
from benchmarks.workers.sentiment import Sentiment
from benchmarks.workers.tokens import checksum_reward, prompt_ids


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    arithmetic, tokenizer = Arithmetic(inputs.policy, job), AutoTokenizer.from_pretrained(inputs.policy)
    last_scored: tuple[list[Any], list[Ids]] = [], []

    def add_step(prompts: list[Any], replies: list[Ids]) -> None:
        row, phases = logged(out / "metrics.jsonl", -1), logged(out / "timings.jsonl", -1)
        del phases["step"]
        counts, reading = count_rollout([prompt_ids(tokenizer, {"prompt": one}) for one in prompts], replies)
        meter.add_step(
            seconds=row["seconds"],
            phases=phases,
            flops=arithmetic.ppo(reading, inputs.reward_model is not None),
            update_flops=job.epochs * arithmetic.training(reading),
            kl=row["kl"],
            objective=row["reward"] - BETA * row["kl"],
            **counts,
        )

    def watch(prompts: list[Any], completion_ids: list[Ids]) -> list[float]:
        """A reward of 0. Evaluations call it too, but only a step's rollout is followed by an update."""
        nonlocal last_scored
        if meter.counts["optimizer_steps"]:
            add_step(*last_scored)
        last_scored = prompts, completion_ids
        return [0.0] * len(prompts)

    rloo = {"advantage": "rloo", "samples_per_prompt": RLOO_GROUP}
    settings = {
        "steps": job.steps,
        "epochs": job.epochs,
        "minibatches": job.minibatches,
        "max_new_tokens": job.max_new_tokens,
        "beta": BETA,
        "normalize_reward": False,
        "unfinished_penalty": 0,
        "guard": "watch",
        # Given, so that none is held out and the batches are those that the peer gets.
        "eval_prompts": inputs.rows[:2],
        "eval_size": 2,
        "eval_every": job.steps,
        **(rloo if job.task == "rloo" else {"critic": job.critic}),
        **training_settings(job, out),
    }
    kleash.ppo(inputs.policy, inputs.rows, [watch, _reward(job, inputs)], **settings)


def _reward(job: Job, inputs: Inputs) -> Any:
    if inputs.sentiment is not None:
        return Sentiment(**inputs.sentiment, device=job.device).score
    return inputs.reward_model or checksum_reward
