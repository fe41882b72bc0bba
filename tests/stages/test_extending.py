"""Changing your mind: more steps, a judge afterwards, and what a refused change says to do instead."""

import json
import os
import re
import shlex
import shutil
import signal
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
import torch
from enumerable import order_reward
from outputs import column, metrics, no_charts, resolved, rows, snapshot, weights

from kleash import InputError, KleashError
from kleash.cli import main
from kleash.evaluation.periodic import EvalSchedule
from kleash.rollouts.generator import RolloutGenerator

PROMPTS = tiny.prompts(3)
SETTINGS = {"prompts": PROMPTS, "lr": 0.004, "eval_every": 2, "eval_size": 8, "target_kl": 0.05}


def early_letters(completions):
    return [sum(word < "d" for word in text.split()) for text in completions]


def verdict(folder):
    return json.loads((folder / "verdict.json").read_bytes())


def contents(folder):
    return {path: data for path, (data, _) in snapshot(folder).items()}


def assert_same_run(first, second):
    assert torch.equal(weights(first), weights(second))
    assert metrics(first) == metrics(second)
    assert rows(first / "samples.jsonl") == rows(second / "samples.jsonl")
    assert rows(first / "rollouts.jsonl") == rows(second / "rollouts.jsonl")
    assert verdict(first) == verdict(second)


def failing_at(steps_done, how=lambda: signal.raise_signal(signal.SIGINT)):
    """The usual reward, which fails once: in the first call after that many steps."""
    pending = [how]

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step == steps_done and pending:
            pending.pop()()
        return order_reward(prompts, completions)

    return reward


def test_an_extension_keeps_the_state_and_starts_the_learning_rate_again(train, tmp_path):
    settings = {**SETTINGS, "out": tmp_path / "run", "keep_checkpoints": 1, "guard": "watch"}
    first = train(**settings, steps=4)
    logged, evaluated, was = metrics(first.out), rows(first.out / "samples.jsonl"), verdict(first.out)
    state = json.loads((first.out / "checkpoints/step-000004/state.json").read_bytes())["state"]
    scale, start = resolved(first)["reward_deviation"], weights(first.out)

    longer = train(**settings, steps=6)
    assert (longer.steps, longer.exported_step) == (6, 6)
    assert metrics(longer.out)[:4] == logged
    assert column(longer, "step") == [1, 2, 3, 4, 5, 6]
    assert column(longer, "lr") == pytest.approx([0.004, 0.003, 0.002, 0.001, 0.004, 0.002])
    assert column(longer, "beta")[4] == state["beta"] != 0.1
    assert resolved(longer)["reward_deviation"] == scale
    assert not torch.equal(weights(longer.out), start)
    for split in ("watch", "final"):
        then, now = (
            [row for row in some if row["split"] == split and row["step"] == 0]
            for some in (evaluated, rows(longer.out / "samples.jsonl"))
        )
        assert then == now != []
    assert sorted(path.name for path in (longer.out / "checkpoints").iterdir()) == [
        "step-000004",
        "step-000006",
    ]
    assert json.loads((longer.out / "earlier-verdicts/step-000004.json").read_bytes()) == was
    assert f"Extended from step 4, whose verdict was {first.verdict}" in str(longer)

    before = snapshot(longer.out)
    assert train(**settings, steps=6) == longer
    with pytest.raises(InputError, match=r"(?s)pass --steps 6.*kleash export \S+ --step 4"):
        train(**settings, steps=4)
    assert snapshot(longer.out) == before


def test_at_a_constant_learning_rate_an_extended_run_is_the_longer_run(train, tmp_path):
    """So nothing is reset: not the critic, Adam's moments, the order of prompts or the random draws."""
    settings = {**SETTINGS, "target_kl": None, "beta": 0.05, "critic": "separate", "lora_rank": 2}
    settings |= {"lr_schedule": "constant", "warmup_steps": 1}
    train(**settings, steps=2, out=tmp_path / "run")
    assert_same_run(train(**settings, steps=4, out=tmp_path / "run").out, train(**settings, steps=4).out)


@pytest.mark.long
def test_it_makes_no_difference_when_a_run_is_extended(train, tmp_path):
    settings = {**SETTINGS, "eval_every": None, "reward": failing_at(2)}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, steps=3, out=tmp_path / "early")
    train(**settings, steps=3, out=tmp_path / "late")
    assert_same_run(*(train(**settings, steps=10, out=tmp_path / name).out for name in ("early", "late")))
    evaluated = {row["step"] for row in rows(tmp_path / "late/samples.jsonl")}
    assert evaluated == {0, 2, 3, 5, 10}


