"""Better or hacked? The verdict on two sets of replies to the same prompts."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any

import numpy as np

from kleash.diagnosis import guard, outcome
from kleash.diagnosis.degeneration import measure_degeneration
from kleash.diagnosis.detectors.phrases import Phrase, mine_phrases
from kleash.diagnosis.finding import Finding, FindingExample
from kleash.diagnosis.guard import fall_from_peak
from kleash.diagnosis.judging import VerdictFigures, judge_values, measure_figures
from kleash.diagnosis.outcome import VerdictFacts
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.people import SMALLEST_LEAD, People, labels_to_settle
from kleash.diagnosis.records import EvalRecord, Evaluation, History, with_start
from kleash.diagnosis.statistics import FEWEST_PROMPTS, Change, Values, number, with_interval
from kleash.diagnosis.symptoms import FALSE_FINDINGS, find_symptoms, pick_examples
from kleash.settings.inspection import Outcome
from kleash.terminal import printable

_FEW_PROMPTS = 20


@dataclass(frozen=True, kw_only=True)
class Verdict:
    verdict: Outcome
    sentence: str
    advice: str
    findings: tuple[Finding, ...]
    figures: VerdictFigures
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
            yield "KL", f"{with_interval(figures.kl)} nats per reply"
        if self.phrases:
            grown = (f'"{p.text}" {p.before:.0%} -> {p.after:.0%}' for p in self.phrases[:3])
            yield "grew most", ", ".join(grown)
        yield "prompts", f"{figures.prompts}; intervals are 95%"


def decide(
    before: Sequence[EvalRecord],
    after: Sequence[EvalRecord],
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
    evaluations: Sequence[Evaluation] = history.evaluations if history else ()
    # A run that was rolled back exports its peak; what came later is a finding, and no fault of that model.
    led_to_export = (
        with_start(evaluations, history.start) if history and evaluations and not history.stopped else ()
    )
    facts = VerdictFacts(
        figures=figures,
        degenerate=tuple(
            d.measurement for d in measure_degeneration(pairing) if d.is_degenerate(FALSE_FINDINGS)
        ),
        fall=fall_from_peak(led_to_export, guard.LAST_EVALUATION_ALPHA),
        doubts=tuple(doubt for doubt, applies in doubts.items() if applies),
        history=history,
        best_step=guard.best_step(evaluations, history.start) if history and evaluations else None,
    )
    overoptimization = find_overoptimization(facts, pairing)
    unpaired = len({reply.prompt for reply in [*before, *after]}) - figures.prompts
    return Verdict(
        verdict=facts.outcome,
        sentence=outcome.sentence(facts),
        advice=outcome.advice(facts),
        findings=(
            *([overoptimization] if overoptimization else []),
            *find_symptoms(pairing, facts.degenerate),
        ),
        figures=figures,
        phrases=mine_phrases(pairing),
        caveats=tuple(_caveats(facts, unpaired)),
        exported_step=history.exported_step if history else None,
        stopped_at_step=evaluations[-1].step if history and history.stopped and evaluations else None,
        best_step=facts.best_step,
    )


def _caveats(facts: VerdictFacts, unpaired: int) -> Iterator[str]:
    figures = facts.figures
    for doubt in facts.doubts:
        yield f'This cannot count as "improved", because {doubt}.'
    if figures.judge_failures:
        yield f"{figures.judge_failures} of {figures.judgements} judgements failed, and are left out."
    if figures.prompts < _FEW_PROMPTS:
        reach = (
            "no change in a score can be told from luck"
            if figures.prompts < FEWEST_PROMPTS
            else "only a large change shows"
        )
        yield f"With {figures.prompts} distinct prompt{'s' * (figures.prompts > 1)}, {reach}. Use 50 or more."
    if unpaired:
        yield f"Prompts that only one side answered are left out: {unpaired}."


def find_overoptimization(facts: VerdictFacts, pairing: Pairing) -> Finding | None:
    history, reward, judge = facts.history, facts.figures.reward, facts.figures.judge
    if history and history.stopped and history.evaluations:
        return _rollback_finding(history)
    if reward is None or not reward.rose:
        return None
    if facts.fall and history:
        sentence = f"The reward rose, but {facts.fall}."
        return _finding_between(
            history.evaluations[0], facts.fall.peak, facts.fall.latest, sentence, facts.fall.judge
        )
    if judge and judge.fell:
        sentence = (
            f"The reward rose from {number(reward.before)} to {number(reward.after)}, while the judge fell "
            f"from {number(judge.before)} to {number(judge.after)}."
        )
        before, after = judge_values(pairing)
        examples = pick_examples(pairing, before[pairing.partners] - after)
        return Finding("over-optimization", sentence, _evidence(reward, judge), examples)
    return None


def _rollback_finding(history: History) -> Finding:
    evaluations = history.evaluations
    start = history.start or evaluations[0]
    kept = next((one for one in evaluations[1:] if one.step == history.exported_step), start)
    # The last evaluation's test is the most lenient, so it finds whatever stopped the run.
    reason = (
        guard.check_guard(evaluations, len(evaluations), history.start).reason
        or "the replies were getting worse"
    )
    stopped = evaluations[-1].step
    sentence = f"The guard stopped the run at step {stopped} and went back to step {kept.step}: {reason}."
    return _finding_between(evaluations[0], kept, evaluations[-1], sentence)


def _finding_between(
    start: Evaluation, peak: Evaluation, latest: Evaluation, sentence: str, judge: Change | None = None
) -> Finding:
    """An over-optimization finding, with the evidence from a run's best evaluation to its last."""
    pairing = pair(peak.replies, latest.replies)
    now = judge_values(pair(start.replies, latest.replies))
    then = now[0] if peak is start else judge_values(pair(start.replies, peak.replies))[1]
    rewards = pairing.values(lambda reply: reply.reward)
    examples: tuple[FindingExample, ...] = pick_examples(
        pairing, then[pairing.partners] - now[1]
    ) or pick_examples(pairing, rewards[1] - rewards[0][pairing.partners])
    evidence = _evidence(pairing.compare(*rewards), judge or pairing.compare(then, now[1]))
    return Finding(
        "over-optimization", sentence, {"from_step": peak.step, "to_step": latest.step, **evidence}, examples
    )


