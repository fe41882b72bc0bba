"""Run the watcher's work inside a trainer's process, so that the trainer cannot tell."""

import random
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

import numpy as np
import torch
import torch.distributed as dist

from kleash.devices.distributed import DistributedWorld
from kleash.errors import KleashError, brief
from kleash.runs.interrupts import Deferral
from kleash.world import World, use_world

T = TypeVar("T")


class _TrainersWorld(DistributedWorld):
    """The trainer's processes, on a group of their own. Signals and stalls stay the trainer's business."""

    def all_gather(self, work: Callable[[], T]) -> list[T]:
        """Any failure is shared, since all processes must go back to training together."""

        def explained() -> T:
            try:
                return work()
            except KleashError:
                raise
            except Exception as error:
                raise KleashError(brief(error)) from error

        return super().all_gather(explained)


def trainers_world() -> World:
    is_shared = dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
    return _TrainersWorld("ddp", Deferral()) if is_shared else World()


@contextmanager
def isolated(processes: World, device: torch.device) -> Iterator[None]:
    """Put back the random states, which a reward or a judge may use. If one process fails, all do."""
    with ExitStack() as stack:
        stack.callback(random.setstate, random.getstate())
        stack.callback(np.random.set_state, np.random.get_state())
        stack.callback(torch.set_rng_state, torch.get_rng_state())
        if device.type != "cpu":
            accelerator = torch.get_device_module(device)
            stack.callback(accelerator.set_rng_state, accelerator.get_rng_state(device), device)
        stack.enter_context(use_world(processes))
        try:
            yield
        except Exception as error:
            if not processes.all_ranks_raised(error):
                # The others are waiting in some all-gather, which this one answers.
                processes.all_gather(lambda: _raise(error))  # noqa: F821 (It is called within the handler.)
            raise
        processes.all_gather(lambda: None)


def _raise(error: Exception) -> None:
    raise error
