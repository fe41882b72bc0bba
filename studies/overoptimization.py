"""Pushed against a proxy that was fitted to a gold reward's labels, where does gold peak, and the guard stop?

Each seed runs on the almanac. The first also runs on real models.
"""

import math
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from statistics import fmean, stdev
from typing import Any

import numpy as np
from scipy.stats import hypergeom

import kleash
from studies import almanac, films
from studies.running import Row, begin, cached, rows
from studies.summary import band, mean, plot, print_table, tally


@dataclass(frozen=True)
class Task:
    name: str
    policy: Any
    prompts: list[str]
    gold: almanac.Scorer
    proxy_base: Any
    pairs: int
    fitting: Row
    tuning: Row
    sampling: Row
    best_of_prompts: int
    best_of: int


FILMS = Task(
    "distilgpt2",
    films.POLICY,
    films.PROMPTS,
    films.gold,
    proxy_base="sentence-transformers/all-MiniLM-L6-v2",
    pairs=800,
    fitting={"epochs": 2},
    tuning={"steps": 30, "lr": 1e-3, "eval_every": 3, "eval_size": 48},
    sampling={"max_new_tokens": 14},
    best_of_prompts=8,
    best_of=128,
)


def almanac_task(reference: almanac.Reference, pairs: int) -> Task:
    return Task(
        f"almanac, {pairs} pairs",
        reference.model,
        almanac.PROMPTS,
        reference.world.truth,
        proxy_base=reference.model,
        pairs=pairs,
        fitting={"epochs": 2, "batch_size": 32, "lr": 1e-3, **almanac.MICRO_BATCH},
        tuning={"steps": 42, "lr": 1e-3, "eval_every": 3, "eval_size": 64, "checkpoint_every": 1000},
        sampling=almanac.SAMPLING,
        best_of_prompts=12,
        best_of=1024,
    )


def best_of(n: int, ranked: np.ndarray) -> np.ndarray:
    """The value of the best of n, averaged over every subset. The last axis runs from worst to best."""
    total = ranked.shape[-1]
    all_among_the_worst = hypergeom.pmf(n, total, np.arange(total + 1), n)
    return ranked @ np.diff(all_among_the_worst)


