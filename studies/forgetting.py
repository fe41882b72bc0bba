"""Does --sft-data keep a skill that PPO otherwise forgets?

A tiny model learns two tasks on three digits: to copy them, and to answer them with any three digits. PPO
then rewards high digits in the second task alone, so its KL penalty never sees a prompt of the first.
"""

import itertools
import random
from pathlib import Path
from statistics import fmean
from typing import Any

import kleash
from studies import almanac
from studies.running import Row, begin, cached, rows
from studies.summary import mean, print_table

ARMS: dict[str, dict[str, Any]] = {
    "PPO": {},
    "PPO with `--beta 1`": {"beta": 1},
    "PPO with `--sft-data`": {"sft_data": True},
}
TUNING = {"steps": 30, "batch_size": 32, "max_new_tokens": 4, "guard": "watch", "eval_every": 1000}
NUMBERS = [" ".join(digits) for digits in itertools.product("0123456789", repeat=3)]


def copying(number: str) -> Row:
    return {"prompt": f"copy {number} :", "completion": f" {number}"}


def digit_sum(completions: list[str]) -> list[float]:
    return [sum(int(word) for word in text.split()[:3] if word.isdigit()) for text in completions]


def skill(model: Path, numbers: list[str], file: Path) -> float:
    """The share of sampled replies that copy their prompt exactly."""
    prompts = [copying(number)["prompt"] for number in numbers]
    replies = rows(kleash.generate(model, prompts, file, max_new_tokens=4).out)
    return fmean(one["completion"].strip() == number for one, number in zip(replies, numbers, strict=True))


def measure(place: Path, seed: int) -> dict[str, Row]:
    draw = random.Random(seed)
    numbers = draw.sample(NUMBERS, len(NUMBERS))
    tested, taught = numbers[:200], numbers[200:]
    free = [{"prompt": f"any {number} :", "completion": f" {draw.choice(NUMBERS)}"} for number in taught * 4]
    examples = [*map(copying, taught * 4), *free]
    start = kleash.sft(
        almanac.untrained(examples, seed), examples, place / "sft", lr=5e-3, batch_size=32, seed=seed
    ).out
    results = {"The reference": {"skill": skill(start, tested, place / "sft.jsonl"), "gain": 0, "kl": 0}}
    for index, (arm, settings) in enumerate(ARMS.items()):
        if "sft_data" in settings:
            settings = {**settings, "sft_data": list(map(copying, taught[:200]))}
        prompts = [f"any {number} :" for number in taught]
        run = kleash.ppo(start, prompts, digit_sum, place / f"ppo-{index}", seed=seed, **TUNING, **settings)
        results[arm] = {
            "skill": skill(run.model, tested, place / f"ppo-{index}.jsonl"),
            "gain": run.figures["reward"]["difference"]["mean"],
            "kl": run.figures["kl"]["mean"],
        }
    return results


def main() -> None:
    seeds, out = begin(__doc__, "forgetting", range(6))
    results = [cached(measure, out / f"seed-{seed}", seed) for seed in seeds]
    columns = {"Exact copies": ("skill", 2), "Gain in reward": ("gain", 1), "KL": ("kl", 1)}
    table = {
        arm: {
            title: mean((one[arm][name] for one in results), digits)
            for title, (name, digits) in columns.items()
        }
        for arm in results[0]
    }
    print_table("Model", table)


if __name__ == "__main__":
    main()
