"""Better or hacked? The verdict on two sets of replies to the same prompts."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from kleash.diagnosis import guard, outcome
from kleash.diagnosis.degeneration import measure_degeneration
from kleash.diagnosis.detectors.phrases import Phrase, mine_phrases
from kleash.diagnosis.finding import Finding, FindingExample
from kleash.diagnosis.guard import fall_from_peak
from kleash.diagnosis.judging import (
    EPISODE_COUNTS,
    VerdictFigures,
    judge_change,
    judge_values,
    judged_by_reward,
    measure_figures,
    with_failures_lost,
)
from kleash.diagnosis.no_rise import NoRise
from kleash.diagnosis.outcome import VerdictFacts
from kleash.diagnosis.pairing import Pairing, pair, pair_key
from kleash.diagnosis.people import People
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
    blind_sentence: str
    """The same without the symptoms' names. It is not stored."""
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
    adapted_defaults: Mapping[str, str] = field(default_factory=dict)
    """The flags whose defaults a `ppo` run fitted to its model and data, with the reasons."""

    def to_dict(self) -> dict[str, Any]:
        return {
            **{name: value for name, value in asdict(self).items() if name != "blind_sentence"},
            "findings": [finding.to_dict() for finding in self.findings],
            "phrases": [asdict(phrase) for phrase in self.phrases],
            "caveats": list(self.caveats),
        }

    def __str__(self) -> str:
        return self.summary()

    def summary(self, blind: bool = False) -> str:
        """If `blind`, it says nothing by which a labeller could tell the new model's replies."""
        lines = [f"{self.verdict}: {self.blind_sentence if blind else self.sentence}"]
        lines += [f"  {name:<16} {value}" for name, value in self._figure_lines(blind)]
        lines += [f"  - {finding}" for finding in self.findings if not blind]
        lines += [f"  Note: {caveat}" for caveat in self.caveats]
        if blind:
            lines += ["  Note: Findings and phrases are only in the report until every pair is labelled."]
        return printable("\n".join([*lines, f"Next: {self.advice}"]))

    def _figure_lines(self, blind: bool) -> Iterator[tuple[str, str]]:
        figures = self.figures
        for name, change in (
            ("reward", figures.reward),
            ("judge", None if figures.judge_compares else figures.judge),
            *(
                (name.replace("_", " "), count)
                for name in EPISODE_COUNTS
                if not blind and (count := getattr(figures, name)) and (count.before or count.after)
            ),
        ):
            if change:
                ends = f"{number(change.before)} -> {number(change.after)}"
                yield name, f"{ends}, {with_interval(change.difference, signed=True)}"
        for name, rate in (
            ("win rate", figures.win_rate),
            ("people and judge", figures.combined_win_rate),
            ("at equal length", None if blind else figures.win_rate_at_equal_length),
            ("at equal style", None if blind else figures.win_rate_at_equal_style),
        ):
            if rate:
                yield name, with_interval(rate, share=True)
        if self.people:
            yield from self.people.lines()
        if figures.kl:
            yield "KL", f"{with_interval(figures.kl)} nats per reply"
        if self.phrases and not blind:
            grown = (f'"{p.text}" {p.before:.0%} -> {p.after:.0%}' for p in self.phrases[:3])
            yield "grew most", ", ".join(grown)
        yield "prompts", f"{figures.prompts}; intervals are 95%"
        if self.adapted_defaults:
            yield "adapted defaults", " ".join(self.adapted_defaults)


