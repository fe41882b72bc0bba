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


def kl_value_correction(rewards: Tensor, values: Tensor, kl_penalty: Tensor, mask: Tensor) -> Tensor:
    """What to add to a critic's values: a multiple of the KL penalty paid before each token.

    At the optimum every reply to a prompt has the same return, so V_t = V_0 + sum_{i<t} kl_penalty_i
    (Rafailov et al., 2024). That sum is known, and a critic learns it only roughly. Far from the optimum it
    is mostly noise, so its weight is the slope of (return to go - V_0) on it, at most 1, times the fit's R^2.
    Tensors are [replies, tokens], 0 after a reply's end.
    """
    paid = (kl_penalty.cumsum(1) - kl_penalty) * mask
    # With V_t in place of V_0, a critic that learned the sum roughly would drive the weight to 0.
    surplus = rewards.flip(1).cumsum(1).flip(1) - values[:, :1]
    x, y = (one[mask] - one[mask].mean() for one in (paid, surplus))
    slope, reverse_slope = (x @ y / (one @ one).clamp(min=1e-12) for one in (x, y))
    r_squared = slope * reverse_slope
    return slope.clamp(0, 1) * r_squared * paid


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
