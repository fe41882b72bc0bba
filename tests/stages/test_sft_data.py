"""`ppo --sft-data`: a supervised loss beside PPO's."""

import json

import pytest
import tiny
import torch
from enumerable import order_reward
from outputs import column, metrics, weights
from torch.testing import assert_close

import kleash
from kleash import InputError, KleashError
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_data import PPOData

# Of unlike lengths, so that a mean over replies would differ from the mean over tokens.
ROWS = [{"prompt": f"{word} {word}", "completion": " f" * (1 + i)} for i, word in enumerate("abcd")]


def mean_loss(network, tokenizer):
    total = tokens = 0
    for row in ROWS:
        ids = torch.tensor([[*tokenizer(row["prompt"] + row["completion"]).input_ids, 0]])
        total -= network(ids).logits[0, 1:-1].log_softmax(-1).gather(1, ids[0, 2:, None]).sum()
        tokens += ids.shape[1] - 2
    return total / tokens


@pytest.mark.parametrize("micro_batch_tokens", [1, 1000])
def test_with_no_advantage_the_gradient_is_the_weighted_mean_loss_at_temperature_1(train, micro_batch_tokens):
    network, tokenizer = tiny.language_model()
    loss = mean_loss(network, tokenizer)
    norm = torch.nn.utils.get_total_norm(torch.autograd.grad(loss, list(network.parameters())))
    settings = {"steps": 1, "batch_size": 4, "epochs": 1, "minibatches": 1, "temperature": 0.5, "beta": 0}
    result = train(
        **settings,
        reward=lambda completions: [0.0] * len(completions),
        advantage="rloo",
        sft_data=ROWS,
        sft_weight=0.3,
        micro_batch_tokens=micro_batch_tokens,
    )
    (row,) = metrics(result.out)
    assert (row["sft_loss"], row["grad_norm"]) == pytest.approx((loss.item(), 0.3 * norm.item()), rel=1e-4)


def test_the_weight_decides_whether_the_loss_falls(train):
    plain, idle, mixed = (
        train(steps=4, **settings)
        for settings in ({}, {"sft_data": ROWS, "sft_weight": 0}, {"sft_data": ROWS, "sft_weight": 5})
    )
    assert "sft_loss" not in metrics(plain.out)[0]
    assert_close(weights(idle.out), weights(plain.out), atol=1e-5, rtol=0)
    assert column(mixed, "sft_loss")[-1] < column(idle, "sft_loss")[-1] - 0.3


def test_a_resume_is_exact_and_knows_the_data_by_content(train, tmp_path):
    failures = [2]

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step in failures:
            raise OSError(failures.pop())
        return order_reward(prompts, completions)

    settings = {"reward": reward, "batch_size": 3, "out": tmp_path / "broken"}
    with pytest.raises(KleashError):
        train(**settings, sft_data=ROWS)
    for other in (ROWS[1:], None):
        with pytest.raises(InputError, match="--sft-data"):
            train(**settings, sft_data=other)
    (file := tmp_path / "moved.jsonl").write_text("\n".join(map(json.dumps, ROWS)), encoding="utf-8")
    resumed, whole = train(**settings, sft_data=file), train(reward=reward, batch_size=3, sft_data=ROWS)
    assert torch.equal(weights(resumed.out), weights(whole.out))
    assert metrics(resumed.out) == metrics(whole.out)


def read(prompts, sft_data, **settings):
    data = PPOData.read(PPOSettings("model", prompts, "reward", "out", sft_data=sft_data, **settings))
    return [one.text for one in data.prompts], [one.prompt.text for one in data.demonstrations]


def test_each_entry_of_columns_goes_to_the_files_that_have_it():
    prompts, odd = [{"topic": "a"}], [{"topic": "b", "said": "c"}]
    assert read(prompts, iter(odd), columns={"prompt": "topic", "completion": "said"}) == (["a"], ["b"])
    pairs = [{"prompt": "b", "chosen": "c", "rejected": "d"}]
    assert read(prompts, iter(pairs), columns={"prompt": "topic"}) == (["a"], ["b"])
    with pytest.raises(InputError, match='no column "typo"'):
        read(["a"], pairs, columns={"completion": "typo"})


def test_a_weight_needs_data():
    with pytest.raises(InputError, match="--sft-weight would do nothing"):
        kleash.ppo("model", ["a"], "reward", "out", sft_weight=2)
