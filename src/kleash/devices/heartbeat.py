"""A background thread that tells each process when another has failed, even if its main thread is blocked."""

import os
import sys
import threading

import torch.distributed as dist

from kleash.errors import InputError, KleashError, brief
from kleash.terminal import printable

_SECONDS_BETWEEN_BEATS = 0.5

# How long the main thread gets to notice a failure before the process is ended. Blocked in NCCL or in a long
# call, it never would.
_SECONDS_OF_GRACE = 10.0

_DONE = "done"


def lost_contact(error: BaseException) -> KleashError:
    return KleashError(
        f"Another process died, or can no longer be reached ({brief(error)[:160]}). "
        "Its own log may say why. The same command resumes a run from its last checkpoint."
    )


class Heartbeat:
    def __init__(self, group: dist.ProcessGroup) -> None:
        self._group = group
        self._status: KleashError | str | None = None
        self._has_ended = threading.Event()
        self._cause: KleashError | None = None
        self._thread = threading.Thread(target=self._watch, name="kleash heartbeat", daemon=True)
        self._thread.start()

    def end(self, failure: KleashError | None = None) -> KleashError | None:
        """Tell the other ranks how this one ended. Returns another rank's failure, if that came first."""
        self._status = failure or _DONE
        self._has_ended.set()
        self._thread.join()
        return self._cause

    def _watch(self) -> None:
        self._cause = self._beat_until_the_end()
        if self._cause is not None and not self._has_ended.wait(_SECONDS_OF_GRACE):
            print(printable(f"error: {self._cause}"), file=sys.stderr, flush=True)
            os._exit(2 if isinstance(self._cause, InputError) else 1)

    def _beat_until_the_end(self) -> KleashError | None:
        while True:
            own = self._status
            statuses: list[KleashError | str | None] = [None] * self._group.size()
            try:
                dist.all_gather_object(statuses, own, self._group)
            except RuntimeError as error:
                return lost_contact(error)
            if isinstance(own, KleashError) or all(status == _DONE for status in statuses):
                return None
            for status in statuses:
                if isinstance(status, KleashError):
                    return status
            self._has_ended.wait(_SECONDS_BETWEEN_BEATS)
