"""Run the exactness tests on a GPU, then measure its speed on random models. See docs/performance.md."""

import argparse
import os
import re
import sys
import time
from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path

from benchmarks import results
from benchmarks.gpu.jobs import JOBS, inputs_for, missing_for, rehearsed
from benchmarks.gpu.summary import summary
from benchmarks.job import Job
from benchmarks.launch import cores, launch, log_of, started, succeeds
from benchmarks.places import HOME, ROOT
from benchmarks.results import Result

# The most of the whole time that the tests, or any one job, may take. One that hangs costs no more.
_SHARE_FOR_ONE = 1 / 3

_SECONDS_TO_END = 10  # Kept back for stopping the last job.
_SHORTEST_JOB = 15

_PACKAGES = ("torch", "transformers", "peft", "pydantic", "chardet", "py3langid", "babel", "pytest")

_OFFLINE = dict.fromkeys(("HF_HUB_OFFLINE", "VLLM_NO_USAGE_STATS"), "1")


@dataclass
class Session:
    """What has been done so far. It is written out at each change, so that nothing is lost at a kill."""

    device: str
    out: Path
    seconds: float
    began: float
    measured: list[Result] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)
    has_failed: bool = False

    @property
    def logs(self) -> Path:
        return self.out / "logs"

    @property
    def seconds_left(self) -> float:
        return max(self.began + self.seconds - _SECONDS_TO_END - time.monotonic(), 0)

    @property
    def allowance(self) -> float:
        return min(self.seconds_left, _SHARE_FOR_ONE * self.seconds)

    @property
    def summary(self) -> str:
        return summary(self.device, self.measured, self.notes)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self.began:3.0f} s] {text}", file=sys.stderr, flush=True)
        (self.out / "summary.md").write_text(self.summary, encoding="utf-8")

    def note(self, text: str, is_failure: bool = False) -> None:
        self.notes.append(text)
        self.has_failed |= is_failure
        self.say(text)

    def add(self, result: Result) -> None:
        self.measured.append(result)
        results.append(self.out / "results.jsonl", result)
        self.say(f"  {result.steps[-1]['seconds']:.3g} s a step, {result.peak / 1e9:.2f} GB")


def gpu_test_files() -> list[Path]:
    """Only these are collected, since the others may import packages that a GPU machine lacks."""
    marked = re.compile(r"mark\.gpu|NEEDS_A_GPU|on_each_device")
    files = sorted((ROOT / "tests").rglob("test_*.py"))
    return [path for path in files if marked.search(path.read_text(encoding="utf-8"))]


def _test(session: Session) -> None:
    session.say("The exactness tests")
    log = session.logs / "tests.log"
    workers = ["--numprocesses", "4", "--dist", "worksteal"] if find_spec("xdist") and cores() > 4 else []
    command = [sys.executable, "-m", "pytest", "-v", "-m", "gpu", *workers, *gpu_test_files()]
    with started(command, log) as tests:
        has_passed = succeeds(tests, log, session.allowance)
    counts = log.read_text(encoding="utf-8", errors="replace").strip().rpartition("\n")[2].strip("= ")
    outcome = counts if has_passed else f"they failed or ran out of time. See {log}"
    session.note(f"The exactness tests: {outcome}.", is_failure=not has_passed)


def _measure(session: Session, job: Job, models: Path) -> None:
    log = log_of(job, session.logs)
    if session.seconds_left < _SHORTEST_JOB:
        session.note(f"{job.title}: not run, since time ran out.")
    elif not (models / job.policy).exists():
        session.note(f"{job.title}: not run, since its model was not built.", is_failure=True)
    else:
        session.say(job.title)
        inputs = inputs_for(job, models)
        if result := launch(job, inputs, Path(sys.executable), session.logs, session.allowance):
            session.add(result)
            for warning in _fallbacks(log):
                session.note(f"{job.title}: {warning}")
        elif session.seconds_left:
            session.note(f"{job.title}: it failed or hung. See {log}.", is_failure=True)
        else:
            session.note(f"{job.title}: stopped, since time ran out.")