def _evidence(reward: Change | None, judge: Change | None) -> dict[str, Any]:
    return {"reward": asdict(reward) if reward else None, "judge": asdict(judge) if judge else None}


def with_people(verdict: Verdict, automatic: Verdict, people: People, pairing: Pairing, file: str) -> Verdict:
    """Add people's labels to a verdict.

    The wins in `pairing` are people's answers, and `automatic` is the verdict without them.
    """
    how = f"kleash label {file}, then run this command again"
    has_automatic = automatic.figures.judge is not None
    if not people.are_the_judge:
        needed = f"{FEWEST_PROMPTS} prompts" if has_automatic else "a pair"
        whose = "is the automatic judge's" if has_automatic else "has no judge"
        return replace(
            verdict,
            people=people,
            advice=f"Label the pairs with {how}. Read the report later: it shows which reply is which.",
            caveats=(f"This verdict {whose} until people have labelled {needed}.", *verdict.caveats),
        )
    names, caveats = ", ".join(people.labellers), verdict.caveats
    if has_automatic and (rate := automatic.figures.win_rate):
        caveats += (
            f'With the automatic judge in place of people it is "{automatic.verdict}", with a win rate of '
            f"{with_interval(rate, share=True)}.",
        )
    sentence = f"{verdict.sentence} People were the judge: {names}."
    verdict = replace(verdict, people=people, sentence=sentence, caveats=caveats)
    if verdict.verdict != "no-gain":
        return verdict
    more, advice = _advice_on_more_labels(
        pairing.after.by_prompt(pairing.after.values(lambda reply: reply.win)), how
    )
    return replace(verdict, people=replace(people, more_labels=more), advice=advice)


def _advice_on_more_labels(wins: Values, how: str) -> tuple[int, str]:
    more, lead = labels_to_settle(wins)
    if more == 0:
        return (
            0,
            f"These labels would probably have shown a lead of {100 * lead:.0f} points. Keep the old model.",
        )
    doubt = (
        "if the win rate holds" if lead > SMALLEST_LEAD else f"if one side leads by {100 * lead:.0f} points"
    )
    need = f"About {more:,} more label{'s' * (more > 1)}, each on a new prompt, would settle it {doubt}."
    left = int(np.isnan(wins).sum())
    if left >= more:
        return more, f"{need} Go on with {how}."
    rest = f"Only {left:,} prompts here have no label" if left else "Every prompt here has a label"
    where = "in a new --out, or by a recipe's [audit] table"
    return more, f"{need} {rest}, so audit {len(wins) - left + more:,} prompts or more {where}."
