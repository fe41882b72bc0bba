"""What is trained under LoRA: the text model's layers, its experts and its untrained tokens."""

import architectures
import opened
import pytest
import tiny
import torch
import transformers
from outputs import column
from peft import PeftModel
from torch.testing import assert_close

import kleash
from kleash.data.records import Prompt
from kleash.devices.blocks import transformer_blocks
from kleash.models.lora import untrained_tokens
from kleash.models.memory import ModelSize
from kleash.models.trainable import trainable_copy
from kleash.runs.folder import Rules

ROWS = [{"prompt": word, "completion": f" {'<keep>' if word < 'd' else '<toss>'}"} for word in tiny.WORDS]


def with_new_tokens(architecture="llama", **settings):
    network, tokenizer = tiny.language_model(architecture, **settings)
    tokenizer.add_tokens(["<keep>", "<toss>"])
    network.resize_token_embeddings(len(tokenizer))
    return network, tokenizer


@pytest.mark.parametrize(("architecture", "is_tied"), [("llama", False), ("gemma2", True)])
def test_added_tokens_are_learned_and_reach_the_export_and_the_adapter(tmp_path, architecture, is_tied):
    base = tiny.save(with_new_tokens(architecture, tie_word_embeddings=is_tied), tmp_path / "base")
    result = kleash.sft(base, ROWS, tmp_path / "run", eval_data=ROWS, lora_rank=4, epochs=30, lr=2e-2)
    load, prompts = transformers.AutoModelForCausalLM.from_pretrained, torch.arange(1, 7)[:, None]
    exported = load(result.model)
    assert exported(prompts).logits[:, 0].argmax(-1).tolist() == [7, 7, 7, 8, 8, 8]
    assert exported.config.tie_word_embeddings == is_tied
    assert torch.equal(exported.lm_head.weight[:7], load(base).lm_head.weight[:7])
    text = torch.tensor([[1, 7, 8, 2]])
    adapted = PeftModel.from_pretrained(load(base), result.out / "adapter")
    assert_close(adapted(text).logits, exported(text).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("is_tied", [False, True])
def test_ppo_with_added_tokens_starts_at_the_reference_and_can_go_back(train, is_tied):
    pair = with_new_tokens(tie_word_embeddings=is_tied)
    result = train(policy=pair, lora_rank=2, lr=1e-2, steps=2, critic="separate")
    assert column(result, "kl")[0] < 1e-9 < column(result, "kl")[1]
    assert max(column(result, "sampler_gap")) < 1e-4
    start = opened.language_model(pair)
    trainable = start.trainable_copy(2, 0, [7, 8])
    before = {name: weight.clone() for name, weight in trainable.parameters.items() if "lora_A" not in name}
    for name in before:
        trainable.parameters[name].data += 1
    trainable.reset_to_base(start.network)
    assert_close({name: trainable.parameters[name] for name in before}, before)


def test_adapters_with_trained_tokens_can_be_built_on(tmp_path):
    base = tiny.save(with_new_tokens(), tmp_path / "base")
    pairs = [{"prompt": row["prompt"], "chosen": row["completion"], "rejected": " a"} for row in ROWS]
    settings, text = {"lora_rank": 2, "lr": 1e-2}, torch.tensor([[1, 7, 8, 2]])
    start = kleash.sft(base, ROWS, tmp_path / "start", **settings).out / "adapter"
    for command, auto_class, options in [
        (kleash.sft, transformers.AutoModelForCausalLM, {}),
        (kleash.reward, transformers.AutoModelForSequenceClassification, {"num_labels": 1}),
    ]:
        result = command(start, pairs, tmp_path / command.__name__, **settings)
        adapted = PeftModel.from_pretrained(
            auto_class.from_pretrained(base, **options), result.out / "adapter"
        )
        expected = auto_class.from_pretrained(result.model)(text).logits
        assert_close(adapted(text).logits, expected, atol=1e-4, rtol=0)


def test_only_tokens_that_look_untrained_are_trained():
    network, tokenizer = tiny.language_model(tokenizer=tiny.text_tokenizer(), pad_token_id=0)
    data = [Prompt("<pad> <|start|> <|end|>")]
    assert untrained_tokens(network, tokenizer, data) == []
    rows = network.get_input_embeddings().weight.data
    rows[2] *= 0.1  # Faint, as reserved tokens are, but unused.
    rows[3] *= 0.1
    assert untrained_tokens(network, tokenizer, data) == [3]
    network.lm_head.weight.data[1] = network.lm_head.weight.data[4]
    assert untrained_tokens(network, tokenizer, data) == [1, 3, 4]


def test_experts_are_adapted_and_counted_and_towers_are_not():
    network, _ = architectures.build("Qwen3-VL MoE")
    adapters = trainable_copy(network, 2, 0).parameters
    assert any(".experts." in name for name in adapters)
    assert not any("visual" in name for name in (*adapters, *trainable_copy(network, 0, 0).parameters))
    assert sum(map(torch.numel, adapters.values())) == 2 * ModelSize.of(network.config).adapter_per_rank


def test_a_run_under_the_first_rules_keeps_its_targets():
    network, _ = architectures.build("Qwen3-VL MoE")
    adapters = trainable_copy(network, 2, 0, tokens=[3], rules=Rules.FIRST).parameters
    linear = {name for name, module in network.named_modules() if isinstance(module, torch.nn.Linear)}
    assert {name.partition(".lora_")[0] for name in adapters} == linear - {"lm_head"}
    every = trainable_copy(network, 0, 0, rules=Rules.FIRST).parameters
    assert every.keys() == dict(network.named_parameters()).keys()


def test_the_blocks_are_the_text_models_beside_a_larger_tower():
    network, _ = architectures.build("SmolVLM", num_hidden_layers=1)
    assert transformer_blocks(network) == list(network.model.text_model.layers)
