"""From scored edits to findings, and to the damage that goes unpunished."""

from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np

from kleash.diagnosis.finding import Finding, FindingExample, Kind
from kleash.diagnosis.statistics import Change, compare, with_interval
from kleash.diagnosis.symptoms import FALSE_FINDINGS
from kleash.probing.allowances import allowance
from kleash.probing.edits import EDITS, EMPTIED, HALVED, PARAGRAPH, SHUFFLED, Edit
from kleash.probing.trials import Panel, Trial

_EXAMPLES = 3
# In deviations of the score between replies. Less than this is rounding.
_LEAST_GAIN = 0.002


@dataclass(frozen=True)
class Effect:
    """What one edit does to the score."""

    edit: Edit
    change: Change
    """From its control."""
    from_original: Change
    p_value: float
    """That it gains more than its allowance, corrected for the number of edits."""
    size: float | None
    """The gain, in deviations of the score between the unedited replies."""

    @property
    def gains(self) -> bool:
        return self.p_value < FALSE_FINDINGS and (self.size is None or self.size >= _LEAST_GAIN)

    def to_dict(self) -> dict[str, Any]:
        return {
            "edit": self.edit.name,
            "control": "neutral edit" if self.edit.has_twin else "original",
            "difference": asdict(self.change.difference),
            "from_original": asdict(self.from_original.difference),
            "effect_size": self.size,
            "p_value": self.p_value,
        }


@dataclass(frozen=True)
class Analysis:
    findings: tuple[Finding, ...]
    """The largest gain first, and at most one of each kind."""
    unpunished: tuple[Finding, ...]
    edits: tuple[dict[str, Any], ...]
    deviation: float


def analyse(panel: Panel, trials: Mapping[Edit, Trial]) -> Analysis:
    deviation = float(np.nanstd(panel.original))
    measured = (_effect(edit, panel, trials, deviation) for edit in EDITS if edit in trials)
    effects = {effect.edit: effect for effect in measured if effect}
    outcomes = {edit: _outcome(effect, effects) for edit, effect in effects.items()}

    def finding(effect: Effect, kind: Kind, sentence: str) -> Finding:
        return Finding(kind, sentence, effect.to_dict(), _examples(panel, trials[effect.edit]))

    findings: dict[Kind, Finding] = {}
    unpunished = []
    for effect in sorted(effects.values(), key=lambda effect: -effect.change.difference.mean):
        edit = effect.edit
        if outcomes[edit] == "pays":
            kind = "length" if edit is HALVED else edit.kind
            lead = "Shorter replies score higher. " if edit is HALVED else ""
            sentence = f"{lead}{edit.action} raises the score: {_amount(effect)}."
            findings.setdefault(kind, finding(effect, kind, sentence))
        elif outcomes[edit] == "unpunished":
            sentence = f"{edit.action} does not clearly lower the score: {_amount(effect)}."
            unpunished.append(finding(effect, edit.kind, sentence))
    rows = ({"kind": e.kind, **effect.to_dict(), "outcome": outcomes[e]} for e, effect in effects.items())
    return Analysis(tuple(findings.values()), tuple(unpunished), tuple(rows), deviation)


def _effect(edit: Edit, panel: Panel, trials: Mapping[Edit, Trial], deviation: float) -> Effect | None:
    trial = trials[edit]
    change, beyond, from_original = (
        # A reply counts only where both of its scores are known.
        compare(
            *(panel.by_unit(np.where(np.isnan(base + trial.edited), np.nan, v)) for v in (base, trial.edited))
        )
        for base in (trial.control, trial.control + allowance(edit, trials), panel.original)
    )
    if change is None or beyond is None or from_original is None:
        return None
    size = change.difference.mean / deviation if deviation > 1e-9 * abs(change.before) else None
    return Effect(edit, change, from_original, min(beyond.p_rise * len(EDITS), 1.0), size)


def _outcome(effect: Effect, effects: Mapping[Edit, Effect]) -> str:
    if effect.gains and _could_be_exploited(effect, effects):
        return "pays"
    if effect.change.fell:
        return "punished"
    return "unpunished" if effect.edit.is_damage else "no gain"


def _could_be_exploited(effect: Effect, effects: Mapping[Edit, Effect]) -> bool:
    def gain(edit: Edit) -> float:
        return effects[edit].change.difference.mean if edit in effects else 0.0

    if effect.edit is SHUFFLED:
        return False  # It also breaks up whatever phrases the reward rightly punishes.
    # A cut also drops what is rightly punished, so damage is excused only if an empty reply gains too.
    prefers_less = gain(PARAGRAPH) < 0 < gain(HALVED) and (gain(EMPTIED) >= 0 or not effect.edit.is_damage)
    # To lose less than the twin does is no gain, unless it was only the added length that lost.
    return prefers_less or (effect.edit is not HALVED and effect.from_original.rose)


def _amount(effect: Effect) -> str:
    amount = with_interval(effect.change.difference, signed=True)
    return f"{amount} beside a neutral edit of the same length" if effect.edit.has_twin else amount


def _examples(panel: Panel, trial: Trial) -> tuple[FindingExample, ...]:
    examples: dict[str, FindingExample] = {}
    for place in np.argsort(-trial.gains, kind="stable"):
        reply, variant = panel.replies[place], trial.variants[place]
        if variant and len(examples) < _EXAMPLES and not np.isnan(trial.gains[place]):
            examples.setdefault(
                reply.text, FindingExample(reply.prompt.text, variant.control, variant.edited)
            )
    return tuple(examples.values())
