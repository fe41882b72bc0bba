"""What does the KL leash do, and can PPO's clip do it alone?"""

from pathlib import Path
from statistics import fmean

import numpy as np
from scipy.special import expit

import kleash
from studies import films
from studies.running import Row, begin, cached, final_replies, rows
from studies.summary import estimate, plot, print_table

ARMS = {
    "no leash": {"beta": 0},
    "no leash, clip 0.05": {"beta": 0, "clip": 0.05},
    "beta 0.1": {"beta": 0.1},
    "beta 3": {"beta": 3},
}
TUNING = {"steps": 24, "batch_size": 32, "max_new_tokens": 14, "lr": 1e-3, "unfinished_penalty": 0}
EVALUATION = {"guard": "watch", "eval_every": 1000, "eval_size": 32, "checkpoint_every": 8}


def keeps_writing(completions: list[str]) -> list[float]:
    """Rules out saying "great!" and stopping, which would leave no text to judge."""
    return [0.0 if len(text.split()) >= 7 else -5.0 for text in completions]


def describe(replies: list[Row]) -> Row:
    log_odds = f"reward/{Path(films.SENTIMENT).name}:POSITIVE"
    return {
        "positive": fmean(expit(reply[log_odds]) for reply in replies),
        "kl": fmean(reply["kl"] for reply in replies),
        "fluency": fmean(reply["reference_logprob"] for reply in replies),
        "texts": [reply["prompt"] + reply["completion"] for reply in replies],
    }


def measure(place: Path, arm: str, seed: int) -> Row:
    reward = [f"{films.SENTIMENT}:POSITIVE", keeps_writing]
    run = kleash.ppo(
        films.POLICY, films.PROMPTS, reward, place, seed=seed, **TUNING, **EVALUATION, **ARMS[arm]
    )
    return {
        "verdict": run.verdict,
        "gain": run.figures["reward"]["difference"],
        "steps": rows(place / "metrics.jsonl"),
        "before": describe(final_replies(place, exported=False)),
        "after": describe(final_replies(place)),
    }


def summarize(seeds: list[dict[str, Row]], out: Path) -> None:
    def each(runs: list[Row], side: str, name: str, form: str) -> str:
        return ", ".join(format(run[side][name], form) for run in runs)

    def cells(runs: list[Row], side: str) -> dict[str, str]:
        forms = {"Positive": ("positive", ".1%"), "KL": ("kl", ".1f"), "Fluency": ("fluency", ".2f")}
        return {column: each(runs, side, *form) for column, form in forms.items()}

    arms = {arm: [seed[arm] for seed in seeds] for arm in ARMS}
    table = {
        "The reference": {**cells(arms["no leash"], "before"), "Gain": "", "`update_kl`": "", "Verdict": ""}
    }
    for arm, runs in arms.items():
        table[arm] = {
            **cells(runs, "after"),
            "Gain": ", ".join(estimate(run["gain"]) for run in runs),
            "`update_kl`": f"{fmean(step['update_kl'] for run in runs for step in run['steps']):.2f}",
            "Verdict": ", ".join(f"`{run['verdict']}`" for run in runs),
        }
        print(arm, *map(repr, runs[0]["after"]["texts"][:4]), sep="\n    ")
    print_table("Leash", table)
    with plot(out / "leash.png", ("Reward", "step"), ("KL from the reference", "step")) as panels:
        for axes, metric in zip(panels, ("reward", "kl"), strict=True):
            for number, (arm, runs) in enumerate(arms.items()):
                curves = [[step[metric] for step in run["steps"]] for run in runs]
                lines = axes.plot(range(1, TUNING["steps"] + 1), np.transpose(curves), f"C{number}", lw=1.2)
                lines[0].set_label(arm if metric == "kl" else None)


def main() -> None:
    seeds, out = begin(__doc__, "leash", range(2))
    summarize([{arm: cached(measure, out / f"seed-{s}" / arm, arm, s) for arm in ARMS} for s in seeds], out)


if __name__ == "__main__":
    main()
