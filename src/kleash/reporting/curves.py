"""A run's charts: its held-out evaluations against KL, and its training curves."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

from kleash.diagnosis.judging import judge_compares, judge_values
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import Evaluation
from kleash.diagnosis.statistics import Estimate, estimate
from kleash.reporting.charts import Chart, Line, draw
from kleash.reporting.record import RunRecord

_TRAINING = {
    "reward": "Reward",
    "reward_spread": "Standard deviation within the reward ensemble",
    "equal_groups": "Groups whose rewards were all equal",
    "kl": "KL from the reference, nats",
    "beta": "Beta, the KL penalty coefficient",
    "loss": "Loss",
    "accuracy": "Preference accuracy",
    "margin": "Margin",
    "chosen_logprob": "Log-probability of the chosen",
    "rejected_logprob": "Log-probability of the rejected",
    "entropy": "Entropy",
    "length": "Length, tokens",
    "finished": "Replies that finished",
    "turns": "Turns per episode",
    "tool_calls": "Tool calls per episode",
    "tool_errors": "Tool errors per episode",
    "hit_turn_limit": "Episodes that hit the turn limit",
    "hit_context_limit": "Episodes that hit the context limit",
    "clip_fraction": "Clip fraction",
    "value_loss": "Value loss",
    "update_kl": "KL from the sampling policy",
}
_SHARES = (
    "accuracy",
    "equal_groups",
    "finished",
    "hit_turn_limit",
    "hit_context_limit",
    "clip_fraction",
    "win",
)
_HELD_OUT = {
    "reward": "Reward",
    "judge": "Judge's score",
    "win": "Judge: win rate against the reference",
    "fluency": "Fluency: the reference's log-probability per token",
    "kl": "KL from the reference, nats",
}


@dataclass(frozen=True)
class EvalPoint:
    """One evaluation, as a point on a chart."""

    step: int
    kl: float | None
    figures: dict[str, Estimate | None]


def trace(record: RunRecord) -> list[EvalPoint]:
    """A point for each evaluation. A run with no periodic evaluations gets its start and its end."""
    evaluations = record.evaluations
    if not evaluations and record.before and record.after:
        evaluations = (Evaluation(0, record.before), Evaluation(_exported_step(record) or 0, record.after))
    if not evaluations:
        return []
    points = [_eval_point(evaluation, evaluations[0]) for evaluation in evaluations]
    figures = points[0].figures
    if any(point.figures.get("win") for point in points):
        figures = figures | {"win": Estimate(0.5, None, None, 0)}
    return [EvalPoint(points[0].step, 0.0, figures), *points[1:]]


def _eval_point(evaluation: Evaluation, start: Evaluation) -> EvalPoint:
    pairing = pair(start.replies, evaluation.replies)
    side = pairing.after
    values = {
        "reward": side.values(lambda reply: reply.reward),
        "win" if judge_compares(pairing) else "judge": judge_values(pairing)[1],
        "fluency": side.values(lambda reply: reply.reference_logprob),
    }
    kl = estimate(side.by_prompt(side.values(lambda reply: reply.kl)))
    figures = {name: estimate(side.by_prompt(found)) for name, found in values.items()}
    return EvalPoint(evaluation.step, kl.mean if kl else None, {**figures, "kl": kl})


def _exported_step(record: RunRecord) -> int | None:
    return record.verdict.get("exported_step") if record.verdict else None


def _marked(record: RunRecord) -> tuple[str, int | None]:
    """The step to point out. Of a folder that was watched, nothing is kept."""
    if record.verdict and record.command == "watch" and "trainer" not in record.settings:
        return "best", record.verdict.get("best_step")
    return "kept", _exported_step(record)


def kl_falls_back(curve: Sequence[EvalPoint]) -> bool:
    """Then KL cannot serve as the axis of a line, which would turn back on itself."""
    return any(later < earlier for earlier, later in pairwise(p.kl for p in curve if p.kl is not None))


def evaluation_charts(records: Sequence[RunRecord], curves: Sequence[Sequence[EvalPoint]]) -> list[Chart]:
    """Reward and judge against the square root of KL. Where there is no judge, fluency takes its place.

    A single run whose KL falls back is drawn by step, and so is its KL.
    """
    points = [point for curve in curves for point in curve]
    names = [name for name in _HELD_OUT if any(point.figures.get(name) for point in points)]
    if "judge" in names or "win" in names:
        names = [name for name in names if name != "fluency"]
    by_step = len(curves) == 1 and kl_falls_back(curves[0])
    names = [name for name in names if name != "kl" or by_step]
    against_kl = not by_step and any(point.kl is not None for curve in curves for point in curve[1:])
    what, marked = _marked(records[0]) if len(records) == 1 else ("", None)
    return [
        draw(
            _HELD_OUT[name],
            [
                _evaluation_line(curve, name, against_kl, record, series if len(records) > 1 else index)
                for series, (record, curve) in enumerate(zip(records, curves, strict=True))
            ],
            "√KL from the reference" if against_kl else "step",
            is_share=name in _SHARES,
            is_large=True,
            level=0.5 if name == "win" else None,
            marker_label="" if marked is None else f"{what}: step {marked}",
        )
        for index, name in enumerate(names if any(len(curve) > 1 for curve in curves) else [])
    ]


def _evaluation_line(
    curve: Sequence[EvalPoint], name: str, against_kl: bool, record: RunRecord, series: int
) -> Line:
    figures = [point.figures.get(name) for point in curve]
    kept = [index for index, point in enumerate(curve) if point.step == _marked(record)[1]]
    distances = [None if point.kl is None else math.sqrt(max(point.kl, 0)) for point in curve]
    return Line(
        x=distances if against_kl else [point.step for point in curve],
        y=[figure.mean if figure else None for figure in figures],
        low=[figure.low if figure else None for figure in figures],
        high=[figure.high if figure else None for figure in figures],
        series=series,
        marked=kept[-1] if kept else None,
    )


def training_charts(records: Sequence[RunRecord], only: Sequence[str] | None = None) -> list[Chart]:
    logged = {name for r in records for row in r.metrics for name, value in row.items() if value is not None}
    titles = {name: title for name, title in _TRAINING.items() if name in logged and name in (only or logged)}
    parts = sorted(name for name in logged if name.startswith("reward/"))
    if len(parts) > 1 and only is None:
        titles |= {name: f"Reward: {name.removeprefix('reward/')}" for name in parts}
    return [
        draw(title, _training_lines(records, name), "step", is_share=name in _SHARES)
        for name, title in titles.items()
    ]


def _training_lines(records: Sequence[RunRecord], name: str) -> list[Line]:
    return [
        Line(x=[row["step"] for row in r.metrics], y=[row.get(name) for row in r.metrics], series=series)
        for series, r in enumerate(records)
    ]
