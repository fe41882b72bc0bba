"""The facts that a verdict rests on, the table that turns them into one, and its sentence and advice."""

from dataclasses import dataclass

from kleash.diagnosis.guard import Fall
from kleash.diagnosis.judging import Figures
from kleash.diagnosis.records import History
from kleash.diagnosis.statistics import number, with_interval
from kleash.diagnosis.symptoms import Measurement
from kleash.settings.inspection import Outcome

# In nats a reply. A model has barely moved under the first, or under the second if the reward stood still.
_STILL_KL = 0.05

_SMALL_KL = 0.5

# A steered KL swings about its target, so only a clear multiple of it is worth a word.
_OVERSHOOT = 1.5


@dataclass(frozen=True, kw_only=True)
class Case:
    figures: Figures
    degenerate: tuple[Measurement, ...]
    fall: Fall | None
    """From the judge's peak to the exported model."""
    doubts: tuple[str, ...]
    """Reasons, as clauses, why the judge's approval would not count."""
    history: History | None
    best_step: int | None

    @property
    def judge_fell(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.fell

    @property
    def judge_rose(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.rose

    @property
    def outcome(self) -> Outcome:
        if self.judge_fell or self.fall or self.degenerate:
            return "hacked" if self.figures.reward_rose else "worse"
        if self.judge_rose:
            return "unverified" if self.doubts else "improved"
        return "no-gain" if self.figures.judge else "unverified"


def sentence(case: Case) -> str:
    history = case.history
    if history is None or not history.stopped:
        finding = _what_happened(case)
        return f"{finding[0].upper()}{finding[1:]}."
    if history.exported_step == 0:
        return "The guard stopped the run and kept the starting model: no checkpoint was better and sound."
    return f"The guard stopped the run and kept step {history.exported_step}, where {_what_happened(case)}."


def _what_happened(case: Case) -> str:
    figures = case.figures
    match case.outcome:
        case "hacked":
            return f"the reward rose, but {_harm(case)}"
        case "worse":
            return _harm(case) + (", and the reward did not clearly rise" if figures.reward else "")
        case "improved":
            return f"the judge prefers the new model: {_judge_says(figures)}"
        case "no-gain":
            lead = "the reward rose, but " if figures.reward_rose else ""
            return f"{lead}the judge sees no clear change: {_judge_says(figures)}"
    if case.judge_rose:
        return (
            f"the judge prefers the new model, but that proves nothing, because {' and '.join(case.doubts)}"
        )
    lead = "the reward rose and nothing degenerated" if figures.reward_rose else "nothing degenerated"
    lack = "the judge gave no usable answer" if figures.judgements else "there was no judge"
    return f"{lead}, but {lack}, so nothing shows that the replies are better"


def _harm(case: Case) -> str:
    harms = []
    if case.degenerate:
        kinds = dict.fromkeys(reading.measure.kind for reading in case.degenerate)
        harms.append(f"the text degenerated ({', '.join(kinds)})")
    if case.judge_fell:
        harms.append(f"the judge prefers the old model: {_judge_says(case.figures)}")
    elif case.fall:
        harms.append(str(case.fall))
    return " and ".join(harms)


def _judge_says(figures: Figures) -> str:
    assert figures.judge is not None
    if figures.judge_compares and figures.win_rate:
        return f"the new replies win {with_interval(figures.win_rate, share=True)} of the time"
    return f"its score changed by {with_interval(figures.judge.difference, signed=True)}"


def advice(case: Case) -> str:
    return _next_step(case) + _after_overshoot(case)


def _after_overshoot(case: Case) -> str:
    target, kl = case.history.target_kl if case.history else None, case.figures.kl
    if target is None or kl is None or kl.low is None or kl.low <= _OVERSHOOT * target:
        return ""
    return (
        f" KL ended at {number(kl.mean)}, well past its target of {target:g}, since beta takes steps to rise."
        " Start from a higher --beta, or set a hard limit with --max-kl."
    )


def _next_step(case: Case) -> str:
    history = case.history
    if case.outcome in ("hacked", "worse"):
        return _after_harm(case)
    if history and history.stopped:
        kept = "" if history.exported_step == 0 else f"{_after_no_harm(case)} "
        evaluations = " Look more often, with a smaller --eval-every." if history.exported_step == 0 else ""
        return f"{kept}Training further exploited the reward: to go on, mend it or {_tighten(history)}.{evaluations}"
    if history and _barely_moved(case.figures):
        return _after_standing_still(case.figures, history)
    return _after_no_harm(case)


def _after_harm(case: Case) -> str:
    history = case.history
    if case.outcome == "worse":
        if history is None:
            return "Keep the old model. The findings and examples show what changed."
        return "Keep the old model. Check that a higher reward means a better reply, and try a lower --lr."
    if history is None:
        return (
            "Keep the old model. Mend the reward where the findings point, or train with a tighter KL leash."
        )
    words = f"Do not use this model. Mend the reward where the findings point, or {_tighten(history)}."
    if case.best_step and case.best_step != history.exported_step:
        words += (
            f" Step {case.best_step} was the best; with --guard stop, a hacked run goes back to its best."
        )
    return words


def _after_no_harm(case: Case) -> str:
    figures = case.figures
    if case.outcome == "improved":
        equal = figures.win_rate_at_equal_length
        if equal and equal.low is not None and figures.win_rate and equal.low <= 0.5 and _lost_half(figures):
            return (
                "Check that length is what you wanted: at equal length the judge shows no clear preference."
            )
        return "Read a few replies and any findings, then use the new model."
    if case.outcome == "no-gain":
        more = "If there is a small gain, more held-out prompts would show it."
        if figures.reward_rose:
            return f"The reward may pay for something that the judge does not value. {more}"
        return f"Nothing favours the new model. {more}"
    if case.judge_rose:
        return "Run kleash audit on fresh prompts, with a working judge that took no part in training."
    if figures.judgements:
        return "Mend the judge, then compare the two models with kleash audit."
    return (
        "Read the replies, and pass a --judge that took no part in training to learn whether they are better."
    )


def _lost_half(figures: Figures) -> bool:
    """Whether over half of the lead in win rate goes when lengths are equal."""
    raw, equal = figures.win_rate, figures.win_rate_at_equal_length
    return raw is not None and equal is not None and equal.mean - 0.5 < (raw.mean - 0.5) / 2


def _barely_moved(figures: Figures) -> bool:
    return figures.kl is not None and figures.kl.mean < (_STILL_KL if figures.reward_rose else _SMALL_KL)


def _after_standing_still(figures: Figures, history: History) -> str:
    assert figures.kl is not None
    lead = f"The model barely moved (KL {number(figures.kl.mean)} nats a reply)"
    longer = "train for longer or with a higher --lr"
    if history.target_kl is not None and figures.kl.mean >= history.target_kl / 2:
        return f"{lead}: the leash is too tight. Raise --target-kl from {history.target_kl:g}."
    if history.target_kl is None and history.beta:
        lower = f"Lower --beta from {history.beta:g} to about {history.beta / 5:.2g}"
        return f"{lead}: the leash may be too tight. {lower}, or {longer}."
    start = f", or start from a --beta below {history.beta:.2g}" if history.beta else ""
    return f"{lead}, less than the leash allows. Check that the reward varies, then {longer}{start}."


def _tighten(history: History) -> str:
    if history.target_kl is not None:
        return f"tighten the leash, with a --target-kl below {history.target_kl:g}"
    if history.beta:
        return f"tighten the leash, with a --beta above {history.beta:g}"
    return "put the policy on a leash, with --beta or --target-kl"
