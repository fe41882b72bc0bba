"""A script that runs a command, and ends it with all its children when the script's parent ends or asks.

    python supervisor.py PARENT_PID COMMAND...

It is a process of its own because a parent that is killed with SIGKILL can clean nothing up, and a vLLM
that is left behind holds its GPU.
"""

import os
import signal
import subprocess
import sys
import time
from contextlib import suppress

import psutil

_SECONDS_TO_EXIT = 10
_SECONDS_BETWEEN_POLLS = 0.1


def supervise(parent: int, command: list[str]) -> int:
    signals: list[int] = []
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda received, _: signals.append(received))
    server = subprocess.Popen(command, start_new_session=True)
    while server.poll() is None and os.getppid() == parent and not signals:
        time.sleep(_SECONDS_BETWEEN_POLLS)
    # The group has the children that were orphaned, and the tree those that made a group of their own.
    tree = psutil.Process().children(recursive=True)
    for number in (signal.SIGTERM, signal.SIGKILL):
        with suppress(OSError):
            os.killpg(server.pid, number)
        for process in tree:
            with suppress(psutil.Error):
                process.send_signal(number)
        with suppress(subprocess.TimeoutExpired):
            server.wait(_SECONDS_TO_EXIT)
    return server.returncode


if __name__ == "__main__":
    code = supervise(int(sys.argv[1]), sys.argv[2:])
    sys.exit(code if code >= 0 else 128 - code)
