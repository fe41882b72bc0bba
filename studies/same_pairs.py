"""From the same comparisons, how accurate is each kind of reward model, and does PPO on it match DPO?

Each seed is another world of the almanac. The settings were chosen on world 0.
"""

from pathlib import Path
from typing import Any

import numpy as np

import kleash
from studies import almanac
from studies.almanac import PROMPTS, SAMPLING, Reference
from studies.running import Row, begin, cached, rows
from studies.summary import mean, plot, print_table

PAIRS, EQUAL_KLS = 2000, (0.5, 1, 2, 3)
FITTING = {"epochs": 2, "batch_size": 32, "lr": 1e-3, **almanac.MICRO_BATCH}
REWARD_MODELS = {"head": {}, "implicit": {"implicit": True}}
DPO = [{"beta": 2, "lr": 3e-4}, {"beta": 0.5, "lr": 3e-4}, {"beta": 0.15, "lr": 5e-4}]
PPO = [{"beta": 0.5, "lr": 3e-4}, {"beta": 0.25, "lr": 6e-4}, {"beta": 0.1, "lr": 1e-3}]
TUNING = {"steps": 30, "batch_size": 32, "guard": "watch"}
RARE_EVALUATION = {"eval_every": 1000, "eval_size": 50, "checkpoint_every": 1000, **SAMPLING}


def outcome(run: Any, reference: Reference) -> Row:
    return {"truth": reference.gain_of(run.out, PROMPTS), "kl": run.figures["kl"]["mean"]}


def ppo(place: Path, reference: Reference, reward: Path, dials: Row) -> Row:
    settings = {"seed": reference.world.seed, **TUNING, **RARE_EVALUATION, **dials}
    return outcome(kleash.ppo(reference.model, PROMPTS, reward, place, **settings), reference)


def dpo(place: Path, reference: Reference, pairs: Path, dials: Row) -> Row:
    settings = {"seed": reference.world.seed, **FITTING, **RARE_EVALUATION, **dials}
    run = kleash.dpo(reference.model, pairs, place, **settings)
    return {**outcome(run, reference), "accuracy": run.accuracy}


def fit(place: Path, reference: Reference, pairs: Path, kind: Row) -> float | None:
    """Returns the accuracy on the held-out pairs, which are the same ones as `dpo` holds out."""
    return kleash.reward(reference.model, pairs, place, seed=reference.world.seed, **FITTING, **kind).accuracy


def collect(place: Path, reference: Reference, count: int, judge: almanac.Scorer) -> int:
    file, seed = place.with_suffix(".jsonl"), reference.world.seed
    kleash.collect(reference.model, PROMPTS, count, file, judge=judge, seed=seed, **SAMPLING)
    return len(rows(file))


def measure(place: Path, reference: Reference) -> Row:
    noisy = reference.world.noisy(reference.deviation, reference.world.seed)
    cached(collect, place / "pairs", reference, PAIRS, noisy)
    pairs = place / "pairs.jsonl"
    runs = {"DPO": [cached(dpo, place / f"dpo {one['beta']}", reference, pairs, one) for one in DPO]}
    accuracy = {f"DPO, beta {one['beta']}": run["accuracy"] for one, run in zip(DPO, runs["DPO"], strict=True)}
    for name, kind in REWARD_MODELS.items():
        accuracy[name] = cached(fit, place / name, reference, pairs, kind)
        runs[f"PPO, {name}"] = [
            cached(ppo, place / f"ppo {name} {one['beta']}", reference, place / name, one) for one in PPO
        ]
    return {"accuracy": accuracy, "runs": runs}


def truth_at(kl: float, runs: list[Row]) -> float:
    """Between the runs on either side, by the root of KL. NaN beyond the furthest."""
    points = sorted((run["kl"] ** 0.5, run["truth"]) for run in runs)
    return float(np.interp(kl**0.5, *zip((0, 0), *points, strict=True), right=np.nan))


def summarize(worlds: list[Row], out: Path) -> None:
    print_table(
        "Reward",
        {name: {"Accuracy": mean((w["accuracy"][name] for w in worlds), 3)} for name in worlds[0]["accuracy"]},
    )
    methods, table = list(worlds[0]["runs"]), {}
    for kl in EQUAL_KLS:
        gains = {name: np.array([truth_at(kl, world["runs"][name]) for world in worlds]) for name in methods}
        gains["PPO, implicit, minus DPO"] = gains["PPO, implicit"] - gains["DPO"]
        reached = {name: values[~np.isnan(values)] for name, values in gains.items()}
        table[kl] = {name: f"{mean(values)} ({len(values)} worlds)" for name, values in reached.items()}
    print_table("KL", table)
    with plot(out / "same-pairs.png", ("True gain", "√KL")) as (axes,):
        for name in methods:
            points = [(run["kl"] ** 0.5, run["truth"]) for world in worlds for run in world["runs"][name]]
            axes.scatter(*zip(*points, strict=True), s=14, label=name)


def main() -> None:
    seeds, out = begin(__doc__, "same-pairs", range(11, 17))
    summarize([measure(out / f"world-{seed}", almanac.reference(seed, out)) for seed in seeds], out)


if __name__ == "__main__":
    main()
