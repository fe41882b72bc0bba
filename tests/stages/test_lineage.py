"""A run that starts from an earlier one is evaluated on prompts that none of its ancestors used."""

import json
import shutil
import signal

import pytest
import tiny
from enumerable import order_reward
from outputs import rows
from transformers import AutoModelForCausalLM

import kleash
from kleash.data.records import Prompt
from kleash.evaluation.holdout import split_prompts
from kleash.models.lineage import lineage_at
from kleash.runs.lineage import Ancestry, Lineage, prompt_hash
from kleash.tokenization.prompts import EncodedPrompt

PROMPTS = tiny.prompts(3)
PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " f"} for prompt in PROMPTS]
SETTINGS = {"prompts": PROMPTS, "steps": 1, "eval_size": 8}


def evaluated(folder):
    return {row["prompt"] for row in rows(folder / "samples.jsonl")}


def trained(folder):
    digests = json.loads((folder / "trained-prompts.json").read_bytes())["digests"]
    return {prompt for prompt in PROMPTS if prompt_hash(Prompt(prompt)) in digests}


def caveats(result):
    return " ".join(json.loads((result.out / "verdict.json").read_bytes())["caveats"])


def prefers_any_later_reply():
    """A judge whose scores rise with each call, so that only a doubt can keep a verdict from `improved`."""
    calls = []

    def judge(completions):
        calls.append(None)
        return [len(calls) + 0.01 * len(text) for text in completions]

    return judge


def test_each_kind_of_run_avoids_what_any_ancestor_trained_on(train, tmp_path):
    first = kleash.sft(tiny.language_model(), PAIRS, tmp_path / "sft", seed=1).out
    moved = shutil.move(first / "model", tmp_path / "elsewhere")
    second = kleash.dpo(moved, PAIRS, tmp_path / "dpo", seed=2, max_new_tokens=2, lora_rank=2).out
    assert evaluated(second) and not evaluated(second) & trained(first)
    third = train(**SETTINGS, policy=second / "adapter", seed=3, judge=prefers_any_later_reply())
    assert not evaluated(third.out) & (trained(first) | trained(second))
    assert third.verdict == "improved"
    loaded = AutoModelForCausalLM.from_pretrained(third.model)
    fourth = train(**SETTINGS, policy=loaded, seed=4).out
    assert not evaluated(fourth) & (trained(first) | trained(second) | trained(third.out))
    assert not any(prompt in (fourth / "model/lineage.json").read_text("utf-8") for prompt in PROMPTS)


def test_a_question_is_not_fresh_because_its_tools_differ():
    forms = [Prompt("a", tools) for tools in ((), ({"name": "add"},), ({"name": "sum"},))]
    for known in forms:
        lineage = Lineage().followed_by([known], [known]).picked()
        assert all(lineage.was_trained_on(one) and lineage.chose_with(one) for one in forms)
        assert not lineage.was_trained_on(Prompt("b", known.tools))


def test_a_checkpoint_and_its_export_know_their_run(train, tmp_path):
    run = train(**{**SETTINGS, "steps": 2}, checkpoint_every=1).out
    guarded = {row["prompt"] for row in rows(run / "samples.jsonl") if row["split"] == "watch"}
    exported = kleash.export(run, tmp_path / "exported", step=1).out
    assert lineage_at(exported) == lineage_at(run).picked() != lineage_at(run)
    child = train(**SETTINGS, policy=run / "checkpoints/step-000001", seed=1).out
    final = {row["prompt"] for row in rows(child / "samples.jsonl") if row["split"] == "final"}
    assert final == evaluated(run) - guarded


def test_with_no_unused_prompt_the_verdict_says_so(train, tmp_path):
    others = tiny.prompts(2)
    parent = train(**SETTINGS, eval_prompts=others).out
    child = train(**SETTINGS, policy=parent, judge=prefers_any_later_reply())
    assert child.verdict == "unverified"
    assert "trained on 16 of the verdict's 16 prompts" in caveats(child)
    fresh = train(**SETTINGS, policy=parent, judge=prefers_any_later_reply(), eval_prompts=others)
    assert fresh.verdict == "improved"


def as_the_first_release_left_it(run):
    for file in run.rglob("lineage.json"):
        file.unlink()
    return run


def test_older_runs_are_followed_by_name_and_a_lost_one_is_a_doubt(train, tmp_path):
    grandparent = as_the_first_release_left_it(train(**SETTINGS).out)
    parent = train(**{**SETTINGS, "prompts": tiny.prompts(2)}, policy=grandparent).out
    child = train(**SETTINGS, policy=as_the_first_release_left_it(parent), seed=1)
    assert evaluated(child.out) == evaluated(grandparent)

    shutil.rmtree(grandparent)
    orphan = train(**SETTINGS, policy=parent, judge=prefers_any_later_reply())
    assert orphan.verdict == "unverified"
    assert "not on record" in caveats(orphan)
    assert not lineage_at(orphan.model).is_complete


@pytest.mark.long
def test_a_resume_holds_out_the_same_prompts_though_its_policy_has_lost_its_lineage(train, tmp_path):
    policy = shutil.copytree(train(**SETTINGS).model, tmp_path / "policy")
    stop = [signal.SIGINT]

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step == 1 and stop:
            signal.raise_signal(stop.pop())
        return order_reward(prompts, completions)

    settings = {**SETTINGS, "policy": policy, "reward": reward, "steps": 2, "seed": 5}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, out=tmp_path / "run")
    whole = train(**settings).out
    (policy / "lineage.json").unlink()
    resumed = train(**settings, out=tmp_path / "run").out
    assert rows(resumed / "samples.jsonl") == rows(whole / "samples.jsonl")
    assert lineage_at(resumed) == lineage_at(whole)


def test_prompts_that_chose_an_ancestors_checkpoint_serve_only_the_guard():
    prompts = [EncodedPrompt(Prompt(text), (1,), 4, True) for text in PROMPTS]
    texts = [one.prompt for one in prompts]
    lineage = Lineage().followed_by(texts[:90], guarded=texts[90:105]).picked()
    split = split_prompts(prompts, None, 10, 0, Ancestry(lineage, lineage))
    assert {one.prompt.text for one in split.final} == set(PROMPTS[105:])
    assert {one.prompt.text for one in split.guard} <= set(PROMPTS[90:105])
    assert not split.final_chose_an_ancestor and not split.final_was_trained_on


def test_an_audit_uses_the_prompts_that_the_run_held_out(train, tmp_path):
    policy, file = tiny.save(tiny.language_model(), tmp_path / "policy"), tmp_path / "prompts.txt"
    file.write_text("\n".join(PROMPTS), encoding="utf-8")
    run = train(**{**SETTINGS, "prompts": file}, policy=policy).out
    copied = shutil.copytree(run / "model", tmp_path / "copied")
    for after, prompts in ((copied, file), (run, None)):
        settings = {"judge": prefers_any_later_reply(), "eval_size": 30, "max_new_tokens": 2}
        audit = kleash.audit(policy, after, tmp_path / "audit", prompts=prompts, **settings)
        assert evaluated(audit.out) == set(PROMPTS) - trained(run)
        assert audit.verdict == "improved"
