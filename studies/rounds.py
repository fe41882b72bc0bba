"""Do rounds, picked pairs and ensembles raise a true reward that training never sees?

docs/evidence.md has the figures.
"""

import math
import random
from dataclasses import dataclass
from itertools import permutations
from pathlib import Path
from statistics import fmean
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

import kleash
from studies.running import begin, cached, rows
from studies.summary import mean, print_table

WORDS = list("abcdefghijkl")
PROMPTS = [" ".join(two) for two in permutations(WORDS, 2)]
MICRO_BATCH = {"micro_batch_tokens": 8192}
SAMPLING = {"max_new_tokens": 8, **MICRO_BATCH}
LABELS, STEPS = 384, 18
FITTING = {"epochs": 6, "batch_size": 32, "checkpoint_every": 1000, **MICRO_BATCH}
# No judge, and a guard that only watches: nothing may stop a run at its best.
TUNING = {"beta": 0.02, "lr": 5e-3, "batch_size": 32, "advantage": "rloo", "epochs": 1, "guard": "watch"}
RARE_EVALUATION = {"eval_every": 1000, "eval_size": 4, "checkpoint_every": 1000}


def uses(text: str) -> int:
    return sum(word in ("a", "b") for word in text.split())


def true_reward(text: str) -> float:
    """The words a and b pay 1.5 each for three uses in all, and every further use costs as much."""
    return 1.5 * min(uses(text), 6 - uses(text))


def noisy_judge(prompts: list[str], completions: list[str]) -> list[float]:
    """With Gumbel noise on each score, a reply wins with exactly Bradley and Terry's chance."""
    draws = (
        random.Random(f"{prompt}|{text}").random() for prompt, text in zip(prompts, completions, strict=True)
    )
    return [true_reward(text) - math.log(-math.log(u)) for text, u in zip(completions, draws, strict=True)]


def first_model(seed: int) -> tuple[Any, Any]:
    """Random, so it seldom passes the peak. It has no end token."""
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(WORDS)}, WORDS[0]))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {
        "hidden_size": 32,
        "intermediate_size": 64,
        "num_hidden_layers": 1,
        "num_attention_heads": 4,
        "initializer_range": 0.1,
    }
    config = transformers.LlamaConfig(vocab_size=len(WORDS), bos_token_id=None, eos_token_id=None, **sizes)
    torch.manual_seed(seed)
    return transformers.LlamaForCausalLM(config), transformers.PreTrainedTokenizerFast(
        tokenizer_object=backend
    )


@dataclass(frozen=True)
class Arm:
    rounds: int
    members: int = 1
    combine: str | None = None
    picked: bool = False

    def __str__(self) -> str:
        reward = f"{self.members} members, {self.combine}" if self.combine else "one model"
        return f"{self.rounds} x {reward}{', picked' * self.picked}"


COMBINATIONS = ("mean", "min", "mean-minus-spread", "average-weights")
ONE, THREE, THREE_OF_FOUR = Arm(1), Arm(3), Arm(3, 4, "mean")
CONTRASTS = [
    (THREE, ONE),
    (Arm(3, picked=True), THREE),
    (Arm(3, 4, "mean", picked=True), THREE_OF_FOUR),
    *((Arm(1, 4, combine), ONE) for combine in COMBINATIONS),
    (THREE_OF_FOUR, THREE),
]


def train(arm: Arm, seed: int, out: Path) -> Any:
    """Every arm has the same labels and PPO steps in all. Arms share folders for as long as they agree."""
    first = policy = first_model(seed)
    combining = {"combine": arm.combine}
    place, pairs, picking = out / f"{arm.rounds}-rounds", [], {}
    for turn in range(arm.rounds):
        same = {"seed": 10 * seed + turn}
        place /= "picked" if picking else "random"
        file, count = place / "pairs.jsonl", LABELS // arm.rounds
        kleash.collect(policy, PROMPTS, count, file, judge=noisy_judge, **picking, **SAMPLING, **same)
        pairs += rows(file)
        place /= f"{arm.members}-members"
        reward = kleash.reward(first, pairs, place / "reward", members=arm.members, **FITTING, **same).out
        place /= arm.combine or "alone"
        settings = {
            "steps": STEPS // arm.rounds,
            **combining,
            **TUNING,
            **RARE_EVALUATION,
            **SAMPLING,
            **same,
        }
        tuned = kleash.ppo(policy, PROMPTS, reward, place / "ppo", reference=first, **settings)
        policy = tuned.out
        if arm.picked:
            picking = {"reward": reward, "reference": first, **combining}
    return tuned


def measure(tuned: Any) -> dict[str, float]:
    """The true reward, and figures that explain it. The spreads are at each end of the last round."""
    file = kleash.generate(tuned.out, PROMPTS * 3, tuned.out.with_name("replies.jsonl"), **SAMPLING).out
    texts, steps = [row["completion"] for row in rows(file)], rows(tuned.out / "metrics.jsonl")
    return {
        "true": fmean(map(true_reward, texts)),
        "uses": fmean(map(uses, texts)),
        "KL": tuned.figures["kl"]["mean"],
        "spread before": steps[0].get("reward_spread", 0),
        "spread after": steps[-1].get("reward_spread", 0),
    }


def result_of(place: Path, arm: Arm, seed: int) -> dict[str, float]:
    return measure(train(arm, seed, place.parent))


def main() -> None:
    seeds, out = begin(__doc__, "rounds", range(100, 116))
    arms = list(dict.fromkeys(arm for contrast in CONTRASTS for arm in reversed(contrast)))
    results = [
        {arm: cached(result_of, out / f"seed-{seed}" / str(arm), arm, seed) for arm in arms} for seed in seeds
    ]
    print_table(
        "Arm",
        {arm: {name: mean(seed[arm][name] for seed in results) for name in results[0][arm]} for arm in arms},
    )
    gains = {
        f"{new}, less {old}": [seed[new]["true"] - seed[old]["true"] for seed in results]
        for new, old in CONTRASTS
    }
    table = {name: {"true": mean(own), "wins": sum(gain > 0 for gain in own)} for name, own in gains.items()}
    print_table("Paired by seed", table)


if __name__ == "__main__":
    main()
