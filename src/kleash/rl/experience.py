"""From a scored rollout to what the update needs: the KL penalty, advantages and value targets."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kleash.objectives.advantages import gae, grpo_advantages, kl_value_correction, rloo_advantages, whiten
from kleash.objectives.kl import kl_penalized_rewards
from kleash.rl.own_advantage import own_advantages
from kleash.rollouts.token_stats import TokenStats
from kleash.rollouts.trajectory import Trajectory
from kleash.settings.ppo import PPOSettings
from kleash.tokenization.sequences import Example

# The estimators that need no critic. Each maps returns to advantages, both as [prompts, samples].
GROUP_ADVANTAGES = {"rloo": rloo_advantages, "grpo": grpo_advantages}
# Truncates the importance weight, so that one token cannot dominate.
_MAX_IMPORTANCE_WEIGHT = 2.0


@dataclass(frozen=True)
class Experience:
    """Tensors are [replies, tokens], and mean something only where `mask` is true."""

    examples: list[Example]
    """For each reply, the token ids of prompt and reply, and the positions that are trained."""
    mask: Tensor
    sampler_logprobs: Tensor
    old_logprobs: Tensor
    advantages: Tensor
    old_values: Tensor
    returns: Tensor
    """The critic's targets."""
    value_scale: float
    """The RMS error of the critic before the update. The value loss is divided by it."""
    reply_advantages: Tensor
    """[replies], for the log: the mean over each reply's tokens, without the importance weight."""


def build_experience(
    trajectories: Sequence[Trajectory],
    scores: Tensor,
    stats: TokenStats,
    beta: float,
    settings: PPOSettings,
    corrects_values: bool,
) -> Experience:
    mask, values = stats.mask, stats.values
    # The KL penalty enters here, in the reward. The loss has no KL term, under GRPO either.
    token_rewards = kl_penalized_rewards(scores.to(mask.device), stats.reference_log_ratio, mask.sum(1), beta)

    if settings.advantage == "gae":
        baseline = values
        if corrects_values:
            kl_penalty = beta * stats.reference_log_ratio
            baseline = values + kl_value_correction(token_rewards, values, kl_penalty, mask)
        advantages = gae(token_rewards, baseline, settings.gae_lambda)
        returns = advantages + values  # Without the correction, so the critic learns only the rest.
        advantages[mask] = whiten(advantages[mask])
    else:
        # Each reply is compared with the others to its prompt, and all of its tokens share that advantage.
        by_prompt = token_rewards.sum(1).view(-1, settings.group_size)
        estimator = settings.advantage
        estimate = partial(own_advantages, estimator) if callable(estimator) else GROUP_ADVANTAGES[estimator]
        advantages = estimate(by_prompt).view(-1, 1) * mask
        returns = torch.zeros_like(token_rewards)
    reply_advantages = (advantages * mask).sum(1) / mask.sum(1)

    # Truncated importance sampling. The tokens came from the sampler, which differs from the old policy by
    # bf16 rounding, and under --max-staleness 1 by one update. Otherwise the weight is 1.
    sampler_logprobs = pad_sequence(
        [values.new_tensor(one.logprobs) for one in trajectories], batch_first=True
    )
    advantages = advantages * (stats.old_logprobs - sampler_logprobs).exp().clamp(max=_MAX_IMPORTANCE_WEIGHT)

    # Dividing the value loss by this makes its gradient independent of the reward's scale, as whitening does
    # for the policy's. Otherwise one of the two gradients would swamp the other.
    value_scale = max((returns - values)[mask].square().mean().sqrt().item(), 1e-3)
    examples = [one.example for one in trajectories]
    return Experience(
        examples,
        mask,
        sampler_logprobs,
        stats.old_logprobs,
        advantages,
        values,
        returns,
        value_scale,
        reply_advantages,
    )
