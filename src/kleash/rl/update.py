"""PPO's update: a few epochs of minibatch gradient steps on the clipped objective, for one rollout."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial
from statistics import fmean
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.objectives.kl import approx_kl
from kleash.objectives.ppo import clipped_surrogate, clipped_value_loss, is_clipped
from kleash.randomness import Purpose, generator
from kleash.rl.critic import Critic
from kleash.rl.experience import Experience
from kleash.rl.sft_mix import SFTMix
from kleash.settings.ppo import PPOSettings
from kleash.training.micro_batches import forward_backward, summed
from kleash.training.optimizer import Optimizer


class PPOLosses(NamedTuple):
    """For one micro-batch. All but the last are sums over its tokens."""

    loss: Tensor
    """The whole loss, which includes the value loss and the SFT loss."""
    value_loss: Tensor
    sft_loss: Tensor
    clipped_count: Tensor
    approx_kl: Tensor
    sampler_gap: Tensor


@dataclass(frozen=True)
class UpdateMetrics:
    optimizer_steps: int
    clip_fraction: float
    value_loss: float | None
    sft_loss: float | None
    """On --sft-data, in nats per token."""
    grad_norm: float
    update_kl: float
    """The approximate KL from the old policy to the policy at the last minibatch, in nats per reply."""
    sampler_gap: float
    """The largest difference in a log-probability between the sampler and the first minibatch."""


def ppo_update(
    policy: LanguageModel,
    critic: Critic | None,
    optimizer: Optimizer,
    experience: Experience,
    sft: SFTMix,
    settings: PPOSettings,
    step: int,
) -> UpdateMetrics:
    modules = [policy.network, *(critic.modules if critic else ())]
    clip_fractions, value_losses, sft_losses, sampler_gaps, grad_norms = [], [], [], [], list[float]()
    for rows in _minibatches(len(experience.examples), settings, step):
        # The loss is the mean over the minibatch's tokens, however it is split into micro-batches.
        tokens = sum(len(experience.examples[row].trained) for row in rows)
        sft_tokens = sft.tokens(rows)
        # The SFT loss is a mean too, but over its own tokens.
        sft_weight = settings.sft_weight * tokens / max(sft_tokens, 1)
        micro_batches = forward_backward(
            rows,
            lambda row: [experience.examples[row].tokens, *sft.sequences(row)],
            partial(ppo_losses, policy, critic, experience, sft, sft_weight, settings),
            modules,
            policy.placement,
            loss_denominator=tokens,
        )
        total = summed(micro_batches)  # Of every process, so all of them decide alike below.
        update_kl = total.approx_kl.item() / len(rows)
        is_too_far = settings.max_update_kl is not None and update_kl > settings.max_update_kl
        if is_too_far and grad_norms:  # The first optimizer step is always taken.
            optimizer.adam.zero_grad()
            break  # Early stopping: the policy has moved too far from the one that sampled this rollout.
        grad_norms.append(optimizer.step())
        clip_fractions.append(total.clipped_count.item() / tokens)
        value_losses.append(total.value_loss.item() / tokens)
        sft_losses.append(total.sft_loss.item() / max(sft_tokens, 1))
        sampler_gaps.append(max(losses.sampler_gap.item() for losses in micro_batches))
    return UpdateMetrics(
        optimizer_steps=len(grad_norms),
        clip_fraction=fmean(clip_fractions),
        value_loss=None if critic is None else fmean(value_losses),
        sft_loss=fmean(sft_losses) if sft.demonstrations else None,
        grad_norm=fmean(grad_norms),
        update_kl=update_kl,
        sampler_gap=sampler_gaps[0],
    )


def ppo_losses(
    policy: LanguageModel,
    critic: Critic | None,
    experience: Experience,
    sft: SFTMix,
    sft_weight: float,
    settings: PPOSettings,
    rows: list[int],
) -> PPOLosses:
    """loss = clipped surrogate + value_weight * value loss / value_scale - entropy_bonus * entropy
    + sft_weight * SFT loss.
    """
    examples, mask = [experience.examples[row] for row in rows], experience.mask[rows]
    advantages = experience.advantages[rows][mask]

    hidden = policy.hidden(examples)  # The policy's forward pass, with gradients.
    logprobs, entropy = policy.head.logprobs(hidden, policy.targets(examples), settings.entropy_bonus > 0)
    log_ratio = logprobs - experience.old_logprobs[rows][mask]
    value_loss = torch.zeros_like(logprobs)
    if critic is not None:
        old_values, returns = experience.old_values[rows][mask], experience.returns[rows][mask]
        value_loss = clipped_value_loss(
            critic.values(examples, hidden), old_values, returns, settings.value_clip
        )
    loss = (
        clipped_surrogate(log_ratio, advantages, settings.clip, settings.clip_high)
        + settings.value_weight * value_loss / experience.value_scale
        - settings.entropy_bonus * entropy
    )
    sft_loss = sft.loss(rows) if sft.demonstrations else loss.new_zeros(())
    return PPOLosses(
        loss=loss.sum() + sft_weight * sft_loss,
        value_loss=value_loss.sum(),
        sft_loss=sft_loss,
        clipped_count=is_clipped(log_ratio, advantages, settings.clip, settings.clip_high).sum(),
        approx_kl=approx_kl(log_ratio).sum(),
        sampler_gap=(logprobs - experience.sampler_logprobs[rows][mask]).abs().max(),
    )


def _minibatches(replies: int, settings: PPOSettings, step: int) -> Iterator[list[int]]:
    random = generator(settings.seed, Purpose.MINIBATCHES, step)
    for _ in range(settings.epochs):
        # Whole groups are shuffled, so that packing can share a prompt between its replies.
        order = random.permutation(np.arange(replies).reshape(-1, settings.group_size)).flatten()
        yield from (part.tolist() for part in np.array_split(order, settings.minibatch_count))
