import shutil

import numpy as np
import pytest
import tiny
import torch
from outputs import column, rows
from transformers import AutoModelForCausalLM, AutoTokenizer

import kleash
from kleash import InputError
from kleash.data.records import Prompt, Reply
from kleash.objectives.preferences import implicit_token_rewards
from kleash.tokenization.classifier import ImplicitTokenizer

TEXTS = [(f"the film {number}", " was good", " was bad" + "!" * (number % 4)) for number in range(12)]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
FITTING = {"eval_data": PAIRS, "implicit": True, "epochs": 6, "lr": 1e-2}


@torch.no_grad()
def plain_score(folder, prompt, reply):
    """As docs/supervised.md gives it, in plain transformers."""
    tokenizer = AutoTokenizer.from_pretrained(folder)
    if tokenizer.chat_template:
        chat = [{"role": "user", "content": prompt}, {"role": "assistant", "content": reply}]
        prompt = tokenizer.apply_chat_template(chat[:1], tokenize=False, add_generation_prompt=True)
        text = tokenizer.apply_chat_template(chat, tokenize=False)
    else:
        text = prompt + reply + tokenizer.eos_token
    ids, start = torch.tensor(tokenizer.encode(text)), len(tokenizer.encode(prompt))
    tuned, reference = (
        AutoModelForCausalLM.from_pretrained(place)(ids[None]).logits[0, start - 1 : -1].softmax(-1)
        for place in (folder, folder / "reference")
    )
    return ((tuned + 0.05) / (reference + 0.05)).log().gather(1, ids[start:, None]).sum().item()


def scored(reward, data, tmp_path, **settings):
    kleash.score(reward, data, tmp_path / "scores.jsonl", **settings)
    return np.array([[row["chosen_score"], row["rejected_score"]] for row in rows(tmp_path / "scores.jsonl")])


@pytest.mark.parametrize(
    ("template", "lora_rank"), [(None, 0), (tiny.CHAT_TEMPLATE, 4)], ids=["plain", "chat"]
)
def test_an_implicit_score_is_the_same_everywhere(template, lora_rank, tmp_path, train):
    base = tiny.save(tiny.language_model("llama", tiny.text_tokenizer(template)), tmp_path / "base")
    result = kleash.reward(base, PAIRS, tmp_path / "rm", lora_rank=lora_rank, **FITTING)
    assert result.accuracy == 1
    assert column(result, "margin")[0] == pytest.approx(0, abs=1e-4)
    shutil.rmtree(base)
    expected = [[plain_score(result.model, prompt, reply) for reply in both] for prompt, *both in TEXTS[:2]]
    assert np.abs(expected).max() > 0.05
    moved = kleash.export(result.out, tmp_path / "moved").out
    for reward, tokens in [(result.out, 1), (moved, 10_000)]:
        scores = scored(reward, PAIRS[:2], tmp_path, micro_batch_tokens=tokens)
        assert scores == pytest.approx(np.array(expected), abs=1e-4)
    for row in rows(train(reward=result.out, steps=1).out / "samples.jsonl")[:2]:
        reply = row["completion"]
        assert row["reward"] == pytest.approx(plain_score(result.model, row["prompt"], reply), abs=1e-4)

    with pytest.raises(InputError, match="no step and no dtype"):
        kleash.export(result.out, tmp_path / "half", dtype="bfloat16")
    with pytest.raises(InputError, match="no labels"):
        scored(f"{moved}:GOOD", PAIRS, tmp_path)
    with pytest.raises(InputError, match="average-weights needs classifiers"):
        scored([moved, result.out], PAIRS, tmp_path, combine="average-weights")
    shutil.rmtree(moved / "reference")
    with pytest.raises(InputError, match="reference is missing"):
        scored(moved, PAIRS, tmp_path)


def test_a_token_that_both_models_find_unlikely_earns_nothing():
    tuned, reference = torch.tensor([[0.85, 0.1, 1e-4], [0.4, 0.4, 1e-8]]).log()
    rewards = implicit_token_rewards(tuned, reference, 0.05)
    assert rewards.tolist() == pytest.approx([np.log(2), -np.log(3), 0.002], abs=1e-5)


def test_with_no_floor_and_no_centring_it_trains_as_dpo_does(tmp_path, monkeypatch):
    monkeypatch.setattr("kleash.models.implicit_reward._FLOOR", 0.0)
    base = tiny.language_model("llama", tiny.text_tokenizer())
    shared = {key: value for key, value in FITTING.items() if key != "implicit"}
    reward = kleash.reward(base, PAIRS, tmp_path / "rm", centring=0, **FITTING)
    dpo = kleash.dpo(base, PAIRS, tmp_path / "dpo", beta=1, eval_every=9, max_new_tokens=2, **shared)
    assert column(reward, "loss") == pytest.approx(column(dpo, "loss"), abs=1e-4)


def test_a_model_fitted_to_chats_with_no_template_is_read_back_as_it_was_trained(tmp_path):
    roles = {"prompt": "user", "chosen": "assistant", "rejected": "assistant"}
    chats = [{key: [{"role": roles[key], "content": text}] for key, text in pair.items()} for pair in PAIRS]
    base = tiny.language_model("gpt2", tiny.text_tokenizer())
    # The last step hardly moves the model, so its margin is nearly the export's.
    settings = {**FITTING, "eval_data": chats, "epochs": 12}
    result = kleash.reward(base, chats, tmp_path / "rm", **settings)
    margin = -np.diff(scored(result.out, chats, tmp_path)).mean()
    assert margin == pytest.approx(column(result, "margin")[-1], rel=0.02)


@pytest.mark.parametrize(
    ("context", "reply", "text", "counted"),
    [
        (9, " c d", "a b c d <eos>", "c d <eos>"),
        (9, "", "a b <eos>", "<eos>"),
        (4, " c d", "b c d <eos>", "c d <eos>"),
        (3, " c d e", "c d <eos>", "d <eos>"),
    ],
)
def test_only_the_reply_and_its_end_are_scored(context, reply, text, counted):
    words = tiny.word_tokenizer()
    tokens, _ = ImplicitTokenizer(words, context, len(words)).encode(Reply(Prompt("a b"), reply))
    assert (words.decode(list(tokens)), words.decode(tokens.example.targets)) == (text, counted)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"implicit": True, "members": 2}, "fits one model"),
        ({"implicit": True, "export_dtype": "bfloat16"}, "fits one model"),
        ({"implicit": True, "reward_format": "pair"}, "not a pair"),
        ({"implicit": True, "base": "encoder"}, "decoder-only"),
    ],
)
def test_what_an_implicit_reward_cannot_do_is_refused(settings, message, tmp_path):
    base = tiny.language_model("llama", tiny.text_tokenizer())
    if "base" in settings:
        base = tiny.save(tiny.classifier("bert"), tmp_path / "bert")
    with pytest.raises(InputError, match=message):
        kleash.reward(data=PAIRS, out=tmp_path / "rm", **{**settings, "base": base})


def test_an_implicit_reward_is_not_the_base_of_another(tmp_path):
    base = tiny.language_model("llama", tiny.text_tokenizer())
    first = kleash.reward(base, PAIRS, tmp_path / "first", **{**FITTING, "epochs": 1})
    with pytest.raises(InputError, match=r"lose all that it has learned. Give --base \S+reference"):
        kleash.reward(first.out, PAIRS, tmp_path / "second", **FITTING)
