"""Several processes on torch.distributed: their collectives, and the sum of their gradients."""

import atexit
import inspect
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta
from functools import cache
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kleash.devices.heartbeat import Heartbeat
from kleash.errors import InputError, KleashError, brief
from kleash.runs.interrupts import Deferral, deferred
from kleash.world import World, use_world, world

_SECONDS_TO_EXIT = 20

_VALUES_IN_A_BUCKET = 2**24


T = TypeVar("T")

# The lifeline notices a process that has gone, so one that is merely slow may take as long as it needs.
_PATIENCE = timedelta(days=7)

_LONGEST_SILENCE = timedelta(minutes=5)


class DistributedWorld(World):
    def __init__(self, parallel: str, interrupts: Deferral) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.parallel = parallel
        self.group = _new_group(_PATIENCE)
        self._interrupts = interrupts
        self._shared_error: BaseException | None = None

    def all_gather(self, work: Callable[[], T]) -> list[T]:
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

    def all_reduce_max(self, count: int) -> int:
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
    members = world()
    assert isinstance(members, DistributedWorld)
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
def distributed_world(parallel: str) -> Iterator[None]:
    """However the block ends on any process, it ends on all, each with the cause."""
    _meet()
    atexit.unregister(_part)
    with deferred() as interrupts:
        members = DistributedWorld(parallel, interrupts)
        if members.local_rank < torch.cuda.device_count():
            torch.cuda.set_device(members.local_rank)  # So that "cuda" is its own, in a reward function too.
        lifeline = Heartbeat(_new_group(_LONGEST_SILENCE))
        try:
            with use_world(members):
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


def sum_gradients(weights: Sequence[nn.Parameter]) -> None:
    """Once for each optimizer step, so that processes may differ in their number of micro-batches.

    torch's DistributedDataParallel reduces inside the backward pass, which a process with none never takes.
    """
    for bucket in _buckets(weights):
        flat = torch.cat([_gradient(weight).flatten() for weight in bucket])
        dist.all_reduce(flat, group=group_for(flat.device))
        for weight, part in zip(bucket, flat.split([weight.numel() for weight in bucket]), strict=True):
            weight.grad = part.view_as(weight)


def _gradient(weight: nn.Parameter) -> Tensor:
    return torch.zeros_like(weight) if weight.grad is None else weight.grad


def _buckets(weights: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    bucket: list[nn.Parameter] = []
    values = 0
    for weight in weights:
        if bucket and values + weight.numel() > _VALUES_IN_A_BUCKET:
            yield bucket
            bucket, values = [], 0
        bucket.append(weight)
        values += weight.numel()
    if bucket:
        yield bucket
