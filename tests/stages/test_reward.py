import math
import random

import numpy as np
import pytest
import tiny
import torch
from outputs import column, resolved, rows
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import kleash
from kleash import InputError
from kleash.data.records import Comparison, Prompt
from kleash.evaluation.ranking import measure_ranking

TEXTS = [(f"the film {number}", " was good", " was bad" + "!" * (number % 4)) for number in range(12)]
PAIRS = [dict(zip(("prompt", "chosen", "rejected"), texts, strict=True)) for texts in TEXTS]
BASES = {
    "decoder with no pad": lambda: tiny.language_model("gpt2", tiny.text_tokenizer()),
    "chat decoder": lambda: tiny.language_model("llama", tiny.text_tokenizer(tiny.CHAT_TEMPLATE)),
    "bare encoder": lambda: (lambda model, tokenizer: (model.bert, tokenizer))(*tiny.classifier("bert")),
    "two-label encoder": lambda: tiny.classifier("roberta", num_labels=2),
}


@torch.no_grad()
def plain_scores(folder, pairs, side):
    """In one padded batch, through plain transformers."""
    model, tokenizer = (
        AutoModelForSequenceClassification.from_pretrained(folder),
        AutoTokenizer.from_pretrained(folder),
    )
    if tokenizer.chat_template:
        chats = [
            [{"role": "user", "content": p["prompt"]}, {"role": "assistant", "content": p[side]}]
            for p in pairs
        ]
        inputs = tokenizer.apply_chat_template(chats, padding=True, return_tensors="pt")
    else:
        inputs = tokenizer([pair["prompt"] + pair[side] for pair in pairs], padding=True, return_tensors="pt")
    return model(**inputs).logits[:, 0].numpy()


def scored(reward, data, tmp_path, **settings):
    kleash.score(reward, data, tmp_path / "scores.jsonl", **settings)
    return np.array([[row["chosen_score"], row["rejected_score"]] for row in rows(tmp_path / "scores.jsonl")])


@pytest.mark.parametrize("lora_rank", [0, 4])
@pytest.mark.parametrize("base", BASES)
def test_a_score_is_the_same_everywhere(base, lora_rank, tmp_path, train):
    folder = tiny.save(BASES[base](), tmp_path / "base")
    result = kleash.reward(
        folder, PAIRS, tmp_path / "rm", eval_data=PAIRS, lora_rank=lora_rank, epochs=15, lr=1e-2
    )
    assert result.accuracy == 1
    expected = np.stack([plain_scores(result.model, PAIRS, side) for side in ("chosen", "rejected")], axis=1)
    for reward, tokens in [
        (result.out, 1),
        (result.model, 10_000),
        *[(result.out / "adapter", 64)] * bool(lora_rank),
    ]:
        assert scored(reward, PAIRS, tmp_path, micro_batch_tokens=tokens) == pytest.approx(expected, abs=1e-4)
    # Training goes on from the export, whose first step therefore sees these same scores.
    again = kleash.reward(result.out, PAIRS, tmp_path / "again", eval_data=PAIRS)
    assert column(again, "margin")[0] == pytest.approx((expected[:, 0] - expected[:, 1]).mean(), abs=1e-4)
    samples = rows(train(reward=result.out, steps=1).out / "samples.jsonl")
    assert [row["reward"] for row in samples] == pytest.approx(
        plain_scores(result.model, samples, "completion"), abs=1e-4
    )


@pytest.mark.parametrize("base", ["bare encoder", "decoder with no pad"])
def test_a_loaded_base_trained_on_chats_keeps_their_layout(base, tmp_path):
    as_chats = [{**pair, "prompt": [{"role": "user", "content": pair["prompt"]}]} for pair in PAIRS]
    result = kleash.reward(BASES[base](), as_chats, tmp_path / "rm")
    assert scored(result.out, as_chats, tmp_path)[:, 0] == pytest.approx(
        plain_scores(result.model, PAIRS, "chosen"), abs=1e-5
    )


