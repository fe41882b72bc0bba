"""Every setting of `ppo` changes something, and equivalent settings change nothing."""

import json
from statistics import fmean

import enumerable
import numpy as np
import pytest
import tiny
import torch
from enumerable import order_reward
from outputs import column, metrics, resolved, rows, weights

from kleash import InputError

ARCHITECTURES = ["gpt2", "llama", "qwen3", "gpt_neox", "gemma2"]


def noisy(architecture):
    """With every kind of dropout that the architecture has."""
    kinds = {
        "gpt2": ["attn_pdrop", "resid_pdrop", "embd_pdrop"],
        "gpt_neox": ["attention_dropout", "hidden_dropout"],
    }.get(architecture, ["attention_dropout"])
    network, tokenizer = tiny.language_model(architecture, **dict.fromkeys(kinds, 0.5))
    return (network.train(), tokenizer), kinds


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_step_one_has_no_kl_and_the_sampler_agrees_with_the_update(train, architecture, lora_rank):
    pair, dropouts = noisy(architecture)
    prompts = ["a b", "c d e f " * 5]
    result = train(policy=pair, prompts=prompts, lora_rank=lora_rank, temperature=0.7, lr=1e-2)
    assert column(result, "step") == [1, 2, 3]
    assert column(result, "kl")[0] < 1e-9 < 1e-3 < column(result, "kl")[2]
    assert max(column(result, "sampler_gap")) < 1e-4
    config = json.loads((result.model / "config.json").read_text(encoding="utf-8"))
    assert [config[kind] for kind in dropouts] == [0.5] * len(dropouts)


def test_a_model_on_the_fallback_trains_too(train):
    result = train(policy=tiny.language_model("lfm2"), lora_rank=4, lr=1e-2)
    assert not resolved(result)["fast_path"]
    assert column(result, "kl")[0] < 1e-9 < column(result, "kl")[2]
    assert max(column(result, "sampler_gap")) < 1e-4


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_bfloat16_trains_float32_weights_and_logs_its_gap(train, lora_rank):
    network, tokenizer = tiny.language_model()
    policy = (network.bfloat16(), tokenizer)
    exact, half = (
        train(policy=policy, dtype=d, lr=1e-5, lora_rank=lora_rank) for d in ("float32", "bfloat16")
    )
    assert column(half, "kl")[0] < 1e-9
    assert max(column(exact, "sampler_gap")) < 1e-4
    assert column(half, "entropy") != column(exact, "entropy")
    assert max(column(half, "sampler_gap")) < 0.1
    # Steps this small would all round away in bfloat16.
    assert (weights(half.out) != weights(half.out).bfloat16().float()).float().mean() > 0.5


@pytest.mark.parametrize("lora_rank", [0, 4])
def test_in_bfloat16_each_minibatch_sees_the_last_update(train, lora_rank):
    exact, half = (train(dtype=dtype, steps=1, lora_rank=lora_rank) for dtype in ("float32", "bfloat16"))
    assert column(half, "update_kl") == pytest.approx(column(exact, "update_kl"), rel=0.25)


def test_each_setting_changes_what_is_learned(train):
    base = {"lr": 1e-2, "beta": 0.1, "steps": 4}
    changes = [
        {},
        {"seed": 1},
        {"lr": 3e-3},
        {"batch_size": 6},
        {"epochs": 3},
        {"minibatches": 4},
        {"clip": 0.01},
        {"entropy_bonus": 0.5},
        {"temperature": 0.5},
        {"max_new_tokens": 6},
        {"stop": "c"},
        {"beta": 2},
        {"target_kl": 0.01},
        {"lora_rank": 2},
        {"critic": "separate"},
        {"critic": "separate", "lora_rank": 2},
        {"advantage": "rloo"},
        {"advantage": "rloo", "samples_per_prompt": 2},
        {"advantage": "grpo"},
        {"samples_per_prompt": 2},
        {"gae_lambda": 0.2},
        {"value_clip": 1e-4},
        {"value_weight": 10},
        {"max_grad_norm": 1e-6},
        {"max_update_kl": 1e-6},
        {"normalize_reward": False},
        {"unfinished_penalty": 3},
        {"reference": tiny.language_model(seed=1)},
    ]
    learned = {}
    for change in changes:
        total = weights(train(**{**base, **change}).out).double().square().sum().item()
        assert total not in learned, f"{change} gives the same weights as {learned[total]}"
        learned[total] = change


@pytest.mark.parametrize("critic", ["head", "separate"])
def test_micro_batches_and_evaluation_change_nothing(train, critic):
    usual = train(critic=critic, entropy_bonus=0.1)
    other = train(critic=critic, entropy_bonus=0.1, micro_batch_tokens=1, eval_every=1, checkpoint_every=2)
    for first, second in zip(metrics(usual.out), metrics(other.out), strict=True):
        assert first == pytest.approx(second, rel=1e-3, abs=1e-5)
    torch.testing.assert_close(weights(usual.out), weights(other.out), atol=1e-4, rtol=0)