def test_an_extension_has_its_own_evaluations_and_extras():
    schedule = EvalSchedule(steps=50, every=10, extra=2, after=25)
    assert schedule.max_evaluations == 1 + len([30, 40, 50]) + 2


@contextmanager
def kill_points(folder, copies):
    """Copy the folder before each change of a name or a log in it: all that a kill could leave behind."""
    states, is_copying = [], []

    def copying_first(change):
        def changed(path, *args, **options):
            if not is_copying and Path(path).is_relative_to(folder):
                is_copying.append(True)
                states.append(shutil.copytree(folder, copies / str(len(states))))
                is_copying.clear()
            return change(path, *args, **options)

        return changed

    changes = {name: copying_first(getattr(Path, name)) for name in ("replace", "rename", "touch")}
    with patch.multiple(Path, **changes), patch("os.truncate", copying_first(os.truncate)):
        yield states


@pytest.mark.parametrize("every", [pytest.param(1, marks=pytest.mark.long), 12])
def test_a_run_that_is_killed_while_it_is_judged_and_extended_ends_as_an_unbroken_one(train, tmp_path, every):
    settings = {**SETTINGS, "keep_checkpoints": 1, "checkpoint_every": 1, "max_kl": 50}
    whole = train(**settings, steps=2).out
    with kill_points(whole, tmp_path / "killed") as states:
        train(**settings, steps=4, judge=early_letters, out=whole)
    half_moved = [state for state in states if (state / ".staged").exists()][1]
    for state in dict.fromkeys([half_moved, *states[every - 1 :: every]]):
        train(**settings, steps=4, judge=early_letters, out=state)
        assert_same_run(state, whole)
        assert (state / "earlier-verdicts/step-000002.json").exists()


def test_an_extension_that_fails_loses_nothing_and_can_be_taken_back(train, tmp_path):
    def reward(prompts, completions, trainer_state):
        return 1 / 0 if trainer_state.max_steps > 2 else order_reward(prompts, completions)

    settings = {**SETTINGS, "reward": reward, "out": tmp_path / "run"}
    first = train(**settings, steps=2)
    kept = shutil.copytree(first.out, tmp_path / "kept")
    with pytest.raises(KleashError, match="ZeroDivisionError"):
        train(**settings, steps=400)
    assert torch.equal(weights(first.out), weights(kept))
    assert verdict(first.out) == verdict(kept)
    assert train(**settings, steps=2) == first
    assert_same_run(first.out, kept)


def test_a_run_that_a_callback_ended_goes_on_from_that_step(train, tmp_path):
    settings = {**SETTINGS, "out": tmp_path / "run"}
    assert train(**settings, steps=2, callbacks=[lambda step: True]).steps == 1
    longer = train(**settings, steps=3)
    assert (longer.ended_by, column(longer, "lr")) == ("steps", pytest.approx([0.004, 0.002, 0.004]))


def test_an_edited_judge_is_refused_before_the_run_is_reopened(train, tmp_path):
    file = tmp_path / "judge.py"
    settings = {**SETTINGS, "judge": f"{file}:size", "out": tmp_path / "run"}
    file.write_text("def size(completions):\n    return [len(t) for t in completions]\n", encoding="utf-8")
    before = contents(train(**settings, steps=1).out)
    file.write_text("def size(completions):\n    return [-1 for t in completions]\n", encoding="utf-8")
    with pytest.raises(InputError, match=r"two judges' scores.*kleash audit"):
        train(**settings, steps=2)
    assert contents(tmp_path / "run") == before


def test_a_run_that_cannot_go_on_is_refused_with_the_flags_of_a_new_one(train, tmp_path):
    policy = tiny.save(tiny.language_model(), tmp_path / "policy")
    far = {**SETTINGS, "policy": policy, "max_kl": 1e-7, "out": tmp_path / "far"}
    bare = {**SETTINGS, "policy": policy, "out": tmp_path / "bare"}
    assert train(**far, steps=2).ended_by == "max-kl"
    shutil.rmtree(train(**bare, steps=1).out / "checkpoints")
    for settings, reason in ((far, "past --max-kl"), (bare, "checkpoints")):
        out, before = settings["out"], snapshot(settings["out"])
        with pytest.raises(InputError, match=f"{reason}.*--policy {out} --reference {policy} --out {out}-2"):
            train(**settings, steps=5)
        assert snapshot(out) == before


