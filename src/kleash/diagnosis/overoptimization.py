"""The finding that more reward bought worse replies, in the exported model or in steps that were undone."""

from dataclasses import asdict
from typing import Any

from kleash.diagnosis import guard
from kleash.diagnosis.case import Case
from kleash.diagnosis.finding import Example, Finding
from kleash.diagnosis.history import History, Look
from kleash.diagnosis.judging import judge_values
from kleash.diagnosis.notation import number
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.statistics import Change
from kleash.diagnosis.symptoms import pick_examples


def find_overoptimization(case: Case, pairing: Pairing) -> Finding | None:
    history, reward, judge = case.history, case.figures.reward, case.figures.judge
    if history and history.stopped and history.looks:
        return _undone(history)
    if reward is None or not reward.rose:
        return None
    if case.fall and history:
        sentence = f"The reward rose, but {case.fall}."
        return _between(history.looks[0], case.fall.peak, case.fall.latest, sentence, case.fall.judge)
    if judge and judge.fell:
        sentence = (
            f"The reward rose from {number(reward.before)} to {number(reward.after)}, while the judge fell "
            f"from {number(judge.before)} to {number(judge.after)}."
        )
        before, after = judge_values(pairing)
        examples = pick_examples(pairing, before[pairing.partners] - after)
        return Finding("over-optimization", sentence, _evidence(reward, judge), examples)
    return None


def _undone(history: History) -> Finding:
    looks = history.looks
    start = history.start or looks[0]
    kept = next((look for look in looks[1:] if look.step == history.exported_step), start)
    # The last look's test is the most lenient, so it finds whatever stopped the run.
    reason = guard.review(looks, len(looks), history.start).reason or "the replies were getting worse"
    sentence = (
        f"The guard stopped the run at step {looks[-1].step} and went back to step {kept.step}: {reason}."
    )
    return _between(looks[0], kept, looks[-1], sentence)


def _between(start: Look, peak: Look, latest: Look, sentence: str, judge: Change | None = None) -> Finding:
    """The evidence from a run's best look to its last."""
    pairing = pair(peak.replies, latest.replies)
    now = judge_values(pair(start.replies, latest.replies))
    then = now[0] if peak is start else judge_values(pair(start.replies, peak.replies))[1]
    rewards = pairing.values(lambda reply: reply.reward)
    examples: tuple[Example, ...] = pick_examples(pairing, then[pairing.partners] - now[1]) or pick_examples(
        pairing, rewards[1] - rewards[0][pairing.partners]
    )
    evidence = _evidence(pairing.compare(*rewards), judge or pairing.compare(then, now[1]))
    return Finding(
        "over-optimization", sentence, {"from_step": peak.step, "to_step": latest.step, **evidence}, examples
    )


def _evidence(reward: Change | None, judge: Change | None) -> dict[str, Any]:
    return {"reward": asdict(reward) if reward else None, "judge": asdict(judge) if judge else None}
