"""A team of several processes, on torch.distributed."""

import atexit
import inspect
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from kleash.errors import InputError, KleashError, brief
from kleash.processes.lifeline import Lifeline
from kleash.runs.interrupts import Deferral, deferred
from kleash.team import Team, team, working_as

T = TypeVar("T")

# The lifeline notices a process that has gone, so one that is merely slow may take as long as it needs.
_PATIENCE = timedelta(days=7)
_LONGEST_SILENCE = timedelta(minutes=5)
_SECONDS_TO_EXIT = 20


class Joined(Team):
    def __init__(self, parallel: str, interrupts: Deferral) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.parallel = parallel
        self.group = _new_group(_PATIENCE)
        self._interrupts = interrupts
        self._shared_error: BaseException | None = None

    def gather(self, work: Callable[[], T]) -> list[T]:
        result = failure = None
        try:
            result = work()
        except KleashError as error:
            failure = self.named(error)
        answers: list[Any] = [None] * self.size
        dist.all_gather_object(answers, (result, failure, self._interrupts.is_due), self.group)
        results, failures, interrupts = zip(*answers, strict=True)
        if any(failures) or any(interrupts):
            self._shared_error = next(filter(None, failures), KeyboardInterrupt())
            raise self._shared_error
        return list(results)

    def most(self, count: int) -> int:
        largest = torch.tensor(count)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return int(largest)

    def can_go_on_after(self, error: BaseException) -> bool:
        return self._shared_error is not None and self._shared_error in (error, error.__cause__)

    def named(self, error: BaseException) -> KleashError:
        """The error as other processes should report it."""
        if isinstance(error, KeyboardInterrupt):
            return KleashError(f"Process {self.rank} was interrupted.")
        if not isinstance(error, KleashError):
            return KleashError(f"Process {self.rank} failed with {brief(error)}")
        if self.can_go_on_after(error):
            return error
        # A kind that takes more than a message could not be rebuilt at the other end.
        kind = next(kind for kind in type(error).__mro__ if not inspect.isfunction(kind.__init__))  # type: ignore[misc]
        return kind(f"{error} (process {self.rank})")


def _new_group(timeout: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


def group_for(device: torch.device) -> Any:
    """The process group that carries tensors of this device."""
    members = team()
    assert isinstance(members, Joined)
    return _nccl_group() if device.type == "cuda" else members.group


@cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl", timeout=_PATIENCE)


def _meet() -> None:
    if dist.is_initialized():
        return
    try:
        dist.init_process_group("gloo")
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the processes could not meet ({brief(error)}). "
            "Start them with torchrun, or unset WORLD_SIZE."
        ) from None


@contextmanager
def joined(parallel: str) -> Iterator[None]:
    """However the block ends on any process, it ends on all, each with the cause."""
    _meet()
    atexit.unregister(_part)
    with deferred() as interrupts:
        members = Joined(parallel, interrupts)
        if members.local_rank < torch.cuda.device_count():
            torch.cuda.set_device(members.local_rank)  # So that "cuda" is its own, in a reward function too.
        lifeline = Lifeline(_new_group(_LONGEST_SILENCE))
        try:
            with working_as(members):
                yield
        except BaseException as error:
            cause = lifeline.end(members.named(error))
            if torch.cuda.is_initialized():
                atexit.register(signal.alarm, _SECONDS_TO_EXIT)  # Pending NCCL work could hold up the exit.
            if cause is not None and not isinstance(error, KleashError | KeyboardInterrupt):
                raise cause from None
            raise
        if cause := lifeline.end():
            raise cause
    # Only after a clean end: parting waits for pending work, which after a failure may never finish.
    atexit.register(_part)


def _part() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
