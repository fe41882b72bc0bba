"""Nothing stored is dropped and nothing missing is made up, in a model or an adapter, without an error."""

import json
import logging
import warnings

import architectures
import opened
import pytest
import tiny
import torch
import transformers
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close

import kleash
from kleash import InputError
from kleash.models.quiet import quietly

ROWS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()[:6]]
TEXT = torch.tensor([[1, 4, 2, 6, 3]])
UP = "model.layers.1.mlp.up_proj.weight"


def rewrite(path, change):
    save_file(change(load_file(path)), path, metadata={"format": "pt"})


def without(part):
    return lambda weights: {key: weight for key, weight in weights.items() if part not in key}


def adapter_of(model, folder, **options):
    options = {"r": 2, "target_modules": ["q_proj", "up_proj"], "task_type": "CAUSAL_LM", **options}
    adapted = get_peft_model(model, LoraConfig(init_lora_weights=False, **options)).eval()
    adapted.save_pretrained(folder)
    return adapted


@torch.no_grad()
def assert_opens_as(policy, expected):
    network = opened.language_model(policy).network
    network.set_attn_implementation("eager")
    assert_close(network(input_ids=TEXT).logits, expected(input_ids=TEXT).logits, atol=1e-4, rtol=0)


@pytest.fixture
def base(tmp_path):
    return tiny.save(tiny.language_model(), tmp_path / "base")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (without(UP), f"no weights .* for {UP}"),
        (lambda weights: {**weights, UP: torch.zeros(3, 3)}, f"no weights of the right size for {UP}"),
        (lambda weights: {**weights, "model.layers.0.gain": torch.ones(3)}, "holds model.layers.0.gain"),
    ],
)
def test_weights_that_do_not_fit_their_config(tmp_path, base, change, message):
    reward = tiny.save(tiny.classifier("llama"), tmp_path / "reward")
    for folder in ("base", "reward"):
        rewrite(tmp_path / folder / "model.safetensors", change)
    for command, model in ((kleash.sft, base), (kleash.reward, base), (kleash.score, reward)):
        with pytest.raises(InputError, match=message):
            command(model, ROWS, tmp_path / "out.jsonl")


def test_stored_constants_are_no_weights(tmp_path):
    pair = tiny.language_model("gpt2")
    tiny.save(pair, tmp_path)
    masks = {"transformer.h.0.attn.masked_bias": torch.ones(1), "transformer.h.0.attn.bias": torch.ones(4, 4)}
    rewrite(tmp_path / "model.safetensors", lambda weights: weights | masks)
    assert_opens_as(tmp_path, pair[0])


@pytest.mark.parametrize("shard_size", [20_000, 5 * 10**9])
def test_layers_for_multi_token_prediction_reach_the_export(tmp_path, base, monkeypatch, shard_size):
    draft = {"mtp.fc.weight": torch.randn(4, 4)}
    rewrite(tmp_path / "base" / "model.safetensors", lambda weights: weights | draft)
    monkeypatch.setattr("kleash.models.shards.SHARD_BYTES", shard_size)
    first = kleash.sft(base, ROWS, tmp_path / "first")
    second = kleash.sft(first.out, ROWS, tmp_path / "second")
    assert_close(load_file(second.model / "model-mtp.safetensors"), draft)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda weights: {k.replace("layers", "blocks"): w for k, w in weights.items()}, "blocks.0"),
        (without("layers.1.mlp"), r"layers\.1\.mlp\.up_proj"),
        (lambda weights: {**weights, "base_model.model.model.gain": torch.ones(3)}, "model.gain"),
        (lambda weights: {key: weight[:1] for key, weight in weights.items()}, "size mismatch"),
    ],
)
def test_an_adapter_that_does_not_fit_its_base(tmp_path, base, change, message):
    adapter_of(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "adapter")
    rewrite(tmp_path / "adapter" / "adapter_model.safetensors", change)
    with pytest.raises(InputError, match=f"does not fit.*{message}"):
        opened.language_model(tmp_path / "adapter")


@pytest.mark.parametrize(
    "options",
    [
        {"use_dora": True},
        {"use_rslora": True, "rank_pattern": {"up_proj": 3}},
        {"target_modules": ["q_proj", "embed_tokens", "lm_head"]},
        {"modules_to_save": ["lm_head"]},
        {"trainable_token_indices": [1, 4]},
    ],
    ids=lambda options: next(iter(options)),
)
@pytest.mark.filterwarnings("ignore::UserWarning:peft")
def test_every_kind_of_adapter_is_merged_into_a_tied_model(tmp_path, options):
    base = tiny.save(tiny.language_model(tie_word_embeddings=True), tmp_path / "base")
    adapted = adapter_of(transformers.AutoModelForCausalLM.from_pretrained(base), tmp_path / "one", **options)
    for weight in adapted.parameters():
        weight.data += 0.1 * torch.randn_like(weight) * weight.requires_grad
    adapted.save_pretrained(tmp_path / "one")
    assert_opens_as(tmp_path / "one", adapted)
    assert_opens_as((adapted, tiny.word_tokenizer()), adapted)


@pytest.mark.parametrize("has_whole_weights", [False, True])
def test_an_adapter_beside_a_config(tmp_path, base, has_whole_weights):
    folder = tmp_path / ("base" if has_whole_weights else "adapter")
    adapted = adapter_of(transformers.AutoModelForCausalLM.from_pretrained(base), folder)
    adapted.config.save_pretrained(folder)
    assert_opens_as(folder, adapted)
    rewrite(folder / "adapter_model.safetensors", without("layers.1.mlp"))
    with pytest.raises(InputError, match=r"layers\.1\.mlp\.up_proj"):
        opened.language_model(folder)


@pytest.mark.parametrize("kind", ["AutoModelForImageTextToText", "AutoModelForCausalLM"])
def test_an_adapter_applies_whichever_class_it_was_trained_on(tmp_path, kind):
    base = architectures.save("Qwen3.5", tmp_path / "base")
    model = getattr(transformers, kind).from_pretrained(base)
    adapted = adapter_of(model, tmp_path / "adapter", target_modules="all-linear")
    assert_opens_as(tmp_path / "adapter", adapted)


def test_an_adapter_trained_on_adapted_experts_holds_both(tmp_path):
    base = architectures.save("Qwen3 MoE", tmp_path / "base")
    first = kleash.sft(base, ROWS, tmp_path / "first", lora_rank=2, lr=0.05, epochs=2)
    second = kleash.sft(first.out / "adapter", ROWS, tmp_path / "second", lora_rank=3, lr=0.05, epochs=2)
    original = transformers.AutoModelForCausalLM.from_pretrained(base)
    assert_opens_as(second.model, PeftModel.from_pretrained(original, second.out / "adapter"))


def test_a_soft_prompt_is_refused(tmp_path, base):
    config = {"peft_type": "PROMPT_TUNING", "task_type": "CAUSAL_LM", "base_model_name_or_path": base}
    (tmp_path / "adapter_config.json").write_text(json.dumps(config), encoding="utf-8")
    save_file({"prompt_embeddings": torch.ones(2, 32)}, tmp_path / "adapter_model.safetensors")
    with pytest.raises(InputError, match="soft prompt"):
        opened.language_model(tmp_path)


def test_the_libraries_other_warnings_are_shown(caplog):
    logger = logging.getLogger("transformers.modeling_utils")
    logger.addHandler(caplog.handler)
    with pytest.warns(UserWarning, match="from peft"), quietly():
        warnings.warn("from peft", stacklevel=1)
        logger.warning("from transformers")
    logger.removeHandler(caplog.handler)
    assert "from transformers" in caplog.text
