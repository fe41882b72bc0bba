"""Which charts a run gets: its path on held-out prompts, and its training curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from kleash.diagnosis.judging import judge_compares, judge_values
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import Estimate, estimate
from kleash.reporting.charts import Chart, Line, draw
from kleash.reporting.record import Record

_TRAINING = {
    "reward": "Reward",
    "reward_spread": "Spread between the reward's members",
    "kl": "KL from the reference, nats",
    "beta": "Beta, the weight of the leash",
    "loss": "Loss",
    "accuracy": "Pairs in the right order",
    "margin": "Margin",
    "chosen_logprob": "Log-probability of the chosen",
    "rejected_logprob": "Log-probability of the rejected",
    "entropy": "Entropy",
    "length": "Length, tokens",
    "finished": "Replies that finished",
    "clip_fraction": "Tokens clipped",
    "value_loss": "Value loss",
    "update_kl": "KL of each update",
}
_SHARES = ("accuracy", "finished", "clip_fraction", "win")
_HELD_OUT = {
    "reward": "Reward",
    "judge": "Judge's score",
    "win": "Judge: win rate against the reference",
    "fluency": "Fluency: the reference's log-probability of a token",
}


@dataclass(frozen=True)
class Stop:
    """One evaluation along a run's path."""

    step: int
    kl: float | None
    figures: dict[str, Estimate | None]


def trace(record: Record) -> list[Stop]:
    """The watched prompts at each look. A run that has no looks has its two ends."""
    evaluations = [(evaluation.step, evaluation.replies) for evaluation in record.evaluations]
    if not evaluations and record.before and record.after:
        evaluations = [(0, record.before), (_exported_step(record) or 0, record.after)]
    if not evaluations:
        return []
    start = evaluations[0][1]
    stops = [_stop(step, start, replies) for step, replies in evaluations]
    figures = stops[0].figures
    if any(stop.figures.get("win") for stop in stops):
        figures = figures | {"win": Estimate(0.5, None, None, 0)}
    return [Stop(0, 0.0, figures), *stops[1:]]


def _stop(step: int, start: Sequence[EvalRecord], replies: Sequence[EvalRecord]) -> Stop:
    pairing = pair(start, replies)
    side = pairing.after
    values = {
        "reward": side.values(lambda reply: reply.reward),
        "win" if judge_compares(pairing) else "judge": judge_values(pairing)[1],
        "fluency": side.values(lambda reply: reply.reference_logprob),
    }
    kl = estimate(side.by_prompt(side.values(lambda reply: reply.kl)))
    figures = {name: estimate(side.by_prompt(found)) for name, found in values.items()}
    return Stop(step, kl.mean if kl else None, figures)


def _exported_step(record: Record) -> int | None:
    return record.verdict.get("exported_step") if record.verdict else None


def path_charts(records: Sequence[Record]) -> list[Chart]:
    """Reward and judge against the square root of KL. Where there is no judge, fluency takes its place."""
    paths = [trace(record) for record in records]
    stops = [stop for path in paths for stop in path]
    names = [name for name in _HELD_OUT if any(stop.figures.get(name) for stop in stops)]
    if "judge" in names or "win" in names:
        names = [name for name in names if name != "fluency"]
    has_kl = any(stop.kl is not None for path in paths for stop in path[1:])
    exported = _exported_step(records[0]) if len(records) == 1 else None
    return [
        draw(
            _HELD_OUT[name],
            [
                _path_line(path, name, has_kl, record, series if len(records) > 1 else place)
                for series, (record, path) in enumerate(zip(records, paths, strict=True))
            ],
            "distance from the reference, √KL" if has_kl else "step",
            is_share=name in _SHARES,
            is_large=True,
            level=0.5 if name == "win" else None,
            ring_label="" if exported is None else f"kept: step {exported}",
        )
        for place, name in enumerate(names if any(len(path) > 1 for path in paths) else [])
    ]


def _path_line(path: Sequence[Stop], name: str, has_kl: bool, record: Record, series: int) -> Line:
    figures = [stop.figures.get(name) for stop in path]
    kept = [place for place, stop in enumerate(path) if stop.step == _exported_step(record)]
    distances = [None if stop.kl is None else math.sqrt(max(stop.kl, 0)) for stop in path]
    return Line(
        x=distances if has_kl else [stop.step for stop in path],
        y=[figure.mean if figure else None for figure in figures],
        low=[figure.low if figure else None for figure in figures],
        high=[figure.high if figure else None for figure in figures],
        series=series,
        ringed=kept[-1] if kept else None,
    )


def training_charts(records: Sequence[Record], only: Sequence[str] | None = None) -> list[Chart]:
    logged = {name for r in records for row in r.metrics for name, value in row.items() if value is not None}
    titles = {name: title for name, title in _TRAINING.items() if name in logged and name in (only or logged)}
    parts = sorted(name for name in logged if name.startswith("reward/"))
    if len(parts) > 1 and only is None:
        titles |= {name: f"Reward: {name.removeprefix('reward/')}" for name in parts}
    return [
        draw(title, _training_lines(records, name), "step", is_share=name in _SHARES)
        for name, title in titles.items()
    ]


def _training_lines(records: Sequence[Record], name: str) -> list[Line]:
    return [
        Line(x=[row["step"] for row in r.metrics], y=[row.get(name) for row in r.metrics], series=series)
        for series, r in enumerate(records)
    ]
