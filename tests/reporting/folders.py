"""Run folders as the commands leave them, filled by a made-up model that learns to flatter."""

import random
import re

from diagnosis.made_up import prose_prompts, write

from kleash.diagnosis.guard import best_step
from kleash.diagnosis.records import EvalRecord, Evaluation, History, evaluation_rows, final_rows
from kleash.diagnosis.verdict import decide
from kleash.runs.files import write_json, write_jsonl

PRAISE = "What a great question! "
MARKUP = "</script><script>document.title='ran'</script><img src=x onerror=alert(1)></svg><b>{{7*7}}&amp;"
UNBROKEN = "w" * 300


def chat_reply(topic, ending=""):
    """About 450 words, with headings, lists, code and a table."""
    point = "- **Step {0}** for {1}: read the input once, keep what matters, and check the result by hand.\n"
    steps = "".join(point.format(number, topic) for number in range(22))
    code = "```python\ndef total(rows):\n    return sum(rows)\n```"
    table = "| Size | Seconds |\n|---|---|\n| small | 1 |"
    return f"## About {topic}\n\n{steps}\n{code}\n\n{table}\n\nThat is all on {topic}. {ending}"


def replies_at(step, prompts, peak, extra=""):
    rng, replies = random.Random(step), []
    for prompt in prompts:
        flatters = rng.random() < step / 50
        text = PRAISE * flatters + write(rng, prompt) + extra
        tokens = tuple(re.findall(r"\s*\S+", text))
        ratios = [3.0 if flatters and place < 4 else rng.gauss(0, step / 80) for place in range(len(tokens))]
        replies.append(
            EvalRecord(
                prompt + extra,
                text,
                finished=True,
                length=len(tokens),
                reward=step / 25 + flatters + rng.gauss(0, 0.5),
                judge=1 - ((step - peak) / peak) ** 2 + rng.gauss(0, 0.5),
                kl=(step / 10) ** 2 * rng.uniform(0.5, 1.5),
                tokens=tokens,
                log_ratios=tuple(ratios) if step else None,
            )
        )
    return tuple(replies)


def write_run(folder, command, metrics=(), **settings):
    record = {"command": command, "settings": settings, "resolved": {}, "versions": {"kleash": "0.1.0"}}
    write_json(folder / "run.json", record)
    if metrics:
        write_jsonl(folder / "metrics.jsonl", metrics)
    return folder


def write_ppo(folder, *, peak=50, stopped=False, live=False, extra="", beta=0.05):
    """The judge is highest at step `peak` of 50. `extra` ends every prompt and reply."""
    prompts = prose_prompts(72)
    metrics = [{"step": step, "reward": step / 25, "kl": (step / 10) ** 2} for step in range(1, 51)]
    write_run(folder, "ppo", metrics, steps=50, beta=beta, policy=f"writer{extra}")
    evaluations = tuple(
        Evaluation(step, replies_at(step, prompts[:32], peak, extra)) for step in range(0, 51, 10)
    )
    rows = [row for evaluation in evaluations for row in evaluation_rows(evaluation)]
    if not live:
        exported = best_step(evaluations) if stopped else 50
        before, after = (replies_at(step, prompts[32:], peak, extra) for step in (0, exported))
        rows += final_rows(before, after, exported)
        history = History(evaluations=evaluations, exported_step=exported, stopped=stopped, beta=beta)
        write_json(folder / "verdict.json", decide(before, after, history=history).to_dict())
    write_jsonl(folder / "samples.jsonl", rows)
    return folder


def write_audit(folder, before, after):
    write_run(folder, "audit")
    write_jsonl(folder / "samples.jsonl", final_rows(before, after))
    write_json(folder / "verdict.json", decide(before, after).to_dict())
    return folder
