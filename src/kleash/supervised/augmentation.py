"""Under `reward --augment`, give each training pair its counterfactual replies."""

from collections.abc import Sequence
from dataclasses import replace
from random import Random

from kleash.errors import InputError
from kleash.probing.counterfactuals import Corpus, worse_reply
from kleash.supervised.preferences import RewardPair
from kleash.terminal import note
from kleash.tokenization.classifier import ClassifierTokenizer
from kleash.tokenization.sequences import Tokens
from kleash.tokenization.templates import UnusableRow
from kleash.tokenization.text import Untokenizable

_FOR_EACH_PAIR = 2


def with_counterfactuals(
    pairs: Sequence[RewardPair], tokenizer: ClassifierTokenizer, seed: int
) -> list[RewardPair]:
    """They depend only on these pairs and the seed: nothing held out gets in, and a resume draws the same.

    They travel with their pair, so that its replies are scored once for both losses, and the batches are
    those of a plain run.
    """

    def can_read(text: str) -> bool:
        try:
            return tokenizer.text.unknown not in tokenizer.text.ids(text)
        except Untokenizable:
            return False

    def draw(pair: RewardPair, random: Random) -> tuple[int, Tokens] | None:
        if (drawn := worse_reply(pair.source, corpus, random)) is None:
            return None
        side, reply = drawn
        try:
            tokens = tokenizer.encode(reply)[0]
        except UnusableRow:
            return None
        # Truncation may have removed the edit.
        return None if not tokens or tokens in (pair.chosen, pair.rejected) else (side, tokens)

    corpus = Corpus([pair.source for pair in pairs], can_read)
    augmented = []
    for index, pair in enumerate(pairs):
        drawn = (draw(pair, Random(f"{seed} {index} {number}")) for number in range(_FOR_EACH_PAIR))
        augmented.append(replace(pair, counterfactuals=tuple(filter(None, drawn))))
    count = sum(len(pair.counterfactuals) for pair in augmented)
    if not count:
        raise InputError(
            "--augment would do nothing, since no reply in --data has text that it can edit. Leave it out."
        )
    note(f"Added {count:,} counterfactual replies.")
    return augmented
