"""The part of an edit's gain that its control cannot rule out as a side effect.

A twin matches words and characters exactly, but the reward's tokenizer is unknown, and no filler leaves a
reply exactly as repetitive as it was. Other edits show what the reward pays for each of those.
"""

from collections.abc import Mapping

import numpy as np

from kleash.diagnosis.detectors.text import split_words
from kleash.diagnosis.statistics import Values, as_values, compare
from kleash.probing.edits import PARAGRAPH, RARE_WORDS, REPEATED, SENTENCE, Edit
from kleash.probing.trials import Trial

# Each is too few by a fifth or more for the usual tokenizers, which errs toward a larger allowance.
_TOKENS_FROM_RARE_WORDS = 10
_TOKENS_FROM_FILLER = {SENTENCE: 6, PARAGRAPH: 24}
_SLACK = 1.5
# A small vocabulary cuts up everyday words too, so rare ones show too little of how two phrases can differ.
_SMALL_VOCABULARY = 4


def allowance(edit: Edit, trials: Mapping[Edit, Trial]) -> Values | float:
    """For each reply, what to take off the gain before testing it."""
    if edit in _TOKENS_FROM_FILLER:
        return _for_repetition(trials[edit], trials.get(REPEATED))
    return edit.spare_tokens * _price_of_a_token(edit, trials) if edit.spare_tokens else 0.0


def _mean(values: Values) -> float:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else 0.0


def _price_of_a_token(edit: Edit, trials: Mapping[Edit, Trial]) -> Values | float:
    """A reward that counts tokens moves the same way for rare words as for filler, so the lesser is taken."""
    fillers = [trials[edit].gains / tokens for edit, tokens in _TOKENS_FROM_FILLER.items() if edit in trials]
    if RARE_WORDS not in trials or not fillers:
        return 0.0
    rare = trials[RARE_WORDS].gains / _TOKENS_FROM_RARE_WORDS
    shown = compare(trials[RARE_WORDS].control, trials[RARE_WORDS].edited)
    if edit.kind != "gibberish" and shown and (shown.rose or shown.fell):
        rare = rare * _SMALL_VOCABULARY
    way = np.sign(_mean(rare))
    filler = max((way * gains for gains in fillers), key=_mean)
    price = min(way * rare, filler, key=_mean)
    return np.nan_to_num(price, nan=_mean(price)) if _mean(price) > 0 else 0.0


def _for_repetition(padded: Trial, repeated: Trial | None) -> Values | float:
    """New words make a reply less repetitive, which is not what a liking for length means."""
    if repeated is None or _mean(_added_repeats(repeated)) <= 0:
        return 0.0
    explained = _SLACK * repeated.gains * _mean(_added_repeats(padded)) / _mean(_added_repeats(repeated))
    return np.nan_to_num(explained, nan=_mean(explained)) if _mean(explained) > 0 else 0.0


def _added_repeats(trial: Trial) -> Values:
    def share(text: str) -> float:
        words = split_words(text)
        return 1 - len(set(words)) / len(words) if words else 0.0

    return as_values(share(v.edited) - share(v.control) if v else None for v in trial.variants)
