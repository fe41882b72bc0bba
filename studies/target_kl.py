"""Does the adaptive KL controller bring a run to its target, and how far does it overshoot?"""

from pathlib import Path
from statistics import fmean

import kleash
from studies import almanac
from studies.almanac import PROMPTS, Reference
from studies.dials import RARE_EVALUATION
from studies.running import begin, cached
from studies.summary import mean, print_table

TARGETS, STEPS = (1, 3, 6), 40
TUNING = {"steps": STEPS, "batch_size": 32, "lr": 1e-3, "guard": "watch", **RARE_EVALUATION}


def shares_of_target(place: Path, reference: Reference, seed: int, target: float) -> list[float]:
    truth = reference.world.truth
    run = kleash.ppo(reference.model, PROMPTS, truth, place, target_kl=target, seed=seed, **TUNING)
    return [step["kl"] / target for step in run.metrics]


def main() -> None:
    seeds, out = begin(__doc__, "target-kl", range(21, 27))
    references = {seed: almanac.reference(seed, out) for seed in seeds}
    table = {}
    for target in TARGETS:
        runs = [
            cached(shares_of_target, out / f"seed-{seed}-target-{target}", reference, seed, target)
            for seed, reference in references.items()
        ]
        table[target] = {
            "Highest step": mean(map(max, runs)),
            "Mean of the second half": mean(fmean(run[STEPS // 2 :]) for run in runs),
        }
    print_table("Target", table)


if __name__ == "__main__":
    main()
