"""The settings that people know from other trainers: each has its effect, or an error that says why not."""

import math

import pytest
import tiny
import torch
from outputs import column, weights
from torch import nn

import kleash
from kleash import InputError
from kleash.objectives.ppo import clipped_surrogate, is_clipped
from kleash.settings.shared import Training
from kleash.training.optimizer import Optimizer, ParamGroup, lr_factor

REPLIES = [{"prompt": prompt, "completion": " a b"} for prompt in tiny.prompts()[:8]]


@pytest.fixture
def sft(new_folder):
    def run(policy=None, data=REPLIES, **settings):
        defaults = {"eval_data": data[:1], "batch_size": 2, "lr": 0.01, "checkpoint_every": 100}
        return kleash.sft(policy or tiny.language_model(), data, new_folder(), **{**defaults, **settings})

    return run


@pytest.mark.parametrize(
    ("schedule", "after_warmup"),
    [
        ("linear", [1, 3 / 4, 1 / 2, 1 / 4]),
        ("cosine", [1, (1 + math.sqrt(0.5)) / 2, 1 / 2, (1 - math.sqrt(0.5)) / 2]),
        ("constant", [1, 1, 1, 1]),
    ],
)
def test_schedules(schedule, after_warmup):
    factors = [lr_factor(schedule, step, 6, warmup=2) for step in range(1, 7)]
    assert factors == pytest.approx([1 / 3, 2 / 3, *after_warmup])


def test_both_loops_follow_the_schedule(train, sft):
    settings = {"lr": 0.01, "warmup_steps": 1, "lr_schedule": "cosine"}
    for result in (train(steps=4, **settings), sft(**settings)):
        assert column(result, "lr") == pytest.approx([0.005, 0.01, 0.0075, 0.0025])
    for run in (lambda: train(steps=4, warmup_steps=4), lambda: sft(warmup_steps=4)):
        with pytest.raises(InputError, match="--warmup-steps is 4 and the run has 4 steps"):
            run()


def test_weight_decay_is_decoupled_and_spares_biases(sft):
    layer = nn.Linear(3, 2)
    weight, bias = (one.detach().clone() for one in layer.parameters())
    optimizer = Optimizer([ParamGroup(layer.parameters(), 0.1)], Training(weight_decay=0.5))
    optimizer.schedule_lr(2, 2)
    (0 * layer(torch.ones(3))).sum().backward()
    optimizer.step()
    torch.testing.assert_close(layer.weight, weight * (1 - 0.05 * 0.5))
    assert torch.equal(layer.bias, bias)
    assert weights(sft(weight_decay=20).out).norm() < 0.95 * weights(sft().out).norm()


def test_clip_high_moves_only_the_upper_bound(train):
    log_ratio, advantage = torch.tensor([1.3, 1.6, 0.7]).log(), torch.tensor([1.0, 1.0, -1.0])
    assert clipped_surrogate(log_ratio, advantage, 0.2, 0.5).tolist() == pytest.approx([-1.3, -1.5, 0.8])
    assert is_clipped(log_ratio, advantage, 0.2, 0.5).tolist() == [False, True, True]
    tight, wide = (train(steps=1, lr=0.01, clip=0.01, clip_high=high) for high in (None, 10))
    assert column(wide, "clip_fraction") < column(tight, "clip_fraction")
    assert not torch.equal(weights(wide.out), weights(tight.out))
    with pytest.raises(InputError, match="--clip-high would do nothing"):
        train(clip_high=0.28, epochs=1, minibatches=1)
