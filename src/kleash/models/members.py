"""Classifiers that were tuned from one start: adapters over one copy of its weights, and their average."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from kleash.devices.lazy import replace_parameters
from kleash.errors import InputError, brief
from kleash.models.adapters import Adapter
from kleash.models.classifier import Classifier
from kleash.models.networks import exact, move_buffers, sharing_weights
from kleash.models.quiet import quietly


def with_adapter(start: Classifier, folder: Path) -> Classifier:
    """The adapter is not merged, so it costs only its own memory."""
    network = sharing_weights(start.network)
    try:
        with quietly():
            Adapter.read(str(folder)).attach(network)
    except Exception as error:  # JSON, safetensors and peft each raise their own kinds.
        raise InputError(f"{folder} cannot be opened ({brief(error)}). Restore it.") from error
    return start.with_network(network)


@torch.no_grad()
def averaged(like: Classifier, networks: Iterable[Any]) -> Classifier:
    """The mean of plain networks, which are read one at a time."""
    mean = sharing_weights(like.network)
    device = like.placement.device
    replace_parameters(mean, lambda weight: torch.zeros(weight.shape, device=device))
    move_buffers(mean, device)
    for count, network in enumerate(networks, 1):
        theirs = dict(network.named_parameters())
        for name, weight in mean.named_parameters():
            weight.lerp_(exact(theirs[name]).to(weight), 1 / count)
    return like.with_network(mean)
