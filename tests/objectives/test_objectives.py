import math

import pytest
import torch
from torch import tensor
from torch.testing import assert_close

from kleash.objectives.advantages import gae, grpo_advantages, kl_value_correction, rloo_advantages, whiten
from kleash.objectives.kl import approx_kl, entropy, kl_divergence, kl_penalized_rewards
from kleash.objectives.ppo import clipped_surrogate, clipped_value_loss, is_clipped
from kleash.objectives.preferences import bradley_terry, dpo_loss, reward_loss


def test_the_score_lands_on_each_replys_own_last_token():
    log_ratio = tensor([[1.0, 2.0, 3.0], [4.0, 0.0, 0.0]])
    rewards = kl_penalized_rewards(tensor([10.0, 20.0]), log_ratio, tensor([3, 1]), beta=0.5)
    assert rewards.tolist() == [[-0.5, -1.0, 8.5], [18.0, 0.0, 0.0]]


def test_the_leashs_expected_gradient_is_that_of_the_exact_kl():
    first = tensor(0.8, requires_grad=True)
    policy = torch.stack([first, 1 - first])
    log_ratio = (policy.log() - math.log(0.5)).detach()[:, None]
    rewards = kl_penalized_rewards(torch.zeros(2), log_ratio, tensor([1, 1]), beta=1.0)[:, 0]
    (policy.detach() * clipped_surrogate(policy.log() - policy.log().detach(), rewards, 0.2)).sum().backward()
    assert first.grad.item() == pytest.approx(1.386294, abs=1e-5)


def test_gae_worked():
    # The errors are 0.5, -0.5 and 0.5.
    advantages = gae(tensor([[0.0, 0.0, 1.0]]), tensor([[0.5, 1.0, 0.5]]), lam=0.5)
    assert advantages.tolist() == [[0.375, -0.25, 0.5]]


def test_at_the_optimum_the_corrected_values_leave_no_advantage():
    """There, each score is the prompt's value plus the whole KL penalty. The critic knows only the first."""
    lengths = tensor([5, 2, 4, 1])
    mask = torch.arange(5) < lengths[:, None]
    penalty = torch.randn(4, 5, generator=torch.Generator().manual_seed(0)) * mask
    rewards, values = kl_penalized_rewards(2 + penalty.sum(1), penalty, lengths, 1.0), 2.0 * mask
    assert gae(rewards, values, 0.9).abs().max() > 0.5
    corrected = values + kl_value_correction(rewards, values, penalty, mask)
    assert_close(gae(rewards, corrected, 0.9), torch.zeros(4, 5))


@pytest.mark.parametrize(
    ("to_go", "weight"),
    [
        ([0, 1, 2], 1),
        ([0, 3, 6], 1),
        ([0, 0.5, 1], 0.5),
        ([0, 2, 1], 0.5 * 0.25),
        ([2, 1, 0], 0),
        ([1, 1, 1], 0),
    ],
)
def test_the_value_correction_is_weighted_by_its_fit_to_the_returns_whatever_the_critic_knows(to_go, weight):
    rewards = -tensor([[*to_go, 0.0]]).diff()
    penalty, mask = torch.ones(1, 3), torch.ones(1, 3, dtype=torch.bool)
    for values in (torch.zeros(1, 3), tensor([to_go]).float()):
        assert_close(kl_value_correction(rewards, values, penalty, mask), weight * tensor([[0.0, 1.0, 2.0]]))


def test_gae_at_lambda_one_is_the_return_less_the_value_and_padding_changes_nothing():
    rewards, values = torch.randn(2, 4, 5, generator=torch.Generator().manual_seed(0))
    assert_close(gae(rewards, values, 1.0), rewards.flip(1).cumsum(1).flip(1) - values)
    padded = gae(*(torch.nn.functional.pad(part, (0, 3)) for part in (rewards, values)), 0.9)
    assert_close(padded[:, :5], gae(rewards, values, 0.9))
    assert not padded[:, 5:].any()


def test_group_advantages_worked():
    assert rloo_advantages(tensor([[1.0, 2.0, 6.0], [5.0, 5.0, 5.0]])).tolist() == [
        [-3, -1.5, 4.5],
        [0, 0, 0],
    ]
    assert grpo_advantages(tensor([[1.0, 3.0], [30.0, 10.0]])).tolist() == [[-1, 1], [1, -1]]


@pytest.mark.parametrize("values", [[3.0], [0.0], [0.1] * 7, [1e6, 1e6 + 0.0625]])
def test_whitening_one_value_or_equal_values_gives_zero(values):
    assert whiten(tensor(values)).tolist() == [0.0] * len(values)


def test_the_clip_takes_the_gradient_only_where_the_ratio_has_gone_the_advantages_way():
    log_ratio = tensor([1.5, 1.5, 0.5, 0.5, 1.1]).log().requires_grad_()
    advantage = tensor([1.0, -1.0, 1.0, -1.0, 2.0])
    loss = clipped_surrogate(log_ratio, advantage, 0.2)
    assert_close(loss, tensor([-1.2, 1.5, -0.5, 0.8, -2.2]))
    loss.sum().backward()
    assert (log_ratio.grad == 0).tolist() == is_clipped(log_ratio, advantage, 0.2).tolist()
    assert (log_ratio.grad == 0).tolist() == [True, False, False, True, False]


def test_the_value_loss_takes_the_worse_of_clipped_and_not():
    loss = clipped_value_loss(tensor([1.0, -1.0]), tensor([0.0, 0.0]), tensor([1.0, 1.0]), clip=0.2)
    assert_close(loss, tensor([0.32, 2.0]))


def test_overshoot_averages_to_the_kl():
    old, new = tensor([0.8, 0.2]), tensor([0.5, 0.5])
    assert_close((old * approx_kl((new / old).log())).sum(), kl_divergence(old.log(), new.log()))


def test_kl_and_entropy_worked():
    assert kl_divergence(tensor([0.8, 0.2]).log(), tensor([0.5, 0.5]).log()).item() == pytest.approx(
        0.192745, abs=1e-6
    )
    assert entropy(tensor([0.5, 0.5, 0.0]).log()).item() == pytest.approx(math.log(2))


def test_impossible_tokens_do_not_make_kl_nan():
    kl = kl_divergence(tensor([1.0, 0.0, 0.0]).log(), tensor([0.5, 0.5, 0.0]).log())
    assert kl.item() == pytest.approx(math.log(2))


def test_kl_matches_its_definition_on_random_distributions():
    log_p, log_q = (20 * torch.randn(2, 50, 30, generator=torch.Generator().manual_seed(0))).log_softmax(-1)
    assert_close(kl_divergence(log_p, log_q), (log_p.exp() * (log_p - log_q)).sum(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("probability", [0.5, 0.75, 0.9])
def test_a_soft_label_is_fitted_by_its_log_odds(probability):
    difference = tensor(math.log(probability / (1 - probability)), requires_grad=True)
    bradley_terry(difference, tensor(probability)).backward()
    assert difference.grad.item() == pytest.approx(0, abs=1e-6)


def test_preference_losses_worked():
    one, softplus = tensor(1.0), lambda x: math.log1p(math.exp(x))
    assert reward_loss(tensor(2.0), one, one, tensor(0.5), 0.01).item() == pytest.approx(
        softplus(-0.5) + 0.09
    )
    assert dpo_loss(tensor(3.0), -one, one, tensor(0.0), beta=0.1).item() == pytest.approx(softplus(-0.4))
