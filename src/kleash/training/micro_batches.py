"""One minibatch, shared between the processes and cut into micro-batches. Neither changes its gradient."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn

from kleash.devices.fsdp import unsharded_head
from kleash.devices.placement import Placement
from kleash.forward.packing import micro_batches
from kleash.tokenization.sequences import Tokens
from kleash.world import world

Figures = Mapping[str, Tensor]


def make_passes(
    items: Sequence[Sequence[Tokens]],
    measure: Callable[[list[int]], Figures],
    modules: Sequence[nn.Module],
    placement: Placement,
    terms: int | None = None,
) -> dict[str, list[Any]]:
    """The figures that `measure` gives for each micro-batch of the items' indices, from every process.

    With `terms`, also leave in `modules` the gradient of this process's "loss" over that count.
    """
    share = world().local_slice(len(items))

    def attempt() -> list[dict[str, Any]]:
        for module in modules if terms else ():
            module.zero_grad()
        own = micro_batches([items[index] for index in share], placement.micro_batch_tokens)
        groups = [[share[index] for index in group] for group in own]
        idle = world().all_reduce_max(len(groups)) - len(groups) if placement.sharded else 0
        figures = [take(group, 1.0) for group in groups]
        for _ in range(idle):
            take([min(range(len(items)), key=lambda index: sum(map(len, items[index])))], 0.0)
        return [{name: value.tolist() for name, value in one.items()} for one in figures]

    def take(group: list[int], weight: float) -> Figures:
        with torch.set_grad_enabled(bool(terms)):
            figures = measure(group)
            if terms:
                (figures["loss"] * (weight / terms)).backward()
        return {name: value.detach() for name, value in figures.items()}

    with ExitStack() as stack:
        for module in () if terms else modules:
            stack.enter_context(unsharded_head(module, placement))
        rows = world().all_gather_concat(lambda: placement.retrying(attempt))
    return {name: [row[name] for row in rows] for name in rows[0]}
