"""TRL's RLOOTrainer."""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import RLOOConfig, RLOOTrainer

from benchmarks.job import BETA, RLOO_GROUP, Inputs, Job
from benchmarks.workers.meter import Meter, spy
from benchmarks.workers.tokens import checksum_reward
from benchmarks.workers.trl_common import adapters, callback, classifier, language_model, trainer_settings


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    updates = job.epochs * job.minibatches
    settings = {
        "max_steps": job.steps * updates,
        "generation_batch_size": job.batch_size,
        "num_generations": RLOO_GROUP,
        "num_iterations": job.epochs,
        "max_completion_length": job.max_new_tokens,
        "beta": BETA,
        "shuffle_dataset": False,
        "disable_dropout": True,
        "pad_to_multiple_of": None,
        **trainer_settings(job, out, job.batch_size // job.minibatches),
    }
    trainer = RLOOTrainer(
        model=language_model(inputs.policy, job.dtype),
        reward_funcs=classifier(inputs.reward_model) if inputs.reward_model else checksum_reward,
        args=RLOOConfig(**settings),
        train_dataset=Dataset.from_list([row for batch in inputs.batches for row in batch]),
        processing_class=AutoTokenizer.from_pretrained(inputs.policy, padding_side="left"),
        peft_config=adapters(job),
    )
    _measure(trainer, meter, updates)
    trainer.train()


def _measure(trainer: Any, meter: Meter, updates: int) -> None:
    def begin(*_: Any) -> None:
        meter.begin_step("sampling")

    def count(sampled: tuple[list[list[int]], ...]) -> None:
        meter.counts.update(given=sum(map(len, sampled[0])), generated=sum(map(len, sampled[1])))

    def reading(*_: Any, **__: Any) -> None:
        meter.enter("update" if torch.is_grad_enabled() else "reference")

    def end(**_: Any) -> None:
        if meter.counts["optimizer_steps"] == updates:
            meter.end_step()

    spy(trainer, "_generate", before=begin, after=count)
    spy(trainer, "_get_per_token_logps_and_entropies", before=reading)
    meter.mark(trainer, "_calculate_rewards", "reward")
    trainer.add_callback(callback("on_step_end", end))
