"""However it is computed, a reply's log-probability is the one that the model's own forward gives."""

import random

import opened
import pytest
import tiny
import torch
from torch.testing import assert_close

from kleash.devices.placement import Placement
from kleash.rollouts.token_stats import compute_token_stats
from kleash.tokenization.sequences import Example

FAST = [
    "gpt2",
    "llama",
    "qwen2",
    "qwen3",
    "gpt_neox",
    "gemma",
    "gemma2",
    "gemma3_text",
    "mistral",
    "cohere",
    "granite",
]
SLOW = ["bloom", "lfm2"]


def examples(count=9):
    rng = random.Random(0)
    words = lambda length: tuple(rng.randrange(7) for _ in range(length))  # noqa: E731
    prompts = [words(length) for length in (2, 20, 45)]
    return [Example.of(rng.choice(prompts), words(rng.randint(1, 9))) for _ in range(count)]


@pytest.mark.parametrize("architecture", FAST + SLOW)
def test_alone_batched_packed_and_in_any_micro_batches(architecture, capsys):
    pair = tiny.language_model(architecture)
    expected = [opened.plain_logprobs(pair[0], example, 0.7) for example in examples()]
    for budget in (1, 60, 10_000):
        model = opened.language_model(pair, 0.7, micro_batch_tokens=budget)
        assert_close(model.for_each(examples(), model.logprobs), expected, atol=2e-5, rtol=1e-5)
    assert model.forward_mode.packed == (architecture in FAST)
    assert ("Falling back" in capsys.readouterr().err) == (architecture in SLOW)


@pytest.mark.parametrize("architecture", FAST + SLOW)
def test_the_sampler_draws_from_the_models_own_distribution(architecture):
    pair = tiny.language_model(architecture)
    model = opened.language_model(pair, 0.7, micro_batch_tokens=16)
    rollout = opened.rollout(model, ["a b", "c d e f " * 5, "a b c"] * 4, 12)
    samples = rollout.trajectories
    assert len({len(sample.tokens) for sample in samples}) > 1
    for sample in samples:
        assert_close(
            torch.tensor(sample.logprobs),
            opened.plain_logprobs(pair[0], sample.example, 0.7),
            atol=2e-5,
            rtol=1e-5,
        )
    assert compute_token_stats(rollout, model, model).mean_kl < 1e-9


@pytest.mark.parametrize("architecture", ["gpt2", "gemma2", "lfm2"])
@pytest.mark.parametrize("output_layer", ["trained", "frozen"])
def test_gradients_through_packing_and_chunks_are_the_plain_ones(architecture, output_layer, monkeypatch):
    monkeypatch.setattr(Placement, "logits", 7 * 5)
    network, tokenizer = tiny.language_model(architecture)
    model = opened.language_model((network, tokenizer), 0.7)
    for one in (model.network, network):
        one.requires_grad_(True).lm_head.requires_grad_(output_layer == "trained")
    model.logprobs(examples()).sum().backward()
    sum(opened.plain_logprobs.__wrapped__(network, example, 0.7).sum() for example in examples()).backward()
    assert_close(
        [w.grad for w in model.network.parameters()],
        [w.grad for w in network.parameters()],
        atol=2e-4,
        rtol=1e-3,
    )


def test_no_more_than_a_chunk_of_logits_is_made_or_four_kept(monkeypatch):
    monkeypatch.setattr(Placement, "logits", 7 * 5)
    model = opened.language_model(tiny.language_model())
    model.network.requires_grad_(True)
    made, kept = [], {}
    model.network.lm_head.register_forward_hook(lambda _, __, logits: made.append(len(logits)))

    def keep(tensor):
        if tensor.ndim == 2 and tensor.shape[1] == 7 and tensor.shape[0] != 32:
            kept[tensor.data_ptr()] = len(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        logprobs = model.logprobs(examples())
    assert max(made) == 5
    assert sum(made) == len(logprobs) > 20
    assert sum(kept.values()) == 20


def test_a_head_that_the_config_does_not_describe_is_noticed(monkeypatch, capsys):
    pair = tiny.language_model()
    forward = type(pair[0]).forward

    def capped(self, input_ids=None, attention_mask=None, position_ids=None, **inputs):
        output = forward(self, input_ids, attention_mask, position_ids, **inputs)
        output.logits = 30 * torch.tanh(output.logits / 30)
        return output

    monkeypatch.setattr(type(pair[0]), "forward", capped)
    model = opened.language_model(pair)
    assert "Falling back" in capsys.readouterr().err
    samples = opened.rollout(model, ["a b", "c d e"] * 3, 6).trajectories
    for sample in samples:
        assert_close(
            torch.tensor(sample.logprobs),
            opened.plain_logprobs(pair[0], sample.example),
            atol=2e-5,
            rtol=1e-5,
        )


def test_a_window_that_attention_is_not_told_of_means_falling_back(capsys):
    pair = tiny.language_model()
    pair[0].config.sliding_window = 100
    assert not opened.language_model(pair).forward_mode.packed
    assert "sliding window" in capsys.readouterr().err
