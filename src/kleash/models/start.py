"""A run's `start/` folder: what its checkpoints need, besides the trained parameters, to be models."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch

from kleash.models.adapters import has_adapters, merge_adapters
from kleash.models.cards import hub_name
from kleash.models.export import saving, write_model
from kleash.models.networks import plain_copy
from kleash.models.spec import ModelSpec
from kleash.models.trainable import TrainableModel
from kleash.runs.files import write_json
from kleash.runs.folder import Run
from kleash.runs.layout import START, START_RECORD
from kleash.world import rank0_only

LORA = "lora"
"""Within `start/`, the folder of the adapters' config."""


@rank0_only
def keep_start(
    run: Run,
    spec: ModelSpec,
    fingerprint: str,
    trainable: TrainableModel,
    tokenizer: Any,
    stop_ids: Sequence[int] = (),
) -> None:
    """Write the tokenizer, and where the starting weights are. Each resume does, since they may have moved.

    Weights that have no lasting place are copied: those of a loaded model, and those of a checkpoint.
    """
    is_the_copy = spec.base == str((run.path / START).resolve())
    if is_the_copy or (run.has_progress and (run.path / START / "config.json").exists()):
        return
    with saving(run.path / START) as folder:
        places = []
        if isinstance(spec.base, str):
            tokenizer.save_pretrained(folder)
            places = [place := (spec.base, *spec.adapters)[-1]]
            if Path(place).is_absolute():  # The run may be moved together with its start.
                places.append(os.path.join(os.curdir, os.path.relpath(place, run.path.resolve())))  # noqa: PTH118
        else:
            network = plain_copy(spec.base)
            dtypes = {weight.dtype for weight in spec.base.parameters() if weight.is_floating_point()}
            if has_adapters(network):
                network, dtypes = merge_adapters(network), {torch.float32}
            dtype = dtypes.pop() if len(dtypes) == 1 else torch.float32
            write_model(folder, spec, network, tokenizer, stop_ids, dtype)
        if trainable.adapted is not None:
            trainable.adapted.active_peft_config.save_pretrained(str(folder / LORA))
        hub = next(filter(None, map(hub_name, (*reversed(spec.adapters), spec.origin, spec.name))), None)
        record = {"name": spec.title, "hub_name": hub, "places": places, "fingerprint": fingerprint}
        write_json(folder / START_RECORD, record)
    run.keep_checksums([START])
