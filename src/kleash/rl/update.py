"""PPO's update: a few epochs of clipped steps on one rollout."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np
import torch
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.objectives.kl import approx_kl
from kleash.objectives.ppo import clipped_surrogate, clipped_value_loss, is_clipped
from kleash.rl.critic import Critic
from kleash.rl.experience import Experience
from kleash.settings.ppo import PPOSettings
from kleash.training.micro_batches import make_passes
from kleash.training.optimizer import Optimizer


@dataclass(frozen=True)
class Update:
    optimizer_steps: int
    clip_fraction: float
    value_loss: float | None
    grad_norm: float
    update_kl: float
    """From the policy that sampled to the one at the last minibatch, in nats a reply."""
    sampler_gap: float


@dataclass(frozen=True)
class _Minibatch:
    clip_fraction: float
    value_loss: float
    update_kl: float
    sampler_gap: float


def ppo_update(
    policy: LanguageModel,
    critic: Critic | None,
    optimizer: Optimizer,
    experience: Experience,
    settings: PPOSettings,
    random: np.random.Generator,
) -> Update:
    applied: list[_Minibatch] = []
    norms: list[float] = []
    for replies in _minibatches(len(experience.examples), settings, random):
        minibatch = accumulate_gradient(policy, critic, experience, replies, settings)
        if applied and settings.max_update_kl is not None and minibatch.update_kl > settings.max_update_kl:
            optimizer.adam.zero_grad()
            break
        norms.append(optimizer.step())
        applied.append(minibatch)
    return Update(
        optimizer_steps=len(applied),
        clip_fraction=fmean(one.clip_fraction for one in applied),
        value_loss=None if critic is None else fmean(one.value_loss for one in applied),
        grad_norm=fmean(norms),
        update_kl=minibatch.update_kl,
        sampler_gap=applied[0].sampler_gap,
    )


def _minibatches(replies: int, settings: PPOSettings, random: np.random.Generator) -> Iterator[list[int]]:
    for _ in range(settings.epochs):
        # Replies to one prompt stay side by side, where packing can share that prompt.
        order = random.permutation(np.arange(replies).reshape(-1, settings.group_size)).flatten()
        yield from (part.tolist() for part in np.array_split(order, settings.minibatch_count))


def accumulate_gradient(
    policy: LanguageModel,
    critic: Critic | None,
    experience: Experience,
    replies: Sequence[int],
    settings: PPOSettings,
) -> _Minibatch:
    """The gradient of the mean loss over the replies' tokens."""
    examples = [experience.examples[reply] for reply in replies]
    tokens = sum(len(example.trained) for example in examples)
    figures = make_passes(
        [[example.tokens] for example in examples],
        lambda group: _losses(policy, critic, experience, [replies[index] for index in group], settings),
        [policy.network, *(critic.modules if critic else ())],
        policy.placement,
        tokens,
    )
    return _Minibatch(
        clip_fraction=sum(figures["clipped"]) / tokens,
        value_loss=sum(figures["value_loss"]) / tokens,
        update_kl=sum(figures["overshoot"]) / len(replies),
        sampler_gap=max(figures["sampler_gap"]),
    )


def _losses(
    policy: LanguageModel,
    critic: Critic | None,
    experience: Experience,
    rows: list[int],
    settings: PPOSettings,
) -> dict[str, Tensor]:
    """For one micro-batch of replies, summed over their tokens."""
    examples, mask = [experience.examples[row] for row in rows], experience.mask[rows]
    advantages = experience.advantages[rows][mask]

    hidden = policy.hidden(examples)
    logprobs, entropy = policy.head.logprobs(hidden, policy.targets(examples), settings.entropy_bonus > 0)
    log_ratio = logprobs - experience.logprobs[rows][mask]
    value_loss = torch.zeros_like(logprobs)
    if critic is not None:
        old_values, returns = experience.values[rows][mask], experience.returns[rows][mask]
        value_loss = clipped_value_loss(
            critic.values(examples, hidden), old_values, returns, settings.value_clip
        )
    loss = (
        clipped_surrogate(log_ratio, advantages, settings.clip)
        + settings.value_weight * value_loss / experience.value_scale
        - settings.entropy_bonus * entropy
    )
    return {
        "loss": loss.sum(),
        "clipped": is_clipped(log_ratio, advantages, settings.clip).sum(),
        "value_loss": value_loss.sum(),
        "overshoot": approx_kl(log_ratio).sum(),
        "sampler_gap": (logprobs - experience.sampler_logprobs[rows][mask]).abs().max(),
    }
