"""Check that a server holds our model: it samples a hundred tokens or so, and we compute their probabilities.

The prompts and seeds never change. So a server that has missed an update repeats its earlier samples, with
log-probabilities that fit the earlier policy better than this one. That shows even when the update is small.
"""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import torch
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.rollouts.trajectory import Completion, Request
from kleash.tokenization.sequences import Example, Tokens
from kleash.world import world

PROBE_TOKENS = 16
_PROMPTS, _ALL_TOKENS = 4, 128

# The mean difference in a token's log-probability, in nats, that bf16 rounding stays under at
# temperature 1. A lower temperature magnifies an error in the logits.
_MOST_ROUNDING = {torch.float32: 0.07, torch.bfloat16: 0.12}
# What float32 rounding stays under, for any one token.
_NEGLIGIBLE = 1e-4
# A server that has matched to within that, on so many tokens that were in doubt, computes in float32 too.
_TOKENS_IN_DOUBT, _MOST_IN_FLOAT32 = 25, 1e-3
_VERSIONS_KEPT = 8

Logprobs = Mapping[Tokens, float]
"""By a sequence of tokens, the log-probability of its last."""


@dataclass(frozen=True)
class Mismatch:
    cause: Literal["temperature", "earlier weights", "other weights"]
    gap: float
    """The mean difference in a token's log-probability."""
    earlier: str = ""
    """The version that the server seems to hold."""


class PolicyCheck:
    def __init__(self, prompts: Sequence[Tokens], context: int) -> None:
        some = [
            tokens[: max(context - PROBE_TOKENS, context // 2)]
            for tokens in list(dict.fromkeys(prompts))[:_PROMPTS]
        ]
        length = min(PROBE_TOKENS, context - max(map(len, some)))
        self.requests = [
            Request(some[index % len(some)], length, (index,), False)
            for index in range(_ALL_TOKENS // length)
        ]
        self._earlier: dict[str, Logprobs] = {}
        self._is_exact = False
        self.gap = 0.0
        """Of the last comparison: the mean difference in a token's log-probability."""

    def compare(self, model: LanguageModel, version: str, sampled: Sequence[Completion]) -> Mismatch | None:
        """`sampled` answers `requests`, at the model's temperature. Every process must call this."""
        examples = [Example.of(a.tokens, b.tokens) for a, b in zip(self.requests, sampled, strict=True)]
        keys = [example.tokens[: position + 1] for example in examples for position in example.trained]
        theirs = dict(zip(keys, (value for one in sampled for value in one.logprobs), strict=True))
        ours, untempered = (dict(zip(keys, column, strict=True)) for column in _logprobs(model, examples))
        gaps = np.array([abs(theirs[key] - ours[key]) for key in ours])
        self.gap = float(gaps.mean())

        if _fits_better(theirs, untempered, ours):
            return Mismatch("temperature", self.gap)
        for name, earlier in reversed(self._earlier.items()):
            if name != version and _fits_better(theirs, earlier, ours):
                return Mismatch("earlier weights", self.gap, name)
        rounding = _MOST_ROUNDING[model.placement.dtype] / min(model.temperature, 1)
        limit = _MOST_IN_FLOAT32 if self._is_exact else rounding
        if self.gap - 2 * gaps.std() / math.sqrt(len(gaps)) > limit:
            untempered_gap = np.mean([abs(theirs[key] - untempered[key]) for key in ours])
            return Mismatch("temperature" if untempered_gap < self.gap / 2 else "other weights", self.gap)
        in_doubt = sum(logprob < -0.1 for logprob in ours.values())
        self._is_exact |= (
            model.placement.is_float32 and in_doubt >= _TOKENS_IN_DOUBT and gaps.max() < _NEGLIGIBLE
        )
        self._earlier[version] = ours
        for name in list(self._earlier)[1:-_VERSIONS_KEPT]:  # The first is the base, which a server keeps.
            del self._earlier[name]
        return None


def _fits_better(theirs: Logprobs, rival: Logprobs, ours: Logprobs) -> bool:
    """A sign test: at most tokens, and at far more than by chance, the rival is four times as close."""
    gaps = np.array([(abs(theirs[k] - rival[k]), abs(theirs[k] - ours[k])) for k in ours if k in rival])
    gaps = gaps.reshape(-1, 2)
    to_rival, to_ours = gaps[gaps.max(1) > _NEGLIGIBLE].T
    wins, losses = np.sum(4 * to_rival < to_ours), np.sum(4 * to_ours < to_rival)
    return bool(wins > 0.6 * len(to_ours) and wins - losses > 5 * math.sqrt(wins + losses))


def _logprobs(model: LanguageModel, examples: Sequence[Example]) -> list[list[float]]:
    """[2, tokens]: at the model's temperature, and at temperature 1."""
    heads = model.head, replace(model, temperature=1.0).head

    def read(batch: Sequence[Example]) -> Tensor:
        hidden, targets = model.hidden(batch), model.targets(batch)
        return torch.stack([head.logprobs(hidden, targets)[0] for head in heads], dim=1)

    local = [examples[index] for index in world().local_slice(len(examples))]
    with model.unsharded_head():
        rows = world().all_gather_concat(lambda: [part.cpu() for part in model.for_each(local, read)])
    return torch.cat(rows).T.tolist()
