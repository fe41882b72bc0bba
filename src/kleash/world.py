"""The processes that run one command together. Usually there is one, and nothing here costs anything.

Every process runs the same code on the same data. Where work is heavy, each does a share and all get every
result, so whatever is computed from a batch is computed from the whole of it.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

P = ParamSpec("P")

T = TypeVar("T")


class World:
    """A process on its own. `processes.joined` has the one for several."""

    rank = local_rank = 0
    size = local_size = 1
    parallel = "auto"

    @property
    def is_rank0(self) -> bool:
        return self.rank == 0

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Every process's result. If the work fails on one with a `KleashError`, all raise it."""
        return [work()]

    def all_reduce_max(self, count: int) -> int:
        """The largest of the processes' counts. Unlike `all_gather`, it may be called inside gathered work."""
        return count

    def can_go_on_after(self, error: BaseException) -> bool:
        """Whether all are handling this error, so that they can still work together."""
        return True

    def local_slice(self, count: int, group: int = 1) -> range:
        """This process's stretch of `count` items, cut only between groups. It may be empty."""
        groups = -(-count // group)
        start, end = (-(-groups * rank // self.size) * group for rank in (self.rank, self.rank + 1))
        return range(min(start, count), min(end, count))

    def all_gather_concat(self, work: Callable[[], Sequence[T]]) -> list[T]:
        """Results for each process's `local_slice`, in the order of the whole."""
        return [item for part in self.all_gather(work) for item in part]


_ALONE = World()

_current = ContextVar("team", default=_ALONE)


def world() -> World:
    return _current.get()


@contextmanager
def use_world(members: World = _ALONE) -> Iterator[None]:
    token = _current.set(members)
    try:
        yield
    finally:
        _current.reset(token)


def run_on_rank0(work: Callable[[], T]) -> T:
    """Do the work on the main process, as if it were alone, and give all its result or its error."""
    members = world()

    def alone() -> list[T]:
        with use_world():
            return [work()] if members.is_rank0 else []

    return members.all_gather_concat(alone)[0]


def rank0_only(function: Callable[P, T]) -> Callable[P, T]:
    """`run_on_rank0` for each call. Only the main process touches a run's files."""

    @functools.wraps(function)
    def call(*args: P.args, **options: P.kwargs) -> T:
        return run_on_rank0(lambda: function(*args, **options))

    return call