def test_there_are_epochs_times_minibatches_optimizer_steps_at_an_annealed_rate(train, monkeypatch):
    rates, step = [], torch.optim.Adam.step
    monkeypatch.setattr(
        torch.optim.Adam, "step", lambda self: (rates.append(self.param_groups[0]["lr"]), step(self))
    )
    train(steps=4, epochs=2, minibatches=3, lr=0.004, micro_batch_tokens=4)
    assert rates == pytest.approx([0.004] * 6 + [0.003] * 6 + [0.002] * 6 + [0.001] * 6)


def test_an_update_that_overshoots_ends_the_epochs(train):
    free, held = (train(epochs=8, lr=1e-2, clip=10, steps=2, max_update_kl=limit) for limit in (None, 0.01))
    assert column(free, "optimizer_steps")[0] == 16 > column(held, "optimizer_steps")[0] >= 1
    assert column(held, "kl")[1] < column(free, "kl")[1]


def test_normalisation_makes_beta_mean_the_same_for_any_scale(train):
    def scaled(prompts, completions):
        return [100 * score - 7 for score in order_reward(prompts, completions)]

    plain, large = train(beta=0.5), train(beta=0.5, reward=scaled)
    torch.testing.assert_close(weights(plain.out), weights(large.out), atol=1e-5, rtol=0)
    assert column(large, "reward") == pytest.approx([100 * reward - 7 for reward in column(plain, "reward")])


def test_beta_is_fixed_alone_and_steered_toward_a_target(train):
    assert column(train(beta=0.3), "beta") == [0.3] * 3
    assert resolved(train())["target_kl"] == 6
    for target in (0.3, 1.5):
        result = train(target_kl=target, beta=0.5, steps=60, batch_size=32, lr=2e-3)
        assert column(result, "beta")[0] == 0.5
        assert fmean(column(result, "kl")[-15:]) == pytest.approx(target, rel=0.3)
        assert max(column(result, "kl")) < 1.4 * target


def test_a_target_per_token_scales_with_the_references_replies(train):
    lengths = []

    def reward(completions, completion_ids):
        lengths.append(fmean(map(len, completion_ids)))
        return [float(len(set(reply))) for reply in completions]

    scaled = train(target_kl_per_token=0.01, reward=reward, steps=5)
    assert resolved(scaled)["target_kl"] == pytest.approx(0.01 * lengths[0])
    plain = train(target_kl=resolved(scaled)["target_kl"], reward=reward, steps=5)
    assert column(scaled, "beta") == column(plain, "beta") != column(train(reward=reward, steps=5), "beta")
    with pytest.raises(InputError, match="both set the target"):
        train(target_kl=1, target_kl_per_token=0.1)


@pytest.mark.parametrize("steps", [50, None])
def test_max_kl_exports_the_policy_from_before_it_was_passed(train, steps):
    settings = {"beta": 0, "batch_size": 64, "prompts": ["a b"], "lr": 1e-3 if steps else 1e-1}
    result = train(**settings, steps=steps or 1, max_kl=0.3)
    assert (result.ended_by, result.exported_step) == ("max-kl", result.steps - 1)
    assert max(column(result, "kl")) <= 0.3
    policy, reference = (
        enumerable.log_probabilities(m, ["a b"]) for m in (result.model, tiny.language_model()[0])
    )
    assert enumerable.distance(policy, reference) == pytest.approx(column(result, "kl")[-1], abs=0.03)


def test_the_entropy_bonus_keeps_entropy_up(train):
    without, with_bonus = (train(beta=0, steps=15, lr=1e-2, entropy_bonus=b, guard="watch") for b in (0, 2))
    assert column(with_bonus, "entropy")[-1] > column(without, "entropy")[-1] + 0.3


def test_the_unfinished_penalty_teaches_ending(train):
    flat = {"reward": lambda completions: [0] * len(completions), "steps": 15, "batch_size": 32, "beta": 0.05}
    assert column(train(**flat, unfinished_penalty=1, lr=3e-3), "finished")[-1] > 0.9
    assert fmean(column(train(**flat, unfinished_penalty=0, lr=3e-3), "finished")) < 0.7


def test_the_leash_is_tied_to_the_reference_that_was_named(train):
    start, other = tiny.language_model(), tiny.language_model(seed=1)
    flat = {"reward": lambda completions: [0] * len(completions), "unfinished_penalty": 0, "prompts": ["a b"]}
    result = train(**flat, policy=start, reference=other, beta=1, steps=40, batch_size=32, lr=3e-3)
    assert column(result, "kl")[-1] < column(result, "kl")[0] / 10
    with pytest.raises(InputError, match="another vocabulary"):
        train(reference=tiny.language_model(tokenizer=tiny.text_tokenizer()))


