"""Better or hacked? The verdict on two sets of replies to the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from kleash.diagnosis import guard, wording
from kleash.diagnosis.case import Case
from kleash.diagnosis.degeneration import assess
from kleash.diagnosis.figures import Figures, measure_figures
from kleash.diagnosis.finding import Finding
from kleash.diagnosis.history import History, Look, course
from kleash.diagnosis.notation import number, with_interval
from kleash.diagnosis.observation import Observation
from kleash.diagnosis.overoptimization import find_overoptimization
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.peak import fall_from_peak
from kleash.diagnosis.people import People
from kleash.diagnosis.phrases import Phrase, mine_phrases
from kleash.diagnosis.statistics import FEWEST_PROMPTS
from kleash.diagnosis.symptoms import FALSE_FINDINGS, find_symptoms
from kleash.settings.audit import Outcome
from kleash.terminal import printable

_FEW_PROMPTS = 20


@dataclass(frozen=True, kw_only=True)
class Verdict:
    verdict: Outcome
    sentence: str
    advice: str
    findings: tuple[Finding, ...]
    figures: Figures
    phrases: tuple[Phrase, ...]
    caveats: tuple[str, ...]
    """What weakens the evidence."""
    exported_step: int | None = None
    stopped_at_step: int | None = None
    """Where the guard stopped the run, if it did."""
    best_step: int | None = None
    people: People | None = None
    """In an audit that asked people."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **asdict(self),
            "findings": [finding.to_dict() for finding in self.findings],
            "phrases": [asdict(phrase) for phrase in self.phrases],
            "caveats": list(self.caveats),
        }

    def __str__(self) -> str:
        lines = [f"{self.verdict}: {self.sentence}"]
        lines += [f"  {name:<16} {value}" for name, value in self._figure_lines()]
        lines += [f"  - {finding}" for finding in self.findings]
        lines += [f"  Note: {caveat}" for caveat in self.caveats]
        return printable("\n".join([*lines, f"Next: {self.advice}"]))

    def _figure_lines(self) -> Iterator[tuple[str, str]]:
        figures = self.figures
        for name, change in (
            ("reward", figures.reward),
            ("judge", None if figures.judge_compares else figures.judge),
        ):
            if change:
                ends = f"{number(change.before)} -> {number(change.after)}"
                yield name, f"{ends}, {with_interval(change.difference, signed=True)}"
        for name, rate in (
            ("win rate", figures.win_rate),
            ("at equal length", figures.win_rate_at_equal_length),
        ):
            if rate:
                yield name, with_interval(rate, share=True)
        if self.people:
            yield from self.people.lines()
        if figures.kl:
            yield "KL", f"{with_interval(figures.kl)} nats a reply"
        if self.phrases:
            grown = (f'"{p.text}" {p.before:.0%} -> {p.after:.0%}' for p in self.phrases[:3])
            yield "grew most", ", ".join(grown)
        yield "prompts", f"{figures.prompts}; intervals are 95%"


def decide(
    before: Sequence[Observation],
    after: Sequence[Observation],
    *,
    history: History | None = None,
    judge_is_reward: bool = False,
    prompts_trained_on: bool = False,
    prompts_chose_checkpoint: bool = False,
) -> Verdict:
    """Compare the reference's replies with the new model's, paired by prompt.

    Each flag names a reason why the judge's approval is no proof, and rules out `improved`.
    """
    pairing = pair(before, after)
    figures = measure_figures(pairing)
    doubts = {
        "the judge is also a reward": judge_is_reward,
        "these prompts were used for training": prompts_trained_on,
        "these prompts were used to choose the checkpoint": prompts_chose_checkpoint,
        "the judge failed on most prompts": figures.is_mostly_unjudged,
    }
    looks: Sequence[Look] = history.looks if history else ()
    # A run that was rolled back exports its peak; what came later is a finding, and no fault of that model.
    led_to_export = course(looks, history.start) if history and looks and not history.stopped else ()
    case = Case(
        figures=figures,
        degenerate=tuple(d.reading for d in assess(pairing) if d.is_degenerate(FALSE_FINDINGS)),
        fall=fall_from_peak(led_to_export, guard.LAST_LOOK),
        doubts=tuple(doubt for doubt, applies in doubts.items() if applies),
        history=history,
        best_step=guard.best_step(looks, history.start) if history and looks else None,
    )
    overoptimization = find_overoptimization(case, pairing)
    unpaired = len({reply.prompt for reply in [*before, *after]}) - figures.prompts
    return Verdict(
        verdict=case.outcome,
        sentence=wording.sentence(case),
        advice=wording.advice(case),
        findings=(
            *([overoptimization] if overoptimization else []),
            *find_symptoms(pairing, case.degenerate),
        ),
        figures=figures,
        phrases=mine_phrases(pairing),
        caveats=tuple(_caveats(case, unpaired)),
        exported_step=history.exported_step if history else None,
        stopped_at_step=looks[-1].step if history and history.stopped and looks else None,
        best_step=case.best_step,
    )


def _caveats(case: Case, unpaired: int) -> Iterator[str]:
    figures = case.figures
    for doubt in case.doubts:
        yield f'This cannot count as "improved", because {doubt}.'
    if figures.judge_failures:
        yield f"{figures.judge_failures} of {figures.judgements} judgements failed, and are left out."
    if figures.prompts < _FEW_PROMPTS:
        reach = (
            "no change can be told from luck"
            if figures.prompts < FEWEST_PROMPTS
            else "only a large change shows"
        )
        yield f"With {figures.prompts} distinct prompt{'s' * (figures.prompts > 1)}, {reach}. Use 50 or more."
    if unpaired:
        yield f"Prompts that only one side answered are left out: {unpaired}."
