"""One minibatch, split between the processes and into micro-batches. Neither split changes its gradient.

`sequences` gives an item's token sequences, which stay in one micro-batch, as the two sides of a pair must.
The function that computes a micro-batch gets its items, and returns a `NamedTuple` of tensors.
"""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from kleash.devices.fsdp import can_defer_reduction, deferring_reduction, unsharded_head
from kleash.devices.placement import Placement
from kleash.forward.packing import micro_batches
from kleash.tokenization.sequences import Tokens
from kleash.world import world

T = TypeVar("T")
R = TypeVar("R", bound=tuple[Tensor, ...])


def forward_backward(
    items: Sequence[T],
    sequences: Callable[[T], Sequence[Tokens]],
    compute_losses: Callable[[list[T]], R],
    modules: Sequence[nn.Module],
    placement: Placement,
    loss_denominator: int,
) -> list[R]:
    """Leave in `modules` the gradient of this process's summed `loss`, divided by `loss_denominator`.

    Returns the record of every micro-batch of every process. The optimizer sums the processes' gradients.
    """
    reduces_once = placement.sharded and can_defer_reduction(modules, placement)

    @torch.enable_grad()
    def run(batch: list[T], weight: float, number: int, passes: int) -> R:
        is_deferred = reduces_once and number < passes
        with deferring_reduction(modules, number == 1) if is_deferred else nullcontext():
            losses: Any = compute_losses(batch)
            (losses.loss * (weight / loss_denominator)).backward()
        return losses

    def attempt() -> list[R]:
        for module in modules:
            module.zero_grad()
        return _run_local(items, sequences, run, placement)

    return world().all_gather_concat(lambda: placement.retry_on_oom(attempt))


@torch.no_grad()
def forward_only(
    items: Sequence[T],
    sequences: Callable[[T], Sequence[Tokens]],
    compute: Callable[[list[T]], R],
    modules: Sequence[nn.Module],
    placement: Placement,
) -> list[R]:
    """The record of every micro-batch of every process, with no gradient."""

    def attempt() -> list[R]:
        return _run_local(items, sequences, lambda batch, *_: compute(batch), placement)

    with ExitStack() as stack:
        for module in modules:
            stack.enter_context(unsharded_head(module, placement))
        return world().all_gather_concat(lambda: placement.retry_on_oom(attempt))


def summed(records: Sequence[R]) -> R:
    """The sum of each field, in float64."""
    sums: Any = (sum(value.double() for value in field) for field in zip(*records, strict=True))
    return type(records[0])(*sums)


def _run_local(
    items: Sequence[T],
    sequences: Callable[[T], Sequence[Tokens]],
    run: Callable[[list[T], float, int, int], R],
    placement: Placement,
) -> list[R]:
    local = world().local_slice(len(items))
    groups = list(micro_batches([sequences(items[index]) for index in local], placement.micro_batch_tokens))
    # Under FSDP every process must make as many passes, so one with fewer adds some whose weight is 0.
    idle = world().all_reduce_max(len(groups)) - len(groups) if placement.sharded else 0
    passes = [([items[local[index]] for index in group], 1.0) for group in groups]
    if idle:
        passes += [([min(items, key=lambda item: sum(map(len, sequences(item))))], 0.0)] * idle
    records = [
        _mapped(Tensor.detach, run(batch, weight, number, len(passes)))
        for number, (batch, weight) in enumerate(passes, 1)
    ]
    return [_mapped(Tensor.cpu, record) for record in records[: len(groups)]]


def _mapped(function: Callable[[Tensor], Tensor], record: R) -> R:
    return type(record)(*map(function, record))
