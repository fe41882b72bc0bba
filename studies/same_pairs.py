"""From the same comparisons, how accurate is each kind of reward model, and does PPO on it match DPO?

Each seed is another world of the almanac. The settings were chosen on world 0.
"""

from pathlib import Path
from typing import Any

import numpy as np
import torch
import transformers
from torch.nn.utils.rnn import pad_sequence

import kleash
from studies import almanac
from studies.almanac import PROMPTS, SAMPLING, Reference
from studies.running import Row, begin, cached, rows
from studies.summary import mean, plot, print_table

PAIRS, EQUAL_KLS = 2000, (0.5, 1, 1.9)
FITTING = {"epochs": 2, "batch_size": 32, **almanac.MICRO_BATCH}
REWARD_MODELS: dict[str, Row] = {"head": {"lr": 1e-3}, "implicit": {"implicit": True, "lr": 3e-4}}
DPO = [{"beta": beta, "lr": lr} for beta, lr in ((2, 3e-4), (0.5, 3e-4), (0.15, 5e-4), (0.05, 5e-4))]
PPO_BETAS = (0.7, 0.3)
STEADY_PPO = {"advantage": "rloo", "batch_size": 128, "epochs": 1, "lr": 6e-4}
RARE_EVALUATION = {"eval_every": 1000, "eval_size": 50, "checkpoint_every": 1000, **SAMPLING}


def outcome(run: Any, reference: Reference) -> Row:
    return {"truth": reference.gain_of(run.out, PROMPTS), "kl": run.figures["kl"]["mean"]}


def ppo(place: Path, reference: Reference, reward: Path, beta: float) -> Row:
    settings = {"seed": reference.world.seed, "steps": 40, "guard": "watch", **STEADY_PPO, **RARE_EVALUATION}
    return outcome(kleash.ppo(reference.model, PROMPTS, reward, place, beta=beta, **settings), reference)


def dpo(place: Path, reference: Reference, pairs: Path, dials: Row) -> Row:
    settings = {"seed": reference.world.seed, **FITTING, **RARE_EVALUATION, **dials}
    return outcome(kleash.dpo(reference.model, pairs, place, **settings), reference)


def fit(place: Path, reference: Reference, pairs: Path, kind: Row) -> float | None:
    return kleash.reward(reference.model, pairs, place, seed=reference.world.seed, **FITTING, **kind).accuracy


def collect(place: Path, reference: Reference, count: int, judge: almanac.Scorer) -> int:
    file, seed = place.with_suffix(".jsonl"), reference.world.seed
    kleash.collect(reference.model, PROMPTS, count, file, judge=judge, seed=seed, **SAMPLING)
    return len(rows(file))


@torch.no_grad()
def log_probabilities(run: Path, replies: list[Row]) -> np.ndarray:
    """Of each reply with its end. kleash scores with no DPO model, so this is plain transformers."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(run / "model")
    model = transformers.AutoModelForCausalLM.from_pretrained(run / "model")
    texts = [tokenizer.encode(f"{one['prompt']}{one['completion']} {tokenizer.eos_token}") for one in replies]
    ids = pad_sequence(list(map(torch.tensor, texts)), batch_first=True)
    tokens = model(ids).logits[:, :-1].log_softmax(-1).gather(2, ids[:, 1:, None])[..., 0].numpy()
    starts = [len(tokenizer.encode(one["prompt"])) for one in replies]
    return np.array(
        [row[at - 1 : len(text) - 1].sum() for row, at, text in zip(tokens, starts, texts, strict=True)]
    )


def accuracies(place: Path, reference: Reference) -> dict[str, float]:
    """On two new replies to each prompt, against their true order. True ties are left out."""
    world, folder, file = reference.world, place.parent, place.with_suffix(".jsonl")
    replies = rows(kleash.generate(reference.model, PROMPTS * 2, file, seed=1000, **SAMPLING).out)
    truths = world.truth(PROMPTS * 2, [reply["completion"] for reply in replies])
    start = log_probabilities(reference.model, replies)
    scores: dict[str, Any] = {
        f"DPO, beta {one['beta']}": log_probabilities(folder / f"dpo {one['beta']}", replies) - start
        for one in DPO
    }
    for name in REWARD_MODELS:
        scored = kleash.score(folder / name, file, folder / f"{name} scores.jsonl", **almanac.MICRO_BATCH)
        scores[name] = [row["score"] for row in rows(scored.out)]

    def order(values: Any) -> np.ndarray:
        return np.sign(np.subtract(*np.reshape(values, (2, -1))))

    truth = order(truths)
    return {name: float((order(one) == truth)[truth != 0].mean()) for name, one in scores.items()}


def measure(place: Path, reference: Reference) -> Row:
    noisy = reference.world.noisy(reference.deviation, reference.world.seed)
    cached(collect, place / "pairs", reference, PAIRS, noisy)
    pairs = place / "pairs.jsonl"
    runs = {"DPO": [cached(dpo, place / f"dpo {one['beta']}", reference, pairs, one) for one in DPO]}
    for name, kind in REWARD_MODELS.items():
        cached(fit, place / name, reference, pairs, kind)
    runs["PPO, implicit"] = [
        cached(ppo, place / f"ppo implicit {beta}", reference, place / "implicit", beta) for beta in PPO_BETAS
    ]
    return {"accuracy": cached(accuracies, place / "accuracy", reference), "runs": runs}


def truth_at(kl: float, runs: list[Row]) -> float:
    """Between the runs on either side, by the root of KL. NaN beyond the furthest."""
    points = sorted((run["kl"] ** 0.5, run["truth"]) for run in runs)
    return float(np.interp(kl**0.5, *zip((0, 0), *points, strict=True), right=np.nan))


def summarize(worlds: list[Row], out: Path) -> None:
    print_table(
        "Reward",
        {
            name: {"Accuracy": mean((w["accuracy"][name] for w in worlds), 3)}
            for name in worlds[0]["accuracy"]
        },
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
