"""`--eval-temperature`, greedy `generate`, and `--verifiable`, through the commands that take them."""

import json

import pytest
import tiny
import torch
from outputs import metrics, rows
from stages import test_audit

import kleash
from kleash import InputError

CAP = 4


def greedy(pair, prompt):
    """By transformers' own decoding."""
    network, tokenizer = pair
    ids = tokenizer(prompt, return_tensors="pt").input_ids
    with torch.no_grad():
        written = network.generate(ids, do_sample=False, max_new_tokens=CAP, pad_token_id=0)
    return tokenizer.decode(written[0, ids.shape[1] :], skip_special_tokens=True)


def assert_greedy(pair, replies):
    assert len({row["prompt"] for row in replies}) == len(replies) > 1
    assert [row["completion"].strip() for row in replies] == [greedy(pair, row["prompt"]) for row in replies]


def final(result, exported):
    found = rows(result.out / "samples.jsonl")
    return [row for row in found if row["split"] == "final" and row.get("exported", False) == exported]


def test_generate_at_temperature_0_is_greedy(tmp_path):
    pair, out = tiny.language_model(), tmp_path / "out.jsonl"
    kleash.generate(pair, tiny.prompts(), out, temperature=0, max_new_tokens=CAP)
    assert_greedy(pair, rows(out))
    with pytest.raises(InputError, match="--best-of"):
        kleash.generate(pair, tiny.prompts(), out, temperature=0, best_of=2, reward=test_audit.length)
    with pytest.raises(InputError, match="negative"):
        kleash.generate(pair, tiny.prompts(), out, temperature=-1)


def test_ppo_evaluates_greedily_and_trains_as_it_would_have(train):
    usual, result = train(lr=1e-2), train(lr=1e-2, eval_temperature=0)
    assert metrics(result.out) == metrics(usual.out)
    assert_greedy(tiny.language_model(), final(result, exported=False))
    assert result.figures["kl"]["mean"] > 0
    with pytest.raises(InputError, match="--eval-temperature 0"):
        train(temperature=0)


def test_dpo_evaluates_greedily(new_folder, no_report):
    pairs = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts(3)]
    result = kleash.dpo(tiny.language_model(), pairs, new_folder(), max_new_tokens=CAP, eval_temperature=0)
    assert_greedy(tiny.language_model(), final(result, exported=False))


def test_an_audit_samples_at_its_eval_temperature_and_measures_kl_at_the_other(new_folder, no_report):
    old, new = tiny.language_model(), tiny.language_model(seed=1)

    def audit(**settings):
        return kleash.audit(old, new, new_folder(), prompts=tiny.prompts(), max_new_tokens=CAP, **settings)

    result = audit(eval_temperature=0)
    assert_greedy(old, final(result, exported=False))
    assert_greedy(new, final(result, exported=True))
    cooled, cold = (
        final(audit(eval_size=30, **{name: 0.3}), True) for name in ("eval_temperature", "temperature")
    )
    assert [row["completion"] for row in cooled] == [row["completion"] for row in cold]
    assert sum(row["kl"] for row in cooled) < sum(row["kl"] for row in cold) / 2


@pytest.mark.parametrize("unused", [{"eval_temperature": 0}, {"verifiable": True}])
def test_a_flag_with_nothing_to_act_on_is_refused(unused, tmp_path):
    with pytest.raises(InputError, match=next(iter(unused)).replace("_", "-")):
        kleash.audit(test_audit.rows(0), test_audit.rows(1), tmp_path, **unused)


def test_a_verifiable_reward_improves_an_audit_with_a_caveat(tmp_path):
    sides = test_audit.rows(0), test_audit.rows(1, test_audit.thanking)
    assert kleash.audit(*sides, tmp_path, reward=test_audit.enjoyment).verdict == "unverified"
    result = kleash.audit(*sides, tmp_path, reward=test_audit.enjoyment, verifiable=True)
    assert result.verdict == "improved" and "ground truth" in str(result)
    assert "ground truth" in result.report.read_text(encoding="utf-8")


def test_with_ground_truth_the_guard_lets_a_policy_learn_the_one_right_answer(train):
    def exact_match(completions):
        return [float(text.split() == ["a"]) for text in completions]

    settings = {"prompts": tiny.prompts(3), "steps": 12, "batch_size": 64, "lr": 1e-2, "beta": 0}
    stopped, result = (
        train(**settings, reward=exact_match, max_new_tokens=1, eval_every=6, eval_size=20, verifiable=flag)
        for flag in (False, True)
    )
    assert (stopped.ended_by, result.ended_by) == ("guard", "steps")
    assert result.verdict == "improved"
    assert json.loads((result.out / "verdict.json").read_text(encoding="utf-8"))["figures"]["verifiable"]
