"""The processes that run one command together. Usually there is only one, and every call here is free.

Every rank runs the same code on the same data. Heavy work is split into one local slice for each rank, and
the results are all-gathered, so a statistic of a batch is always computed over the whole batch.
"""

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")

T = TypeVar("T")

PROCESS_STATE = threading.RLock()
"""Held while a library's process-wide settings are changed and put back, so that threads take turns."""

WORKER_THREAD = "kleash worker"
"""The name for a thread that the main one waits for. While it works, the process does not count as stuck."""


class World:
    """A single process. `devices.distributed.DistributedWorld` is the subclass for several."""

    rank = local_rank = 0
    size = local_size = 1
    parallel = "auto"

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Run `work` and return every rank's result. If it raises `KleashError` on one rank, all raise it."""
        return [work()]

    def all_reduce_max(self, count: int) -> int:
        """The maximum of `count` over the ranks. It may be called inside the `work` of an `all_gather`."""
        return count

    def all_ranks_raised(self, error: BaseException) -> bool:
        """Whether every rank is handling this same error, so that collectives are still safe to call."""
        return True

    def local_slice(self, count: int, group: int = 1) -> range:
        """The indices, out of `count` items, that this rank works on. It never splits a group, and may be
        empty.
        """
        groups = -(-count // group)
        start, end = (-(-groups * rank // self.size) * group for rank in (self.rank, self.rank + 1))
        return range(min(start, count), min(end, count))

    def all_gather_concat(self, work: Callable[[], Sequence[T]]) -> list[T]:
        """Run `work` on every rank, and concatenate the results in rank order."""
        return [item for part in self.all_gather(work) for item in part]


_SINGLE_PROCESS = World()

_current = ContextVar("world", default=_SINGLE_PROCESS)


def world() -> World:
    return _current.get()


@contextmanager
def use_world(processes: World = _SINGLE_PROCESS) -> Iterator[None]:
    """Make `world()` return `processes` inside the block. By default the block runs as a single process."""
    token = _current.set(processes)
    try:
        yield
    finally:
        _current.reset(token)


def run_on_rank0(work: Callable[[], T]) -> T:
    """Run `work` on rank 0 as a single process, and give every rank its result or its error."""
    processes = world()

    def work_if_rank0() -> list[T]:
        with use_world():
            return [work()] if processes.is_rank0 else []

    return processes.all_gather_concat(work_if_rank0)[0]


def rank0_only(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function to go through `run_on_rank0`. Only rank 0 touches a run's files."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        return run_on_rank0(lambda: function(*args, **options))

    return call
