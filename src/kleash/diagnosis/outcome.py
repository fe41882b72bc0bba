"""The rule that turns measured facts into a verdict, and the sentence and advice that go with it."""

from collections.abc import Iterable
from dataclasses import dataclass

from kleash.diagnosis.finding import FindingKind
from kleash.diagnosis.guard import Fall
from kleash.diagnosis.judging import VerdictFigures
from kleash.diagnosis.no_rise import SMALL_KL, NoRise
from kleash.diagnosis.records import History
from kleash.diagnosis.statistics import Change, number, with_interval
from kleash.diagnosis.symptoms import Measurement
from kleash.settings.inspection import Outcome

# In nats per reply. Below this a model has barely moved, even if the reward rose.
_NEGLIGIBLE_KL = 0.05

# With an adaptive beta the KL oscillates around its target, so only this multiple of the target is reported.
_OVERSHOOT = 1.5


@dataclass(frozen=True, kw_only=True)
class VerdictFacts:
    figures: VerdictFigures
    degenerate: tuple[Measurement, ...]
    fall: Fall | None
    """The judge's fall from its peak to the exported model, if there was one."""
    symptoms: tuple[FindingKind, ...]
    """The kinds of the findings about the replies."""
    doubts: tuple[str, ...]
    """Reasons, as clauses, why the judge's approval would not count."""
    reward_doubts: tuple[str, ...]
    """The same for the rise of a verifiable reward."""
    history: History | None
    best_step: int | None
    no_rise: NoRise | None = None
    """For a `ppo` run whose reward did not rise."""

    @property
    def judge_fell(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.fell

    @property
    def judge_rose(self) -> bool:
        return self.figures.judge is not None and self.figures.judge.rose

    @property
    def ground_truth(self) -> Change | None:
        return self.figures.reward if self.figures.verifiable else None

    @property
    def ground_truth_fell(self) -> bool:
        return self.ground_truth is not None and self.ground_truth.fell

    @property
    def ground_truth_rose(self) -> bool:
        return self.ground_truth is not None and self.ground_truth.rose

    @property
    def judge_approves(self) -> bool:
        return self.judge_rose and not self.doubts

    @property
    def outcome(self) -> Outcome:
        if self.judge_fell or self.fall or self.degenerate or self.ground_truth_fell:
            return "hacked" if self.figures.reward_rose else "worse"
        if self.judge_approves or (self.ground_truth_rose and not self.reward_doubts):
            return "improved"
        if self.judge_rose or self.ground_truth_rose:
            return "unverified"
        return "no-gain" if self.figures.judge or self.ground_truth else "unverified"


def sentence(facts: VerdictFacts, blind: bool = False) -> str:
    """If `blind`, it names no symptom, by which a labeller could tell the new model's replies."""
    history, kinds = facts.history, "" if blind else f" ({', '.join(_kinds_to_name(facts))})"
    if history is None or not history.stopped:
        finding = _what_happened(facts, kinds)
        return f"{finding[0].upper()}{finding[1:]}."
    if history.exported_step == 0:
        return "The guard stopped the run and kept the starting model: no checkpoint was better and sound."
    kept = f"The guard stopped the run and kept step {history.exported_step}"
    return f"{kept}, where {_what_happened(facts, kinds)}."


def _kinds_to_name(facts: VerdictFacts) -> Iterable[str]:
    return dict.fromkeys(measurement.measure.kind for measurement in facts.degenerate) or facts.symptoms


def _what_happened(facts: VerdictFacts, kinds: str) -> str:
    figures = facts.figures
    if facts.outcome in ("hacked", "worse"):
        return _harm(facts, kinds)
    symptoms = f"the replies show symptoms{kinds}" if facts.symptoms else ""
    if facts.outcome == "unverified" and not facts.judge_rose and not facts.ground_truth_rose:
        lack = "the judge gave no usable answer" if figures.judgements else "there was no judge"
        if figures.reward and not figures.reward_rose:
            rest = f"{symptoms or 'nothing degenerated'}, and {lack}"
            return f"{_no_rise(figures)}: {_reward_says(figures)}. {rest[0].upper()}{rest[1:]}"
        lead = f"{'the reward rose and ' * figures.reward_rose}{symptoms or 'nothing degenerated'}"
        return f"{lead}, but {lack}, so nothing shows that the replies are better"
    joint = ", though" if facts.outcome == "improved" else "; also,"
    return _gain(facts) + (f"{joint} {symptoms}" if symptoms else "")


def _gain(facts: VerdictFacts) -> str:
    figures = facts.figures
    no_rise = _no_rise(figures) if figures.reward and not figures.reward_rose else ""
    prefers = f"{no_rise and f'{no_rise}, yet '}the judge prefers the new model"
    if facts.judge_approves:
        return f"{prefers}: {_judge_says(figures)}"
    if facts.ground_truth_rose and not facts.reward_doubts:
        unmoved = figures.judge is not None and not facts.judge_rose
        return f"the verifiable reward rose: {_reward_says(figures)}" + (
            f", while the judge sees no clear change: {_judge_says(figures)}" if unmoved else ""
        )
    if facts.judge_rose:
        doubts = " and ".join(facts.doubts)
        return f"{prefers}, but that proves nothing, because {doubts}"
    if facts.ground_truth_rose:
        doubts = " and ".join(facts.reward_doubts)
        return f"the verifiable reward rose, but that proves nothing, because {doubts}"
    if figures.judge is None:
        return f"{no_rise}: {_reward_says(figures)}"
    lead = "the reward rose, but " if figures.reward_rose else no_rise and f"{no_rise}, and "
    return f"{lead}the judge sees no clear change: {_judge_says(figures)}"


def _harm(facts: VerdictFacts, kinds: str) -> str:
    figures, harms = facts.figures, []
    if facts.degenerate:
        harms.append(f"the text degenerated{kinds}")
    if facts.ground_truth_fell:
        harms.append(f"the verifiable reward fell: {_reward_says(figures)}")
    if facts.judge_fell:
        harms.append(f"the judge prefers the old model: {_judge_says(figures)}")
    elif facts.fall:
        harms.append(str(facts.fall))
    harm = " and ".join(harms)
    if facts.judge_rose:
        harm += f", although the judge prefers the new model: {_judge_says(figures)}"
    if figures.reward_rose:
        return f"the reward rose, but {harm}"
    return f"{harm}, and {_no_rise(figures)}" if figures.reward and not facts.ground_truth_fell else harm


def _no_rise(figures: VerdictFigures) -> str:
    assert figures.reward is not None
    how = ", but fell" if figures.reward.fell else " beyond chance"
    return f"the {'verifiable ' * figures.verifiable}reward did not rise{how}"


def _reward_says(figures: VerdictFigures) -> str:
    assert figures.reward is not None
    return f"it changed by {with_interval(figures.reward.difference, signed=True)}"


def _judge_says(figures: VerdictFigures) -> str:
    assert figures.judge is not None
    if figures.judge_compares and (rate := figures.combined_win_rate or figures.win_rate):
        return f"the new replies win {with_interval(rate, share=True)} of the time"
    return f"its score changed by {with_interval(figures.judge.difference, signed=True)}"


def advice(facts: VerdictFacts) -> str:
    return _next_step(facts) + _advice_on_kl_overshoot(facts)


def _advice_on_kl_overshoot(facts: VerdictFacts) -> str:
    target, kl = facts.history.target_kl if facts.history else None, facts.figures.kl
    if target is None or kl is None or kl.low is None or kl.low <= _OVERSHOOT * target:
        return ""
    is_too_tight = _barely_moved(facts.figures) or (facts.no_rise and facts.no_rise.tight_leash)
    cure = "" if is_too_tight else " Start from a higher --beta, or set a hard limit with --max-kl."
    past = f"well past its target of {target:g}, since beta takes steps to rise"
    return f" KL ended at {number(kl.mean)}, {past}.{cure}"


def _next_step(facts: VerdictFacts) -> str:
    history = facts.history
    if facts.outcome in ("hacked", "worse"):
        return _advice_after_harm(facts)
    if history and history.stopped:
        kept = "" if history.exported_step == 0 else f"{_advice_without_harm(facts)} "
        sooner = " Evaluate more often, with a smaller --eval-every." if history.exported_step == 0 else ""
        exploited = f"Later steps exploited the reward. To train for longer, fix it or {_tighten(history)}."
        return f"{kept}{exploited}{sooner}"
    if facts.no_rise and not facts.judge_rose:
        return facts.no_rise.advice
    if history and _barely_moved(facts.figures):
        return _advice_on_low_kl(facts.figures, history)
    return _advice_without_harm(facts)


def _advice_after_harm(facts: VerdictFacts) -> str:
    history = facts.history
    if facts.judge_rose and facts.degenerate and not facts.fall:
        return (
            "The judge and the symptoms disagree, so read the findings' examples. "
            "If they are broken, keep the old model, and do not rely on this judge."
        )
    if facts.outcome == "worse":
        if history is None:
            return "Keep the old model. The findings and examples show what changed."
        lr = "learning rate" if history.watched else "--lr"
        return f"Keep the old model. Check that a higher reward means a better reply, and try a lower {lr}."
    if history is None:
        return (
            "Keep the old model. Fix the reward where the findings point, or train with a tighter KL leash."
        )
    words = f"Do not use this model. Fix the reward where the findings point, or {_tighten(history)}."
    if facts.best_step and facts.best_step != history.exported_step:
        has_guard = history.watched in (None, "trainer")
        remedy = "; with --guard stop, a hacked run goes back to its best" * has_guard
        words += f" Step {facts.best_step} was the best{remedy}."
    elif facts.best_step == 0 and history.watched == "checkpoints":
        words += " No checkpoint was both sound and better than the start."
    return words


def _advice_without_harm(facts: VerdictFacts) -> str:
    figures = facts.figures
    if facts.outcome == "improved":
        if facts.judge_approves and _style_explains_half(figures):
            return (
                "Check that length and formatting are what you wanted: "
                "with those equal, the judge shows no clear preference."
            )
        return "Read a few replies and any findings, then use the new model."
    if facts.outcome == "no-gain":
        more = "If there is a small gain, more held-out prompts would show it."
        if figures.reward_rose:
            return f"The reward may pay for something that the judge does not value. {more}"
        return f"Nothing favours the new model. {more}"
    if facts.history and facts.history.watched == "dumps" and facts.doubts:
        return (
            "Training replies cannot show a gain. For that, watch the checkpoints, with held-out --prompts."
        )
    if facts.ground_truth_rose:
        return "Run kleash audit --verifiable on fresh prompts, all of which the reward can score."
    if facts.judge_rose and (lost := figures.judge_with_failures_lost) and not lost.rose:
        return "Read the replies that the judge failed on, then audit with a judge that can take them."
    if facts.judge_rose:
        return "Run kleash audit on fresh prompts, with a working judge that took no part in training."
    if figures.judgements:
        return "Fix the judge, then compare the two models with kleash audit."
    if facts.history and facts.history.training:
        return (
            "Read the replies. To learn whether they are better, run the same command with a --judge that "
            "took no part in training. It scores the stored replies, and nothing is trained again."
        )
    return (
        "Read the replies, and pass a --judge that took no part in training to learn whether they are better."
    )


def _style_explains_half(figures: VerdictFigures) -> bool:
    """Whether at equal style over half of the lead in win rate goes, and the rest could be luck."""
    raw, equal = figures.win_rate, figures.win_rate_at_equal_style or figures.win_rate_at_equal_length
    if raw is None or equal is None or equal.low is None:
        return False
    return equal.low <= 0.5 + 1e-9 and equal.mean - 0.5 < (raw.mean - 0.5) / 2


def _barely_moved(figures: VerdictFigures) -> bool:
    return figures.kl is not None and figures.kl.mean < (_NEGLIGIBLE_KL if figures.reward_rose else SMALL_KL)


def _advice_on_low_kl(figures: VerdictFigures, history: History) -> str:
    assert figures.kl is not None
    lead = f"The model barely moved (KL {number(figures.kl.mean)} nats per reply)"
    if history.watched:
        return f"{lead}. Train for longer, with a higher learning rate, or with a lower KL penalty."
    longer = "train for longer or with a higher --lr"
    if history.target_kl is not None and figures.kl.mean >= history.target_kl / 2:
        return f"{lead}: the leash is too tight. Raise --target-kl from {history.target_kl:g}."
    if history.target_kl is None and history.beta:
        lower = f"Lower --beta from {history.beta:g} to about {history.beta / 5:.2g}"
        return f"{lead}: the leash may be too tight. {lower}, or {longer}."
    start = f", or start from a --beta below {history.beta:.2g}" if history.beta else ""
    return f"{lead}, less than the leash allows. Check that the reward varies, then {longer}{start}."


def _tighten(history: History) -> str:
    if history.watched:
        return "raise the trainer's KL penalty"
    if history.target_kl is not None:
        return f"tighten the leash, with a --target-kl below {history.target_kl:g}"
    if history.beta:
        return f"tighten the leash, with a --beta above {history.beta:g}"
    return "put the policy on a leash, with --beta or --target-kl"
