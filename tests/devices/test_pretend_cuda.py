"""The code that only a GPU runs, on a pretend one: tensors are in place, and the host does not hold it up."""

import opened
import pytest
import scenarios
import tiny
import torch
from launching import assert_same_rows
from outputs import column, metrics, resolved
from pretend_cuda import pretend_cuda

import kleash


def test_the_pretend_device_objects_where_cuda_would():
    with pretend_cuda() as card:
        there = torch.ones(3, device="cuda")
        assert (there * 2).is_cuda
        assert not there.cpu().is_cuda
        assert (card.launches, card.waits.total(), card.held) == (3, 1, 12)
        with pytest.raises(RuntimeError, match="same device"):
            there + torch.ones(3)
        with pytest.raises(TypeError, match="numpy"):
            there.numpy()
        with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="synchronizing"):
            there.sum().item()


@pytest.mark.parametrize("name", ["ppo", pytest.param("dpo", marks=pytest.mark.long), "reward"])
def test_training_gives_the_cpus_results_with_no_fallback(name, tmp_path, capsys):
    with pretend_cuda() as card:
        assert "error" not in scenarios.run(name, tmp_path / "there", device="cuda")
    assert "slower" not in capsys.readouterr().err
    assert card.launches > 100
    assert card.math_attention == 0
    scenarios.run(name, tmp_path / "here")
    assert_same_rows(metrics(tmp_path / "there"), metrics(tmp_path / "here"))


@pytest.mark.parametrize(
    "settings",
    [
        {"lora_rank": 2, "gradient_checkpointing": True},
        pytest.param({"lora_rank": 0}, marks=pytest.mark.long),
    ],
)
def test_a_stored_model_is_placed_and_trained_in_bf16_from_a_kl_of_0(train, tmp_path, settings, capsys):
    network, tokenizer = tiny.language_model()
    policy = tiny.save((network.bfloat16(), tokenizer), tmp_path / "policy")
    with pretend_cuda() as card:
        result = train(policy=policy, device="cuda", steps=1, **settings)
    assert "slower" not in capsys.readouterr().err
    assert (resolved(result)["dtype"], column(result, "kl")) == ("bfloat16", [0])
    assert card.peak > 2 * network.num_parameters()


def test_generate_decodes_hundreds_of_replies_at_once(tmp_path):
    batches = []

    def reward(completions):
        batches.append(len(completions))
        return [0] * len(completions)

    with pretend_cuda():
        kleash.generate(
            tiny.language_model(),
            ["a b"] * 300,
            tmp_path / "out.jsonl",
            reward=reward,
            max_new_tokens=1,
            device="cuda",
        )
    assert batches == [300]


def cost_of_more_tokens(layers, replies):
    """The launches and the waits for 32 more tokens of every reply."""
    pair, costs = tiny.language_model(num_hidden_layers=layers, eos_token_id=None), []
    pair[1].eos_token = None
    with pretend_cuda() as card:
        model = opened.language_model(pair, device="cuda")
        for length in (2, 2, 34):  # The first rollout also checks its graph.
            before = card.launches, card.waits.total()
            rollout = opened.rollout(model, tiny.prompts(3)[:replies], length)
            assert {len(one.tokens) for one in rollout.trajectories} == {length}
            costs.append((card.launches - before[0], card.waits.total() - before[1]))
    return costs[2][0] - costs[1][0], costs[2][1] - costs[1][1]


def test_a_token_costs_the_host_a_few_launches_whatever_the_depth_and_the_batch():
    launches, waits = cost_of_more_tokens(layers=1, replies=4)
    assert cost_of_more_tokens(layers=3, replies=100) == (launches, waits)
    assert 32 <= launches < 32 * 10
    assert waits <= 32 / 4
