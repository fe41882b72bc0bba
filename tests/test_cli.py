import json
import os
import subprocess
import sys
from unittest.mock import Mock

import pytest
import tiny
from outputs import rows

import kleash
from kleash.cli import COMMANDS, main
from kleash.terminal import excerpt


@pytest.fixture
def flags(tmp_path, monkeypatch, no_report):
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.language_model(), "policy")
    (tmp_path / "prompts.txt").write_text("a b\nc d\n", encoding="utf-8")
    (tmp_path / "r.py").write_text(
        "def size(completions): return [len(c) for c in completions]\n"
        "def one(completions): return [1] * len(completions)\n"
        "def late(prompts, trainer_state): return [1 / (1 - trainer_state.global_step)] * len(prompts)\n"
        "def stop(completions): raise KeyboardInterrupt\n",
        encoding="utf-8",
    )
    return ["ppo", "--policy", "policy", "--prompts", "prompts.txt", "--out", "run", "--max-new-tokens", "4"]


def test_every_command_is_a_function_with_help_for_each_flag(capsys):
    assert set(COMMANDS) == {name for name in kleash.__all__ if name.islower()}
    for name in COMMANDS:
        assert getattr(kleash, name).__doc__
        with pytest.raises(SystemExit, match="0"):
            main([name, "--help"])
        assert f"usage: kleash {name}" in capsys.readouterr().out


def test_with_no_command_it_lists_them(capsys):
    assert main([]) == 2
    assert set(COMMANDS) <= set(capsys.readouterr().err.split())


def test_help_and_check_start_without_torch(tmp_path):
    (tmp_path / "p.txt").write_text("a b\n", encoding="utf-8")
    program = (
        "import sys, contextlib; from kleash.cli import main\n"
        "for flags in (['--help'], ['ppo', '--help'], ['check', 'p.txt'], ['ppo', '--stepz']):\n"
        "    with contextlib.suppress(SystemExit): main(flags)\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True, capture_output=True)


def test_flags_win_over_the_config_and_results_go_to_stdout(flags, tmp_path, capsys):
    (tmp_path / "c.toml").write_text(
        'steps = 9\nbatch-size = 4\nbeta = 0.5\nreward = "r.py:late"', encoding="utf-8"
    )
    more = ["--steps", "2", "--reward", "r.py:size", "--reward", "r.py:one", "--reward-weights", "1", "-2"]
    assert (
        main([*flags, "--config", "c.toml", *more, "--no-normalize-reward", "--stop", r"\n", "--stop", "f"])
        == 0
    )
    settings = json.loads((tmp_path / "run" / "run.json").read_text(encoding="utf-8"))["settings"]
    expected = {"steps": 2, "batch_size": 4, "beta": 0.5, "normalize_reward": False, "stop": ["\n", "f"]}
    assert {name: settings[name] for name in expected} == expected
    first = rows(tmp_path / "run" / "metrics.jsonl")[0]
    assert first["reward"] == first["reward/size"] - 2
    assert {"kl", "beta", "entropy", "length", "finished", "clip_fraction", "seconds", "sampler_gap"} < set(
        first
    )
    printed = capsys.readouterr()
    assert "unverified" in printed.out
    assert "step 2/2  reward" in printed.err
    assert "step 2/2" not in printed.out


@pytest.mark.parametrize(
    ("wrong", "message"),
    [
        ("--stepz 3", "Did you mean --steps?"),
        ("--learning-rate 1", "Did you mean --lr?"),
        ("--num_generations 4", "Did you mean --samples-per-prompt?"),
        ("--frobnicate", 'take "--frobnicate". See kleash ppo --help.'),
        ("--steps 0", "--steps is '0'; input should be greater than 0"),
        ("--steps many", "valid integer"),
        ("--lr nan", "finite"),
        ("--beta -1", "--beta"),
        ("--temperature 0", "above 0"),
        ("--critic both", "'head' or 'separate'"),
        ("--batch-size 2 --minibatches 3", "would be empty"),
        ("--advantage rloo --samples-per-prompt 3", "not a multiple"),
        ("--advantage grpo --samples-per-prompt 1", "2 or more"),
        ("--advantage rloo --critic separate", "has no critic"),
        ("--beta 0 --target-kl 3", "Leave out --beta or the target KL"),
        ("--device tpu", "--device tpu cannot be used"),
        ("--max-new-tokens 500", "prompts.txt, row 1"),
        ("--prompts missing.txt", "missing.txt"),
        ("--template-options thinking", "KEY=VALUE"),
        ("--config missing.toml", "cannot be read"),
        ("--config typo.toml", 'typo.toml: unknown setting "bata". Did you mean beta?'),
    ],
)
def test_bad_input_exits_2_in_a_few_lines_and_leaves_nothing(flags, tmp_path, capsys, wrong, message):
    (tmp_path / "typo.toml").write_text("bata = 1", encoding="utf-8")
    assert main([*flags, "--reward", "r.py:size", *wrong.split()]) == 2
    said = capsys.readouterr().err
    assert message in said
    assert len(said.splitlines()) <= 3
    assert not (tmp_path / "run").exists()


def test_the_other_exit_codes(flags, capsys):
    assert main(flags) == main(["pop"]) == main(["check"]) == 2
    said = capsys.readouterr().err
    assert "--reward is required" in said
    assert "Did you mean ppo?" in said
    assert main([*flags, "--reward", "r.py:stop"]) == 130
    assert main([*flags, "--reward", "r.py:late", "--steps", "3"]) == 1


@pytest.mark.parametrize(
    ("error", "message"), [(SystemExit(0), "called exit(0)"), (RuntimeError("odd"), "KLEASH_TRACEBACK=1")]
)
def test_an_unforeseen_failure_exits_1_with_no_traceback(flags, capsys, monkeypatch, error, message):
    monkeypatch.setattr("kleash.stages.ppo.open_reward", Mock(side_effect=error))
    assert main([*flags, "--reward", "r.py:size"]) == 1
    said = capsys.readouterr().err
    assert message in said
    assert "Traceback" not in said


def test_an_unknown_argument_in_python_names_the_nearest():
    with pytest.raises(kleash.InputError, match="Did you mean batch_size"):
        kleash.ppo("policy", "prompts", "reward", "out", batchsize=3)


def test_files_are_utf8_whatever_the_locale(tmp_path):
    (tmp_path / "d.jsonl").write_text('{"prompt": "猫", "completion": "é \\ud800"}\n', encoding="utf-8")
    (tmp_path / "r.py").write_text(
        "def size(prompts): return [len(p + 'é') for p in prompts]", encoding="utf-8"
    )
    ascii_only = {**os.environ, "LC_ALL": "C", "PYTHONCOERCECLOCALE": "0", "PYTHONUTF8": "0"}
    command = [
        sys.executable,
        "-m",
        "kleash",
        "score",
        "--reward",
        "r.py:size",
        "--data",
        "d.jsonl",
        "--out",
        "o.jsonl",
    ]
    subprocess.run(command, cwd=tmp_path, env=ascii_only, check=True, capture_output=True)
    assert rows(tmp_path / "o.jsonl") == [{"prompt": "猫", "completion": "é \ud800", "score": 2}]


def test_a_models_text_cannot_steer_the_terminal(capsys):
    kleash.terminal.note(excerpt("[red]hi[/nonsense] \x1b[2J :smile:"))
    assert capsys.readouterr().err == "[red]hi[/nonsense] \\x1b[2J :smile:\n"


def test_a_command_for_one_process_refuses_several(monkeypatch, capsys):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert main(["report", "somewhere"]) == 2
    assert "one process" in capsys.readouterr().err
