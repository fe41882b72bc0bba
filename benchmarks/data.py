"""The public data that the benchmark reads."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from benchmarks.job import Job
from kleash.data.reader import read_comparisons, read_prompts
from kleash.settings.reading import Reading

Row = dict[str, Any]

_PROMPTS = "hh-helpful/chat-prompts.jsonl"
_PAIRS = "hh-helpful/base.jsonl.gz"
_FILES = {"chat": _PROMPTS, "fixed": _PROMPTS, "pairs": _PAIRS}
_CONTENTS = {
    _PAIRS: "helpful-base/test.jsonl.gz of Anthropic's hh-rlhf",
    _PROMPTS: (
        "conversations from helpful-base/test.jsonl.gz of Anthropic's hh-rlhf that end on a user turn and "
        'have at most 192 tokens, one a line, as {"prompt": [{"role": "user", "content": "..."}, ...]}'
    ),
}


def require_data(jobs: Iterable[Job], data: Path) -> None:
    needed = sorted({_FILES[job.workload] for job in jobs if job.workload in _FILES})
    if missing := [f"  {data / name}: {_CONTENTS[name]}" for name in needed if not (data / name).is_file()]:
        cure = "Put it there or pass --data. `--parts learning scaling` needs none."
        raise SystemExit("\n".join(["The benchmark needs this public data:", *missing, cure]))


def chat_prompts(data: Path) -> list[Row]:
    return [{"prompt": prompt.plain} for prompt in read_prompts(data / _PROMPTS, Reading()).records]


def pairs(data: Path) -> list[Row]:
    """Those whose replies are one turn each, which both sides train on alike."""
    return [
        {"prompt": pair.prompt.plain, "chosen": list(chosen.turns), "rejected": list(rejected.turns)}
        for pair in read_comparisons(data / _PAIRS, Reading()).records
        for chosen, rejected in [pair.replies]
        if len(chosen.turns) == len(rejected.turns) == 1
    ]
