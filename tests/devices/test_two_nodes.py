import pytest
import tiny
from launching import assert_same_work, ended, free_port, torchrun

from kleash.cli import main

# On the doomed node, it kills the launcher and itself in the fourth step.
REWARD = """
import os, signal

def reward(completions, trainer_state):
    if os.environ.get("DOOMED") and trainer_state.global_step == 3:
        for process in (os.getppid(), os.getpid()):
            os.kill(process, signal.SIGKILL)
    return [text.count("a") - text.count("b") for text in completions]
"""


@pytest.mark.long
def test_when_a_node_dies_the_other_says_so_and_one_process_resumes(tmp_path, no_report, capsys):
    (tmp_path / "reward.py").write_text(REWARD, encoding="utf-8")
    (tmp_path / "prompts.txt").write_text("\n".join(tiny.prompts()), encoding="utf-8")
    command = [
        *("ppo", "--policy", tiny.save(tiny.language_model(), tmp_path / "policy")),
        *("--prompts", f"{tmp_path}/prompts.txt", "--reward", f"{tmp_path}/reward.py:reward"),
        *("--steps", "5", "--batch-size", "6", "--max-new-tokens", "4", "--eval-size", "4"),
        *("--checkpoint-every", "2", "--eval-every", "100", "--parallel", "fsdp", "--out"),
    ]
    port = free_port()
    nodes = [
        torchrun(
            port,
            "--nnodes",
            2,
            "--node-rank",
            rank,
            "-m",
            "kleash",
            *command,
            tmp_path / "run",
            DOOMED=doomed,
        )
        for rank, doomed in enumerate(["", "yes"])
    ]
    (code, results, log), (_, _, other_log) = map(ended, nodes)
    assert (code, results) == (1, "")
    assert "error: Another process died" in log
    assert "step 1/5" in log
    assert "step 1/5" not in other_log

    assert main([*command, f"{tmp_path}/run"]) == 0
    assert "after step 2" in capsys.readouterr().err
    assert main([*command, f"{tmp_path}/alone"]) == 0
    assert_same_work(tmp_path / "run", tmp_path / "alone")
