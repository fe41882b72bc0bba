"""From rewards to advantages. Per-token tensors are [replies, tokens] and hold 0 after each reply's end."""

import torch
from torch import Tensor


def gae(rewards: Tensor, values: Tensor, lam: float) -> Tensor:
    """A_t = sum_k lam^k (r_{t+k} + V_{t+k+1} - V_{t+k}), undiscounted, with V = 0 after the end."""
    next_values = torch.nn.functional.pad(values[:, 1:], (0, 1))
    advantages = rewards + next_values - values
    for token in reversed(range(advantages.shape[1] - 1)):
        advantages[:, token] += lam * advantages[:, token + 1]
    return advantages


def rloo_advantages(returns: Tensor) -> Tensor:
    """RLOO: each return minus the mean of the others for its prompt. [prompts, samples]."""
    samples = returns.shape[1]
    return (returns - returns.mean(1, keepdim=True)) * samples / (samples - 1)


def grpo_advantages(returns: Tensor) -> Tensor:
    """GRPO: the returns of each prompt, whitened among themselves. [prompts, samples]."""
    return whiten(returns)


def whiten(values: Tensor) -> Tensor:
    """Mean 0 and deviation 1 along the last dimension. One value, or equal values, give 0."""
    centred = values - values.mean(-1, keepdim=True)
    deviation = centred.square().mean(-1, keepdim=True).sqrt()
    # Differences at the level of rounding must not be blown up into a signal.
    is_signal = deviation > 1e-4 + 1e-6 * values.abs().amax(-1, keepdim=True)
    return torch.where(is_signal, centred / deviation, 0.0)
