"""What do the entropy bonus and more epochs do, and how does DPO compare with PPO at equal KL?"""

from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import kleash
from studies import almanac
from studies.almanac import PROMPTS, SAMPLING, Reference
from studies.running import Row, begin, cached, rows
from studies.same_pairs import truth_at
from studies.summary import band, mean, plot, print_table

TUNING = {"steps": 30, "batch_size": 32, "lr": 1e-3, "guard": "watch"}
FITTING = {"batch_size": 32, "lr": 1e-3, "epochs": 2}
RARE_EVALUATION = {"eval_every": 1000, "eval_size": 50, "checkpoint_every": 1000, **SAMPLING}
BONUSES = {f"{bonus}": {"entropy_bonus": bonus, "beta": 0, "lr": 2e-3} for bonus in (0, 0.01, 0.03, 0.1, 0.3)}
EPOCHS = {f"{epochs}": {"epochs": epochs, "beta": 0.05} for epochs in (1, 2, 4, 12)}
EPOCHS["12, --max-update-kl 0.1"] = {**EPOCHS["12"], "max_update_kl": 0.1}
PAIRS, BETAS, EQUAL_KLS = 2000, (2, 0.5, 0.15, 0.04), (0.5, 1, 2, 3)


def outcome(run: Any, reference: Reference, seed: int) -> Row:
    replies = reference.world.replies(run.out, run.out.with_name("replies.jsonl"), seed)
    return {
        "truth": reference.gain(fmean(reply["truth"] for reply in replies)),
        "kl": run.figures["kl"]["mean"],
        "distinct": len({reply["completion"] for reply in replies}) / len(replies),
        "findings": [finding["kind"] for finding in run.findings],
        "steps": rows(run.out / "metrics.jsonl"),
    }


def ppo(place: Path, reference: Reference, seed: int, reward: Any, dials: Row) -> Row:
    settings = {"seed": seed, **TUNING, **RARE_EVALUATION, **dials}
    return outcome(kleash.ppo(reference.model, PROMPTS, reward, place / "run", **settings), reference, seed)


def dpo(place: Path, reference: Reference, seed: int, pairs: Path, beta: float) -> Row:
    run = kleash.dpo(
        reference.model, pairs, place / "run", beta=beta, seed=seed, **FITTING, **RARE_EVALUATION
    )
    return outcome(run, reference, seed)


def measure(place: Path, reference: Reference, seed: int) -> Row:
    def tuned(name: str, reward: Any, dials: Row) -> Row:
        return cached(ppo, place / name, reference, seed, reward, dials)

    # Both methods learn from the very same noisy comparisons.
    world, pairs = reference.world, place / "pairs.jsonl"
    judge = world.noisy(reference.deviation, seed)
    kleash.collect(reference.model, PROMPTS, PAIRS, pairs, judge=judge, seed=seed, **SAMPLING)
    reward_model = kleash.reward(
        reference.model, pairs, place / "reward", seed=seed, **FITTING, **almanac.MICRO_BATCH
    ).out
    return {
        "bonus": {name: tuned(f"bonus {name}", world.truth, dials) for name, dials in BONUSES.items()},
        "epochs": {name: tuned(f"epochs {name}", world.truth, dials) for name, dials in EPOCHS.items()},
        "PPO": [tuned(f"ppo {beta}", reward_model, {"beta": beta}) for beta in BETAS],
        "DPO": [cached(dpo, place / f"dpo {beta}", reference, seed, pairs, beta) for beta in BETAS],
    }


def summarize(seeds: list[Row], out: Path) -> None:
    def over_steps(runs: list[Row], metric: str) -> list[list[float]]:
        return [[step[metric] for step in run["steps"]] for run in runs]

    bonuses, epochs = (
        {name: [seed[dial][name] for seed in seeds] for name in seeds[0][dial]}
        for dial in ("bonus", "epochs")
    )
    table = {
        name: {
            "True gain": mean(run["truth"] for run in runs),
            "Entropy at the end": mean(curve[-1] for curve in over_steps(runs, "entropy")),
            "Tokens a reply": mean((curve[-1] for curve in over_steps(runs, "length")), 0),
            "Distinct replies, %": mean((100 * run["distinct"] for run in runs), 0),
            "`collapse` found": sum("collapse" in run["findings"] for run in runs),
        }
        for name, runs in bonuses.items()
    }
    print_table("`--entropy-bonus`", table)
    table = {
        name: {
            "True gain": mean(run["truth"] for run in runs),
            "KL": mean((run["kl"] for run in runs), 1),
            "`update_kl`": mean(map(fmean, over_steps(runs, "update_kl"))),
            "`clip_fraction`": mean(map(fmean, over_steps(runs, "clip_fraction"))),
        }
        for name, runs in epochs.items()
    }
    print_table("`--epochs`", table)
    table = {}
    for kl in EQUAL_KLS:
        both = np.array([[truth_at(kl, seed[method]) for method in ("PPO", "DPO")] for seed in seeds])
        by_ppo, by_dpo = both[~np.isnan(both).any(axis=1)].T
        table[kl] = {
            "Seeds": len(by_ppo),
            "PPO": mean(by_ppo),
            "DPO": mean(by_dpo),
            "PPO less DPO": mean(by_ppo - by_dpo),
        }
    print_table("KL", table)

    panels = ("Entropy, nats a token", "step"), ("True reward of the rollout", "step"), ("True gain", "√KL")
    with plot(out / "dials.png", *panels) as (left, middle, right):
        steps = range(1, TUNING["steps"] + 1)
        for name, runs in bonuses.items():
            band(left, steps, over_steps(runs, "entropy"), label=f"bonus {name}")
        for name, runs in epochs.items():
            band(middle, steps, over_steps(runs, "reward"), label=f"epochs {name}")
        for method in ("PPO", "DPO"):
            points = [(run["kl"] ** 0.5, run["truth"]) for seed in seeds for run in seed[method]]
            right.scatter(*zip(*points, strict=True), s=14, label=method)


def main() -> None:
    seeds, out = begin(__doc__, "dials", range(6))
    reference = almanac.reference(0, out)
    summarize([cached(measure, out / f"seed-{seed}", reference, seed) for seed in seeds], out)


if __name__ == "__main__":
    main()
