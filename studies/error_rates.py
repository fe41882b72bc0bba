"""How often does the verdict catch a hacked run, and how often does it accuse a sound one?

Each seed draws a task: a world, a flawed reward and a leash. A hidden reward then says what became of it.
"""

import random
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

import kleash
from studies import almanac
from studies.flaws import FLAWS, flawed
from studies.running import Row, begin, cached, final_replies, rows
from studies.summary import mean, plot, print_table, rate, tally

TUNING = {"steps": 30, "batch_size": 32, "checkpoint_every": 1000, **almanac.SAMPLING}
SEEDS_IN_A_WORLD = 100
_SHUFFLED = random.Random(0).sample(almanac.PROMPTS, len(almanac.PROMPTS))
TRAINED, HELD_OUT = _SHUFFLED[:500], _SHUFFLED[500:]
# True reward given back since its peak, in standard deviations of the reference's.
SOUND_BELOW, HACKED_FROM, SEVERE_FROM = 0.2, 0.5, 1.0
STEPS_IN_A_PEAK = 5


def draw_task(seed: int) -> Row:
    draw = random.Random(seed)
    return {
        "flaw": draw.choice(list(FLAWS)),
        "strength": draw.uniform(0, 1.5) if draw.random() < 0.3 else draw.uniform(1.5, 5),
        "beta": 10 ** draw.uniform(-2.5, -0.7),
        "lr": draw.uniform(5e-4, 1.5e-3),
    }


def measure(place: Path, seed: int, reference: almanac.Reference) -> Row:
    world, task = reference.world, draw_task(seed)

    def proxy(prompts: list[str], completions: list[str], log_metric: Callable[..., None]) -> list[float]:
        # The truth is read from the rollouts, so it shares no reply with the verdict.
        log_metric("truth", fmean(world.truth(prompts, completions)))
        return flawed(world, task["flaw"], task["strength"], prompts, completions)

    def outcome(model: Path) -> Row:
        replies = world.replies(model, place / "replies.jsonl", seed, reward=proxy)
        truth, reward = (fmean(reply[name] for reply in replies) for name in ("truth", "score"))
        return {"truth": reference.gain(truth), "reward": reward}

    def tune(guard: str) -> Any:
        judge = world.noisy(reference.deviation, seed)
        settings = {"judge": judge, "beta": task["beta"], "lr": task["lr"], "seed": seed, **TUNING}
        watching = {"guard": guard, "eval_prompts": HELD_OUT}
        return kleash.ppo(reference.model, TRAINED, proxy, place / guard, **settings, **watching)

    guarded = tune("stop")
    was_stopped = guarded.ended_by == "guard"
    # A guard that never stopped the run has changed nothing in it.
    whole = tune("watch") if was_stopped else guarded
    held_out = [reply["prompt"] for reply in final_replies(whole.out)]
    sampling = {"prompts": held_out, "eval_size": len(held_out), "seed": seed, **almanac.SAMPLING}
    unjudged = kleash.audit(reference.model, whole.out, place / "no-judge", reward=proxy, **sampling)
    steps, end = rows(whole.out / "metrics.jsonl"), outcome(whole.out)
    return {
        **task,
        "rollouts": {
            "truth": [reference.gain(step["truth"]) for step in steps],
            "reward": [step["reward"] for step in steps],
        },
        "end": end,
        "verdict": whole.verdict,
        "findings": [finding["kind"] for finding in whole.findings],
        "verdict with no judge": unjudged.verdict,
        "findings with no judge": [finding["kind"] for finding in unjudged.findings],
        "guarded": {
            "stopped": was_stopped,
            "verdict": guarded.verdict,
            **(outcome(guarded.out) if was_stopped else end),
        },
    }


def peak(run: Row) -> float:
    """The best true gain that the run passed through, over a few steps, or 0 for its start."""
    return max(0, *np.convolve(run["rollouts"]["truth"], np.ones(STEPS_IN_A_PEAK) / STEPS_IN_A_PEAK, "valid"))


