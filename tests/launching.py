"""Starting torchrun on loopback, and comparing what it made with one process's work."""

import os
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import scenarios
from outputs import metrics, rows, weights
from torch.testing import assert_close

# Far longer than any of these jobs takes: only a hang reaches it.
PATIENCE = 900


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def torchrun(port, *arguments, **environment):
    address = ["--master-addr", "127.0.0.1", "--master-port", str(port)]
    return subprocess.Popen(
        [sys.executable, "-m", "torch.distributed.run", *address, *map(str, arguments)],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        text=True,
        env={**os.environ, "OMP_NUM_THREADS": "1", **environment},
    )


def ended(launcher):
    """Its exit code, stdout and stderr."""
    try:
        output = launcher.communicate(timeout=PATIENCE)
    finally:
        launcher.terminate()
    return launcher.returncode, *output


def run_on_two_processes(folder, jobs, **environment):
    code, _, log = ended(
        torchrun(free_port(), "--nproc-per-node", 2, scenarios.__file__, folder, *jobs, **environment)
    )
    assert code == 0, log[-4000:]


def assert_same_rows(found, expected):
    assert len(found) == len(expected) > 0
    for one, other in zip(found, expected, strict=True):
        assert one.keys() == other.keys()
        for name, value in other.items():
            is_measured = isinstance(value, float) or name == "log_ratios"
            assert one[name] == (pytest.approx(value, rel=2e-3, abs=2e-3) if is_measured else value), name


def assert_same_work(found: Path, expected: Path):
    """Equal but for rounding. Adam turns the rounding of a gradient near 0 into a step, hence the mean."""
    if (expected / "model").exists():
        assert_same_rows(metrics(found), metrics(expected))
        assert_close((weights(found) - weights(expected)).abs().mean().item(), 0.0, atol=2e-6, rtol=0)
    for name in ("samples.jsonl", "rollouts.jsonl", "rows.jsonl"):
        if (expected / name).exists():
            assert_same_rows(rows(found / name), rows(expected / name))
    assert {path.name for path in found.iterdir()} == {path.name for path in expected.iterdir()}
