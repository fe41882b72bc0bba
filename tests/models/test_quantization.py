"""--quantize 4bit: LoRA over an NF4 base, and an export that says how far it is from what was trained."""

import json

import architectures
import opened
import pytest
import tiny
import torch
from enumerable import log_probabilities, order_reward
from launching import assert_same_work
from outputs import column, resolved, rows
from peft import PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import kleash
from kleash import InputError, KleashError
from kleash.models import exported
from kleash.models.memory import ModelSize, Workload, estimate
from kleash.tokenization.sequences import Example

PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " f e d"} for prompt in tiny.prompts()]
EXAMPLES = [Example.of((1, 2), (3, 4, 5)), Example.of((6,), (5, 1))]
pytestmark = pytest.mark.usefixtures("no_report")


def stored(result, name):
    return json.loads((result.out / name).read_bytes())


def dequantized(pair):
    """A plain model with the values that the 4-bit one computes with."""
    held = dict(opened.language_model(pair, quantize="4bit").network.named_parameters())
    network = type(pair[0])(pair[0].config).eval()
    for name, weight in network.named_parameters():
        weight.data = held[name].clone()
    return network


@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_a_quantized_model_computes_with_nf4_values_and_keeps_its_fingerprint(architecture):
    pair = tiny.language_model(architecture)
    model, plain = opened.language_model(pair, quantize="4bit"), dequantized(pair)
    assert model.forward_mode.packed
    assert_close(
        model.for_each(EXAMPLES, model.logprobs), [opened.plain_logprobs(plain, e) for e in EXAMPLES]
    )
    assert model.fingerprint() == opened.language_model(pair).fingerprint()
    for (name, weight), original in zip(plain.named_parameters(), pair[0].parameters(), strict=True):
        error = (weight - original).norm() / original.norm().clamp(min=1e-9)
        is_in_a_block = weight.ndim == 2 and (".layers." in name or ".h." in name)
        assert 0.07 < error < 0.12 if is_in_a_block else error == 0  # NF4's error on normal values is 0.09.


def test_the_estimate_counts_the_bytes_that_are_held():
    model = opened.language_model(tiny.language_model(), quantize="4bit", dtype="bfloat16")
    codes = [layer.nf4 for layer in model.network.modules() if hasattr(layer, "nf4")]
    held = sum(matrix.codes.nbytes + matrix.state.absmax.nbytes for matrix in codes)
    held += sum(weight.nbytes for weight in model.network.parameters() if type(weight) is torch.nn.Parameter)
    assert estimate(ModelSize.of(model.network.config), Workload(), model.placement).state == held


def test_adapters_get_the_gradient_of_the_dequantized_model():
    pair = tiny.language_model()
    gradients = []
    for start in (
        opened.language_model(pair, quantize="4bit"),
        opened.language_model((dequantized(pair), pair[1])),
    ):
        trainable = start.trainable_copy(2, seed=0)
        start.with_network(trainable.network).logprobs(EXAMPLES).sum().backward()
        gradients.append({name: weight.grad for name, weight in trainable.parameters.items()})
    assert_close(*gradients)
    assert all(gradient.any() for name, gradient in gradients[0].items() if "lora_B" in name)


@pytest.mark.parametrize("dtype", ["float32", pytest.param("bfloat16", marks=pytest.mark.long)])
def test_ppo_starts_at_kl_0_and_exports_the_adapter_on_the_unquantized_weights(train, tmp_path, dtype):
    base = tiny.save(tiny.language_model(), tmp_path / "base")
    result = train(policy=base, quantize="4bit", lr=1e-2, dtype=dtype)
    assert resolved(result)["lora_rank"] == 16
    assert column(result, "kl")[0] < 1e-6 < 1e-3 < column(result, "kl")[-1]
    adapted = PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(base), result.out / "adapter")
    assert_close(*(log_probabilities(model, ["a b"]) for model in (result.model, adapted)), atol=1e-4, rtol=0)
    assert f"{stored(result, 'export.json')['kl_per_reply']:.3g} nats per reply" in str(result)


def test_the_recorded_kl_is_from_the_trained_policy_to_the_export(tmp_path):
    pair, reply = tiny.language_model(), {"prompt": "a b", "completion": " c d"}
    base = tiny.save(pair, tmp_path / "base")
    result = kleash.sft(base, PAIRS, tmp_path / "run", eval_data=[reply], quantize="4bit", lr=1e-2)
    trained = PeftModel.from_pretrained(dequantized(pair), result.out / "adapter")
    models = trained, AutoModelForCausalLM.from_pretrained(result.model), pair[0]
    tokens = torch.tensor([[1, 2, 3, 4, 0]])
    log_p, log_q, start = (model(tokens).logits[0, 1:-1].log_softmax(-1).detach() for model in models)
    kl = (log_p.exp() * (log_p - log_q)).sum().item()
    found = stored(result, "export.json")
    assert (found["kl_per_reply"], found["kl_per_token"]) == pytest.approx((kl, kl / 3), rel=1e-3)
    # The losses are those of the unquantized start and of the export.
    losses = [-one.gather(1, tokens[0, 2:, None]).mean().item() for one in (start, log_q)]
    assert [result.loss_before, result.loss] == pytest.approx(losses, abs=1e-4)


