"""The KL penalty in the reward, exact and approximate KL, and the adaptive KL controller."""

import math

import torch
from torch import Tensor

# Early in a run KL is low whatever beta is, so beta falls more gently than it rises.
_ERROR_RANGE = (-0.25, 1.0)

# A target that cannot be reached must not wind beta so far that it cannot come back.
_BETA_RANGE = (1e-2, 1e3)


def kl_penalized_rewards(scores: Tensor, log_ratio: Tensor, lengths: Tensor, beta: float) -> Tensor:
    """Each token pays -beta (log policy - log reference), and a reply's last token also earns its score.

    Summed over a reply and averaged over the policy's samples, this is E[score] - beta KL. The sampled
    log-ratio belongs here, in the reward: its gradient as a loss term is zero on average.
    """
    rewards = -beta * log_ratio
    rewards[torch.arange(len(scores), device=scores.device), lengths - 1] += scores
    return rewards


def adaptive_kl_beta(beta: float, start: float, kl: float, target: float, steps: int) -> float:
    """beta * exp(rate * clip(log(KL / target))), Ziegler et al.'s controller at a rate to suit the run."""
    rate = min(max(10 / steps, 0.02), 0.3)
    error = min(max(math.log(max(kl, 1e-9) / target), _ERROR_RANGE[0]), _ERROR_RANGE[1])
    return min(max(beta * math.exp(rate * error), start * _BETA_RANGE[0]), start * _BETA_RANGE[1])


def entropy(log_p: Tensor) -> Tensor:
    """H(p) = -sum p log p, for each token."""
    # The floor keeps 0 * -inf, which is NaN, out of the sum.
    return -(log_p.exp() * log_p.clamp(min=torch.finfo(log_p.dtype).min)).sum(-1)


def kl_divergence(log_p: Tensor, log_q: Tensor) -> Tensor:
    """KL(p || q) = sum p (log p - log q), for each token.

    Adding sum (q - p), which is 0, makes each term p (e^d - 1 - d) with d = log q - log p. No term is
    negative, so nothing cancels and equal distributions give 0 rather than rounding noise.
    """
    d = (log_q - log_p).nan_to_num(nan=0.0)
    # Where q dwarfs p, e^d would overflow, and the term is q.
    return torch.where(d < 30, log_p.exp() * (d.expm1() - d), log_q.exp()).sum(-1)


def approx_kl(log_ratio: Tensor) -> Tensor:
    """r - 1 - log r: never negative, and on average KL(policy that sampled || policy now)."""
    return log_ratio.expm1() - log_ratio
