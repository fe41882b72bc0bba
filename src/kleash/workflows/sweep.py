"""`kleash sweep`: one ppo run for each beta, and the one that a judge supports."""

from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any, cast

from kleash.diagnosis.statistics import ONE_SIDED, Estimate, number, with_interval
from kleash.reporting.notebook import inline
from kleash.reporting.reports import SWEEP, write_sweep_report
from kleash.runs.extension import CannotExtend
from kleash.runs.files import write_json
from kleash.runs.layout import RECORD, REPORT
from kleash.runs.rerun import claim, open_rerunnable
from kleash.settings.base import command, rereadable
from kleash.settings.ppo import Optimizing, SweepSettings
from kleash.stages.ppo import PPOResult, ppo
from kleash.terminal import note, printable, warn


@dataclass(frozen=True, kw_only=True)
class SweepResult:
    out: Path
    runs: dict[float, PPOResult] = field(repr=False)
    """By beta, from the tightest leash to the loosest."""
    recommended_beta: float | None
    sentence: str = field(repr=False)

    @property
    def report(self) -> Path:
        return self.out / REPORT

    def _repr_html_(self) -> str | None:
        return inline(self.report)

    def __str__(self) -> str:
        table = [("beta", "verdict", "KL", "reward", "judge"), *(_row(*item) for item in self.runs.items())]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in table]
        if self.recommended_beta is not None:
            lines.append(f"Model: {self.runs[self.recommended_beta].model}")
        return printable("\n".join([self.sentence, *lines, f"Report: {self.report}"]))


@command(SweepSettings)
def sweep(settings: SweepSettings) -> SweepResult:
    """Run ppo at several strengths of the leash, and compare reward, judge and KL."""
    betas = sorted(set(cast(tuple[float, ...], settings.betas)), reverse=True)
    shared = {setting.name: rereadable(getattr(settings, setting.name)) for setting in fields(Optimizing)}
    shared["reward"] = list(shared["reward"])
    with open_rerunnable("sweep", settings) as run:
        claim(run)
        folders = {beta: run.path / f"beta-{beta:.15g}" for beta in betas}
        runs: dict[float, PPOResult] = {}
        # Those that have begun go first: they refuse changed settings, before any new training is wasted.
        for beta in sorted(betas, key=lambda beta: not (folders[beta] / RECORD).exists()):
            note(f"Beta {beta:g}, {len(runs) + 1} of {len(betas)}.")
            try:
                runs[beta] = ppo(**{**shared, "out": folders[beta]}, beta=beta)
            except CannotExtend as stopped:
                warn(f"{folders[beta]} cannot be extended, and stays as it is.")
                runs[beta] = ppo(**{**shared, "out": folders[beta], "steps": stopped.steps}, beta=beta)
            finally:
                # Bad input leaves a new folder as it was found.
                if all(entry.name == RECORD for entry in run.path.glob("[!.]*")):
                    (run.path / RECORD).unlink()
        runs = {beta: runs[beta] for beta in betas}
        recommended, sentence = recommend(runs)
        rows = [
            {"beta": beta, "folder": result.out.name, "verdict": result.verdict, "figures": result.figures}
            for beta, result in runs.items()
        ]
        run.begin({}, {})
        write_json(run.path / SWEEP, {"sentence": sentence, "recommended_beta": recommended, "runs": rows})
        write_sweep_report(run.path)
        run.finish({})
        return SweepResult(out=run.path, runs=runs, recommended_beta=recommended, sentence=sentence)


def recommend(runs: Mapping[float, PPOResult]) -> tuple[float | None, str]:
    """The largest beta that the judge rates about as well as the best, if the gain is significant.

    A verifiable reward takes the judge's place.
    """
    measure = "reward" if any(run.figures.get("verifiable") for run in runs.values()) else "judge"
    judged = {beta: run.figures[measure] for beta, run in runs.items() if run.figures[measure]}
    if not judged:
        return None, (
            "No beta is recommended: a looser leash usually earns more reward, and only a working --judge "
            "can say whether the replies are better."
        )
    improved = [beta for beta in judged if runs[beta].verdict == "improved"]
    supported = [beta for beta in improved if judged[beta]["p_rise"] < ONE_SIDED / len(runs)]
    if not improved:
        return None, 'No beta is recommended: no run is "improved". Each run\'s report says why.'
    if not supported:
        return None, (
            f"No beta is recommended: the {measure}'s gain could be luck, as the best of {len(runs)} runs. "
            "Evaluate on more prompts, with --eval-size."
        )
    gains = {beta: Estimate(**judged[beta]["difference"]) for beta in supported}
    top = max(gains.values(), key=lambda gain: gain.mean)
    # Half way down an interval is about one standard error: no reason to go further from the reference.
    enough = top.mean if top.low is None else (top.mean + top.low) / 2
    best = max(beta for beta, gain in gains.items() if gain.mean >= enough)
    reason = "no other does better" if gains[best] is top else "no looser leash does clearly better"
    sentence = f"Use --beta {best:g}: the {measure} gains {_change(judged[best])}, and {reason}."
    if runs[best].ended_by == "guard":
        sentence += f" That model is from step {runs[best].exported_step}, before the guard stepped in."
    if len(runs) > 1:
        sentence += " The best of several runs is slightly overrated; kleash audit can check it."
    return best, sentence


def _change(change: Mapping[str, Any] | None) -> str:
    return with_interval(Estimate(**change["difference"]), signed=True) if change else "-"


def _row(beta: float, run: PPOResult) -> tuple[str, ...]:
    figures = run.figures
    kl = number(figures["kl"]["mean"])
    return f"{beta:g}", run.verdict, kl, _change(figures["reward"]), _change(figures["judge"])