def test_the_verdict_is_of_the_export_or_says_that_it_is_not(train, monkeypatch):
    def final_replies(result):
        return [row["completion"] for row in rows(result.out / "samples.jsonl") if row["split"] == "final"]

    # At a learning rate of 0, the export is the unquantized model.
    unquantized, with_room = (train(steps=1, lr=0, eval_size=32, quantize=one) for one in (None, "4bit"))
    monkeypatch.setattr(exported, "free_memory", lambda device: 0)
    without_room = train(steps=1, lr=0, eval_size=32, quantize="4bit")
    assert final_replies(unquantized) == final_replies(with_room) != final_replies(without_room)
    assert "verdict is of the export itself" in stored(with_room, "verdict.json")["caveats"][-1]
    assert "verdict is of the policy as it was trained" in stored(without_room, "verdict.json")["caveats"][-1]
    assert stored(without_room, "export.json") == pytest.approx(stored(with_room, "export.json"))
    assert not (unquantized.out / "export.json").exists()


def test_a_run_resumes_exactly_and_only_with_its_quantization(train, tmp_path):
    def reward(prompts, completions, trainer_state):
        return order_reward(prompts, completions) if trainer_state.global_step < last else 1 / 0

    last, settings = 2, {"reward": reward, "lr": 1e-2, "lora_rank": 2}
    with pytest.raises(KleashError, match="ZeroDivisionError"):
        train(out=tmp_path / "run", quantize="4bit", **settings)
    last = 100
    with pytest.raises(InputError, match='--quantize was "4bit"'):
        train(out=tmp_path / "run", **settings)
    assert_same_work(
        *(train(out=tmp_path / name, quantize="4bit", **settings).out for name in ("run", "whole"))
    )


@pytest.mark.long
def test_fused_experts_are_quantized_and_trained(train, tmp_path):
    base = architectures.save("Mixtral", tmp_path / "base")
    settings = {
        "prompts": ["the film", "ab"],
        "reward": lambda completions: [sum(map(ord, c)) for c in completions],
    }
    result = train(policy=base, quantize="4bit", steps=2, lr=1e-2, epochs=1, eval_size=2, **settings)
    assert column(result, "kl")[0] < 1e-6 < column(result, "kl")[1]
    held = dict(opened.language_model(base, quantize="4bit").network.named_parameters())
    for name, weight in AutoModelForCausalLM.from_pretrained(base).named_parameters():
        if ".mlp." in name:
            assert torch.equal(held[name], weight) == (".experts." not in name)


def test_generate_and_collect_sample_from_the_quantized_model(tmp_path):
    pair = tiny.language_model()
    sides = {"4bit": (pair, "4bit"), "same": ((dequantized(pair), pair[1]), None), "other": (pair, None)}
    replies, pairs = {}, {}
    for name, (model, quantize) in sides.items():
        settings = {"max_new_tokens": 8, "quantize": quantize}
        replies[name] = rows(
            kleash.generate(model, tiny.prompts(), tmp_path / f"{name}.jsonl", **settings).out
        )
        collected = kleash.collect(model, tiny.prompts(), 20, tmp_path / f"pairs-{name}.jsonl", **settings)
        pairs[name] = [row["reply_a"] for row in rows(collected.out)]
    assert replies["4bit"] == replies["same"] != replies["other"]
    assert pairs["4bit"] == pairs["same"] != pairs["other"]


def test_dpo_starts_at_its_reference(tmp_path):
    result = kleash.dpo(tiny.language_model(), PAIRS, tmp_path / "run", quantize="4bit", max_new_tokens=3)
    assert column(result, "loss")[0] == pytest.approx(torch.tensor(2.0).log().item(), abs=1e-5)
    assert stored(result, "export.json")["kl_per_reply"] > 0


def test_a_reward_models_export_is_compared_by_its_scores(tmp_path):
    result = kleash.reward(tiny.language_model(), PAIRS, tmp_path / "run", quantize="4bit", lr=1e-2, epochs=4)
    found = stored(result, "export.json")
    assert 0 < found["score_error"] < found["score_std"]
    assert result.accuracy == 1


def test_settings_that_cannot_work_are_refused(train, tmp_path, monkeypatch):
    for settings, message in [
        ({"lora_rank": 0}, "--lora-rank 0"),
        ({"parallel": "fsdp"}, "cannot be sharded"),
    ]:
        with pytest.raises(InputError, match=message):
            train(quantize="4bit", **settings)
    with pytest.raises(InputError, match="An ensemble is trained unquantized"):
        kleash.reward(tiny.language_model(), PAIRS, tmp_path / "run", quantize="4bit", members=2)
    with pytest.raises(InputError, match="--quantize would do nothing"):
        kleash.probe(order_reward, PAIRS, tmp_path / "probe", quantize="4bit")
    monkeypatch.setattr("kleash.settings.shared.find_spec", lambda name: None)
    with pytest.raises(InputError, match="pip install bitsandbytes"):
        train(quantize="4bit")