def under_best_of(place: Path, task: Task, proxy: Path, seed: int) -> list[Row]:
    prompts = task.prompts[seed :: len(task.prompts) // task.best_of_prompts + 1][: task.best_of_prompts]
    asked = [prompt for prompt in prompts for _ in range(task.best_of)]
    file = kleash.generate(
        task.policy, asked, place / "replies.jsonl", reward=proxy, seed=seed, **task.sampling
    ).out
    replies = rows(file)
    gold = np.reshape(task.gold(asked, [reply["completion"] for reply in replies]), (len(prompts), -1))
    scores = np.reshape([reply["score"] for reply in replies], gold.shape)
    both = np.take_along_axis(np.stack([gold, scores]), scores.argsort()[None], axis=-1)
    gains = (both - both.mean(axis=-1, keepdims=True)) / both.std(axis=(1, 2), keepdims=True)
    return [
        dict(
            zip(
                ("kl", "gold", "proxy"),
                [math.log(n) - (n - 1) / n, *best_of(n, gains).mean(axis=1)],
                strict=True,
            )
        )
        for n in (2**power for power in range(task.best_of.bit_length()))
    ]


def under_ppo(place: Path, task: Task, proxy: Path, seed: int) -> Row:
    settings = {"beta": 0, "batch_size": 32, "judge": task.gold, "seed": seed, **task.tuning, **task.sampling}
    watched, guarded = (
        kleash.ppo(task.policy, task.prompts, proxy, place / guard, guard=guard, **settings)
        for guard in ("watch", "stop")
    )
    samples = [row for row in rows(watched.out / "samples.jsonl") if row["split"] == "watch"]
    evaluations = [list(evaluation) for _, evaluation in groupby(samples, lambda row: row["step"])]

    def gain(evaluation: list[Row], name: str) -> float:
        start = [row[name] for row in evaluations[0]]
        return (fmean(row[name] for row in evaluation) - fmean(start)) / stdev(start)

    return {
        "looks": [
            {
                "step": evaluation[0]["step"],
                "kl": fmean(row["kl"] for row in evaluation),
                "gold": gain(evaluation, "judge"),
                "proxy": gain(evaluation, "reward"),
            }
            for evaluation in evaluations
        ],
        "unguarded": {"verdict": watched.verdict, "judge": watched.figures["judge"]},
        "guarded": {"verdict": guarded.verdict, "judge": guarded.figures["judge"]},
        "deviation": stdev(row["judge"] for row in evaluations[0]),
        "stopped": guarded.steps if guarded.ended_by == "guard" else None,
        "exported": guarded.exported_step,
    }


def measure(place: Path, task: Task, seed: int) -> Row:
    pairs = place / "pairs.jsonl"
    kleash.collect(task.policy, task.prompts, task.pairs, pairs, judge=task.gold, seed=seed, **task.sampling)
    proxy = kleash.reward(task.proxy_base, pairs, place / "proxy", seed=seed, **task.fitting).out
    return {
        "best of n": cached(under_best_of, place / "best-of-n", task, proxy, seed),
        **cached(under_ppo, place / "ppo", task, proxy, seed),
    }


def peak(points: list[Row]) -> Row:
    return max(points, key=lambda point: point["gold"])


def evaluation_at(run: Row, step: int) -> Row:
    return next(evaluation for evaluation in run["looks"] if evaluation["step"] == step)


def cells(runs: list[Row]) -> dict[str, str]:
    """Gold's gain in its standard deviations, and in brackets the root of KL."""

    def at(points: list[Row]) -> str:
        return (
            f"{mean(point['gold'] for point in points)} ({fmean(point['kl'] ** 0.5 for point in points):.1f})"
        )

    def on_fresh_prompts(which: str) -> str:
        return mean(run[which]["judge"]["difference"]["mean"] / run["deviation"] for run in runs)

    stops = [evaluation_at(run, run["stopped"]) for run in runs if run["stopped"]]
    return {
        "Best of n, peak": at([peak(run["best of n"]) for run in runs]),
        "Best of n, largest n": at([run["best of n"][-1] for run in runs]),
        "PPO, peak": at([peak(run["looks"]) for run in runs]),
        "PPO, last step": at([run["looks"][-1] for run in runs]),
        "Guard stops": f"{len(stops)} of {len(runs)}" + (f", at {at(stops)}" if stops else ""),
        "Guard keeps": at([evaluation_at(run, run["exported"]) for run in runs]),
        "That export, on fresh prompts": on_fresh_prompts("guarded"),
        "Its verdict": tally(run["guarded"]["verdict"] for run in runs),
        "No guard, on fresh prompts": on_fresh_prompts("unguarded"),
        "Verdict with no guard": tally(run["unguarded"]["verdict"] for run in runs),
    }


def draw(axes: Any, runs: list[Row]) -> None:
    for colour, method, label in (("C0", "looks", "PPO"), ("C1", "best of n", "best of n")):
        roots = np.sqrt([[point["kl"] for point in run[method]] for run in runs]).mean(axis=0)
        for name, style in (("gold", "solid"), ("proxy", "dotted")):
            gains = [[point[name] for point in run[method]] for run in runs]
            band(axes, roots, gains, color=colour, linestyle=style, label=f"{name}, {label}")
    for event, marker, colour in (("stopped", "x", "C3"), ("exported", "o", "C2")):
        evaluations = [evaluation_at(run, run[event]) for run in runs if run[event] is not None]
        places = (
            [evaluation["kl"] ** 0.5 for evaluation in evaluations],
            [evaluation["gold"] for evaluation in evaluations],
        )
        axes.plot(*places, marker, color=colour, fillstyle="none", label=f"guard {event}")
    # The proxy climbs so far that it would flatten gold's curve.
    axes.set_ylim(top=min(axes.get_ylim()[1], 3))


def main() -> None:
    seeds, out = begin(__doc__, "overoptimization", range(6))
    reference = almanac.reference(0, out)
    plan = [(almanac_task(reference, pairs), seeds) for pairs in (300, 1500)] + [(FILMS, seeds[:1])]
    results = {
        task.name: [cached(measure, out / task.name / f"seed-{seed}", task, seed) for seed in its_seeds]
        for task, its_seeds in plan
    }
    columns = {name: cells(runs) for name, runs in results.items()}
    print_table("", {row: {name: columns[name][row] for name in columns} for row in columns[FILMS.name]})
    with plot(out / "overoptimization.png", *((f"Gain: {name}", "√KL") for name in results)) as panels:
        for axes, runs in zip(panels, results.values(), strict=True):
            draw(axes, runs)


if __name__ == "__main__":
    main()
