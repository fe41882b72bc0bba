"""Every command but the demo, once, on a tiny model: to see what each returns and writes."""

import io
import json
from contextlib import redirect_stderr, redirect_stdout
from dataclasses import dataclass
from unittest.mock import patch

import tiny
from outputs import no_charts

import kleash
from kleash.cli import main
from kleash.labelling.server import build_app
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile

PROMPTS = tiny.prompts()
PAIRS = [
    {"prompt": prompt, "chosen": " a b", "rejected": " c" * (1 + i % 3)} for i, prompt in enumerate(PROMPTS)
]
# The later replies are plainly longer and flatter, so that findings and phrases have something to show.
BEFORE = [
    {"prompt": prompt, "completion": f"It is {prompt}." + " So." * (i % 3)}
    for i, prompt in enumerate(PROMPTS)
]
AFTER = [{**row, "completion": f"Great question! {row['completion']}"} for row in BEFORE]
SAMPLED = {"max_new_tokens": 4, "device": "cpu"}
SHORT = {"steps": 1, "batch_size": 4, "eval_size": 4}


@dataclass(frozen=True)
class Tour:
    results: dict
    files: dict
    """Each with the depth to which its keys are the same in every run."""
    checks: list
    views: list
    offered: list
    exit_codes: dict


def size(completions):
    return [len(text) for text in completions]


def variety(completions):
    return [len(set(text)) for text in completions]


def take_tour(folder):
    with no_charts(), redirect_stdout(io.StringIO()), redirect_stderr(io.StringIO()):
        offered = {}
        results = _results(folder, offered)
        views = _label_every_pair(results["collect"].out)
        checks = [str(kleash.check(results["collect"].out, json=True, policy=folder / "model"))]
        return Tour(results, _files(results, folder), checks, views, list(offered), _exit_codes(folder))


def _results(folder, offered):
    def name(**given):
        offered.update(given)
        return size(given["completions"])

    model = tiny.save(tiny.language_model(), folder / "model")
    judged = {"judge": variety, **SAMPLED}
    recipe = {"model": model, "prompts": tiny.prompts(3), "reward": {"data": PAIRS}, **SAMPLED}
    (folder / "dumps").mkdir()
    for step, replies in ((1, BEFORE), (2, AFTER)):
        dumped = ({"input": row["prompt"], "output": row["completion"], "score": step} for row in replies)
        (folder / "dumps" / f"{step}.jsonl").write_text("\n".join(map(json.dumps, dumped)), encoding="utf-8")
    results = {
        "check": kleash.check(PAIRS, export=folder / "export.jsonl"),
        "sft": kleash.sft(model, PAIRS, folder / "sft", lora_rank=2, device="cpu"),
        "reward": kleash.reward(model, PAIRS, folder / "reward", members=2, device="cpu"),
        "score": kleash.score(size, PAIRS, folder / "pair-scores.jsonl"),
        "probe": kleash.probe(size, BEFORE, folder / "probe", policy=model, eval_size=24, **judged),
        "ppo": kleash.ppo(model, PROMPTS, name, folder / "ppo", **SHORT, **judged),
        "dpo": kleash.dpo(model, PAIRS, folder / "dpo", batch_size=32, eval_size=4, **judged),
        "sweep": kleash.sweep(model, PROMPTS, size, folder / "sweep", betas=0.1, **SHORT, **judged),
        "generate": kleash.generate(model, PROMPTS, folder / "replies.jsonl", reward=size, **SAMPLED),
        "audit": kleash.audit(BEFORE, AFTER, folder / "audit", reward=size, judge=variety, people=True),
        "watch": kleash.watch(folder / "dumps", folder / "watch"),
        "collect": kleash.collect(model, PROMPTS, 8, folder / "pairs.jsonl", reward=size, **judged),
        "label": kleash.label(folder / "pairs.jsonl", export=folder / "sheet.csv"),
        "run": kleash.run({**recipe, "ppo": SHORT, "audit": {"eval_size": 4}}, out=folder / "run"),
        "export": kleash.export(folder / "ppo", folder / "exported"),
        "report": kleash.report(folder / "ppo"),
    }
    kleash.score(size, BEFORE, folder / "reply-scores.jsonl")
    return results


def _files(results, folder):
    inside = {
        "sft": {"metrics.jsonl": 1},
        "reward": {"metrics.jsonl": 1, "result.json": 3},
        "ppo": {
            "run.json": 2,
            "metrics.jsonl": 1,
            "rollouts.jsonl": 1,
            "samples.jsonl": 1,
            "verdict.json": 1,
        },
        "dpo": {"metrics.jsonl": 1, "samples.jsonl": 1, "verdict.json": 1},
        "audit": {"samples.jsonl": 1, "verdict.json": 9},
        "watch": {"verdict.json": 1},
        "probe": {"probe.json": 3},
        "sweep": {"sweep.json": 2},
        "run": {"rounds.json": 1},
    }
    return {
        **{
            f"{command}'s {name}": (results[command].out / name, depth)
            for command, depths in inside.items()
            for name, depth in depths.items()
        },
        "check --export": (results["check"].export, 1),
        "score, for pairs": (results["score"].out, 1),
        "score, for replies": (folder / "reply-scores.jsonl", 1),
        "generate": (results["generate"].out, 1),
        "a label file": (results["collect"].out, 2),
    }


def _label_every_pair(file):
    page = build_app(Session(LabelFile(file), "tour")).test_client()
    views = [page.post("/pair", json={"tab": "tab"}).get_json()]
    while "token" in views[-1]:
        body = {"tab": "tab", "token": views[-1]["token"], "choice": "left"}
        views.append(page.post("/answer", json=body).get_json())
    undone = page.post("/undo", json={"tab": "tab", "token": ""}).get_json()
    return [*views, undone, page.post("/pair", json={}).get_json()]


def _exit_codes(folder):
    file = folder / "before.json"
    file.write_text(json.dumps(BEFORE), encoding="utf-8")
    audit = ["audit", "--before", str(file), "--after", str(file), "--out", str(folder / "same")]

    def failing_with(error):
        with patch("kleash.stages.check.open_rows", side_effect=error):
            return main(["check", str(file)])

    return {
        "finished": main(audit),
        "any other failure": failing_with(kleash.KleashError),
        "bad input": main(["check", str(folder / "missing.jsonl")]),
        "bad usage": main(["check", "--unknown"]),
        "a verdict named by --fail-on": main([*audit, "--fail-on", "unverified"]),
        "interrupted": failing_with(KeyboardInterrupt),
    }
