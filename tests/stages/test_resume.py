"""A run that is killed, interrupted or failed goes on to the same end as one that was not."""

import errno
import json
import os
import signal
import subprocess
import sys

import pytest
import tiny
import torch
from enumerable import order_reward
from filelock import FileLock
from outputs import metrics, rows, snapshot, weights

import kleash
from kleash import InputError, KleashError
from kleash.cli import main
from kleash.models import stored_tensors
from kleash.rl import step as rl_step

# It kills its own process at a given step or, the second time, halfway through writing a checkpoint.
REWARD = """
import os, signal
from kleash.models import stored_tensors

def die(*_):
    os.kill(os.getpid(), signal.SIGKILL)

def reward(completions, trainer_state):
    if os.environ.get("DIE") == "in a step" and trainer_state.global_step == 4:
        die()
    if os.environ.get("DIE") == "in a save" and trainer_state.global_step == 7:
        stored_tensors.save_file = die
    return [text.count("a") - text.count("b") for text in completions]
"""


def saved(folder):
    return sorted(path.name for path in (folder / "checkpoints").iterdir())


def assert_same_run(first, second):
    assert torch.equal(weights(first), weights(second))
    assert metrics(first) == metrics(second)
    assert [row["step"] for row in rows(first / "timings.jsonl")] == [row["step"] for row in metrics(first)]
    assert rows(first / "samples.jsonl") == rows(second / "samples.jsonl")
    assert rows(first / "rollouts.jsonl") == rows(second / "rollouts.jsonl")


def stopping_at(step, how):
    """The usual reward, which first does `how` once that many steps are done."""
    pending = [how]

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step == step and pending:
            return pending.pop()()
        return order_reward(prompts, completions)

    return reward


def test_a_run_killed_twice_ends_as_an_unbroken_one(tmp_path, no_report):
    (tmp_path / "reward.py").write_text(REWARD, encoding="utf-8")
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.prompts()), encoding="utf-8")
    flags = [
        "ppo",
        "--policy",
        tiny.save(tiny.language_model(), tmp_path / "policy"),
        "--reward",
        f"{tmp_path}/reward.py:reward",
    ]
    flags += f"--prompts {tmp_path}/prompts.txt --steps 10 --batch-size 8 --max-new-tokens 4".split()
    flags += ["--lr", "3e-3", "--target-kl", "0.1"]
    flags += ["--checkpoint-every", "3", "--eval-every", "2", "--critic", "separate", "--guard", "watch"]
    for moment in ("in a step", "in a save"):
        killed = subprocess.run(
            [sys.executable, "-m", "kleash", *flags, "--out", tmp_path / "broken"],
            env={**os.environ, "DIE": moment, "OMP_NUM_THREADS": "1"},
            capture_output=True,
            text=True,
        )
        assert killed.returncode == -signal.SIGKILL, killed.stderr
    assert saved(tmp_path / "broken") == [".step-000009.partial", "step-000003", "step-000006"]
    assert (
        main([*flags, "--out", str(tmp_path / "broken")])
        == main([*flags, "--out", str(tmp_path / "whole")])
        == 0
    )
    assert_same_run(tmp_path / "broken", tmp_path / "whole")
    assert [row["step"] for row in metrics(tmp_path / "broken")] == list(range(1, 11))
    assert saved(tmp_path / "broken") == ["step-000009", "step-000010"]


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.parametrize("during", ["scoring", "the update"])
def test_a_signal_stops_at_a_whole_step(train, tmp_path, monkeypatch, number, during):
    settings = {"steps": 5, "checkpoint_every": 100, "lora_rank": 2, "eval_every": 2, "guard": "watch"}
    handler = signal.getsignal(number)
    reward = stopping_at(2 if during == "scoring" else None, lambda: signal.raise_signal(number))
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        if during == "the update":
            improve = rl_step.ppo_update
            patch.setattr(
                rl_step, "ppo_update", lambda *args: (signal.raise_signal(number), improve(*args))[1]
            )
        train(**settings, reward=reward, out=tmp_path / "run")
    assert saved(tmp_path / "run") == ["step-000002" if during == "scoring" else "step-000001"]
    assert signal.getsignal(number) is handler
    assert_same_run(
        train(**settings, reward=reward, out=tmp_path / "run").out, train(**settings, reward=reward).out
    )


@pytest.mark.parametrize("fault", [lambda: 1 / 0, lambda: [float("nan")] * 8, lambda: [1.0]])
def test_a_reward_that_fails_keeps_the_last_good_state(train, tmp_path, fault):
    pending = [fault]

    def reward(prompts, completions, trainer_state):
        return (
            pending[0]() if pending and trainer_state.global_step == 2 else order_reward(prompts, completions)
        )

    settings = {"checkpoint_every": 100, "max_kl": 50, "steps": 4}
    with pytest.raises(KleashError, match="the reply") as failure:
        train(**settings, reward=reward, out=tmp_path / "run")
    assert not isinstance(failure.value, InputError)
    assert saved(tmp_path / "run") == ["step-000002"]
    pending.clear()
    assert_same_run(
        train(**settings, reward=reward, out=tmp_path / "run").out, train(**settings, reward=reward).out
    )