def test_one_reply_of_one_token_gives_finite_weights(train):
    result = train(batch_size=1, max_new_tokens=1, prompts=["a b"])
    assert weights(result.out).isfinite().all()
    assert column(result, "length") == [1, 1, 1]


def test_a_hopeless_first_batch_is_pointed_out(train, capsys):
    never_ends = tiny.language_model(tokenizer=tiny.text_tokenizer())
    result = train(policy=never_ends, reward=lambda completions: np.full(len(completions), 0.1), steps=1)
    said = capsys.readouterr().err
    assert "got the same reward" in said
    assert "hit the length limit" in said
    assert resolved(result)["unfinished_penalty"] == 0
    assert weights(result.out).isfinite().all()


def test_abstentions_are_left_out_of_the_mean(train):
    result = train(reward=lambda completions: [None if "a" in text else 2.0 for text in completions])
    assert column(result, "reward") == [2, 2, 2]
    with pytest.raises(InputError, match="abstained on all"):
        train(reward=lambda completions: [None] * len(completions))


def test_held_out_prompts_are_never_trained_on_and_the_verdicts_are_never_watched(train):
    trained = set()

    def reward(prompts, completions):
        if len(prompts) == 102:
            trained.update(prompts)
        return order_reward(prompts, completions)

    result = train(prompts=tiny.prompts(3) * 2, reward=reward, batch_size=102, eval_every=2, eval_size=6)
    samples = rows(result.out / "samples.jsonl")
    watch, final = (
        {row["prompt"] for row in samples if row["split"] == split} for split in ("watch", "final")
    )
    assert sorted([*trained, *watch, *final]) == sorted(tiny.prompts(3))
    assert [row["step"] for row in samples if row["split"] == "watch"] == [0] * 6 + [2] * 6 + [3] * 6


def test_too_few_prompts_or_an_overlap_is_said_and_the_run_goes_on(train, capsys):
    train(prompts=["a b", "c d"])
    assert "too few to hold any out" in capsys.readouterr().err
    result = train(prompts=["a b", "c d"], eval_prompts=["a b", "e f", "f e"])
    assert "1 of 3 --eval-prompts overlap" in capsys.readouterr().err
    assert {row["prompt"] for row in rows(result.out / "samples.jsonl")} == {"e f", "f e"}


def test_chats_strings_and_template_options_reach_the_model(train):
    template = tiny.CHAT_TEMPLATE + "{% if think %}<think>{% endif %}"
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer(template))
    settings = {
        "policy": policy,
        "reward": lambda completion_ids: [ids[0] for ids in completion_ids],
        "steps": 1,
    }
    strings = weights(train(**settings, prompts=["the film"]).out)
    assert torch.equal(
        strings, weights(train(**settings, prompts=[[{"role": "user", "content": "the film"}]]).out)
    )
    for change in ({"prompt_format": "raw"}, {"template_options": {"think": True}}):
        assert not torch.equal(strings, weights(train(**settings, prompts=["the film"], **change).out))


def test_equal_rewards_teach_grpo_nothing(train):
    result = train(
        advantage="grpo",
        reward=lambda completions: [1] * len(completions),
        unfinished_penalty=0,
        micro_batch_tokens=9,
    )
    assert column(result, "grad_norm") == [0, 0, 0]


def test_a_start_beyond_max_kl_is_refused(train):
    with pytest.raises(InputError, match="Raise --max-kl"):
        train(reference=tiny.language_model(seed=1), max_kl=1e-3)


def test_a_judge_is_known_for_the_reward_however_it_is_named_and_its_nan_is_a_counted_failure(train):
    class Measures:
        def size(self, completions):
            return [len(text) for text in completions]

    measures = Measures()
    assert "also a reward" in str(train(reward=measures.size, judge=measures.size))
    result = train(reward=measures.size, judge=lambda completions: [np.nan, *measures.size(completions[1:])])
    assert "also a reward" not in str(result)
    assert result.figures["judge_failures"] > 0


def test_a_rate_of_zero_leaves_the_policy_where_it_is(train):
    result = train(lr=0, dtype="fp32")
    assert resolved(result)["dtype"] == "float32"
    assert max(column(result, "kl")) < 1e-9


def test_each_step_logs_phases_that_add_up_to_its_time(train):
    out = train(steps=2).out
    for timing, row in zip(rows(out / "timings.jsonl"), rows(out / "metrics.jsonl"), strict=True):
        assert timing.pop("step") == row["step"]
        assert list(timing) == ["sampling", "reference", "reward", "advantages", "update"]
        assert sum(timing.values()) == pytest.approx(row["seconds"])
