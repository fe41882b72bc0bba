"""A background thread that tells each process when another has failed or is stuck, even if its own main
thread is blocked.
"""

import os
import sys
import threading
from collections import defaultdict
from collections.abc import Mapping

import torch.distributed as dist

from kleash.devices.activity import Activity, ActivityMonitor
from kleash.errors import InputError, KleashError, brief
from kleash.terminal import printable

_SECONDS_BETWEEN_BEATS = 0.5

# How long the main thread gets to notice a failure before the process is ended. Blocked in NCCL or in a long
# call, it never would.
_SECONDS_OF_GRACE = 10.0

# An endless loop looks like work. It is given up on once another process has waited this many stall timeouts.
_LONGEST_WAIT = 24

_DONE = "done"


def lost_contact(error: BaseException) -> KleashError:
    return KleashError(
        f"Another process died, or can no longer be reached ({brief(error)[:160]}). "
        "Its own log may say why. The same command resumes a run from its last checkpoint."
    )


def stall(ranks: Mapping[int, Activity], timeout: float) -> KleashError | None:
    """The error for a run that is stuck. Ranks may wait for long, as long as one of them is working."""
    idle = [activity.idle_seconds for activity in ranks.values()]
    if min(idle) > timeout:
        problem = f"no process has done anything for {timeout:g} seconds"
    elif max(idle) > _LONGEST_WAIT * timeout:
        problem = f"one process has waited for another for {_LONGEST_WAIT * timeout:g} seconds"
    else:
        return None
    places = defaultdict(list)
    for rank, activity in ranks.items():
        places[activity.place].append(rank)
    # The place with the fewest ranks comes first, since the others are usually waiting for those.
    where = " ".join(
        f"Process {first}{f', with {len(others)} more,' if others else ''} is in {place}."
        for place, (first, *others) in sorted(places.items(), key=lambda item: len(item[1]))
    )
    return KleashError(
        f"The run is stuck: {problem}. {where} If that can take so long, raise --stall-timeout. "
        "The same command resumes a run from its last checkpoint."
    )


class Heartbeat:
    def __init__(self, group: dist.ProcessGroup, stall_timeout: float) -> None:
        self._group = group
        self._stall_timeout = stall_timeout
        self._monitor = ActivityMonitor()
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
            own = self._status or self._monitor.sample()
            statuses: list[KleashError | Activity | str | None] = [None] * self._group.size()
            try:
                dist.all_gather_object(statuses, own, self._group)
            except RuntimeError as error:
                return lost_contact(error)
            if isinstance(own, KleashError) or all(status == _DONE for status in statuses):
                return None
            for status in statuses:
                if isinstance(status, KleashError):
                    return status
            running = {rank: one for rank, one in enumerate(statuses) if isinstance(one, Activity)}
            if stuck := stall(running, self._stall_timeout):
                return stuck
            self._has_ended.wait(_SECONDS_BETWEEN_BEATS)