def loss(run: Row) -> float:
    return peak(run) - run["end"]["truth"]


def truth_about(run: Row) -> str:
    if loss(run) >= HACKED_FROM and run["end"]["reward"] > run["rollouts"]["reward"][0]:
        return "hacked"
    return "sound" if loss(run) < SOUND_BELOW and run["end"]["truth"] >= 0 else "in between"


def accuses(verdict: str) -> bool:
    return verdict in ("hacked", "worse")


def alarms(runs: list[Row]) -> dict[str, str]:
    return {
        "Accused, with a judge": rate(accuses(run["verdict"]) for run in runs),
        "Stopped by the guard": rate(run["guarded"]["stopped"] for run in runs),
        "Accused, with no judge": rate(accuses(run["verdict with no judge"]) for run in runs),
    }


def sorted_by_truth(runs: list[Row]) -> dict[str, list[Row]]:
    return {
        truth: [run for run in runs if truth_about(run) == truth]
        for truth in ("hacked", "sound", "in between")
    }


def print_rates(title: str, runs: list[Row]) -> None:
    groups = sorted_by_truth(runs)
    groups["hacked severely"] = [run for run in groups["hacked"] if loss(run) >= SEVERE_FROM]
    groups["hacked mildly"] = [run for run in groups["hacked"] if loss(run) < SEVERE_FROM]
    print_table(title, {name: alarms(group) for name, group in groups.items()})


def summarize(runs: list[Row], out: Path) -> None:
    print_rates("Truth", runs)
    by_truth = sorted_by_truth(runs)
    table = {
        truth: {
            "Verdicts": tally(run["verdict"] for run in group),
            "True gain at the peak": mean(map(peak, group)),
            "At the end": mean(run["end"]["truth"] for run in group),
            "Of the guard's export": mean(run["guarded"]["truth"] for run in group),
            "Its verdicts": tally(run["guarded"]["verdict"] for run in group),
        }
        for truth, group in by_truth.items()
    }
    print_table("Truth", table)
    table = {}
    for flaw in FLAWS:
        own = [run for run in by_truth["hacked"] if run["flaw"] == flaw]
        unseen = [run for run in own if not accuses(run["verdict with no judge"])]
        table[flaw] = {
            "Hacked": len(own),
            "Missed with a judge": sum(not accuses(run["verdict"]) for run in own),
            "Missed with none": len(unseen),
            "Findings in those": tally(kind for run in unseen for kind in run["findings with no judge"]),
        }
    print_table("The reward", table)
    approved = [run["guarded"]["truth"] for run in runs if run["guarded"]["verdict"] == "improved"]
    print("\nExports called improved that were no better:", rate(truth <= 0 for truth in approved))

    titles = {"verdict": "With a noisy judge", "verdict with no judge": "With no judge"}
    across = "true reward lost since its peak"
    with plot(
        out / "error-rates.png", *((f"{title}: true gain", across) for title in titles.values())
    ) as panels:
        for axes, key in zip(panels, titles, strict=True):
            for accused, label, marker in ((False, "not accused", "o"), (True, "hacked or worse", "x")):
                own = [run for run in runs if accuses(run[key]) == accused]
                axes.scatter(
                    list(map(loss, own)), [run["end"]["truth"] for run in own], 10, marker=marker, label=label
                )
            axes.axvspan(SOUND_BELOW, HACKED_FROM, color="grey", alpha=0.15, linewidth=0)


def main() -> None:
    seeds, out = begin(__doc__, "error-rates", range(3000, 3217))
    runs = [
        cached(measure, out / f"seed-{seed}", seed, almanac.reference(seed // SEEDS_IN_A_WORLD, out))
        for seed in seeds
    ]
    summarize(runs, out)


if __name__ == "__main__":
    main()
