"""Layers for multi-token prediction: transformers skips them, but speculative decoding needs them."""

import json
import re
from pathlib import Path
from typing import Any

from safetensors.torch import save_file

from kleash.models.places import stored_json, stored_tensors
from kleash.models.spec import ModelSpec

_WEIGHTS, _OWN_FILE = "model.safetensors", "model-mtp.safetensors"
_INDEX = f"{_WEIGHTS}.index.json"


def draft_keys(config: Any) -> re.Pattern[str]:
    """Qwen stores them under `mtp`, and DeepSeek and GLM as blocks that follow the last one."""
    config = config.get_text_config()
    extra = range(getattr(config, "num_nextn_predict_layers", 0) or 0)
    beyond = [rf"\blayers\.{config.num_hidden_layers + index}\." for index in extra]
    return re.compile("|".join([r"(^|\.)mtp(_layers)?\.", *beyond]))


def copy_draft_layers(spec: ModelSpec, network: Any, folder: Path) -> None:
    """Add them to the folder in which a language model was saved, whose config says that they are there."""
    wanted = draft_keys(spec.config)
    if spec.origin is None or not network.can_generate():
        return
    if any(map(wanted.search, network.state_dict())):
        return
    weights = stored_tensors(spec.origin, _WEIGHTS, wanted) or stored_tensors(spec.origin, _OWN_FILE, wanted)
    if not weights:
        return
    save_file(weights, folder / _OWN_FILE, metadata={"format": "pt"})
    if (index := stored_json(str(folder), _INDEX)) is not None:
        index["weight_map"] |= dict.fromkeys(weights, _OWN_FILE)
        (folder / _INDEX).write_text(json.dumps(index, indent=2), encoding="utf-8")
