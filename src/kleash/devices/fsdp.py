"""Shard models that are too large for one device across the processes, with FSDP2.

A sharded block all-gathers its parameters each time it runs, so every rank must run the same number of
forward passes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, MixedPrecisionPolicy, fully_shard, register_fsdp_forward_method
from torch.distributed.tensor import DTensor

from kleash.devices.blocks import transformer_blocks
from kleash.devices.distributed import group_for
from kleash.devices.kernels import mix_in
from kleash.devices.lazy import LazyWeight, loaded, replace_parameters
from kleash.devices.memory import free_memory
from kleash.devices.placement import Placement
from kleash.errors import KleashError
from kleash.world import world

# The share of free memory that a gathered model may take. The rest is for the KV cache and the reference's
# forward pass.
_MAX_SHARE_OF_FREE_MEMORY = 0.4

# The same for whole gradients, beside the activations.
_GRADIENTS_SHARE = 0.25


def shard(networks: Sequence[Any], placement: Placement) -> None:
    """Turn the networks into shards, in place. Frozen parameters that they share stay shared.

    Lazy weights are read a block at a time, so a process never holds more than its shards and one block.
    """
    mesh = DeviceMesh.from_group(group_for(placement.device), placement.device.type)
    # Parameters are gathered in the compute dtype. Gradients are summed in float32.
    precision = MixedPrecisionPolicy(placement.dtype, torch.float32, cast_forward_inputs=False)
    networks = list(dict.fromkeys(networks))
    sources = {w: _source(w) for network in networks for w in network.parameters() if not w.requires_grad}
    shards: dict[int, nn.Parameter] = {}
    for network in networks:
        for module in (*transformer_blocks(network), network):
            own = module.named_parameters(remove_duplicate=False)
            frozen = {name: sources[weight] for name, weight in own if weight in sources}
            replace_parameters(module, lambda w: loaded(w, copy=True) if isinstance(w, LazyWeight) else w)
            sharded: Any = fully_shard(module, mesh=mesh, mp_policy=precision)
            # Sum the gradients, not average them: each loss is already divided by the whole minibatch's
            # count.
            sharded.set_gradient_divide_factor(1.0)
            sharded.set_force_sum_reduction_for_comms(True)
            if hasattr(sharded, "set_reduce_scatter_unused_params"):  # An expert may be idle on one process.
                sharded.set_reduce_scatter_unused_params(True)
            parameters = dict(module.named_parameters(remove_duplicate=False))
            shared = {name: shards.setdefault(source, parameters[name]) for name, source in frozen.items()}
            module.load_state_dict(shared, strict=False, assign=True)
        for norm in network.modules():
            if type(norm) is nn.LayerNorm:
                mix_in(norm, _Float32LayerNorm)
        # `PackedBackbone` calls the base model without the LM head, and FSDP must treat that call as a
        # forward pass of the root module.
        network.run_body = network.base_model.__call__
        register_fsdp_forward_method(network, "run_body")
        # FSDP warns against changing the base model's output in place, which nothing here does.
        warnings.filterwarnings(
            "ignore", rf"FSDP2-wrapped module \({type(network).__name__}\) returned a view"
        )


def _source(weight: Tensor) -> int:
    """The same for a weight in every copy of its network."""
    return id(weight.source) if isinstance(weight, LazyWeight) else weight.data_ptr()


class _Float32LayerNorm:
    """The CPU's kernel refuses a float32 residual stream with parameters that were gathered in bf16."""

    def forward(self: Any, states: Tensor) -> Tensor:
        weight, bias = (None if part is None else part.float() for part in (self.weight, self.bias))
        return nn.functional.layer_norm(states.float(), self.normalized_shape, weight, bias, self.eps)


def can_defer_reduction(networks: Sequence[nn.Module], placement: Placement) -> bool:
    """Whether every rank has room to keep whole gradients, and to reduce them only after the last pass."""
    trained = sum(w.numel() for network in networks for w in network.parameters() if w.requires_grad)
    return not world().all_reduce_max(4 * trained > _GRADIENTS_SHARE * free_memory(placement.device))


@contextmanager
def deferring_reduction(networks: Sequence[Any], is_first_pass: bool) -> Iterator[None]:
    """A backward pass inside the block adds to whole float32 gradients, and sends nothing."""
    modules = (module for network in networks for module in network.modules())
    sharded: list[Any] = [module for module in modules if isinstance(module, FSDPModule)]
    units = [unit for unit in sharded if any(weight.requires_grad for weight in unit.parameters())]
    with ExitStack() as stack:
        for unit in units:
            unit.set_requires_gradient_sync(False, recurse=False)
            stack.callback(unit.set_requires_gradient_sync, True, recurse=False)
            if is_first_pass:
                entry = unit.base_model if hasattr(unit, "run_body") else unit
                stack.enter_context(entry.register_forward_pre_hook(partial(_zero_gradients, unit)))
        yield


def _zero_gradients(unit: nn.Module, *_: object) -> None:
    """FSDP cannot reduce float32 sums together with the bf16 zeros that it makes for an unused parameter."""
    for weight in unit.parameters():
        if weight.requires_grad and not isinstance(weight, DTensor) and weight.grad is None:
            weight.grad = torch.zeros_like(weight)


@contextmanager
def unsharded_head(network: Any, placement: Placement) -> Iterator[None]:
    """Keep the parameters outside the blocks, such as the LM head, gathered. Not for use with gradients."""
    if not placement.sharded:
        yield
        return
    network.unshard()
    try:
        yield
    finally:
        network.reshard()


@contextmanager
def lockstep(network: Any, placement: Placement, idle: Callable[[], object]) -> Iterator[None]:
    """Let ranks run different numbers of forward passes. Use it inside `unsharded_head`.

    A rank that has finished calls `idle`, a dummy forward pass, until every other rank has finished too.
    """
    if not placement.sharded:
        yield
        return

    def announce_forward_pass(*_: object) -> None:
        world().all_reduce_max(1)

    failure = None
    with network.base_model.register_forward_pre_hook(announce_forward_pass):
        try:
            yield
        except KleashError as error:
            failure = error
    while world().all_reduce_max(0):
        idle()
    if failure is not None:
        raise failure


def fits_unsharded(network: Any, placement: Placement) -> bool:
    """Whether the unsharded network fits in the free memory of every rank."""
    size = sum(parameter.numel() for parameter in network.parameters()) * placement.dtype.itemsize
    return not world().all_reduce_max(size > _MAX_SHARE_OF_FREE_MEMORY * free_memory(placement.device))


@contextmanager
def gathered(network: Any) -> Iterator[None]:
    """Inside `unsharded_head`, gather every block too, so that a forward pass needs no other rank."""
    blocks: list[Any] = transformer_blocks(network)
    for block in blocks:
        block.set_reshard_after_forward(False)
        block.unshard()
    try:
        yield
    finally:
        for block in blocks:
            block.set_reshard_after_forward(True)
            block.reshard()
