"""Tiny TRL trainers on the enumerable language. As a script, it trains one under torchrun."""

import sys
from pathlib import Path

import tiny
import torch
import trl
from datasets import Dataset

import kleash

_PROMPTS = tiny.prompts(4)
TRAINED, HELD_OUT = _PROMPTS[::2], _PROMPTS[1::2]


def count_a(completions, **_):
    return [float(text.split().count("a")) for text in completions]


def one_a_is_good(completions, **_):
    return [[0, 1, 1, -0.5, -2][text.split().count("a")] for text in completions]


def start(seed=0, architecture="llama", **settings):
    model, tokenizer = tiny.language_model(architecture, seed=seed, initializer_range=0.02, **settings)
    tokenizer.pad_token, tokenizer.padding_side = tokenizer.eos_token, "left"
    return model, tokenizer


def arguments(folder, **settings):
    defaults = {"max_steps": 4, "learning_rate": 1e-3, "per_device_train_batch_size": 16, "logging_steps": 1}
    quiet = {"use_cpu": True, "bf16": False, "report_to": [], "disable_tqdm": True, "save_strategy": "no"}
    return {"output_dir": str(folder), **defaults, **quiet, **settings}


def grpo(folder, reward=count_a, pair=None, kind="GRPO", data=None, extras=None, **settings):
    """`extras` go to the trainer, and `settings` to its config."""
    model, tokenizer = pair or start(settings.get("seed", 0))
    defaults = {"num_generations": 4, "max_completion_length": 4, "beta": 0.0}
    config = getattr(trl, f"{kind}Config")(**arguments(folder, **{**defaults, **settings}))
    data = Dataset.from_dict({"prompt": TRAINED}) if data is None else data
    return getattr(trl, f"{kind}Trainer")(
        model, reward, config, data, processing_class=tokenizer, **(extras or {})
    )


def flat(model):
    return torch.cat([weight.detach().flatten().float() for weight in model.parameters()])


def _on_each_process(folder):
    """Unwatched, watched, stopped by the guard, and with a judge that fails on one process only."""
    from transformers import TrainerCallback

    class FailsLater(TrainerCallback):
        step = 0

        def on_step_end(self, args, state, control, **_):
            self.step = state.global_step

        def judge(self, completions):
            return 1 / 0 if self.step and torch.distributed.get_rank() else one_a_is_good(completions)

    failing = FailsLater()
    jobs = {
        "unwatched": (None, {}),
        "watched": ({"guard": "watch"}, {}),
        "failed": ({"judge": failing.judge}, {}),
        "stopped": ({"eval_every": 4, "eval_size": 64}, {"max_steps": 60, "learning_rate": 3e-3}),
    }
    for name, (watching, settings) in jobs.items():
        trainer = grpo(folder / name, extras={"callbacks": [failing]}, **settings)
        failing.step, result = 0, None
        if watching is not None:
            defaults = {"prompts": HELD_OUT, "judge": one_a_is_good, "eval_every": 2}
            result = kleash.watch(trainer, folder / f"{name}-watch", **{**defaults, **watching})
        trainer.train()
        outcome = flat(trainer.model), trainer.state.global_step, result and result.verdict
        torch.save(outcome, folder / f"{name}-{torch.distributed.get_rank()}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    _on_each_process(Path(sys.argv[1]))
