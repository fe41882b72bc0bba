"""The KL penalty in the reward, and exact and approximate KL."""

import torch
from torch import Tensor


def kl_penalized_rewards(scores: Tensor, log_ratio: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """The KL penalty: r_t = -beta * log_ratio_t, plus the score at the last token (Ziegler et al., 2019).

    `log_ratio` is log policy - log reference, the k1 estimator, as [replies, tokens] with 0 after a reply's
    end. `scores` and `lengths` are [replies]. The expected sum over a reply is E[score] - beta * KL.
    k1 belongs in the reward: as a term of the loss, its gradient would be zero on average.
    """
    kl_penalty = beta * log_ratio
    rewards = -kl_penalty
    rewards[torch.arange(len(scores), device=scores.device), lengths - 1] += scores
    return rewards


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """The exact KL(p || q) = sum p (log p - log q), from [tokens, vocabulary] to [tokens].

    Adding sum (q - p), which is 0, makes each term p (e^d - 1 - d) with d = log q - log p. No term is
    negative, so nothing cancels and equal distributions give 0 rather than rounding noise.
    """
    d = (log_q - log_p).nan_to_num(nan=0.0)
    # Where q dwarfs p, e^d would overflow, and the term is q.
    return torch.where(d < 30, log_p.exp() * (d.expm1() - d), log_q.exp()).sum(-1)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """The k3 estimator of KL(old || new): r - 1 - log r, with r = new / old (Schulman, 2020).

    `log_ratio` is [tokens], at tokens that the old policy sampled. Unlike -log r, it is never negative.
    """
    return log_ratio.expm1() - log_ratio


def entropy(log_p: Tensor) -> Tensor:
    """H(p) = -sum p log p, from [tokens, vocabulary] to [tokens]."""
    # The floor keeps 0 * -inf, which is NaN, out of the sum.
    return -(log_p.exp() * log_p.clamp(min=torch.finfo(log_p.dtype).min)).sum(-1)
