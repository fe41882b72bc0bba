"""Stored results as Markdown tables."""

from collections.abc import Sequence

from benchmarks.results import Result
from benchmarks.summary.learning import learning_tables
from benchmarks.summary.scaling import scaling_tables
from benchmarks.summary.speed import speed_tables


def summary(results: Sequence[Result], parts: Sequence[str]) -> str:
    rates = {_placement(one): best_rate(one) for one in results if one.job.part == "machine"}
    blocks = [f"Matrix products on {place}: {rate / 1e9:.0f} GFLOP/s." for place, rate in rates.items()]
    for part in parts:
        of_part = [one for one in results if one.job.part == part]
        # Results from different devices or thread counts are never compared.
        for place in dict.fromkeys(map(_placement, of_part)):
            own = [one for one in of_part if _placement(one) == place]
            if part == "learning":
                tables = learning_tables(own)
            elif part == "scaling":
                tables = scaling_tables(own)
            else:
                tables = speed_tables(own, rates.get(place))
            blocks += [f"### {part}", *tables, f"On {place}. {provenance(own)}"]
    return "\n\n".join(blocks)


def _placement(result: Result) -> str:
    return f"{result.job.device}, threads: {result.job.threads}"


def best_rate(machine: Result) -> float:
    return max(step["flops"] / step["seconds"] for step in machine.steps)


def provenance(results: Sequence[Result]) -> str:
    def line(result: Result) -> str:
        who = f"kleash at {', '.join(commits)}" if result.job.side == "kleash" else "The peer"
        return f"{who}: {', '.join(f'{name} {version}' for name, version in result.versions.items())}."

    commits = dict.fromkeys(one.commit for one in results if one.job.side == "kleash")
    return " ".join(dict.fromkeys(map(line, results)))
