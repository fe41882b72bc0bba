"""The forward passes with no gradient: old log-probabilities, the reference pass, KL and values."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kleash.models.language_model import LanguageModel
from kleash.objectives.kl import entropy, kl_divergence
from kleash.rollouts.trajectory import Rollout
from kleash.tokenization.sequences import Example
from kleash.world import world


class ValueModel(Protocol):
    def old_values(self, examples: Sequence[Example], policy_hidden: Sequence[Tensor]) -> Tensor:
        """[tokens] for any number of examples. Every process must call this, even with none."""


@dataclass(frozen=True)
class TokenStats:
    """Each tensor is [replies, tokens], with 0 after a reply's end."""

    mask: Tensor
    old_logprobs: Tensor
    """Under the policy before the update."""
    ref_logprobs: Tensor
    """Under the reference model."""
    kl: Tensor
    """The exact KL(policy || reference). It is logged and drives the KL controller, but no gradient."""
    entropy: Tensor
    values: Tensor
    """The critic's, or 0 if there is none."""

    @property
    def reference_log_ratio(self) -> Tensor:
        return self.old_logprobs - self.ref_logprobs

    @property
    def mean_kl(self) -> float:
        """In nats per reply."""
        return self.kl.sum(1).mean().item()


@torch.no_grad()
def compute_token_stats(
    rollout: Rollout, policy: LanguageModel, reference: LanguageModel, critic: ValueModel | None = None
) -> TokenStats:
    """Each process runs the models on the trajectories that it sampled, and all receive every result.

    It works through one micro-batch at a time, and keeps only five numbers for each token.
    """
    examples = [rollout.trajectories[index].example for index in rollout.local]
    is_sharded = policy.placement.sharded or reference.placement.sharded
    offered = rollout.hidden_states
    # Under FSDP every process takes part in each forward pass, so all of them skip the policy's or none does.
    if is_sharded and world().all_reduce_max(offered is None):
        offered = None

    def micro_batch_stats(group: list[int]) -> Sequence[Tensor]:
        batch = [examples[index] for index in group]
        hidden = policy.for_each(batch, policy.hidden) if offered is None else [offered[i] for i in group]
        reference_hidden = reference.for_each(batch, reference.hidden)  # The reference forward pass.
        values = critic.old_values(batch, hidden) if critic else None
        if not batch:
            return []
        inputs = torch.cat(hidden), torch.cat(reference_hidden), policy.targets(batch)
        stats = policy.placement.retry_on_oom(lambda: _compare(policy, reference, *inputs))
        stats = torch.column_stack([stats, stats.new_zeros(len(stats)) if values is None else values])
        return stats.split([len(example.trained) for example in batch])

    def local_stats() -> list[Tensor]:
        groups = policy.micro_batches(examples)
        if is_sharded:
            groups += [[]] * (world().all_reduce_max(len(groups)) - len(groups))
        stats: dict[int, Tensor] = {}
        for group in groups:
            stats.update(zip(group, micro_batch_stats(group), strict=True))
        return [torch.cat([stats[index] for index in range(len(examples))]).cpu()] if examples else []

    with policy.unsharded_head(), reference.unsharded_head():
        stats = torch.cat(world().all_gather_concat(local_stats))
    lengths = [len(trajectory.tokens) for trajectory in rollout.trajectories]
    padded = pad_sequence(list(stats.split(lengths)), batch_first=True).to(policy.placement.device)
    mask = torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]
    return TokenStats(mask.to(padded.device), *padded.unbind(-1))


def _compare(
    policy: LanguageModel, reference: LanguageModel, hidden: Tensor, reference_hidden: Tensor, targets: Tensor
) -> Tensor:
    """[tokens, 4]: the two log-probabilities, KL and entropy. Logits are computed in chunks."""
    chunks = []
    for rows in policy.head.chunks(len(targets)):
        log_p = policy.head.log_distribution(hidden[rows])
        log_q = reference.head.log_distribution(reference_hidden[rows])
        logprobs = [distribution.gather(1, targets[rows, None])[:, 0] for distribution in (log_p, log_q)]
        # A few rows at a time, so that the sums' temporaries stay in the processor's cache.
        block = max(2**18 // log_p.shape[1], 1) if log_p.is_cpu else len(log_p)
        blocks = list(zip(log_p.split(block), log_q.split(block), strict=True))
        kl = torch.cat([kl_divergence(p, q) for p, q in blocks])
        chunks.append(torch.stack([*logprobs, kl, torch.cat([entropy(p) for p, _ in blocks])], dim=1))
    return torch.cat(chunks)
