"""Models that are too large for one device, spread over the processes by FSDP2.

A sharded block gathers its weights each time it runs, so every process must make the same number of passes.
"""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard, register_fsdp_forward_method

from kleash.devices.blocks import transformer_blocks
from kleash.devices.distributed import group_for
from kleash.devices.memory import free_memory
from kleash.devices.placement import Placement
from kleash.errors import KleashError
from kleash.world import world

# The rest is for the weights' half-precision copy, the cache and the reference's pass.
_MOST_OF_FREE_MEMORY = 0.4


def shard(networks: Sequence[Any], placement: Placement) -> None:
    """In place, from the host to the devices. Networks that share frozen weights go on sharing them."""
    mesh = DeviceMesh.from_group(group_for(placement.device), placement.device.type)
    networks = list(dict.fromkeys(networks))
    addresses = [
        {name: w.data_ptr() for name, w in n.named_parameters(remove_duplicate=False) if not w.requires_grad}
        for n in networks
    ]
    shards: dict[int, nn.Parameter] = {}
    for network, frozen in zip(networks, addresses, strict=True):
        for module in (*transformer_blocks(network), network):
            part: Any = fully_shard(module, mesh=mesh)
            # Losses are already divided by the whole minibatch's count.
            part.set_gradient_divide_factor(1.0)
            part.set_force_sum_reduction_for_comms(True)
            if hasattr(part, "set_reduce_scatter_unused_params"):  # An expert may be idle on one process.
                part.set_reduce_scatter_unused_params(True)
        # The packed trunk calls the body alone, and FSDP must see that as a pass of the whole.
        network.run_body = network.base_model.__call__
        register_fsdp_forward_method(network, "run_body")
        # It warns against changing the body's output in place, which nothing here does.
        warnings.filterwarnings(
            "ignore", rf"FSDP2-wrapped module \({type(network).__name__}\) returned a view"
        )
        own = dict(network.named_parameters(remove_duplicate=False))
        shared = {name: shards.setdefault(address, own[name]) for name, address in frozen.items()}
        network.load_state_dict(shared, strict=False, assign=True)


@contextmanager
def unsharded_head(network: Any, placement: Placement) -> Iterator[None]:
    """Keep whole what lies outside the blocks, such as the output layer. For work with no gradient."""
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
    """Inside `unsharded_head`, let each process make any number of passes: who is done makes `idle` ones."""
    if not placement.sharded:
        yield
        return

    def ask_for_a_pass(*_: object) -> None:
        world().all_reduce_max(1)

    failure = None
    with network.base_model.register_forward_pre_hook(ask_for_a_pass):
        try:
            yield
        except KleashError as error:
            failure = error
    while world().all_reduce_max(0):
        idle()
    if failure is not None:
        raise failure


def fits_whole(network: Any, placement: Placement) -> bool:
    size = sum(weight.numel() * weight.element_size() for weight in network.parameters())
    return not world().all_reduce_max(size > _MOST_OF_FREE_MEMORY * free_memory(placement.device))


@contextmanager
def gathered(network: Any) -> Iterator[None]:
    """Inside `unsharded_head`, keep every block whole too, so that passes need no other process."""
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
