"""The export is the model that was trained, and the reference is the model that training began with."""

import copy
import json

import opened
import pytest
import tiny
import torch
from enumerable import log_probabilities
from outputs import column, rows, weights
from peft import LoraConfig, PeftModel, get_peft_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoTokenizer, T5Config, T5ForConditionalGeneration

from kleash import InputError, KleashError
from kleash.models import export
from kleash.models.adapters import merge_adapters
from kleash.models.trainable import trainable_copy


def same_model(first, second):
    assert_close(*(log_probabilities(model, ["a b"]) for model in (first, second)), atol=1e-4, rtol=0)


@pytest.fixture
def adapter(tmp_path):
    """The folder of an adapter that changes its base a lot, and the model that it stands for."""
    base = tiny.save(tiny.language_model(), tmp_path / "base")
    config = LoraConfig(r=2, target_modules=["q_proj", "v_proj"], init_lora_weights=False, lora_dropout=0.5)
    adapted = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    return tmp_path / "adapter", adapted


@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_lora_from_bfloat16_weights_exports_a_float32_merge_and_the_adapter(train, tmp_path, architecture):
    network, tokenizer = tiny.language_model(architecture)
    base = tiny.save((network.bfloat16(), tokenizer), tmp_path / "base")
    result = train(policy=base, lora_rank=4, lr=1e-2)
    start = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    before = log_probabilities(start, ["a b"])
    same_model(result.model, PeftModel.from_pretrained(start, result.out / "adapter"))
    assert (log_probabilities(result.model, ["a b"]) - before).abs().max() > 0.1
    assert weights(result.out).dtype == torch.float32
    # The final evaluation comes after the merge, so it would show a reference that had moved.
    assert min(row["kl"] for row in rows(result.out / "samples.jsonl") if row.get("exported")) > 1e-5


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_starting_adapter_is_part_of_the_reference(train, adapter, lora_rank):
    folder, adapted = adapter
    merged = (copy.deepcopy(adapted).merge_and_unload(), tiny.word_tokenizer())
    from_merged = train(policy=merged, lora_rank=lora_rank, lr=1e-2)
    for policy in (folder, (adapted, tiny.word_tokenizer())):
        result = train(policy=policy, lora_rank=lora_rank, lr=1e-2)
        assert column(result, "kl") == pytest.approx(column(from_merged, "kl"), abs=1e-5)
        same_model(result.model, from_merged.model)
    same_model(adapted, merged[0])


@pytest.mark.parametrize("is_loaded", [False, True])
def test_an_adapter_trained_on_an_adapter_holds_both(train, adapter, is_loaded):
    result = train(policy=adapter[is_loaded], lora_rank=4, lr=1e-2)
    base = AutoModelForCausalLM.from_pretrained(adapter[0].parent / "base")
    same_model(result.model, PeftModel.from_pretrained(base, result.out / "adapter"))
    same_model(result.model, train(policy=result.out / "adapter", lr=1e-12).model)


def test_under_lora_the_reference_costs_no_memory(adapter):
    reference = opened.language_model(adapter[0]).network
    policy = trainable_copy(reference, 4, seed=0).network
    frozen = {weight.data_ptr() for weight in policy.parameters() if not weight.requires_grad}
    assert frozen == {weight.data_ptr() for weight in reference.parameters()}


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_a_callers_model_is_left_as_it_was(train, lora_rank):
    network, tokenizer = tiny.language_model()
    before = copy.deepcopy(network.train().state_dict())
    train(policy=network, tokenizer=tokenizer, lora_rank=lora_rank, lr=1e-2)
    assert_close(network.state_dict(), before, atol=0, rtol=0)
    assert network.training
    assert all(weight.requires_grad for weight in network.parameters())
    assert network.config._attn_implementation == "eager"


def test_a_run_folder_is_a_policy(train):
    first = train(lr=1e-2)
    second = train(policy=first.out, lr=1e-12)
    assert column(second, "kl")[0] < 1e-9
    same_model(first.model, second.model)


