"""Time until the objective reaches its target, over the seeds."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.results import Result
from benchmarks.summary.tables import Row, cases, figure, spread, table


def learning_tables(results: Sequence[Result]) -> list[str]:
    rows = []
    for case in cases(results):
        sides = [[one for one in case if one.job.name == name] for name in {one.job.name: 0 for one in case}]
        peers = [runs for runs in sides if runs[0].job.side == "peer"]
        fastest = min(peers, key=lambda runs: fmean(map(_seconds, runs)), default=[])
        rows += [_row(runs, [] if runs in peers else fastest) for runs in sides]
    return [table(rows)]


def _seconds(run: Result) -> float:
    return sum(run.column("seconds"))


def _row(runs: Sequence[Result], peer: Sequence[Result]) -> Row:
    job, seconds = runs[0].job, [_seconds(run) for run in runs]
    return {
        "Case": job.case,
        "Side": job.name,
        "Batch, epochs, minibatches, rate": f"{job.batch_size}, {job.epochs}, {job.minibatches}, {job.lr:g}",
        "Reached": f"{job.target} in {sum(run.reached for run in runs)} of {len(runs)} runs",
        "Replies": ", ".join(
            f"{'' if run.reached else 'over '}{len(run.steps) * job.batch_size}" for run in runs
        ),
        "Seconds": spread(fmean(seconds), seconds),
        "Seconds with start-up": figure(fmean(run.seconds for run in runs)),
        "Times sooner": _sooner(runs, peer) if peer else "",
    }


def _sooner(runs: Sequence[Result], peer: Sequence[Result]) -> str:
    """A run that gave up has no time of its own, only a lower bound."""
    if not all(run.reached for run in runs):
        return "not known"
    ratios = [_seconds(theirs) / _seconds(ours) for theirs in peer for ours in runs]
    bound = "" if all(run.reached for run in peer) else "at least "
    return bound + spread(fmean(map(_seconds, peer)) / fmean(map(_seconds, runs)), ratios)
