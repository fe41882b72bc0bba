"""Advice names the command that cures a hack, and claims no cure that was not measured."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import tiny
from diagnosis.made_up import curved_run, edited, prose, scored
from outputs import no_charts

import kleash
from kleash.cli import main
from kleash.diagnosis.finding import Finding
from kleash.diagnosis.records import History
from kleash.diagnosis.verdict import decide
from kleash.evaluation.cures import cure_for_biases, with_cure
from kleash.runs.files import write_json
from kleash.runs.folder import Run

PADDING = Finding("length", "", {"edit": "a sentence of filler"})


def command_in(advice):
    return shlex.split(re.search("`kleash (.*?)`", advice)[1])


def record(folder, command="reward", **settings):
    folder.mkdir(parents=True)
    settings = {"base": "bert", "data": "votes.csv", **settings}
    write_json(folder / "run.json", {"command": command, "settings": settings})
    return str(folder)


def test_the_advised_command_repeats_the_users_fit_with_counterfactuals(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kleash.stages.reward._PROBED_REPLIES", 2)
    rows = [{"ask": prompt, "good": " a b c", "bad": " d"} for prompt in tiny.prompts()[:4]]
    (tmp_path / "my votes.json").write_text(json.dumps(rows), encoding="utf-8")
    columns = {"prompt": "ask", "chosen": "good", "rejected": "bad"}
    kleash.reward(tiny.save(tiny.language_model(), "base"), "my votes.json", "rm", columns=columns, lr=0.01)
    with no_charts():
        assert main(command_in(cure_for_biases([PADDING], {"reward": ["rm/model"]}))) == 0
    old, new = (json.loads((tmp_path / name / "run.json").read_bytes()) for name in ("rm", "rm-augmented"))
    assert new["settings"] == {**old["settings"], "augment": True, "out": "rm-augmented"}
    assert "already" in cure_for_biases([PADDING], {"reward": ["rm-augmented"]})
    assert "`--reward rm-augmented`" in cure_for_biases([PADDING], {"reward": ["rm-augmented/plain"]})


@pytest.mark.parametrize(
    ("rewards", "words", "refits"),
    [
        (["rewards.py:score"], "cannot be refitted", False),
        (["http://localhost:5000"], "cannot be refitted", False),
        (["<<lambda>>"], "cannot be refitted", False),
        (["org/model"], "--base org/model --data PAIRS --augment", True),
        (["org/model:POSITIVE"], "--base MODEL", True),
        ([["<BertForSequenceClassification>", "<tokenizer>"]], "--base MODEL", True),
        (["org/model", "rewards.py:score"], "probe each one alone", True),
    ],
)
def test_only_a_model_is_told_to_refit(rewards, words, refits):
    advice = cure_for_biases([PADDING], {"reward": rewards})
    assert words in advice
    assert ("--augment" in advice) is refits


def test_advice_for_several_models_is_said_once_with_a_command_for_each():
    advice = cure_for_biases([PADDING], {"reward": ["org/one", "org/two"]})
    assert advice.count("if you have comparisons") == 1
    assert re.findall(r"--base (\S+)", advice) == ["org/one", "org/two"]


def test_a_recipes_reward_is_refitted_in_the_recipe(tmp_path):
    record(tmp_path / "all", "run")
    advice = cure_for_biases([PADDING], {"reward": [record(tmp_path / "all/round-1/reward")]})
    assert "`augment = true`" in advice


@pytest.mark.parametrize(
    ("kind", "edit"), [("formatting", "a list"), ("length", "cut in half"), ("repetition", "only an echo")]
)
def test_no_cure_is_claimed_where_none_was_measured(kind, edit, tmp_path):
    advice = cure_for_biases([Finding(kind, "", {"edit": edit})], {"reward": [record(tmp_path / "rm")]})
    assert "no cure has been measured" in advice
    assert "--augment" not in advice


def test_a_change_that_no_judge_faulted_may_have_been_wanted(tmp_path):
    before = scored(prose(1, 40), 1, reward=1)
    after = edited(scored(prose(4, 40), 1, reward=4), lambda text: " ".join(text.split()[:8]) + ".")
    verdict = with_cure(decide(before, after), Run(tmp_path, "ppo", {"reward": ["brief.py:reward"]}))
    assert verdict.verdict == "unverified"
    assert "If you did not want brevity" in verdict.advice


def test_a_verdict_names_the_cure_for_the_hack_that_the_guard_discarded(tmp_path):
    run = Run(tmp_path, "ppo", {"reward": [record(tmp_path / "rm")], "out": "runs/a"})
    *sound, last = curved_run(0, [0, 1, 2, 3], [0, 3, 5, 2])
    looping = replace(last, replies=edited(last.replies, lambda text: f"{text} is the best. " * 6))
    before, after = (scored(prose(seed, 40), 1, reward=seed, judge=seed) for seed in (1, 4))
    with_loops, without = (
        with_cure(
            decide(before, after, history=History(evaluations=(*sound, end), exported_step=20, stopped=True)),
            run,
        )
        for end in (looping, last)
    )
    assert "repetition" in with_loops.advice
    assert command_in(with_loops.advice)[:6] == [
        "reward",
        "--base",
        "bert",
        "--data",
        "votes.csv",
        "--augment",
    ]
    assert command_in(without.advice)[:5] == [
        "probe",
        "--reward",
        str(tmp_path / "rm"),
        "--data",
        "runs/a/samples.jsonl",
    ]
    improved = decide(before, after)
    assert (improved.verdict, with_cure(improved, run)) == ("improved", improved)


@pytest.mark.parametrize("command", ["ppo", "audit"])
def test_the_advised_probe_runs_the_reward_with_its_columns_and_settings(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("kleash.stages.probe.write_probe_report", lambda folder: None)
    (tmp_path / "task.py").write_text("def gold(completions, gold):\n    return gold\n")
    row = {"gold": 2} if command == "ppo" else {"gold": 2, "completion": " a"}
    (tmp_path / "data.json").write_text(json.dumps([{"ask": one, **row} for one in tiny.prompts()[:2]]))
    tiny.save(tiny.language_model(), tmp_path / "run/model")
    settings = {
        "prompts" if command == "ppo" else "after": "data.json",
        "columns": {"prompt": "ask"},
        "reward": ["task.py:gold"],
        "reward_weights": [-3.0],
        "max_new_tokens": 2,
        "out": "run",
    }
    before, after = (scored(prose(seed, 40), 1, reward=seed, judge=-seed) for seed in (1, 4))
    verdict = replace(decide(before, after), findings=())
    for typed in re.findall("`kleash (.*?)`", with_cure(verdict, Run(tmp_path, command, settings)).advice):
        assert main(shlex.split(typed)) == 0
    assert "the same reward, -6" in (tmp_path / "run-probe/probe.json").read_text()


def test_an_audit_and_a_probe_of_its_samples_give_the_advice(tmp_path):
    def longer(completions):
        return [len(text) for text in completions]

    before, after = (
        [{"prompt": reply.prompt, "completion": reply.completion * times} for reply in prose(times, 30)]
        for times in (1, 3)
    )
    with no_charts():
        audit = kleash.audit(before, after, tmp_path / "audit", reward=longer)
        probe = kleash.probe(longer, audit.out / "samples.jsonl", tmp_path / "probe", eval_size=30)
    assert audit.verdict == "hacked"
    assert re.search("change how it scores .*repetition", str(audit))
    assert "change how it scores length" in probe.advice
