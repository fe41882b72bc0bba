"""TRL's PPOTrainer."""

from pathlib import Path
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import AutoTokenizer
from trl.experimental.ppo import PPOConfig, PPOTrainer, ppo_trainer

from benchmarks.job import BETA, Inputs, Job
from benchmarks.workers.meter import Meter, spy
from benchmarks.workers.sentiment import Sentiment
from benchmarks.workers.tokens import generated_tokens, prompt_ids
from benchmarks.workers.trl_common import adapters, callback, classifier, language_model, trainer_settings


def run(job: Job, inputs: Inputs, meter: Meter, out: Path) -> None:
    tokenizer = AutoTokenizer.from_pretrained(inputs.policy, padding_side="left")
    # TRL masks every pad id, so it must not be the token that ends a turn. It never reaches a model.
    tokenizer.add_special_tokens({"pad_token": "[PAD]"})
    batches = [[{"input_ids": prompt_ids(tokenizer, row)} for row in batch] for batch in inputs.batches]

    settings = trainer_settings(job, out, job.batch_size // job.minibatches)
    accumulated = settings["gradient_accumulation_steps"]
    settings = {
        "total_episodes": job.steps * job.batch_size,
        "num_ppo_epochs": job.epochs,
        "num_mini_batches": job.minibatches,
        "local_rollout_forward_batch_size": job.batch_size,
        "response_length": job.max_new_tokens,
        "stop_token": "eos",
        "temperature": 1.0,
        "kl_coef": BETA,
        "num_sample_generations": 0,
        **settings,
        "gradient_accumulation_steps": accumulated * job.minibatches,
    }
    critic = classifier(inputs.policy)
    torch.nn.init.zeros_(critic.score.weight)
    dataset = Dataset.from_list([row for batch in batches for row in batch])
    trainer = PPOTrainer(
        args=PPOConfig(**settings),
        processing_class=tokenizer,
        model=language_model(inputs.policy),
        ref_model=None,
        reward_model=classifier(inputs.reward_model) if inputs.reward_model else torch.nn.Identity(),
        value_model=critic,
        train_dataset=dataset,
        eval_dataset=dataset,
        peft_config=adapters(job),
    )
    # As shipped, TRL accumulates over the whole batch, so that its minibatches add no optimizer steps.
    trainer.accelerator.gradient_accumulation_steps = accumulated
    trainer.dataloader = [trainer.data_collator(batch) for batch in batches]
    if job.critic_lr is not None:
        _give_critic_its_own_rate(trainer, job, job.critic_lr)
    if inputs.sentiment is not None:
        _reward_text(trainer, Sentiment(**inputs.sentiment, device=job.device))
    _measure(trainer, meter)
    trainer.train()


def _give_critic_its_own_rate(trainer: Any, job: Job, rate: float) -> None:
    """A rate that suits adapters is far too high for a critic whose every weight trains."""
    groups: list[dict[str, Any]] = [
        {"params": [weight for weight in trainer.policy_model.parameters() if weight.requires_grad]},
        {"params": list(trainer.value_model.parameters()), "lr": rate},
    ]
    adam = torch.optim.Adam(groups, job.lr, (trainer.args.adam_beta1, trainer.args.adam_beta2), fused=True)
    trainer.lr_scheduler = torch.optim.lr_scheduler.LambdaLR(adam, lambda step: 1 - step / job.steps)
    trainer.optimizer = trainer.accelerator.prepare(adam)


def _reward_text(trainer: Any, sentiment: Sentiment) -> None:
    """TRL gives its reward model the policy's ids, and the demo's classifier has another vocabulary."""
    read_ids = ppo_trainer.get_reward

    def get_reward(model: Any, ids: Tensor, pad: int, prompt_length: int) -> Any:
        if model is not trainer.reward_model:
            return read_ids(model, ids, pad, prompt_length)
        prompts, completions = (
            trainer.processing_class.batch_decode(
                part, skip_special_tokens=True, clean_up_tokenization_spaces=False
            )
            for part in (ids[:, :prompt_length], ids[:, prompt_length:])
        )
        return None, torch.tensor(sentiment.score(prompts, completions), device=ids.device), None

    ppo_trainer.get_reward = get_reward


def _measure(trainer: Any, meter: Meter) -> None:
    tokenizer = trainer.processing_class
    prompt_length = 0

    def begin(model: Any, prompts: Tensor, *_: Any) -> None:
        nonlocal prompt_length
        meter.begin_step("sampling")
        meter.counts["given"] = int((prompts != tokenizer.pad_token_id).sum())
        prompt_length = prompts.shape[1]

    def count(sampled: tuple[Tensor, Tensor]) -> None:
        meter.counts["generated"] = generated_tokens(sampled[0][:, prompt_length:], tokenizer.eos_token_id)

    def reading(*_: Any) -> None:
        meter.enter("update" if torch.is_grad_enabled() else "reference")

    def scoring(model: Any, *_: Any) -> None:
        meter.enter("reward" if model is trainer.reward_model else "reference")

    def end(logs: dict[str, float], **_: Any) -> None:
        meter.end_step(kl=logs["objective/kl"], objective=logs["objective/rlhf_reward"])

    spy(ppo_trainer, "batch_generation", before=begin, after=count)
    spy(ppo_trainer, "forward", before=reading)
    spy(ppo_trainer, "get_reward", before=scoring, after=lambda _: meter.enter("advantages"))
    trainer.add_callback(callback("on_log", end))
