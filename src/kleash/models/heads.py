"""Reward models that are not transformers' own classifiers: a value head, or a class in the model's code."""

import re
from types import SimpleNamespace
from typing import Any

import torch
import transformers
from torch import Tensor, nn

from kleash.errors import InputError, brief
from kleash.models.places import WEIGHTS, stored_tensors
from kleash.models.spec import ModelSpec, needs_own_code, opening

# As TRL and LLaMA-Factory name it, and as OpenRLHF does.
VALUE_HEAD = re.compile(r"^(?:base_model\.model\.)?(?:v_head\.summary|value_head)\.(weight|bias)$")

_VALUE_HEAD_FILES = ("value_head.safetensors", "value_head.bin")


def value_head(spec: ModelSpec) -> dict[str, Tensor]:
    """The `weight` and `bias` of a value head, stored beside a language model's weights, or in them."""
    if not isinstance(spec.base, str):
        return spec.value_head
    kinds = getattr(spec.config, "architectures", None) or []
    if not spec.adapters and any(kind.endswith("ForSequenceClassification") for kind in kinds):
        return {}
    with opening(spec.flag, spec.name):
        for file in (*_VALUE_HEAD_FILES, *WEIGHTS):
            stored = stored_tensors((spec.base, *spec.adapters)[-1], file, VALUE_HEAD)
            if stored is not None:
                return {key.rpartition(".")[2]: weight for key, weight in stored.items()}
    return {}


def use_value_head(network: Any, head: dict[str, Tensor], spec: ModelSpec) -> None:
    """Make it the classifier's head. It was trained on each text's last token, even if that pads as well."""
    shape = tuple(head["weight"].shape) if "weight" in head else None
    if not hasattr(network, "score") or shape != (1, network.score.in_features):
        raise InputError(
            f"{spec.flag} {spec.name} has a value head of shape {shape}, which does not fit its model. "
            "Give the folder that the reward model was saved to, with the base that it was trained on."
        )
    for name in ("weight", "bias"):
        weight = nn.Parameter(head[name].detach().to(torch.float32, copy=True)) if name in head else None
        setattr(network.score, name, weight)
    network.config.get_text_config().pad_token_id = network.config.pad_token_id = None


def own_class(spec: ModelSpec) -> Any | None:
    """The auto class that opens a reward model whose class is in its own code, if it is one."""
    kinds = getattr(spec.config, "architectures", None) or []
    if not isinstance(spec.base, str) or any(
        k.endswith("CausalLM") or hasattr(transformers, k) for k in kinds
    ):
        return None
    for auto_class in ("AutoModelForSequenceClassification", "AutoModel"):
        reference = (getattr(spec.config, "auto_map", None) or {}).get(auto_class, "")
        if reference.rpartition(".")[2] in kinds:
            if not spec.trust_remote_code:
                raise needs_own_code(spec.flag, spec.name)
            return getattr(transformers, auto_class)
    return None


@torch.no_grad()
def use_own_scores(network: Any, spec: ModelSpec) -> None:
    """Have a model's own class answer as a classifier does. It is tried on a chat, which some insist on."""
    network.register_forward_hook(_as_logits)
    tokenizer, chat = spec.tokenizer, [{"role": role, "content": "Hello"} for role in ("user", "assistant")]
    try:
        text = tokenizer.apply_chat_template(chat, tokenize=False) if tokenizer.chat_template else "Hello"
        ids = torch.tensor([tokenizer.encode(text, add_special_tokens=not tokenizer.chat_template)])
        labels = network.eval()(input_ids=ids, attention_mask=torch.ones_like(ids)).logits.shape[1]
    except Exception as error:  # The model's own code can fail in any way.
        raise InputError(
            f"{spec.flag} {spec.name} is a {type(network).__name__}, which gave no score for a trial text "
            f"({brief(error)}). Call it from a reward function of your own."
        ) from error
    if labels != network.config.num_labels:
        network.config.num_labels = labels


def _as_logits(_: nn.Module, __: Any, output: Any) -> Any:
    named = (getattr(output, name, None) for name in ("logits", "score", "end_scores"))
    scores = output if isinstance(output, Tensor) else next((one for one in named if one is not None), None)
    if scores is None or scores.ndim > 2:
        raise ValueError("its output has no `logits` or `score` with one row for each text")
    return SimpleNamespace(logits=scores.reshape(len(scores), -1))
