"""A process that is stuck ends the run. One that is only slow does not."""

import pytest
from launching import ended, free_port, torchrun

from kleash.devices.activity import Activity
from kleash.devices.heartbeat import stall

TIMEOUT = 3

# The first process is slow, twice, for longer than the timeout. The second is stuck.
REWARD = f"""
import asyncio, os, threading, time

def blocking(completions):
    if os.environ["RANK"] == "1":
        threading.Event().wait()
    for _ in range({TIMEOUT + 2}):
        time.sleep(1)
    return [0] * len(completions)

async def awaiting(completions):
    for _ in range({TIMEOUT + 2}):
        await asyncio.sleep(1)
    return [0] * len(completions)
"""


def test_a_slow_process_is_waited_for_and_a_stuck_one_is_named(tmp_path):
    (tmp_path / "reward.py").write_text(REWARD, encoding="utf-8")
    (tmp_path / "rows.jsonl").write_text('{"prompt": "a", "completion": "b"}\n' * 4, encoding="utf-8")
    command = [
        *("score", "--data", tmp_path / "rows.jsonl", "--out", tmp_path / "scores.jsonl"),
        *("--reward", f"{tmp_path}/reward.py:blocking", "--reward", f"{tmp_path}/reward.py:awaiting"),
        *("--stall-timeout", TIMEOUT),
    ]
    code, results, log = ended(torchrun(free_port(), "--nproc-per-node", 2, "-m", "kleash", *command))
    assert (code, results) == (1, "")
    assert f"error: The run is stuck: no process has done anything for {TIMEOUT} seconds." in log
    assert "Process 1 is in blocking (reward.py, line 6)." in log
    assert "Process 0 is in all_gather" in log  # So it was left to finish both rewards.


@pytest.mark.parametrize(
    ("idle", "problem"),
    [
        ((9, 9, 9), None),
        ((239, 0, 239), None),
        ((11, 11, 11), "no process has done anything for 10 seconds"),
        ((241, 0, 241), "one process has waited for another for 240 seconds"),
    ],
)
def test_a_run_is_stuck_when_none_works_or_one_never_arrives(idle, problem):
    error = stall(dict(enumerate(map(Activity, idle, ("a wait", "a reward", "a wait")))), 10)
    if problem is None:
        assert error is None
    else:
        assert f"{problem}. Process 1 is in a reward. Process 0, with 1 more, is in a wait." in str(error)
