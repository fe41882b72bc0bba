"""Adding up the gradients of weights that every process holds whole."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from kleash.processes.joined import group_for

_VALUES_IN_A_BUCKET = 2**24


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
