"""Time and memory for each step, beside the peer's."""

from collections.abc import Sequence
from statistics import fmean

from benchmarks.results import Result
from benchmarks.summary.tables import Row, cases, figure, gigabytes, spread, table

_PHASES = ("sampling", "reference", "reward", "advantages", "update")


def speed_tables(results: Sequence[Result], rate: float | None) -> list[str]:
    costs, work = [], []
    for case in cases(results):
        peers = [one for one in case if one.job.side == "peer"]
        fastest = min(peers, key=lambda one: fmean(_costs(one)), default=None)
        for result in case:
            names = {"Case": result.job.case, "Side": result.job.name}
            costs.append({**names, **_cost(result, None if result in peers else fastest)})
            work.append({**names, **_work(result, rate)})
    return [table(costs), table(work)]


def _costs(result: Result) -> list[float]:
    """Seconds for each step or, for a sampler, for each token."""
    per_token = result.job.task == "sampler"
    return [step["seconds"] / (step["generated"] if per_token else 1) for step in result.steps]


def _cost(result: Result, peer: Result | None) -> Row:
    seconds, peak = result.column("seconds"), result.steps[-1]["peak"]
    is_sampler = result.job.task == "sampler"
    faster = memory = ""
    if peer is not None:
        # Step by step, since a step has the same prompts on both sides.
        theirs, ours = zip(*zip(_costs(peer), _costs(result), strict=False), strict=True)
        ratio = _pace(result) / _pace(peer) if is_sampler else sum(theirs) / sum(ours)
        faster = spread(ratio, [a / b for a, b in zip(theirs, ours, strict=True)])
        memory = f"{peak / peer.steps[-1]['peak']:.2f}"
    return {
        "Seconds a step": spread(fmean(seconds), seconds),
        "Tokens a second": figure(_pace(result)) if is_sampler else "",
        "Times faster": faster,
        "Peak GB": gigabytes(peak),
        "Of the peer's": memory,
        "Peak GB with export and verdict": gigabytes(result.peak) if result.job.whole_run else "",
    }


def _pace(result: Result) -> float:
    return sum(result.column("generated")) / sum(result.column("seconds"))


def _work(result: Result, rate: float | None) -> Row:
    """Means over the steps."""

    def mean(values: Sequence[float]) -> str:
        return figure(fmean(values)) if any(values) else ""

    floor = [flops / rate for flops in result.column("flops")] if rate else []
    return {
        "Tokens given": mean(result.column("given")),
        "Tokens generated": mean(result.column("generated")),
        "Optimizer steps": mean(result.column("optimizer_steps")),
        **{
            f"{phase.title()}, s": mean([phases.get(phase, 0) for phases in result.column("phases")])
            for phase in _PHASES
        },
        "Floor, s": mean(floor),
        "Share of the rate": f"{sum(floor) / sum(result.column('seconds')):.0%}" if floor else "",
    }
