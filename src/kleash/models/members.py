"""Classifiers that were tuned from one start: adapters over one copy of its weights, and their average."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch
from peft import PeftModel

from kleash.errors import InputError, brief
from kleash.models.classifier import Classifier
from kleash.models.initialization import SeededInit
from kleash.models.spec import quietly
from kleash.models.weights import sharing_weights


def with_adapter(start: Classifier, folder: Path) -> Classifier:
    """The adapter is not merged, so it costs only its own memory."""
    network = sharing_weights(start.network)
    try:
        with quietly(), SeededInit(0):  # The stored adapter replaces what is drawn.
            PeftModel.from_pretrained(network, folder, torch_device="cpu", local_files_only=True).eval()
    except Exception as error:  # JSON, safetensors and peft each raise their own kinds.
        raise InputError(f"{folder} cannot be opened ({brief(error)}). Restore it.") from error
    return start.with_network(network)


@torch.no_grad()
def averaged(like: Classifier, networks: Iterable[Any]) -> Classifier:
    """The mean of plain networks, which are read one at a time."""
    mean = sharing_weights(like.network)
    for weight in mean.parameters():
        weight.data = torch.zeros_like(weight, dtype=torch.float32)
    for count, network in enumerate(networks, 1):
        theirs = dict(network.named_parameters())
        for name, weight in mean.named_parameters():
            weight.lerp_(theirs[name].to(weight), 1 / count)
    return like.with_network(mean)
