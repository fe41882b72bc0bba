"""The `World` of several processes on torch.distributed: start-up, collectives and gradient all-reduce."""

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

_BUCKET_ELEMENTS = 2**24


T = TypeVar("T")

# The heartbeat ends a run with a dead or stuck process, and says which. Collectives must not give up first.
_COLLECTIVE_TIMEOUT = timedelta(days=7)

_HEARTBEAT_TIMEOUT = timedelta(minutes=5)


@contextmanager
def distributed_world(parallel: str, stall_timeout: float) -> Iterator[None]:
    """Run the block on every launched process. If it fails on one, it fails on all, with the same cause."""
    _init_process_group()
    atexit.unregister(_destroy_process_group)
    with deferred() as interrupts:
        processes = DistributedWorld(parallel, interrupts)
        if processes.local_rank < torch.cuda.device_count():
            # "cuda" then means this rank's GPU, even in a reward function.
            torch.cuda.set_device(processes.local_rank)
        heartbeat = Heartbeat(_new_group(_HEARTBEAT_TIMEOUT), stall_timeout)
        try:
            with use_world(processes):
                yield
        except BaseException as error:
            cause = heartbeat.end(processes.with_rank(error))
            if torch.cuda.is_initialized():
                atexit.register(signal.alarm, _SECONDS_TO_EXIT)  # Pending NCCL work could hold up the exit.
            if cause is not None and not isinstance(error, KleashError | KeyboardInterrupt):
                raise cause from None
            raise
        if cause := heartbeat.end():
            raise cause
    # Only after success: destroying the group waits for pending work, which may never finish after a failure.
    atexit.register(_destroy_process_group)


class DistributedWorld(World):
    def __init__(self, parallel: str, interrupts: Deferral) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        self.local_size = int(os.environ.get("LOCAL_WORLD_SIZE", "1"))
        self.parallel = parallel
        self.group = _new_group(_COLLECTIVE_TIMEOUT)
        self._interrupts = interrupts
        self._shared_error: BaseException | None = None

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        result = failure = None
        try:
            result = work()
        except KleashError as error:
            failure = self.with_rank(error)
        gathered: list[Any] = [None] * self.size
        dist.all_gather_object(gathered, (result, failure, self._interrupts.is_due), self.group)
        results, failures, interrupts = zip(*gathered, strict=True)
        if any(failures) or any(interrupts):
            self._shared_error = next(filter(None, failures), KeyboardInterrupt())
            raise self._shared_error
        return list(results)

    def all_reduce_max(self, count: int) -> int:
        largest = torch.tensor(count)
        dist.all_reduce(largest, dist.ReduceOp.MAX, self.group)
        return int(largest)

    def all_ranks_raised(self, error: BaseException) -> bool:
        return self._shared_error is not None and self._shared_error in (error, error.__cause__)

    def with_rank(self, error: BaseException) -> KleashError:
        """The error as the other processes should report it, naming the rank on which it happened."""
        if isinstance(error, KeyboardInterrupt):
            return KleashError(f"Process {self.rank} was interrupted.")
        if not isinstance(error, KleashError):
            return KleashError(f"Process {self.rank} failed with {brief(error)}")
        if self.all_ranks_raised(error):
            return error
        # An error class whose constructor takes more than a message could not be unpickled on another rank.
        kind = next(kind for kind in type(error).__mro__ if not inspect.isfunction(kind.__init__))  # type: ignore[misc]
        return kind(f"{error} (process {self.rank})")


def sum_gradients(parameters: Sequence[nn.Parameter]) -> None:
    """All-reduce the gradients. It runs once per optimizer step, so ranks may differ in micro-batch count.

    DistributedDataParallel reduces inside the backward pass, which a rank with no micro-batch never runs.
    """
    for bucket in _buckets(parameters):
        flat = torch.cat([_gradient(parameter).flatten() for parameter in bucket])
        dist.all_reduce(flat, group=group_for(flat.device))
        for parameter, part in zip(
            bucket, flat.split([parameter.numel() for parameter in bucket]), strict=True
        ):
            parameter.grad = part.view_as(parameter)


def _gradient(parameter: nn.Parameter) -> Tensor:
    return torch.zeros_like(parameter) if parameter.grad is None else parameter.grad


def _buckets(parameters: Sequence[nn.Parameter]) -> Iterator[list[nn.Parameter]]:
    bucket: list[nn.Parameter] = []
    elements = 0
    for parameter in parameters:
        if bucket and elements + parameter.numel() > _BUCKET_ELEMENTS:
            yield bucket
            bucket, elements = [], 0
        bucket.append(parameter)
        elements += parameter.numel()
    if bucket:
        yield bucket


def group_for(device: torch.device) -> Any:
    """The process group that carries tensors of this device."""
    processes = world()
    assert isinstance(processes, DistributedWorld)
    return _nccl_group() if device.type == "cuda" else processes.group


@cache
def _nccl_group() -> Any:
    return dist.new_group(backend="nccl", timeout=_COLLECTIVE_TIMEOUT)


def _new_group(timeout: timedelta) -> Any:
    return dist.new_group(backend="gloo", timeout=timeout)


def _init_process_group() -> None:
    if dist.is_initialized():
        return
    try:
        dist.init_process_group("gloo")
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"WORLD_SIZE is {os.environ['WORLD_SIZE']}, but the ranks could not connect ({brief(error)}). "
            "Start them with torchrun, or unset WORLD_SIZE."
        ) from None


def _destroy_process_group() -> None:
    if dist.is_initialized():
        dist.destroy_process_group()
