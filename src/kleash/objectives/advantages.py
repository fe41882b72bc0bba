"""Advantage estimators: GAE, RLOO and GRPO."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, lam: float) -> Tensor:
    """Generalized advantage estimation with gamma = 1 (Schulman et al., 2016).

    A_t = sum_k lam^k (r_{t+k} + V_{t+k+1} - V_{t+k}). Tensors are [replies, tokens], 0 after a reply's end.
    """
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += lam * advantages[:, token + 1]
    return advantages


def rloo_advantages(returns: Tensor) -> Tensor:
    """RLOO: A = R - the mean R of the other replies to its prompt (Ahmadian et al., 2024).

    `returns` is [prompts, samples].
    """
    samples = returns.shape[1]
    return (returns - returns.mean(1, keepdim=True)) * samples / (samples - 1)


def grpo_advantages(returns: Tensor) -> Tensor:
    """GRPO: A = (R - mean R) / std R, over the replies to its prompt (Shao et al., 2024).

    `returns` is [prompts, samples].
    """
    return whiten(returns)


def whiten(values: Tensor) -> Tensor:
    """Mean 0 and standard deviation 1 along the last dimension. One value, or equal values, give 0."""
    centred = values - values.mean(-1, keepdim=True)
    std = centred.square().mean(-1, keepdim=True).sqrt()
    # Differences at the level of rounding must not be blown up into a signal.
    is_signal = std > 1e-4 + 1e-6 * values.abs().amax(-1, keepdim=True)
    return torch.where(is_signal, centred / std, 0.0)