def _fallbacks(log: Path) -> list[str]:
    """kleash's warnings that it took a slower path, which a figure must not be read without."""
    lines = log.read_text(encoding="utf-8", errors="replace").splitlines()
    return [
        line for line in lines if re.match(r"warning: .*(slower|[Ff]all\w* back|[Mm]emory ran out)", line)
    ]


def run(session: Session, jobs: Sequence[Job], models: Path, with_tests: bool) -> None:
    for folder in (session.logs, models):
        folder.mkdir(parents=True, exist_ok=True)
    for job in jobs:
        if missing := missing_for(job):
            session.note(f"{job.title}: not run, since it needs {' and '.join(missing)}.")
    jobs = [job for job in jobs if not missing_for(job)]
    unbuilt = dict.fromkeys(job.policy for job in jobs if not (models / job.policy).exists())
    build, log = (
        [sys.executable, "-m", "benchmarks.gpu.shapes", models, *unbuilt],
        session.logs / "models.log",
    )
    # The models are built during the tests, which are not timed.
    with started(build, log) if unbuilt else nullcontext() as building:
        if with_tests:
            _test(session)
        if building is not None:
            succeeds(building, log, session.allowance)
    for job in jobs:
        _measure(session, job, models)


def _flags() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make test-gpu ARGS=", description=__doc__)
    add = parser.add_argument
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu rehearses every job on a tiny model")
    add("--minutes", type=float, default=8, help="the deadline for everything; by default 8")
    add("--only", nargs="+", metavar="TEXT", help="only the jobs whose title holds one of these, or 'tests'")
    add("--out", type=Path, default=HOME / "gpu", help="the folder for results and logs")
    add("--models", type=Path, default=HOME / "shaped", help="where the random models are kept (20 GB)")
    flags = parser.parse_args()
    flags.jobs = [job for job in JOBS if not flags.only or any(text in job.title for text in flags.only)]
    flags.with_tests = not flags.only or "tests" in flags.only
    if not (flags.jobs or flags.with_tests):
        parser.error(f"--only fits none of: tests; {'; '.join(job.title for job in JOBS)}")
    if 60 * flags.minutes < _SECONDS_TO_END + _SHORTEST_JOB:
        parser.error(f"--minutes {flags.minutes:g} leaves no time for a job")
    return flags


def main() -> None:
    began, flags = time.monotonic(), _flags()
    jobs = [job.changed({"device": flags.device, "threads": cores()}) for job in flags.jobs]
    if flags.device == "cpu":
        device, jobs = "the CPU, with a tiny model for every shape", list(map(rehearsed, jobs))
    elif (device := _gpu_name()) is None:
        print("Skipped: torch sees no GPU. ARGS='--device cpu' rehearses the jobs on a tiny model.")
        return
    elif device == "Apple's MPS":
        jobs = []  # It gets the tests only.
    if missing := [package for package in _PACKAGES if not find_spec(package)]:
        raise SystemExit(
            f"{sys.executable} lacks {', '.join(missing)}. Install those, or run `make install`."
        )
    # kleash itself need not be installed.
    paths = filter(None, [str(ROOT / "src"), os.environ.get("PYTHONPATH")])
    os.environ.update(_OFFLINE, PYTHONPATH=os.pathsep.join(paths))
    session = Session(device, flags.out.resolve(), 60 * flags.minutes, began)
    run(session, jobs, flags.models.resolve(), flags.with_tests)
    print(session.summary, end="")
    if session.has_failed:
        raise SystemExit(f"Something failed. The logs are in {session.logs}.")


def _gpu_name() -> str | None:
    try:
        import torch
    except ImportError:
        raise SystemExit(f"{sys.executable} has no torch. Run `make install`.") from None
    if torch.cuda.is_available():
        return torch.cuda.get_device_name()
    return "Apple's MPS" if torch.backends.mps.is_available() else None


if __name__ == "__main__":
    try:
        main()
    except KeyboardInterrupt:
        raise SystemExit("Stopped. What was measured is in summary.md, under --out.") from None
