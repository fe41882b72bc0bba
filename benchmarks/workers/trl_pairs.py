"""TRL's DPOTrainer and RewardTrainer."""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from transformers import AutoTokenizer
from trl import DPOConfig, DPOTrainer, RewardConfig, RewardTrainer

from benchmarks.job import BETA, Inputs, Job
from benchmarks.workers.meter import Meter, spy
from benchmarks.workers.trl_common import adapters, callback, classifier, language_model, trainer_settings


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    settings = {
        "max_steps": job.steps,
        "max_length": None,
        "pad_to_multiple_of": None,
        "train_sampling_strategy": "sequential",
        **trainer_settings(job, out, job.batch_size),
    }
    # Within a step, pairs of like length share a micro-batch, which keeps padding low.
    rows = [row for batch in inputs.batches for row in sorted(batch, key=lambda row: len(str(row)))]
    shared = {
        "train_dataset": Dataset.from_list(rows),
        "processing_class": AutoTokenizer.from_pretrained(inputs.policy),
    }
    if job.task == "dpo":
        config = DPOConfig(**{"beta": BETA, **settings})
        if config.precompute_ref_log_probs:
            raise SystemExit(
                "precompute_ref_log_probs would move the reference's pass out of the timed steps."
            )
        trainer = DPOTrainer(language_model(inputs.policy), args=config, peft_config=adapters(job), **shared)
    else:
        config = RewardConfig(**{"center_rewards_coefficient": 0.01, **settings})
        trainer = RewardTrainer(
            classifier(inputs.policy), args=config, peft_config=adapters(job, "SEQ_CLS"), **shared
        )
    _measure(trainer, meter)
    trainer.train()


def _measure(trainer: Any, meter: Meter) -> None:
    def count(model: Any, batch: Any, **_: Any) -> None:
        meter.counts["given"] += int(batch["attention_mask"].sum())

    def reading(*_: Any) -> None:
        meter.enter("update" if torch.is_grad_enabled() else "reference")

    spy(trainer, "compute_loss", before=count, after=lambda _: meter.enter("update"))
    trainer.model.get_input_embeddings().register_forward_pre_hook(reading)
    trainer.add_callback(callback("on_step_begin", lambda **_: meter.begin_step("update")))
    trainer.add_callback(callback("on_step_end", lambda **_: meter.end_step()))
