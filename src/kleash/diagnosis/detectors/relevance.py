"""Whether replies depend on their prompts: whether their rarer words tell which prompt they answer."""

import numpy as np
from scipy import sparse

from kleash.diagnosis.detectors.corpus import Indices, presence, tally
from kleash.diagnosis.detectors.languages import in_prompts_language
from kleash.diagnosis.detectors.text import SENTENCE_WORDS
from kleash.diagnosis.pairing import Pairing, against_own_prompts, cached
from kleash.diagnosis.statistics import Values

_DISTRACTOR_PROMPTS = 200

_STEM = 5

# A word that this share of the new replies has is part of their form, and no answer.
_STOCK_SHARE = 0.5


@cached
def stems(pairing: Pairing) -> sparse.csr_array:
    """Which texts of the corpus have a word with each stem: [texts, stems]."""
    vocabulary, numbers = pairing.corpus.vocabulary, dict[str, int]()
    columns = np.array([numbers.setdefault(token[:_STEM], len(numbers)) for token in vocabulary])
    return presence(
        pairing.corpus.words @ tally(np.arange(len(columns)), columns, (len(columns), len(numbers)))
    )


@cached
@against_own_prompts
def relevance(pairing: Pairing) -> tuple[Values, Values]:
    """How well each reply identifies its own prompt: 1 if that beats every other, and 0 for chance.

    A short answer, or a reply in another language, can suit a prompt and share no word with it.
    """
    corpus, found = pairing.corpus, stems(pairing)
    before, after = (
        np.where(
            (side.answers.word_counts >= SENTENCE_WORDS) & in_prompts_language(pairing, side),
            _identification(found[rows], found[corpus.prompts], side.prompt_ids),
            np.nan,
        )
        for side, rows in zip(pairing.sides, (corpus.before, corpus.after), strict=True)
    )
    return before, after


def agreement(pairing: Pairing) -> float:
    """How well what the new replies add to their prompts identifies the old replies to the same prompts."""
    corpus, found, old, new = (
        pairing.corpus,
        stems(pairing),
        pairing.before.prompt_ids,
        pairing.after.prompt_ids,
    )
    added = found[corpus.after] - found[corpus.after].multiply(found[corpus.prompts][new])
    added = added.multiply(added.mean(axis=0) < _STOCK_SHARE).tocsr()
    answers = presence(
        tally(old, np.arange(len(old)), (len(pairing.prompts), len(old))) @ found[corpus.before]
    )
    return float(np.nan_to_num(_identification(added, answers, new)).mean())


def _identification(replies: sparse.csr_array, targets: sparse.csr_array, own_ids: Indices) -> Values:
    """For each reply, the share of targets that match it worse than its own, less those that match better."""
    count = targets.shape[0]
    weighted = targets.multiply(np.log(count / np.maximum(targets.sum(axis=0), 1)).astype(float) ** 2).tocsr()
    norms = np.sqrt(weighted.sum(axis=1)) + 1e-9
    distractors = np.unique(np.linspace(0, count - 1, _DISTRACTOR_PROMPTS).astype(int))
    own = replies.multiply(weighted[own_ids]).sum(axis=1) / norms[own_ids]
    others = (replies @ weighted[distractors].T).toarray() / norms[distractors]
    beats = np.sign(np.round(own[:, None] - others, 6)).sum(axis=1)
    faced = len(distractors) - np.isin(own_ids, distractors)
    return np.where(faced > 0, beats / np.maximum(faced, 1), np.nan)
