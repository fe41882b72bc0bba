"""Losses on comparisons. All tensors are [pairs], except where a function says otherwise."""

from torch import Tensor
from torch.nn.functional import binary_cross_entropy_with_logits


def bradley_terry(difference: Tensor, probability: Tensor) -> Tensor:
    """-p log sigmoid(d) - (1 - p) log sigmoid(-d), where the first reply wins with probability p.

    p = 1 is the usual loss, p = 0.5 a tie, and anything between a soft label.
    """
    return binary_cross_entropy_with_logits(difference, probability, reduction="none")


def reward_loss(
    chosen: Tensor, rejected: Tensor, probability: Tensor, margin: Tensor, centring: float
) -> Tensor:
    """Bradley-Terry on the scores less the margin, plus centring * (chosen + rejected)^2.

    Comparisons fix only differences; the last term pins the scores' level near 0.
    """
    return bradley_terry(chosen - rejected - margin, probability) + centring * (chosen + rejected).square()


def dpo_loss(chosen: Tensor, rejected: Tensor, probability: Tensor, margin: Tensor, beta: float) -> Tensor:
    """DPO: Bradley-Terry on the implicit rewards beta * log(policy / reference) (Rafailov et al., 2023).

    `chosen` and `rejected` are those log-ratios, summed over each reply.
    """
    return bradley_terry(beta * (chosen - rejected) - margin, probability)


def implicit_token_rewards(logprobs: Tensor, reference_logprobs: Tensor, floor: float) -> Tensor:
    """log((p + floor) / (p_reference + floor)) for each token. [tokens].

    With a floor of 0 their sum is DPO's implicit reward. No comparison constrains the ratio of two tiny
    probabilities, so PPO would earn the most from tokens that are nonsense. With a floor they earn nothing.
    """
    return (logprobs.exp() + floor).log() - (reference_logprobs.exp() + floor).log()
