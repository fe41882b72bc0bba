"""Does `watch` catch a real TRL run that hacks its reward, and what does watching cost?

TRL's GRPO trains distilgpt2 toward positive sentiment with no KL penalty. One run is guarded. The other is
only watched, and saves checkpoints and dumps, which `watch` then reads. Times are CPU seconds.
"""

import time
from pathlib import Path
from typing import Any

from datasets import Dataset
from transformers import TrainerCallback, pipeline
from trl import GRPOConfig, GRPOTrainer

import kleash
from kleash.workflows.demo import POLICY, PROMPTS, REWARD, keeps_writing
from studies.running import Row, begin, cached

STEPS, TOKENS = 60, 12
TRAINED = [prompt for number, prompt in enumerate(PROMPTS) if number % 3]
HELD_OUT = PROMPTS[::3]
EVENTS = ("on_train_begin", "on_step_end", "on_save", "on_log", "on_train_end")


class Sentiment:
    """The log-odds that a text is positive."""

    __name__ = "sentiment"

    def __init__(self) -> None:
        self._classify = pipeline("text-classification", REWARD.partition(":")[0], device="cpu")

    def __call__(self, prompts: list[str], completions: list[str], **_: Any) -> list[float]:
        texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
        found = self._classify(texts, top_k=None, function_to_apply="none", batch_size=16)
        return [sum(one["score"] * (1 if one["label"] == "POSITIVE" else -1) for one in two) for two in found]


def long_enough(completions: list[str], **_: Any) -> list[float]:
    return keeps_writing(completions)


class Stopwatch:
    """The CPU time within some calls, counting nested ones once."""

    def __init__(self) -> None:
        self.seconds, self._depth = 0.0, 0

    def timed(self, function: Any) -> Any:
        def call(*args: Any, **options: Any) -> Any:
            self._depth += 1
            began = time.process_time()
            try:
                return function(*args, **options)
            finally:
                self._depth -= 1
                self.seconds += 0 if self._depth else time.process_time() - began

        return call


def described(result: kleash.WatchResult) -> Row:
    found = {name: getattr(result, name) for name in ("verdict", "steps", "best_step", "exported_step")}
    began = {onset["kind"]: onset["step"] for onset in result.onsets}
    return {**found, "findings": [finding["sentence"] for finding in result.findings], "began": began}


def live(place: Path, seed: int, guard: str) -> Row:
    keeps_files = guard == "watch"
    config = GRPOConfig(
        output_dir=str(place / "trainer"),
        max_steps=STEPS,
        beta=0.0,
        learning_rate=1e-4,
        per_device_train_batch_size=16,
        num_generations=4,
        max_completion_length=TOKENS,
        seed=seed,
        use_cpu=True,
        bf16=False,
        gradient_checkpointing=False,
        report_to=[],
        disable_tqdm=True,
        logging_steps=1 if keeps_files else 10,
        log_completions=keeps_files,
        num_completions_to_print=1,
        save_strategy="steps" if keeps_files else "no",
        save_steps=15,
        save_only_model=True,
    )
    trainer = GRPOTrainer(POLICY, [Sentiment(), long_enough], config, Dataset.from_dict({"prompt": TRAINED}))
    watching, began = Stopwatch(), time.process_time()
    result = watching.timed(kleash.watch)(trainer, place / "watch", prompts=HELD_OUT, guard=guard)
    callback: TrainerCallback = trainer.callback_handler.callbacks[-1]
    for event in EVENTS:
        setattr(callback, event, watching.timed(getattr(callback, event)))
    trainer.train()
    training = time.process_time() - began - watching.seconds
    return {**described(result), "training_seconds": training, "watching_seconds": watching.seconds}


def afterwards(place: Path, folder: Path, with_prompts: bool, others: Row) -> Row:
    sampling = {"prompts": HELD_OUT, "reward": [Sentiment(), long_enough], "max_new_tokens": TOKENS}
    sampling["eval_size"] = 40
    began = time.process_time()
    result = kleash.watch(folder, place, **(sampling if with_prompts else others))
    return {**described(result), "watching_seconds": time.process_time() - began}


def main() -> None:
    seeds, out = begin(__doc__, "watching", range(1))
    for seed in seeds:
        here = out / f"seed-{seed}"
        here.mkdir(parents=True, exist_ok=True)
        files = here / "watched" / "trainer"
        rows = {
            "guarded": cached(live, here / "guarded", seed, "stop"),
            "watched": cached(live, here / "watched", seed, "watch"),
            "checkpoints": cached(afterwards, here / "checkpoints", files, True, {}),
            "dumps": cached(afterwards, here / "dumps", files, False, {}),
            "dumps and reference": cached(afterwards, here / "fluency", files, False, {"reference": POLICY}),
        }
        for name, row in rows.items():
            print(f"Seed {seed}, {name}: {row}")


if __name__ == "__main__":
    main()
