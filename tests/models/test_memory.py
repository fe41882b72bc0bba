"""The estimate before loading, running out of memory in a step, and the ways of using less."""

from unittest.mock import Mock

import opened
import pytest
import tiny
import torch
import transformers
from launching import assert_same_work
from outputs import resolved, weights

from kleash import InputError, KleashError
from kleash.devices import blocks
from kleash.devices.placement import HOST, Placement, TokenBudget
from kleash.forward.backbone import PackedBackbone
from kleash.models import planning
from kleash.models.memory import ModelSize, Workload, estimate
from kleash.models.trainable import trainable_copy
from kleash.tokenization.sequences import Example

WIDE = {"hidden_size": 128, "intermediate_size": 384, "head_dim": 32, "num_hidden_layers": 6}


@pytest.mark.parametrize("architecture", ["llama", "gpt2", "qwen3", "gemma2"])
@pytest.mark.parametrize("rank", [0, 4])
def test_the_state_is_counted_exactly(architecture, rank):
    network, _ = tiny.language_model(architecture)
    trained = sum(weight.numel() for weight in trainable_copy(network, rank, 0).parameters.values())
    need = estimate(
        ModelSize.of(network.config), Workload(1, 1, rank), Placement(HOST, torch.float32, TokenBudget(512))
    )
    assert need.state == 4 * network.num_parameters() + 16 * trained


def test_an_8b_model_is_measured_without_being_built():
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    assert ModelSize.of(transformers.LlamaConfig(**sizes)).parameters == 8_030_261_248


def kept_for_backward(model, examples):
    own = {weight.untyped_storage().data_ptr() for weight in model.network.parameters()}
    kept = {}

    def keep(tensor):
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(keep, lambda tensor: tensor):
        model.hidden(examples)
    return sum(size for address, size in kept.items() if address not in own)


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
def test_the_estimate_is_near_what_a_pass_keeps_and_checkpointing_keeps_far_less(dtype):
    start = opened.language_model(tiny.language_model(**WIDE), dtype=dtype, micro_batch_tokens=512)
    examples = [Example.of((first,), (1,) * 128) for first in range(4)]
    workload = Workload(1, 1, has_logits=False)
    kept = {}
    for checkpointing in (False, True):
        network = start.trainable_copy(0, 0).network
        if checkpointing:
            blocks.enable_gradient_checkpointing(network)
        kept[checkpointing] = kept_for_backward(start.with_network(network), examples)
    # The estimate also allows for two blocks' temporaries, over these six.
    expected = estimate(ModelSize.of(start.network.config), workload, start.placement).working * 6 / 8
    assert kept[False] == pytest.approx(expected, rel=0.2)
    assert kept[True] < kept[False] / 10


@pytest.mark.parametrize("rank", [0, 2])
def test_gradient_checkpointing_recomputes_blocks_and_changes_no_result(train, rank, monkeypatch):
    checkpoint = Mock(wraps=blocks.checkpoint)
    monkeypatch.setattr(blocks, "checkpoint", checkpoint)
    plain = train(lora_rank=rank)
    assert checkpoint.call_count == 0
    saving = train(lora_rank=rank, gradient_checkpointing=True)
    assert checkpoint.call_count == 3 * 4 * 2  # Steps, minibatches in each, and blocks.
    assert_same_work(saving.out, plain.out)


def test_a_job_that_cannot_fit_is_refused_before_any_weights_are_read(train, tmp_path, monkeypatch):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 7}
    folder = tiny.save((transformers.LlamaConfig(**sizes), tiny.word_tokenizer()), tmp_path / "no weights")
    for measure in ("free_memory", "total_memory"):
        monkeypatch.setattr(planning, measure, lambda device: 80e9)
    with pytest.raises(InputError, match=r"80.0 GB is free.*--lora-rank 16 \(.*--critic head \("):
        train(policy=folder, lora_rank=0, critic="separate")


def test_a_job_that_may_not_fit_gets_advice_and_runs(train, monkeypatch, capsys):
    monkeypatch.setattr(planning, "free_memory", lambda device: 1000)
    assert train(steps=1).steps == 1
    assert "needs less: --micro-batch-tokens 512 (" in capsys.readouterr().err


@pytest.fixture
def fail_above(monkeypatch):
    """Passes of more than so many tokens run out of memory, those with a gradient halfway through it."""
    run, failures = PackedBackbone.run, []

    def fail(*_):
        failures.append(1)
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")

    def limit(most, when_learning):
        def limited(backbone, tokens, positions, plan):
            if tokens.numel() > most and not when_learning:
                fail()
            hidden = run(backbone, tokens, positions, plan)
            if tokens.numel() > most and hidden.requires_grad:
                hidden.register_hook(fail)
            return hidden

        monkeypatch.setattr(PackedBackbone, "run", limited)
        return failures

    return limit


@pytest.mark.parametrize("when_learning", [True, False], ids=["in the update", "in sampling"])
def test_running_out_of_memory_halves_the_micro_batch_and_changes_nothing(
    train, fail_above, when_learning, capsys
):
    settings = {"batch_size": 48, "steps": 2, "micro_batch_tokens": 512, "critic": "separate"}
    expected = train(**settings)
    failures = fail_above(30, when_learning)
    retried = train(**settings)
    assert failures
    assert "trying again with --micro-batch-tokens 256" in capsys.readouterr().err
    assert resolved(retried)["fast_path"]
    assert_same_work(retried.out, expected.out)
    assert not torch.equal(weights(retried.out), weights(train(**settings, lr=0).out))


def test_a_sequence_that_can_never_fit_is_an_error_with_a_cure(train, fail_above):
    fail_above(0, when_learning=True)
    with pytest.raises(KleashError, match=r"single sequence.*--gradient-checkpointing"):
        train()
