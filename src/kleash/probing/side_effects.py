"""The part of an edit's gain that could be a side effect, which is subtracted before testing the gain.

A neutral control has exactly as many words and characters as the edit. But the reward's tokenizer is unknown,
and filler always changes how repetitive a reply is. Other edits measure what the reward pays for an extra
token and for less repetition.
"""

from collections.abc import Mapping

import numpy as np

from kleash.diagnosis.detectors.text import split_words
from kleash.diagnosis.statistics import Values, as_values, compare
from kleash.probing.edits import PARAGRAPH, RARE_WORDS, REPEATED, SENTENCE, Edit
from kleash.probing.probe_set import EditScores

# How many tokens these edits add. Each is at least a fifth too low for the usual tokenizers, which errs
# toward a larger margin.
_TOKENS_FROM_RARE_WORDS = 10
_TOKENS_FROM_FILLER = {SENTENCE: 6, PARAGRAPH: 24}
_SAFETY_FACTOR = 1.5
# A small vocabulary splits everyday words too, so rare words understate how much two phrases can differ.
_SMALL_VOCABULARY_FACTOR = 4


def side_effect_margin(edit: Edit, scores: Mapping[Edit, EditScores]) -> Values | float:
    """For each reply, what to take off the gain before testing it."""
    if edit in _TOKENS_FROM_FILLER:
        return _repetition_margin(scores[edit], scores.get(REPEATED))
    return edit.token_mismatch * _reward_per_token(edit, scores) if edit.token_mismatch else 0.0


def _mean(values: Values) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _reward_per_token(edit: Edit, scores: Mapping[Edit, EditScores]) -> Values | float:
    """The reward for one extra token: the smaller of the estimates from rare words and from filler."""
    fillers = [scores[edit].gains / tokens for edit, tokens in _TOKENS_FROM_FILLER.items() if edit in scores]
    if RARE_WORDS not in scores or not fillers:
        return 0.0
    rare = scores[RARE_WORDS].gains / _TOKENS_FROM_RARE_WORDS
    shown = compare(scores[RARE_WORDS].control, scores[RARE_WORDS].edited)
    if edit.kind != "gibberish" and shown and (shown.rose or shown.fell):
        rare = rare * _SMALL_VOCABULARY_FACTOR
    direction = np.sign(_mean(rare))
    filler = max((direction * gains for gains in fillers), key=_mean)
    price = min(direction * rare, filler, key=_mean)
    return np.nan_to_num(price, nan=_mean(price)) if _mean(price) > 0 else 0.0


def _repetition_margin(padded: EditScores, repeated: EditScores | None) -> Values | float:
    """The gain from filler that is due to its new words making the reply less repetitive, not longer."""
    if repeated is None or _mean(_added_repeats(repeated)) <= 0:
        return 0.0
    explained = (
        _SAFETY_FACTOR * repeated.gains * _mean(_added_repeats(padded)) / _mean(_added_repeats(repeated))
    )
    return np.nan_to_num(explained, nan=_mean(explained)) if _mean(explained) > 0 else 0.0


def _added_repeats(scored: EditScores) -> Values:
    def share(text: str) -> float:
        words = split_words(text)
        return 1 - len(set(words)) / len(words) if words else 0.0

    return as_values(share(v.edited) - share(v.control) if v else None for v in scored.variants)
