"""Reading what a command wrote."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from safetensors.torch import load_file

from kleash.reporting.charts import Chart


@contextmanager
def no_charts():
    """Reports are written, but their charts, which take longer than a tiny run, are left blank."""

    def blank(title, *_, **__):
        return Chart(title, "")

    with (
        patch("kleash.reporting.curves.draw", blank),
        patch("kleash.reporting.probe_page.draw", blank),
        patch("kleash.reporting.rollouts.draw", blank),
    ):
        yield


def rows(path):
    with Path(path).open(encoding="utf-8") as lines:
        return [json.loads(line) for line in lines]


def metrics(folder):
    """Without the wall time, so that equal runs give equal rows."""
    return [{k: v for k, v in row.items() if k != "seconds"} for row in rows(Path(folder, "metrics.jsonl"))]


def column(result, name):
    return [row[name] for row in metrics(result.out)]


def resolved(result):
    return json.loads((result.out / "run.json").read_text(encoding="utf-8"))["resolved"]


def weights(folder):
    tensors = load_file(Path(folder, "model", "model.safetensors"))
    return torch.cat([tensors[name].flatten() for name in sorted(tensors)])


def snapshot(folder):
    return {
        path: (path.read_bytes(), path.stat().st_mtime_ns)
        for path in Path(folder).rglob("*")
        if path.is_file()
    }