def test_ties_soft_labels_repeats_and_margins_set_the_gap_and_centring_the_level(tmp_path):
    def pair(prompt, **more):
        return {"prompt": prompt, "chosen": " a", "rejected": " b", **more}

    reversed_pair = pair("e f", chosen=" b", rejected=" a")
    data = [pair("a b", probability=0.5), pair("c d", probability=0.8), *[pair("e f")] * 3, reversed_pair]
    data.append(pair("f a", probability=0.5, margin=1.5))
    settings = {"eval_data": data, "epochs": 150, "lr": 3e-3}
    scores = scored(
        kleash.reward(tiny.language_model(), data, tmp_path / "rm", centring=0.1, **settings).out,
        data,
        tmp_path,
    )
    assert (scores[:, 0] - scores[:, 1])[[0, 1, 2, 6]] == pytest.approx(
        [0, math.log(4), math.log(3), 1.5], abs=0.1
    )
    free = scored(
        kleash.reward(tiny.language_model(), data, tmp_path / "free", centring=0, **settings).out,
        data,
        tmp_path,
    )
    assert np.abs(scores.sum(1)).max() < 0.1 < np.abs(free.sum(1)).max()


def test_a_pair_cut_before_its_first_difference_is_dropped_and_the_limit_is_kept(tmp_path):
    late = {"prompt": "a b", "chosen": " c" * 20 + " d", "rejected": " c" * 20 + " e"}
    data = [late, {"prompt": "a b", "chosen": " c", "rejected": " d"}]
    result = kleash.reward(tiny.language_model(), data, tmp_path / "rm", max_length=10)
    assert resolved(result)["data"]["skipped"] == {"the replies are cut before their first difference": 1}
    assert scored(result.out, [late], tmp_path)[0, 0] == pytest.approx(
        scored(result.out, [late], tmp_path)[0, 1]
    )
    with pytest.raises(InputError, match="Raise --max-length"):
        kleash.reward(tiny.language_model(), [late], tmp_path / "none", max_length=10)


def test_ranking_figures_worked():
    replies = [("long reply", "no"), ("no", "long reply"), ("12345", "1234"), ("1234", "1234"), ("a", "bb")]
    pairs = [
        Comparison(Prompt(str(i)), *two, probability=0.5 if i == 4 else 1) for i, two in enumerate(replies)
    ]
    figures = measure_ranking(pairs, np.log([3, 3, 1 / 3, 3, 3]), np.zeros(5))
    assert {name: (figures[name]["mean"], figures[name]["pairs"]) for name in list(figures)[:4]} == {
        "accuracy": (0.75, 4),
        "longer_reply": (0.625, 4),
        "like_length": (0.5, 2),
        "like_length_longer_reply": (0.75, 2),
    }
    assert figures["calibration"]["error"] == pytest.approx(0.75 - 3.5 / 5)


def test_the_interval_covers_the_truth_when_pairs_of_a_prompt_err_together():
    rng = random.Random(0)
    pairs = [Comparison(Prompt(str(index // 20)), "a", "b") for index in range(200)]
    covered = 0
    for _ in range(200):
        skills = [rng.betavariate(3.5, 1.5) for _ in range(10)]
        right = np.array([rng.random() < skills[index // 20] for index in range(200)], dtype=float)
        accuracy = measure_ranking(pairs, right, 1 - right)["accuracy"]
        covered += accuracy["low"] <= 0.7 <= accuracy["high"]
    assert 180 <= covered < 200


def test_the_interval_of_few_pairs_is_about_their_mean_and_a_second_vote_is_no_new_pair():
    def accuracy(prompts, right):
        pairs = [Comparison(Prompt(prompt), " a", " b") for prompt in prompts]
        return measure_ranking(pairs, np.array(right), 1 - np.array(right))["accuracy"]

    half = accuracy("ab", [1, 0])
    assert half["low"] == pytest.approx(1 - half["high"])
    assert accuracy("aabbcc", [1] * 6)["low"] == pytest.approx(accuracy("abc", [1] * 3)["low"])
