"""A study's arguments, and its results, which are kept as they come so that the same command resumes."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

Row = dict[str, Any]


def begin(question: str | None, name: str, seeds: range) -> tuple[range, Path]:
    """The seeds and the folder that were asked for."""
    parser = argparse.ArgumentParser(description=question)
    default = (seeds.start, seeds.stop)
    parser.add_argument("--seeds", type=int, nargs=2, default=default, metavar=("FROM", "BELOW"))
    parser.add_argument("--out", type=Path, default=Path("runs", name))
    asked = parser.parse_args()
    # Figures depend a little on the number of threads. To use two cores, run two studies.
    torch.set_num_threads(1)
    return range(*asked.seeds), asked.out


def rows(file: Path) -> list[Row]:
    return [json.loads(line) for line in file.read_bytes().splitlines()]


def cached(measure: Callable[..., Any], place: Path, *arguments: Any) -> Any:
    """The result of `measure(place, *arguments)`, computed once and then read from disk."""
    file = place.with_name(f"{place.name}.json")
    if not file.exists():
        result = measure(place, *arguments)
        file.with_suffix(".part").write_text(json.dumps(result), encoding="utf-8")
        file.with_suffix(".part").replace(file)
        print(f"Finished {place}", flush=True)
    return json.loads(file.read_bytes())


def final_replies(run: Path, exported: bool = True) -> list[Row]:
    """The replies that a run's verdict was made on: the exported model's, or the reference's."""
    final = [row for row in rows(run / "samples.jsonl") if row["split"] == "final"]
    return [row for row in final if row.get("exported", False) == exported]
