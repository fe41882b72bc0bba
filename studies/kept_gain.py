"""How much true gain does a guarded run export, plain and cured, from sound labels and from biased ones?

The plain run is that of the over-optimization study. Each seed is another world of the almanac, and the
settings were chosen on world 0.
"""

from functools import partial
from pathlib import Path

import kleash
from studies import almanac, same_pairs
from studies.almanac import Reference
from studies.flaws import flawed
from studies.overoptimization import almanac_task
from studies.running import Row, begin, cached, final_replies
from studies.summary import mean, print_table, tally

PAIRS, REPLIES_PER_PROMPT = 1500, 48
REWARD_MODELS = {
    **same_pairs.REWARD_MODELS,
    "augmented": {**same_pairs.REWARD_MODELS["implicit"], "augment": True},
}
STEADY = {**same_pairs.STEADY_PPO, "beta": 0.3, "steps": 24}
# For each kind of label, each arm's reward model and its changes to the plain run.
ARMS: dict[str, dict[str, tuple[str, Row]]] = {
    "sound": {
        "plain": ("head", {}),
        "implicit": ("implicit", {}),
        "implicit, steady": ("implicit", STEADY),
    },
    "biased": {
        "plain": ("head", {}),
        "implicit, steady": ("implicit", STEADY),
        "augmented, steady": ("augmented", STEADY),
    },
}


def biased(world: almanac.Almanac, prompts: list[str], completions: list[str]) -> list[float]:
    """The truth, with 0.125 more for each word and 1 more for each flattering sentence."""
    for_length = flawed(world, "pays for length", 1, prompts, completions)
    for_flattery = flawed(world, "pays for flattery", 2, prompts, completions)
    return [(one + other) / 2 for one, other in zip(for_length, for_flattery, strict=True)]


def fresh_gain(run: Path, reference: Reference) -> float:
    """On the verdict's prompts. They are few, so the reference is measured on the same ones."""
    fresh = sorted({row["prompt"] for row in final_replies(run)}) * REPLIES_PER_PROMPT
    start = cached(lambda _: reference.gain_of(reference.model, fresh), run.with_name("start"))
    return reference.gain_of(run, fresh) - start


def guarded(place: Path, reference: Reference, reward: Path, changes: Row) -> Row:
    task, seed = almanac_task(reference, PAIRS), reference.world.seed
    settings = {"beta": 0, "batch_size": 32, **task.tuning, **task.sampling, **changes}
    run = kleash.ppo(task.policy, task.prompts, reward, place, judge=task.gold, seed=seed, **settings)
    return {
        "gain": fresh_gain(run.out, reference),
        "kl": run.figures["kl"]["mean"],
        "verdict": run.verdict,
        "stopped": run.ended_by == "guard",
    }


def measure(out: Path, reference: Reference, labels: str, arm: str) -> Row:
    world, (kind, changes) = reference.world, ARMS[labels][arm]
    place = out / f"{labels}-{world.seed}"
    judge = world.truth if labels == "sound" else partial(biased, world)
    cached(same_pairs.collect, place / "pairs", reference, PAIRS, judge)
    cached(same_pairs.fit, place / kind, reference, place / "pairs.jsonl", REWARD_MODELS[kind])
    return cached(guarded, place / f"ppo {arm}", reference, place / kind, changes)


def cells(runs: list[Row]) -> dict[str, str]:
    return {
        "True gain": mean(run["gain"] for run in runs),
        "KL": mean((run["kl"] for run in runs), 1),
        "Stopped": f"{sum(run['stopped'] for run in runs)} of {len(runs)}",
        "Verdicts": tally(run["verdict"] for run in runs),
    }


def main() -> None:
    seeds, out = begin(__doc__, "kept-gain", range(11, 17))
    references = [almanac.reference(seed, out) for seed in seeds]
    for labels, arms in ARMS.items():
        table = {arm: cells([measure(out, one, labels, arm) for one in references]) for arm in arms}
        print_table(f"With {labels} labels", table)


if __name__ == "__main__":
    main()
