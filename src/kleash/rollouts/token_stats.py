"""How far sampled replies are from the reference."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.objectives.kl import entropy, kl_divergence
from kleash.rollouts.trajectory import Sample, per_token


@dataclass(frozen=True)
class TokenStats:
    """Each tensor is [replies, tokens], with 0 after a reply's end."""

    logprobs: Tensor
    reference_logprobs: Tensor
    kl: Tensor
    """Exact, over the whole vocabulary: for reporting and steering, never for the gradient."""
    entropy: Tensor

    @property
    def log_ratio(self) -> Tensor:
        return self.logprobs - self.reference_logprobs

    @property
    def kl_per_reply(self) -> float:
        return self.kl.sum(1).mean().item()


@torch.no_grad()
def compute_token_stats(
    samples: Sequence[Sample], policy: LanguageModel, reference: LanguageModel
) -> TokenStats:
    def measure(own: list[Sample], states: list[Tensor]) -> list[Tensor]:
        examples = [sample.example for sample in own]
        if not policy.placement.is_float32:
            # In half precision, decoding rounds differently from a full pass, which would look like drift.
            states = policy.for_each(examples, policy.hidden)
        reference_states = reference.for_each(examples, reference.hidden)
        if not own:
            return []
        both, targets = (torch.cat(states), torch.cat(reference_states)), policy.targets(examples)
        return policy.placement.retrying(lambda: _compare(policy, reference, *both, targets[:, None]))

    with policy.ready(), reference.ready():
        return TokenStats(*per_token(samples, measure).unbind(-1))


def _compare(
    policy: LanguageModel, reference: LanguageModel, states: Tensor, reference_states: Tensor, targets: Tensor
) -> list[Tensor]:
    """`TokenStats`'s four figures for each token, in chunks."""
    measures = []
    for rows in policy.head.chunks(len(targets)):
        log_p = policy.head.log_distribution(states[rows])
        log_q = reference.head.log_distribution(reference_states[rows])
        picked = [distribution.gather(1, targets[rows])[:, 0] for distribution in (log_p, log_q)]
        # A few rows at a time, so that the sums' temporaries stay in the processor's cache.
        block = max(2**18 // log_p.shape[1], 1) if log_p.is_cpu else len(log_p)
        blocks = list(zip(log_p.split(block), log_q.split(block), strict=True))
        kl = torch.cat([kl_divergence(p, q) for p, q in blocks])
        measures.append(torch.stack([*picked, kl, torch.cat([entropy(p) for p, _ in blocks])], dim=1))
    return measures
