"""From a scored rollout to what the update needs: old log-probabilities, advantages and value targets."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kleash.objectives.advantages import gae, grpo_advantages, rloo_advantages, whiten
from kleash.objectives.kl import kl_penalized_rewards
from kleash.rl.critic import Critic
from kleash.rollouts.token_stats import TokenStats
from kleash.rollouts.trajectory import Sample
from kleash.settings.ppo import PPOSettings
from kleash.tokenization.sequences import Example

# Caps the weight that corrects for a half-precision sampler, so that one token cannot dominate.
_LARGEST_CORRECTION = 2.0


@dataclass(frozen=True)
class Experience:
    """Tensors are [replies, tokens], and mean something only where `mask` is true."""

    examples: list[Example]
    mask: Tensor
    sampler_logprobs: Tensor
    logprobs: Tensor
    advantages: Tensor
    values: Tensor
    returns: Tensor
    value_scale: float
    """The typical size of the critic's errors before the update, which divides the value loss."""


def build_experience(
    samples: Sequence[Sample],
    scores: Tensor,
    drift: TokenStats,
    critic: Critic | None,
    beta: float,
    settings: PPOSettings,
) -> Experience:
    lengths = torch.tensor([len(sample.tokens) for sample in samples], device=scores.device)
    mask = torch.arange(drift.logprobs.shape[1], device=scores.device) < lengths[:, None]
    rewards = kl_penalized_rewards(scores, drift.log_ratio, lengths, beta)

    if critic is not None:
        values = critic.values_when_sampled(samples)
        advantages = gae(rewards, values, settings.gae_lambda)
        returns = advantages + values
        advantages[mask] = whiten(advantages[mask])
    else:
        compare = rloo_advantages if settings.advantage == "rloo" else grpo_advantages
        advantages = compare(rewards.sum(1).view(-1, settings.group_size)).view(-1, 1) * mask
        values = returns = torch.zeros_like(rewards)

    # The tokens came from the sampler, which in half precision is not quite the policy.
    drawn_with = pad_sequence([sample.logprobs for sample in samples], batch_first=True)
    advantages = advantages * (drift.logprobs - drawn_with).exp().clamp(max=_LARGEST_CORRECTION)
    # Whitening makes the policy's gradient blind to scale. Unless the critic's is too, it is drowned out
    # as its errors shrink, or drowns the policy's when rewards are large.
    value_scale = max((returns - values)[mask].square().mean().sqrt().item(), 1e-3)
    examples = [sample.example for sample in samples]
    return Experience(examples, mask, drawn_with, drift.logprobs, advantages, values, returns, value_scale)