def test_a_judge_that_is_added_says_what_it_would_have_said_and_nothing_is_sampled(train, tmp_path):
    settings = {**SETTINGS, "steps": 4, "guard": "watch", "reference": tiny.language_model(seed=1)}
    always = train(**settings, judge=early_letters).out
    late = train(**settings).out
    assert verdict(late)["figures"]["judge"] is None

    before = contents(late)
    with pytest.raises(KleashError, match="ZeroDivisionError"):
        train(**settings, judge=lambda completions: 1 / 0, out=late)
    with pytest.raises(InputError, match="no usable answer"):
        train(**settings, judge=lambda completions: [None] * len(completions), out=late)
    assert contents(late) == before

    with patch.object(RolloutGenerator, "begin", side_effect=AssertionError):
        result = train(**settings, judge=early_letters, out=late)
    assert rows(late / "samples.jsonl") == rows(always / "samples.jsonl")
    expected, note = (
        verdict(always),
        "The judge was added after step 4. Until then, the guard worked without it.",
    )
    assert verdict(late) == {**expected, "caveats": [*expected["caveats"], note]}
    assert result.figures["judge"] is not None

    before = snapshot(late)
    assert train(**settings, judge=early_letters, out=late) == result
    assert snapshot(late) == before
    with pytest.raises(InputError, match=r"kleash audit --before .* --judge JUDGE"):
        train(**settings, judge=lambda completions: [0] * len(completions), out=late)


@pytest.mark.long
def test_a_judge_that_would_have_stopped_the_run_calls_it_hacked_and_guards_its_extension(train, tmp_path):
    def many_a(completions):
        return [text.count("a") for text in completions]

    def few_a(completions):
        return [-text.count("a") for text in completions]

    policy = tiny.language_model(initializer_range=0.02)
    settings = {**SETTINGS, "policy": policy, "reward": many_a, "batch_size": 32, "eval_size": 32}
    settings |= {"target_kl": None, "beta": 0.01, "lr": 0.002, "out": tmp_path / "run"}
    trained = weights(train(**settings, steps=6).out)
    assert train(**settings, steps=6, judge=few_a).verdict == "hacked"
    shutil.rmtree(tmp_path / "run/model")
    again = train(**settings, steps=6, judge=few_a)
    assert (again.verdict, again.exported_step) == ("hacked", 6)
    assert torch.equal(weights(again.out), trained)

    longer = train(**settings, steps=12, judge=few_a)
    assert (longer.ended_by, longer.steps, longer.exported_step) == ("guard", 8, 0)
    with pytest.raises(InputError, match="the guard stopped it at step 8"):
        train(**settings, steps=20, judge=few_a)


@pytest.mark.long
def test_a_judge_can_join_an_unfinished_run(train, tmp_path):
    settings = {**SETTINGS, "steps": 4, "guard": "watch", "reward": failing_at(3)}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, out=tmp_path / "run")
    late, always = (
        train(**settings, judge=early_letters, out=tmp_path / name).out for name in ("run", "all")
    )
    assert rows(late / "samples.jsonl") == rows(always / "samples.jsonl")


def test_the_flags_that_a_refusal_names_do_what_it_says(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.language_model(), tmp_path / "a model")
    Path("prompts.txt").write_text("\n".join(PROMPTS), encoding="utf-8")
    Path("taste.py").write_text(
        "".join(f"def {x}(completions):\n    return [t.count('{x}') for t in completions]\n" for x in "abc"),
        encoding="utf-8",
    )
    first = "ppo --policy 'a model' --prompts prompts.txt --reward taste.py:a --judge taste.py:b --steps 1 "
    first += "--batch-size 4 --max-new-tokens 3 --eval-size 4 --no-normalize-reward --stop 'f\\n' --out run"

    def advice(change, pattern):
        capsys.readouterr()
        assert main(shlex.split(f"{first} {change}")) == 2
        return re.search(pattern, capsys.readouterr().err)[1]

    with no_charts():
        assert main(shlex.split(first)) == 0
        change = "--normalize-reward --batch-size 8 --beta 0.3"
        back = advice(change, r"To use that run, (.*)\.")
        assert back == "pass --batch-size 4 --no-normalize-reward and leave out --beta"
        onward = advice(change, r"To train on .*, pass (.*)\.")
        assert onward == "--policy run --reference 'a model' --out run-2"
        assert main(shlex.split(f"{first} {change} {onward}")) == 0
        assert metrics("run-2")[0]["kl"] > 0
        assert main(shlex.split(advice("--judge taste.py:c", r"run: kleash (audit .*)"))) == 0
    assert verdict(Path("run-audit"))["figures"]["judge"] is not None
