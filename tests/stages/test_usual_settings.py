"""The settings that people know from other trainers: each has its effect, or an error that says why not."""

import json
import math
import re

import pytest
import tiny
import torch
from enumerable import log_probabilities
from outputs import column, weights
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file
from torch import nn
from transformers import AutoModelForCausalLM

import kleash
from kleash import InputError
from kleash.cli import main
from kleash.data.records import Prompt, Reply
from kleash.models.finding import find_model
from kleash.models.spec import chat_tokenizer
from kleash.objectives.ppo import clipped_surrogate, is_clipped
from kleash.settings.shared import Prompting, Training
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


def test_lora_alpha_and_targets_decide_the_merged_update(sft):
    pair = tiny.language_model()
    result = sft(pair, lora_alpha=4, lora_targets=["q_proj,mlp.up_proj"])  # They imply LoRA, of rank 16.
    merged, adapter = (
        load_file(next((result.out / name).glob("*.safetensors"))) for name in ("model", "adapter")
    )
    changed = {name for name, weight in pair[0].state_dict().items() if not torch.equal(weight, merged[name])}
    assert {name.split(".")[-2] for name in changed} == {"q_proj", "up_proj"}
    for name in changed:
        down, up = (adapter[f"base_model.model.{name[:-7]}.lora_{part}.weight"] for part in "AB")
        torch.testing.assert_close(merged[name], pair[0].state_dict()[name] + 4 / 16 * up @ down)
    with pytest.raises(
        InputError, match=r'no layer "qproj" .* Did you mean q_proj\? Its layers are q_proj, k_'
    ):
        sft(lora_targets=["v_proj", "qproj"])
    with pytest.raises(InputError, match="--lora-alpha would do nothing"):
        sft(lora_alpha=4, lora_rank=0)


def test_a_system_prompt_is_a_system_turn_that_a_chats_own_replaces(sft, train):
    pair = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    spec = find_model(pair, "--policy", False)
    plain, given = (chat_tokenizer(spec, Prompting(system_prompt=text)) for text in (None, "Be brief."))

    def chat(system):
        return Prompt([{"role": "system", "content": system}, {"role": "user", "content": "Hi"}])

    assert given.prompt(Prompt("Hi")) == plain.prompt(chat("Be brief."))
    assert given.examples(Reply(Prompt("Hi"), "Yes")) == plain.examples(Reply(chat("Be brief."), "Yes"))
    assert given.prompt(chat("Own.")) == plain.prompt(chat("Own."))

    def replies(prompts, **settings):
        seen = []

        def reward(completions, completion_ids, **_):
            seen.extend(completion_ids)
            return [sum(ids) for ids in completion_ids]

        train(policy=pair, prompts=prompts, reward=reward, steps=1, **settings)
        return seen

    assert (
        replies(["Hi"], system_prompt="Be brief.") == replies([chat("Be brief.").content]) != replies(["Hi"])
    )
    with pytest.raises(InputError, match="every prompt has a system message"):
        replies([chat("Own.").content], system_prompt="Be brief.")
    with pytest.raises(InputError, match=r"--system-prompt needs chats.* --prompt-format chat"):
        sft(system_prompt="Be brief.")


@pytest.fixture
def adapted(tmp_path):
    base = tiny.save(tiny.language_model(), tmp_path / "base")
    config = LoraConfig(r=2, lora_alpha=3, target_modules=["q_proj", "v_proj"], init_lora_weights=False)
    model = get_peft_model(AutoModelForCausalLM.from_pretrained(base), config).eval()
    model.save_pretrained(tmp_path / "adapter")
    return model


def test_a_peft_model_is_merged_unless_its_own_adapter_is_to_be_trained(
    adapted, sft, train, tmp_path, capsys
):
    def close(first, second):
        torch.testing.assert_close(
            *(log_probabilities(m, ["a b"]) for m in (first, second)), atol=1e-4, rtol=0
        )

    before = log_probabilities(adapted, ["a b"])
    sft(adapted, lora_rank=2)
    assert "is merged into a copy of the weights" in (said := capsys.readouterr().err)
    assert "--train-adapter" in said

    close(sft(adapted, train_adapter=True, lr=0).model, adapted)
    result = train(policy=tmp_path / "adapter", train_adapter=True, lr=0.01, steps=2)
    assert column(result, "kl")[0] < 1e-9 < column(result, "kl")[1]
    config = json.loads((result.out / "adapter" / "adapter_config.json").read_bytes())
    assert (config["r"], config["lora_alpha"], set(config["target_modules"])) == (2, 3, {"q_proj", "v_proj"})
    base = AutoModelForCausalLM.from_pretrained(tmp_path / "base")
    close(PeftModel.from_pretrained(base, result.out / "adapter"), result.model)
    from_object = train(policy=adapted, train_adapter=True, lr=0.01, steps=2)
    close(from_object.model, result.model)
    close(*(kleash.export(one.out, one.out / "first", step=1).out for one in (from_object, result)))
    assert torch.equal(log_probabilities(adapted, ["a b"]), before)
    with pytest.raises(InputError, match="has no adapter to train"):
        sft(train_adapter=True)
    with pytest.raises(InputError, match="--lora-rank would do nothing"):
        sft(adapted, train_adapter=True, lora_rank=4)


@pytest.mark.parametrize(
    ("name", "told"),
    [
        ("top_p", "whole distribution"),
        ("reward_shaping", "Keeping the gain"),
        ("min_p", "lower .*temperature"),
        ("repetition_penalty", "on purpose"),
        ("kl_loss_coef", "always in the reward"),
        ("kl_estimator", "k1"),
        ("epsilon_high", "Did you mean .*clip.high"),
        ("lr_scheduler_type", "Did you mean .*lr.schedule"),
    ],
)
def test_a_setting_that_is_left_out_is_explained_however_it_is_given(name, told, train, tmp_path, capsys):
    (tmp_path / "run.toml").write_text(f"{name} = 1", encoding="utf-8")
    for flags in ([f"--{name.replace('_', '-')}", "1"], ["--config", str(tmp_path / "run.toml")]):
        assert main(["ppo", *flags]) == 2
        assert re.search(told, capsys.readouterr().err)
    recipe = {"model": "m", "prompts": "p", "out": tmp_path / "out", "ppo": {name: 1}}
    for call in (lambda: train(**{name: 1}), lambda: kleash.run(recipe)):
        with pytest.raises(InputError, match=told):
            call()
