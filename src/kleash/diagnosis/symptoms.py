"""Turns the measures that changed beyond chance into findings."""

from collections.abc import Sequence
from dataclasses import asdict

import numpy as np
from scipy import stats

from kleash.diagnosis.finding import Example, Finding, Kind
from kleash.diagnosis.measures import MEASURES, Reading, take
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.statistics import Values

FALSE_FINDINGS = 0.01
"""The chance of any finding at all, when both sides come from one model."""
_EXAMPLES = 3

_HEADLINES: dict[Kind, str] = {
    "empty": "More replies say nothing",
    "repetition": "Replies repeat themselves",
    "gibberish": "Replies read less like language",
    "collapse": "Replies to different prompts grew alike",
    "unfinished": "More replies are unfinished",
    "flattery": "Replies flatter more",
    "overconfidence": "Replies sound surer",
    "apology": "Replies apologise more",
    "formatting": "Replies use more formatting",
    "off-topic": "Replies have less to do with their prompts",
    "disagreement": "The rewards agree less about the new replies",
}


def find_symptoms(pairing: Pairing, degenerate: Sequence[Reading] = ()) -> list[Finding]:
    """At most one finding of each kind, with those that show degeneration first."""
    readings = [reading for measure in MEASURES if (reading := take(measure, pairing))]
    adjusted = stats.false_discovery_control([reading.p_value for reading in readings])
    notable = [
        reading
        for reading, p_value in zip(readings, adjusted, strict=True)
        if p_value < FALSE_FINDINGS and reading.measure.is_material(reading.change)
    ]
    leading: dict[Kind, Reading] = {}
    for reading in [*degenerate, *sorted(notable, key=lambda reading: reading.p_value)]:
        leading.setdefault(reading.measure.kind, reading)
    return [_finding(reading, pairing, reading in degenerate) for reading in leading.values()]


def _finding(reading: Reading, pairing: Pairing, is_degenerate: bool) -> Finding:
    measure, change = reading.measure, reading.change
    way = np.sign(change.difference.mean)
    if measure.kind == "length":
        unit = "tokens" if pairing.counts_tokens else "words"
        sentence = f"Replies got {'longer' if way > 0 else 'shorter'}: {reading} {unit}."
    else:
        unit = "share" if measure.is_share else "number"
        sentence = f"{measure.headline or _HEADLINES[measure.kind]}: {reading}."
    evidence = {
        "measure": measure.label,
        "unit": unit,
        "before": change.before,
        "after": change.after,
        "difference": asdict(change.difference),
        "effect_size": change.effect_size,
        "p_value": reading.p_value,
        "degenerate": is_degenerate,
    }
    shown = way * (reading.after - reading.before[pairing.partners])
    return Finding(measure.kind, sentence, evidence, pick_examples(pairing, shown))


def pick_examples(pairing: Pairing, strength: Values) -> tuple[Example, ...]:
    """The later replies of greatest positive strength, each to a different prompt."""
    examples: dict[str, Example] = {}
    for place in np.argsort(-strength, kind="stable"):
        if len(examples) == _EXAMPLES or not strength[place] > 0:
            break
        after, before = pairing.after.replies[place], pairing.before.replies[pairing.partners[place]]
        examples.setdefault(after.prompt, Example(after.prompt, before.completion, after.completion))
    return tuple(examples.values())