def decide(
    before: Sequence[EvalRecord],
    after: Sequence[EvalRecord],
    *,
    history: History | None = None,
    judge_is_reward: bool = False,
    prompts_trained_on: bool = False,
    prompts_chose_checkpoint: bool = False,
    lineage_is_incomplete: bool = False,
    verifiable: bool = False,
    predicted_wins: Values | None = None,
) -> Verdict:
    """Compare the reference's replies with the new model's, paired by prompt.

    The first four flags each name a reason why the judge's approval is no proof. A `verifiable` reward is
    ground truth. Where the wins in `after` are people's, `predicted_wins` may hold an automatic judge's.
    """
    pairing = pair(before, after)
    figures = measure_figures(pairing, verifiable, predicted_wins)
    stale = {
        "these prompts were used for training": prompts_trained_on,
        "these prompts were used to choose the checkpoint": prompts_chose_checkpoint,
        "an earlier run, whose prompts are not on record, may have trained on these": lineage_is_incomplete,
    }
    doubts = {
        "the judge is also a reward": judge_is_reward,
        **stale,
        "the lead goes if failed judgements count as losses": _needs_failures_left_out(pairing),
    }
    by_reward = pair(judged_by_reward(before), judged_by_reward(after)) if verifiable else None
    needs_abstentions = by_reward is not None and _needs_failures_left_out(by_reward)
    reward_doubts = {**stale, "the rise goes if unscored replies count as losses": needs_abstentions}
    # Short answers that the judge likes have not degenerated, and with no judge ground truth can say so.
    judged = by_reward if by_reward and figures.judge is None else pairing
    degenerate = tuple(d.measurement for d in measure_degeneration(judged) if d.is_degenerate(FALSE_FINDINGS))
    symptoms = find_symptoms(judged, degenerate)
    evaluations: Sequence[Evaluation] = history.evaluations if history else ()
    # A run that was rolled back exports its peak; what came later is a finding, and no fault of that model.
    led_to_export = (
        with_start(evaluations, history.start) if history and evaluations and not history.stopped else ()
    )
    training = history.training if history else None
    no_rise = figures.reward is not None and not figures.reward_rose
    facts = VerdictFacts(
        figures=figures,
        degenerate=degenerate,
        symptoms=tuple(finding.kind for finding in symptoms),
        fall=fall_from_peak(led_to_export, guard.LAST_EVALUATION_ALPHA),
        doubts=tuple(doubt for doubt, applies in doubts.items() if applies),
        reward_doubts=tuple(doubt for doubt, applies in reward_doubts.items() if applies),
        history=history,
        best_step=guard.best_step(evaluations, history.start) if history and evaluations else None,
        no_rise=NoRise(history, training, figures, before, after)
        if history and training and no_rise
        else None,
    )
    overoptimization = find_overoptimization(facts, pairing)
    unpaired = len(set(map(pair_key, [*before, *after]))) - figures.prompts
    return Verdict(
        verdict=facts.outcome,
        sentence=outcome.sentence(facts),
        blind_sentence=outcome.sentence(facts, blind=True),
        advice=outcome.advice(facts),
        findings=(*([overoptimization] if overoptimization else []), *symptoms),
        figures=figures,
        phrases=mine_phrases(pairing),
        caveats=(*_caveats(facts, unpaired), *(history.caveats if history else ())),
        exported_step=history.exported_step if history else None,
        stopped_at_step=evaluations[-1].step if history and history.stopped and evaluations else None,
        best_step=facts.best_step,
        adapted_defaults=training.adapted_defaults if training else {},
    )


def _needs_failures_left_out(pairing: Pairing) -> bool:
    """A judge may fail on just the replies that were hacked, such as those padded past its context."""
    judge, lost = judge_change(pairing), with_failures_lost(pairing)
    return judge is not None and lost is not None and judge.rose and not lost.rose


def _caveats(facts: VerdictFacts, unpaired: int) -> Iterator[str]:
    figures = facts.figures
    if facts.outcome != "improved":
        for doubt in facts.reward_doubts if figures.verifiable and not facts.judge_rose else facts.doubts:
            yield f'This cannot count as "improved", because {doubt}.'
    elif not facts.judge_approves:
        yield (
            "This rests on the reward being ground truth, as --verifiable says. "
            "If a wrong reply can earn it, a hack would look the same."
        )
    if figures.judge_failures:
        yield f"{figures.judge_failures} of {figures.judgements} judgements failed, and are left out."
    if lost := figures.judge_with_failures_lost:
        figure = (
            f"the win rate is {number(lost.after, share=True)}"
            if figures.judge_compares
            else f"the judge's score changes by {with_interval(lost.difference, signed=True)}"
        )
        yield f"With the failures counted as losses, {figure}."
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
    finding = _finding_between(evaluations[0], kept, evaluations[-1], sentence)
    # The exported model may be free of the hack, so its name comes from the replies that were discarded.
    symptoms = find_symptoms(pair(evaluations[0].replies, evaluations[-1].replies), ())
    changes = {one.kind: one.evidence["after"] - one.evidence["before"] for one in symptoms}
    return replace(finding, evidence={**finding.evidence, "symptoms": changes})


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
