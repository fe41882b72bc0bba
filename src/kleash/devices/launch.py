"""Detect that a launcher such as torchrun started several processes. Only then is torch imported."""

import functools
import os
import sys
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import TypeVar

from kleash.settings.shared import Spreading
from kleash.terminal import warn

S = TypeVar("S", bound=Spreading)

R = TypeVar("R")

_in_distributed_stage = threading.Lock()


def rank_and_world_size() -> tuple[int, int]:
    """This process's rank and the number of processes, as torchrun and accelerate give them."""
    return int(os.environ.get("RANK", "0")), int(os.environ.get("WORLD_SIZE", "1"))


@contextmanager
def _outside_callers_modes() -> Iterator[None]:
    """A caller may be under `no_grad`, `inference_mode` or `autocast`, as in a trainer's callback."""
    if (torch := sys.modules.get("torch")) is None:
        yield
        return
    with torch.inference_mode(False), torch.enable_grad(), ExitStack() as stack:
        for device in filter(torch.is_autocast_enabled, ("cpu", "cuda")):
            stack.enter_context(torch.autocast(device, enabled=False))
        yield


def distributed(stage: Callable[[S], R]) -> Callable[[S], R]:
    """Decorate a stage so that all the launched processes run it together."""

    @functools.wraps(stage)
    @_outside_callers_modes()
    def call(settings: S) -> R:
        if rank_and_world_size()[1] == 1:
            if settings.parallel != "auto":
                warn(f"--parallel {settings.parallel} does nothing in one process. torchrun starts several.")
            if settings.stall_timeout != Spreading().stall_timeout:
                warn("--stall-timeout does nothing in one process. torchrun starts several.")
            return stage(settings)
        if _in_distributed_stage.locked():
            # A nested call from a reward function, which has different rows on each rank.
            return stage(settings)
        from kleash.devices.distributed import distributed_world

        with _in_distributed_stage, distributed_world(settings.parallel, settings.stall_timeout):
            return stage(settings)

    return call
