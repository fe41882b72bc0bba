"""What the peers' workers share. docs/performance.md gives the reason for each setting."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from peft import LoraConfig
from transformers import AutoModelForCausalLM, AutoModelForSequenceClassification, TrainerCallback

from benchmarks.job import Job


def language_model(source: str, dtype: str = "float32") -> Any:
    return AutoModelForCausalLM.from_pretrained(source, dtype=dtype)


def classifier(source: str) -> Any:
    return AutoModelForSequenceClassification.from_pretrained(source, dtype=torch.float32, num_labels=1)


def adapters(job: Job, task_type: str = "CAUSAL_LM") -> Any:
    """As kleash makes them."""
    if not job.lora_rank:
        return None
    return LoraConfig(
        r=job.lora_rank, lora_alpha=2 * job.lora_rank, target_modules="all-linear", task_type=task_type
    )


def trainer_settings(job: Job, out: Path, minibatch: int) -> dict[str, Any]:
    micro_batch = min(job.micro_batch, minibatch)
    if minibatch % micro_batch:
        raise SystemExit(f"micro_batch={micro_batch} does not divide an optimizer step's {minibatch} rows.")
    return {
        "output_dir": str(out),
        "per_device_train_batch_size": micro_batch,
        "gradient_accumulation_steps": minibatch // micro_batch,
        "learning_rate": job.lr,
        "optim": "adamw_torch_fused",
        "seed": job.seed,
        "use_cpu": job.device == "cpu",
        "bf16": job.dtype == "bfloat16",
        "gradient_checkpointing": False,
        "save_strategy": "no",
        "logging_strategy": "no",
        "report_to": "none",
        "disable_tqdm": True,
        **job.options,
    }


def callback(event: str, call: Callable[..., None]) -> Any:
    """A trainer's callback that passes the event's named arguments on."""
    listener = TrainerCallback()
    setattr(listener, event, lambda args, state, control, **named: call(**named))
    return listener