def test_the_export_keeps_its_template_and_stops_despite_an_unsavable_generation_config(train, tmp_path):
    folder = tmp_path / "chat"
    tiny.save(tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE)), folder)
    config = {"temperature": 0.6, "top_p": 0.9, "do_sample": False, "pad_token_id": -1, "eos_token_id": 0}
    (folder / "generation_config.json").write_text(json.dumps(config), encoding="utf-8")
    result = train(policy=folder, steps=1)
    assert AutoModelForCausalLM.from_pretrained(result.model).generation_config.eos_token_id == [0, 4]
    tokenizer = AutoTokenizer.from_pretrained(result.model)
    assert (tokenizer.chat_template, tokenizer.eos_token) == (tiny.CHAT_TEMPLATE, "<eos>")


def test_a_merge_that_went_wrong_is_not_exported(train, tmp_path, monkeypatch):
    monkeypatch.setattr(export, "merge_adapters", lambda adapted: adapted.unload())
    with pytest.raises(KleashError, match="differs from the trained one"):
        train(lora_rank=4, lr=1e-2, out=tmp_path / "run")
    assert not (tmp_path / "run" / "model").exists()
    monkeypatch.undo()
    assert train(lora_rank=4, lr=1e-2, out=tmp_path / "run").model.is_dir()


@pytest.mark.parametrize("dtype", ["float32", "bfloat16"])
@pytest.mark.parametrize("share_kept", [0, 0.5])
def test_an_export_must_be_much_nearer_than_the_reference(train, monkeypatch, dtype, share_kept):
    def weakened(adapted):
        for layer in adapted.modules():
            if hasattr(layer, "lora_B"):
                layer.scaling["default"] *= share_kept
        return merge_adapters(adapted)

    monkeypatch.setattr(export, "merge_adapters", weakened)
    with pytest.raises(KleashError, match="relative difference"):
        train(lora_rank=4, lr=1e-5, steps=1, dtype=dtype)


def test_a_fully_trained_weight_that_is_not_saved_is_noticed(train, monkeypatch):
    pair = tiny.language_model()
    monkeypatch.setattr(export, "merged_copy", lambda _: copy.deepcopy(pair[0]))
    with pytest.raises(KleashError, match="differs from the trained one"):
        train(policy=pair, lora_rank=0, lr=1e-6, steps=1)


def test_models_that_cannot_be_policies_are_refused_before_any_work(train, tmp_path):
    t5 = T5ForConditionalGeneration(
        T5Config(vocab_size=7, d_model=8, d_kv=4, d_ff=8, num_layers=1, num_heads=2)
    )
    custom = tmp_path / "custom"
    tiny.save(tiny.language_model(), custom)
    config = {"model_type": "homemade", "auto_map": {"AutoConfig": "mine.Config"}}
    (custom / "config.json").write_text(json.dumps(config), encoding="utf-8")
    tiny.language_model()[0].save_pretrained(tmp_path / "bare")
    for policy, message in [
        (tiny.save((t5, tiny.word_tokenizer()), tmp_path / "t5"), "decoder-only"),
        (tiny.save(tiny.classifier("llama"), tmp_path / "classifier"), "decoder-only"),
        (tiny.language_model("bert"), "not causal"),
        (custom, "--trust-remote-code"),
        (tmp_path / "bare", "tokenizer"),
        (tmp_path / "missing", "not a folder"),
        (tiny.language_model()[0], r"\(model, tokenizer\)"),
    ]:
        with pytest.raises(InputError, match=message):
            train(policy=policy, out=tmp_path / "run")
        assert not (tmp_path / "run").exists()


def test_a_models_own_code_runs_only_when_trusted(train, tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    folder = tmp_path / "custom"
    tiny.save(tiny.language_model(), folder)
    (folder / "mine.py").write_text(
        "from transformers import LlamaConfig, LlamaForCausalLM\n"
        "class Config(LlamaConfig): model_type = 'homemade'\n"
        "class Model(LlamaForCausalLM): config_class = Config\n",
        encoding="utf-8",
    )
    config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
    config.update(
        model_type="homemade", auto_map={"AutoConfig": "mine.Config", "AutoModelForCausalLM": "mine.Model"}
    )
    (folder / "config.json").write_text(json.dumps(config), encoding="utf-8")
    assert train(policy=folder, trust_remote_code=True, steps=1).model.is_dir()
