"""The results as Markdown: the three targets, then every job."""

from collections.abc import Mapping, Sequence

from benchmarks.gpu import jobs
from benchmarks.results import Result
from benchmarks.summary import best_rate, provenance
from benchmarks.summary.tables import Row, cases, figure, gigabytes, table

_TIMES_GENERATE = 5
_UPDATE_SHARE = 0.4


def summary(device: str, results: Sequence[Result], notes: Sequence[str]) -> str:
    found = {result.job.title: result for result in results}
    machine = found.pop(jobs.RATE.title, None)
    rate = best_rate(machine) if machine else None
    blocks = [f"On {device}." + (f" Its bf16 products run at {figure(rate / 1e12)} TFLOP/s." if rate else "")]
    if found:
        rows = [_row(result, rate) for case in cases(list(found.values())) for result in case]
        # A rehearsal on the CPU neither meets nor misses a target.
        if all(result.job.device == "cuda" for result in results):
            blocks.append(table(_targets(found, rate)))
        blocks += [table(rows), provenance(list(found.values()))]
    return "\n\n".join([*blocks, "\n".join(f"- {note}" for note in notes)]).rstrip() + "\n"


def _targets(found: Mapping[str, Result], rate: float | None) -> list[Row]:
    ours, theirs, update, quantized = (
        found.get(job.title) for job in (jobs.SAMPLER, jobs.GENERATE, jobs.UPDATE, jobs.QUANTIZED)
    )
    times = _tokens_a_second(ours) / _tokens_a_second(theirs) if ours and theirs else None
    share = _update_share(update, rate) if update else None
    peak = quantized.peak if quantized else None
    targets = {
        f"Sampling at 1.5B is {_TIMES_GENERATE} times as fast as `generate`": (
            times and (f"{times:.2f} times", times >= _TIMES_GENERATE)
        ),
        f"The update at 8B runs at {_UPDATE_SHARE:.0%} of the bf16 rate": (
            share and (f"{share:.1%}", share >= _UPDATE_SHARE)
        ),
        f"A 4-bit run at 8B fits in {jobs.SMALL_CARD_BYTES / 1e9:.0f} GB": (
            peak and (f"{gigabytes(peak)} GB", peak <= jobs.SMALL_CARD_BYTES)
        ),
    }
    return [
        {"Target": target, "Measured": outcome[0], "Met": "yes" if outcome[1] else "no"}
        if outcome
        else {"Target": target, "Measured": "not measured"}
        for target, outcome in targets.items()
    ]


def _row(result: Result, rate: float | None) -> Row:
    first, last = result.steps[0], result.steps[-1]
    update_share = _update_share(result, rate)
    return {
        "Case": result.job.case,
        "Side": result.job.name,
        "Tokens a second": figure(_tokens_a_second(result)),
        "Seconds a step": figure(last["seconds"]),
        "First step": figure(first["seconds"]),
        "Update, s": figure(last["phases"]["update"]) if "update" in last["phases"] else "",
        "Peak GB": gigabytes(result.peak),
        "Step's share of the rate": (
            f"{last['flops'] / last['seconds'] / rate:.0%}" if rate and "flops" in last else ""
        ),
        "Update's share": "" if update_share is None else f"{update_share:.0%}",
    }


def _tokens_a_second(result: Result) -> float:
    last = result.steps[-1]
    return last["generated"] / last["phases"]["sampling"]


def _update_share(result: Result, rate: float | None) -> float | None:
    last = result.steps[-1]
    return last["update_flops"] / last["phases"]["update"] / rate if rate and "update_flops" in last else None