def test_an_update_that_is_not_finite_is_neither_applied_nor_saved(train, tmp_path):
    reward = stopping_at(2, lambda: [1e39] * 8)
    settings = {
        "reward": reward,
        "normalize_reward": False,
        "checkpoint_every": 1,
        "keep_checkpoints": 1,
        "guard": "watch",
    }
    with pytest.raises(KleashError, match="not finite"), pytest.warns(RuntimeWarning):
        train(**settings, out=tmp_path / "run")
    assert saved(tmp_path / "run") == ["step-000002"]
    assert_same_run(train(**settings, out=tmp_path / "run").out, train(**settings).out)


def test_a_full_disk_leaves_the_earlier_checkpoint(train, tmp_path, monkeypatch):
    settings = {"checkpoint_every": 1, "keep_checkpoints": 1, "guard": "watch"}
    save = stored_tensors.save_file

    def fills_up(tensors, path):
        save(tensors, path)
        if "step-000002" in str(path):
            raise OSError(errno.ENOSPC, "No space left on device")

    with monkeypatch.context() as patch, pytest.raises(KleashError, match=r"No space left.*Free some"):
        patch.setattr(stored_tensors, "save_file", fills_up)
        train(**settings, out=tmp_path / "run")
    assert saved(tmp_path / "run") == ["step-000001"]
    assert_same_run(train(**settings, out=tmp_path / "run").out, train(**settings).out)


@pytest.fixture
def unfinished(train, tmp_path):
    """The settings of a run that was interrupted after three of its five steps."""
    reward = stopping_at(3, lambda: signal.raise_signal(signal.SIGINT))
    settings = {"reward": reward, "out": tmp_path / "run", "steps": 5, "checkpoint_every": 1}
    with pytest.raises(KeyboardInterrupt):
        train(**settings)
    return settings


def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, unfinished, tmp_path, capsys):
    (tmp_path / "run" / "checkpoints" / "step-000003" / "tensors.safetensors").write_bytes(b"")
    resumed = train(**unfinished)
    assert "step-000003 is damaged" in capsys.readouterr().err
    assert_same_run(resumed.out, train(**{**unfinished, "out": tmp_path / "whole"}).out)


def test_changed_settings_data_or_models_are_refused_and_nothing_is_lost(train, unfinished, tmp_path):
    contents = lambda: {path: data for path, (data, _) in snapshot(tmp_path / "run").items()}  # noqa: E731
    before = contents()
    for change, message in [
        ({"steps": 4}, "--steps was 5 and is now 4"),
        ({"beta": 0.2}, "--beta was null and is now 0.2"),
        ({"reward": order_reward}, "--reward was"),
        ({"prompts": tiny.prompts()[1:]}, "--prompts has changed"),
        ({"policy": tiny.language_model(seed=1)}, "--policy has changed"),
    ]:
        with pytest.raises(InputError, match=message):
            train(**{**unfinished, **change})
    with pytest.raises(InputError, match="no model yet"):
        train(policy=tmp_path / "run")
    with pytest.raises(InputError, match="holds a `kleash ppo` run"):
        kleash.sft(tiny.language_model(), [{"prompt": "a", "completion": " b"}], tmp_path / "run")
    assert contents() == before
    assert train(**unfinished, micro_batch_tokens=7, keep_checkpoints=1).steps == 5


def test_an_edited_reward_function_may_go_on_but_is_pointed_out(train, tmp_path, capsys):
    file = tmp_path / "reward.py"
    for body in ("len(text)", "-len(text) + 1"):
        file.write_text(
            f"def size(completions):\n    return [{body} for text in completions]\n", encoding="utf-8"
        )
        train(reward=f"{file}:size", out=tmp_path / "run")
    assert capsys.readouterr().err.count("reward has changed") == 1


def test_a_finished_run_is_left_alone(train, tmp_path):
    first = train(out=tmp_path / "run")
    before = snapshot(first.out)
    assert train(out=tmp_path / "run") == first
    assert snapshot(first.out) == before


def test_a_folder_in_use_or_with_other_files_is_refused(train, tmp_path):
    (tmp_path / "busy").mkdir()
    with FileLock(tmp_path / "busy" / ".lock"), pytest.raises(InputError, match="Another run is using"):
        train(out=tmp_path / "busy")
    (tmp_path / "thesis.tex").write_text("mine", encoding="utf-8")
    for out, message in ((tmp_path, "holds other files"), (tmp_path / "thesis.tex", "is a file")):
        with pytest.raises(InputError, match=message):
            train(out=out)
    assert (tmp_path / "thesis.tex").read_text(encoding="utf-8") == "mine"


def test_a_run_that_never_took_a_step_does_not_hold_its_folder(train, tmp_path):
    with pytest.raises(InputError, match="ZeroDivisionError"):
        train(reward=lambda completions: 1 / 0, out=tmp_path / "run")
    assert train(steps=2, out=tmp_path / "run").steps == 2


def test_a_newer_format_asks_for_an_upgrade(train, unfinished, tmp_path):
    path = tmp_path / "run" / "run.json"
    record = json.loads(path.read_text(encoding="utf-8"))
    assert record["format"] == 1
    assert record["versions"]["torch"] == torch.__version__
    path.write_text(json.dumps({**record, "format": 2}), encoding="utf-8")
    with pytest.raises(InputError, match="Upgrade kleash"):
        train(**unfinished)


def test_a_reward_model_with_other_weights_is_refused(train, tmp_path):
    train(reward=tiny.save(tiny.classifier(), tmp_path / "rm"), out=tmp_path / "run")
    with pytest.raises(InputError, match="--reward has changed"):
        train(reward=tiny.save(tiny.classifier(seed=1), tmp_path / "rm"), out=tmp_path / "run")
