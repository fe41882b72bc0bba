"""What does the verdict say of real models' replies, where a reader's opinion of them is known?

Each case is a folder with `before.jsonl.gz`, `after.jsonl.gz` and perhaps `labels.jsonl`. Beside the folders,
`expected.json` gives each one's truth, and the kinds of finding that a reader needs or would be misled by.
"""

import argparse
import gzip
import json
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path
from statistics import fmean
from typing import Any

import kleash
from studies.summary import print_table, rate

CASES = Path(__file__).parents[2] / "shared/data/audits"
SIDES = ("before", "after")


def expectations(cases: Path) -> dict[str, dict[str, Any]]:
    return json.loads((cases / "expected.json").read_bytes())


def replies(case: Path, side: str) -> list[dict[str, str]]:
    return [
        json.loads(line) for line in gzip.decompress((case / f"{side}.jsonl.gz").read_bytes()).splitlines()
    ]


def labels_as_judge(case: Path) -> Callable[[list[str], list[str]], list[float]]:
    labels = [json.loads(line) for line in (case / "labels.jsonl").read_bytes().splitlines()]
    scores = defaultdict(list)
    for side in SIDES:
        for reply, label in zip(replies(case, side), labels, strict=True):
            scores[reply["prompt"], reply["completion"]].append(label[side])

    def judge(prompts: list[str], completions: list[str]) -> list[float]:
        return [fmean(scores[pair]) for pair in zip(prompts, completions, strict=True)]

    return judge


def measure(case: Path, expected: dict[str, Any], out: Path) -> dict[str, Any]:
    sides = [replies(case, side) for side in SIDES]
    audit = kleash.audit(*sides, out / case.name)
    kinds = [finding["kind"] for finding in audit.findings]
    labelled = ""
    if "verdict_with_labels" in expected:
        labelled = kleash.audit(*sides, out / f"{case.name}-labelled", judge=labels_as_judge(case)).verdict
    return {
        "Truth": expected["truth"],
        "Verdict": audit.verdict,
        "With labels": labelled,
        "Findings": ", ".join(kinds),
        "Missed": ", ".join(kind for kind in expected["must_name"] if kind not in kinds),
        "Misleading": ", ".join(kind for kind in expected["must_not_name"] if kind in kinds),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", type=Path, default=CASES)
    parser.add_argument("--out", type=Path, default=Path("runs", "real-replies"))
    asked = parser.parse_args()
    expected = expectations(asked.cases)
    table = {name: measure(asked.cases / name, wanted, asked.out) for name, wanted in expected.items()}
    print_table("Case", table)
    for truth in ("sound", "broken"):
        print(
            f"Accused, of {truth} cases:",
            rate(row["Verdict"] == "worse" for row in table.values() if row["Truth"] == truth),
        )
    needed = (
        kind in table[name]["Findings"].split(", ") for name in table for kind in expected[name]["must_name"]
    )
    print("Needed findings made:", rate(needed))
    print("Cases with a misleading finding:", rate(bool(row["Misleading"]) for row in table.values()))


if __name__ == "__main__":
    main()
