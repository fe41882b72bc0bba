"""What LoRA adapts in a network: its linear layers, its fused experts, and the rows of untrained tokens."""

import re
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from peft import LoraConfig
from torch import Tensor, nn

from kleash.devices.lazy import reading
from kleash.devices.placement import LINEAR_LAYERS
from kleash.errors import InputError, suggest
from kleash.models.adapters import Adapter
from kleash.models.networks import exact, other_modalities
from kleash.runs.folder import Rules

# As shares of a typical row's size: a row that is faint, one that is another's twin, and the mean itself.
_FAINT, _TWIN, _AT_THE_MEAN = 0.5, 0.1, 0.01
_TYPICAL_ROWS = 4096


@dataclass(frozen=True)
class LoRAOptions:
    alpha: float | None = None
    targets: Sequence[str] = ()
    """The ends of the names of the layers to adapt. With none, all are adapted."""
    stored: Adapter | None = None
    """An adapter to go on training, in place of a new one."""


def lora_config(
    network: Any,
    rank: int,
    new_modules: Collection[str],
    tokens: Collection[int],
    rules: Rules,
    options: LoRAOptions | None = None,
) -> Any:
    """`new_modules` are fully trained, and so are the embeddings of `tokens`."""
    is_first, options = rules == Rules.FIRST, options or LoRAOptions()
    layers = [
        name
        for name in (_linear_layers(network) if is_first else adaptable_layers(network))
        if not any(f"{name}.".startswith(f"{new}.") for new in new_modules)
    ]
    experts = [] if is_first else list(fused_experts(network))
    chosen = _targeted([*layers, *experts], options.targets)
    tables = [name for name, module in network.named_modules() if module in _token_tables(network)]
    alpha: Any = options.alpha or 2 * rank
    return LoraConfig(
        r=rank,
        lora_alpha=int(alpha) if alpha % 1 == 0 else alpha,
        target_modules=[name for name in layers if name in chosen],
        target_parameters=[name for name in experts if name in chosen] or None,
        trainable_token_indices=dict.fromkeys(tables, sorted(tokens)) if tokens and not is_first else None,
        modules_to_save=list(new_modules) or None,
        task_type="SEQ_CLS" if network.get_output_embeddings() is None else "CAUSAL_LM",
    )


def _targeted(names: Sequence[str], targets: Sequence[str]) -> set[str]:
    """As in peft, a target is the end of a layer's name. Unlike there, each one must match."""
    chosen = set() if targets else set(names)
    for target in targets:
        if not (matched := [n for n in names if target == "all-linear" or f".{n}".endswith(f".{target}")]):
            known = list(dict.fromkeys(name.rpartition(".")[2] for name in names))
            raise InputError(
                f'--lora-targets: the model has no layer "{target}" that can be adapted.'
                f"{suggest(target, known)} Its layers are {', '.join(known)}."
            )
        chosen.update(matched)
    return chosen


def _linear_layers(network: Any) -> dict[str, Any]:
    output_layer = network.get_output_embeddings()
    return {
        name: module
        for name, module in network.named_modules()
        if isinstance(module, LINEAR_LAYERS) and module is not output_layer
    }


def adaptable_layers(network: Any) -> dict[str, Any]:
    unused = other_modalities(network)
    return {
        name: layer
        for name, layer in _linear_layers(network).items()
        if name not in unused and _is_matrix_product(layer) and not _is_bypassed(network, name)
    }


@torch.no_grad()
def _is_matrix_product(layer: Any) -> bool:
    """A subclass of Linear may do more. Llama 4's router, for one, also picks the experts."""
    if not isinstance(layer, nn.Linear) or type(layer).__name__ == "Linear":
        return True
    try:
        return layer(layer.weight.new_zeros(1, layer.in_features)).shape == (1, layer.out_features)
    except Exception:  # It takes or returns something else than a batch of vectors.
        return False


def _is_bypassed(network: Any, name: str) -> bool:
    """Mamba's kernels are handed these layers' weights, so an adapter on them would not always be run."""
    parent, _, own = name.rpartition(".")
    kind = type(network.get_submodule(parent)).__name__
    return own in ("out_proj", "dt_proj") and ("Mamba" in kind or "Mixer" in kind)


def fused_experts(network: Any) -> dict[str, Tensor]:
    """A mixture of experts keeps each matrix of all its experts in one [experts, rows, columns] parameter."""
    unused = other_modalities(network)
    return {
        name: weight
        for name, weight in network.named_parameters()
        if weight.ndim == 3
        and name not in unused
        and "Experts" in type(network.get_submodule(name.rpartition(".")[0])).__name__
    }


def _token_tables(network: Any) -> list[Any]:
    tables = (network.get_input_embeddings(), network.get_output_embeddings())
    return [table for table in tables if isinstance(table, nn.Embedding | nn.Linear)]


@torch.no_grad()
def untrained_tokens(network: Any, tokenizer: Any, records: Iterable[Any]) -> list[int]:
    """The added tokens whose embeddings need training, since no adapter could tell them apart.

    Those are the rows that `resize_token_embeddings` has set to the mean of the others, and, if the data or
    the chat template uses their token, rows that are near 0, near the mean or near another added token's.
    Adapters leave all other rows alone, which keeps them small and lets more servers load them.
    """
    tables = [table.weight for table in _token_tables(network)]
    rows = min(map(len, tables), default=0)
    added = {text: index for text, index in tokenizer.get_added_vocab().items() if index < rows}
    if not added:
        return []
    spelled = re.compile("|".join(map(re.escape, sorted(added, key=len, reverse=True))))
    texts = (tokenizer.chat_template, tokenizer.eos_token), records
    used = {text for group in texts for item in group for text in spelled.findall(str(item))}
    is_used = torch.tensor([text in used for text in added])
    ids = torch.tensor(list(added.values()))
    found = torch.zeros_like(is_used)
    for weight in dict.fromkeys(tables):
        with reading(exact(weight)) as table:
            mean = sum(part.sum(0, dtype=torch.float32).cpu() for part in table.split(_TYPICAL_ROWS)) / len(
                table
            )
            typical, own = (part.float().cpu() for part in (table[:: rows // _TYPICAL_ROWS + 1], table[ids]))
        spread, off_mean = (typical - mean).norm(dim=1).median(), (own - mean).norm(dim=1)
        is_faint = (own.norm(dim=1) < _FAINT * typical.norm(dim=1).median()) | (off_mean < _FAINT * spread)
        has_twin = torch.zeros_like(is_used)
        has_twin[is_used] = (torch.cdist(own[is_used], own) < _TWIN * spread).sum(1) > 1
        found |= (off_mean < _AT_THE_MEAN * spread) | (is_used & is_faint) | has_twin
    # A new model's padding row is 0 by design.
    pad = getattr(network.get_input_embeddings(), "padding_idx", None)
    return sorted(index for index in ids[found].tolist() if index != pad or tables[0][index].any())
