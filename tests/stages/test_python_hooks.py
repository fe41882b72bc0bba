"""What only Python offers: callbacks, an advantage function, a result's metrics, and exported types."""

import dataclasses
import inspect
import json
import shutil
import signal
import subprocess
import sys

import numpy as np
import pytest
import torch
from launching import assert_same_rows
from outputs import column, metrics, resolved, rows, weights
from transformers import TrainerCallback

import kleash
from kleash import InputError, terminal
from kleash.cli import COMMANDS
from kleash.rl.own_advantage import own_advantages
from kleash.settings.base import validated
from kleash.settings.ppo import PPOSettings


def test_a_callback_sees_each_step_and_ends_the_run(train):
    seen = []

    def meddles(record):
        record.metrics.clear()
        record.rollouts[0].clear()
        return 12  # As `file.write` would.

    settings = {"steps": 5, "callbacks": [meddles, lambda record: np.int64(record.step) == 2, seen.append]}
    result = train(**settings)
    assert (result.steps, result.exported_step, result.ended_by) == (2, 2, "callback")
    assert result.verdict == "unverified"
    assert "A callback ended the run after step 2 of 5." in str(result)
    assert [record.metrics for record in seen] == result.metrics == rows(result.out / "metrics.jsonl")
    assert [row for record in seen for row in record.rollouts] == rows(result.out / "rollouts.jsonl")
    with pytest.raises(dataclasses.FrozenInstanceError):
        seen[0].step = 3

    # The checkpoint knows that the run has ended, so a lost export is made again with no more training.
    exported = weights(result.out)
    shutil.rmtree(result.model)
    again = train(out=result.out, steps=5)
    assert (again.steps, again.ended_by) == (2, "callback")
    assert torch.equal(weights(again.out), exported)


def test_an_error_in_a_callback_or_an_interrupt_loses_and_repeats_no_step(train, new_folder):
    class Pruned(Exception):
        pass

    def interrupts(record):
        if record.step == 2:
            signal.raise_signal(signal.SIGINT)

    def fails(record):
        seen.append(record.step)
        if record.step == 1:
            raise Pruned

    seen, settings = [], {"out": new_folder(), "checkpoint_every": 100, "callbacks": [interrupts, fails]}
    for error in (Pruned, KeyboardInterrupt):
        with pytest.raises(error):
            train(**settings)
    resumed, unbroken = train(**settings), train()
    assert seen == [1, 2, 3]
    assert torch.equal(weights(resumed.out), weights(unbroken.out))


async def waits(record):
    pass


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"callbacks": [TrainerCallback()]}, "a function, which is called with a kleash.StepRecord"),
        ({"callbacks": [waits]}, "not an async one"),
        ({"advantage": "rloo2"}, "'gae', 'rloo' or 'grpo'.$"),
        ({"advantage": np.sign, "samples_per_prompt": 1}, "An advantage function compares replies"),
        ({"advantage": np.sign, "critic": "separate"}, "an advantage function has no critic"),
    ],
)
def test_unusable_hooks_are_refused(train, settings, message):
    with pytest.raises(InputError, match=message):
        train(**settings)


def leave_one_out(rewards):
    return [own - (sum(rewards) - own) / (len(rewards) - 1) for own in rewards]


def test_rloo_written_by_hand_is_rloo_with_its_leash(train, capsys):
    own, built_in = (train(advantage=how, beta=1, lr=1e-2) for how in (leave_one_out, "rloo"))
    assert column(own, "kl")[-1] > 0.01
    assert_same_rows(metrics(own.out), metrics(built_in.out))
    assert json.loads((own.out / "run.json").read_bytes())["settings"]["advantage"] == "<leave_one_out>"
    assert resolved(own)["samples_per_prompt"] == 4

    def changed(rewards):
        return -rewards

    with pytest.raises(InputError, match="--advantage was"):
        train(advantage=changed, beta=1, lr=1e-2, out=own.out)
    changed.__qualname__ = "leave_one_out"
    train(advantage=changed, beta=1, lr=1e-2, out=own.out)
    assert "The advantage function has changed" in capsys.readouterr().err


@pytest.mark.parametrize("kind", [list, np.array, torch.tensor, lambda values: list(torch.tensor(values))])
def test_an_advantage_function_gets_one_group_at_a_time(kind):
    found = own_advantages(lambda rewards: kind(rewards - rewards.min()), torch.tensor([[1.0, 3], [7, 2]]))
    assert found.tolist() == [[0, 2], [5, 0]]


@pytest.mark.parametrize(
    "answer",
    [
        None,
        1.0,
        [1.0],
        [1, 2, 3],
        [0, np.nan],
        [0, np.inf],
        [0, 1e300],
        [0, 10**400],
        [0, None],
        "ab",
        [[0], [1]],
    ],
)
def test_what_an_advantage_function_returns_is_checked(answer):
    with pytest.raises(InputError, match=r"<lambda> returned .* given the NumPy array \[1.0, 3.0\]"):
        own_advantages(lambda rewards: answer, torch.tensor([[1.0, 3]]))


def test_an_advantage_function_that_raises_keeps_its_cause():
    with pytest.raises(InputError, match="raised IndexError") as caught:
        own_advantages(lambda rewards: rewards[2], torch.tensor([[1.0, 3]]))
    assert isinstance(caught.value.__cause__, IndexError)


@pytest.mark.parametrize("command", COMMANDS)
def test_the_type_of_each_result_is_exported(command):
    kind = inspect.signature(getattr(kleash, command)).return_annotation
    assert getattr(kleash, kind.__name__) is kind


def test_a_callback_can_be_typed_without_loading_torch():
    program = "import sys; from kleash import RolloutRecord, StepRecord; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_in_a_notebook_notes_and_progress_are_plain_lines(monkeypatch, capsys):
    monkeypatch.setattr("rich.console._is_jupyter", lambda: True)
    monkeypatch.setenv("FORCE_COLOR", "1")
    monkeypatch.setattr(terminal, "_console", terminal._open_console())
    with terminal.progress("step", 1) as bar:
        terminal.warn("long " * 50)
        bar.advance()
    assert capsys.readouterr().err == f"warning: {'long ' * 50}\nstep 1/1  0:00:00 left\n"


def test_none_is_an_empty_list():
    def settings(**given):
        return validated(PPOSettings, "model", "prompts", "reward", "out", **given)

    assert settings(callbacks=None, tools=None, stop=None, lora_targets=None) == settings()
