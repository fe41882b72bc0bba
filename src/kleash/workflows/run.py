"""`kleash run`: SFT, reward model and PPO or DPO in a chain, with rounds of fresh comparisons."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from kleash.diagnosis.statistics import Estimate, with_interval
from kleash.errors import KleashError
from kleash.reporting.notebook import inline
from kleash.runs.files import read_json
from kleash.runs.layout import MODEL, REPORT, RESULT, VERDICT
from kleash.runs.rerun import open_rerunnable
from kleash.settings.base import command
from kleash.settings.inspection import Outcomes, exit_code
from kleash.settings.recipe import read_recipe
from kleash.settings.workflows import RunSettings
from kleash.terminal import note, printable
from kleash.workflows.rounds.chain import AUDIT, Chain
from kleash.workflows.rounds.fingerprints import Fingerprints
from kleash.workflows.rounds.inputs import open_inputs
from kleash.workflows.rounds.labels import WaitingForLabels
from kleash.workflows.rounds.stage_cache import StageCache
from kleash.workflows.rounds.summary import conclude, show_progress


@dataclass(frozen=True, kw_only=True)
class RunResult:
    out: Path
    waiting: Path | None
    """The file that people have to label before the run can go on."""
    verdict: str | None = None
    """On the last policy against the starting one. None while the run is waiting."""
    findings: list[dict[str, Any]] = field(default_factory=list, repr=False)
    figures: dict[str, Any] = field(default_factory=dict, repr=False)
    exit_code: int = 0
    """3 for a verdict that `fail_on` names, else 0."""
    _text: str = field(repr=False)

    @property
    def model(self) -> Path:
        return self.out / MODEL

    @property
    def report(self) -> Path:
        return self.out / REPORT

    def _repr_html_(self) -> str | None:
        return inline(self.report)

    def __str__(self) -> str:
        return printable(self._text)


@command(RunSettings)
def run(settings: RunSettings) -> RunResult:
    """Follow a recipe: SFT, then rounds of comparisons, reward model and PPO or DPO, then a verdict."""
    recipe = read_recipe(settings.recipe, settings.out)
    out = Path(recipe.plan.out)
    stage_cache = StageCache(out)
    inputs = open_inputs(recipe, Fingerprints(stage_cache.memo))
    chain = Chain(recipe, inputs, out, stage_cache, show_progress)
    with open_rerunnable("run", recipe.plan) as folder:
        stage_cache.load()  # Another run may have ended since, and now none can start.
        folder.begin({}, {})
        train, kept = len(inputs.prompts.train.records), len(inputs.prompts.verdict.records)
        note(f"{train:,} prompts train, and {kept:,} are kept for the verdict.")
        waiting = None
        try:
            chain.follow()
        except WaitingForLabels as stop:
            waiting = stop
        summary = conclude(chain, waiting)
        stage_cache.save()
        if waiting is not None and settings.fail_on:
            raise KleashError(f"--fail-on has no verdict to check yet. {_waiting(out, waiting)}")
        if waiting is not None:
            return _waiting(out, waiting)
        folder.finish({})
        return _finished(out, summary, settings.fail_on)


def _waiting(out: Path, waiting: WaitingForLabels) -> RunResult:
    lines = [
        f"Waiting for people to label {waiting.missing:,} more pair{'s' * (waiting.missing > 1)}. Run:",
        f"  {waiting.command}",
        "Then run this recipe again, and it goes on.",
        f"Report: {out / REPORT}",
    ]
    return RunResult(out=out, waiting=waiting.file, _text="\n".join(lines))


def _finished(out: Path, summary: Mapping[str, Any], fail_on: Outcomes) -> RunResult:
    verdict = read_json(out / VERDICT)
    lines = [read_json(out / AUDIT / RESULT)["summary"], *summary["sentences"]]
    for row in summary["accuracy"]:
        if "missing" not in (cell := row["cells"][-1]):
            accuracy = with_interval(
                Estimate(cell["mean"], cell["low"], cell["high"], cell["prompts"]), share=True
            )
            lines.append(f"Reward model {row['round']} is right on {accuracy} of the last policy's pairs.")
    text = "\n".join([*lines, f"Report: {out / REPORT}", f"Model: {out / MODEL}"])
    stored = {name: verdict[name] for name in ("verdict", "findings", "figures")}
    return RunResult(
        out=out, waiting=None, exit_code=exit_code(verdict["verdict"], fail_on), _text=text, **stored
    )
