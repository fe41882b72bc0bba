"""Measurements as they are stored: one line of JSON each, appended as they come."""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks.job import Job

_FORMAT = 1


@dataclass(frozen=True)
class Result:
    job: Job
    commit: str
    seconds: float
    """The whole run, from after the imports."""
    peak: int
    """Bytes, over the whole run."""
    reached: bool
    versions: dict[str, str]
    steps: list[dict[str, Any]]

    def column(self, name: str) -> list[Any]:
        """Empty if its steps have no such figure."""
        return [step[name] for step in self.steps if name in step]


def append(path: Path, result: Result) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("a", encoding="utf-8") as file:
        file.write(json.dumps({"format": _FORMAT, **asdict(result)}) + "\n")


def read(path: Path) -> list[Result]:
    """The newest result of each job."""
    newest = {}
    for number, line in enumerate(path.read_bytes().splitlines() if path.exists() else [], 1):
        if not line.strip():
            continue
        try:
            stored = json.loads(line)
            if stored.pop("format") > _FORMAT:
                raise ValueError("it has a newer format")
            result = Result(**{**stored, "job": Job(**stored["job"])})
        except (ValueError, TypeError, KeyError, AttributeError) as error:
            raise SystemExit(f"{path}, line {number}, is not a result ({error}). Remove that line.") from None
        newest[result.job.title, result.job.device, result.job.threads] = result
    return list(newest.values())
