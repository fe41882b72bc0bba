"""PPO's losses, for each token. All tensors are [tokens].

The caller divides by the token count of the whole minibatch, so that micro-batching cannot change the
gradient.
"""

import torch
from torch import Tensor


def clipped_surrogate(
    log_ratio: Tensor, advantage: Tensor, clip: float, clip_high: float | None = None
) -> Tensor:
    """PPO's policy loss: -min(r A, clip(r, 1 - e, 1 + e) A) (Schulman et al., 2017).

    r = exp(log_ratio) is the probability ratio of the policy to the old policy, which sampled the token.
    A larger upper range, `clip_high`, lets unlikely tokens rise faster (DAPO: Yu et al., 2025).
    """
    ratio = log_ratio.exp()
    return -torch.minimum(ratio * advantage, ratio.clamp(1 - clip, 1 + (clip_high or clip)) * advantage)


def is_clipped(log_ratio: Tensor, advantage: Tensor, clip: float, clip_high: float | None = None) -> Tensor:
    """True where clipping has set the gradient to zero. Its mean is the clip fraction."""
    ratio = log_ratio.exp()
    return ((advantage > 0) & (ratio > 1 + (clip_high or clip))) | ((advantage < 0) & (ratio < 1 - clip))


def clipped_value_loss(value: Tensor, old_value: Tensor, target: Tensor, clip: float) -> Tensor:
    """PPO's value loss: max((V - R)^2, (clip(V, V_old - e, V_old + e) - R)^2) / 2."""
    clipped = old_value + (value - old_value).clamp(-clip, clip)
    return torch.maximum((value - target).square(), (clipped - target).square()) / 2
