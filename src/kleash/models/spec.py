"""Find a model: from a hub name, a model, adapter or run folder, or an object that is already loaded."""

import os
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from peft import PeftConfig
from torch import nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig
from transformers.utils import find_adapter_config_file

from kleash.data.records import Comparison, Prompt, Reply
from kleash.errors import InputError, brief
from kleash.runs.folder import MODEL, Conventions, exported_model
from kleash.settings.shared import Prompting
from kleash.tokenization.chat import ChatTokenizer
from kleash.world import PROCESS_STATE

_UNLIMITED = 2**31


@dataclass(frozen=True)
class ModelSpec:
    """What to load. Its config and tokenizer have been read, but not its weights."""

    name: str
    flag: str
    config: Any
    tokenizer: Any
    base: Any
    """The hub name or folder of the weights, or the loaded model."""
    adapters: tuple[str, ...]
    """To merge into the base, in this order."""
    trust_remote_code: bool

    @property
    def title(self) -> str:
        """A short name. Every run exports to a folder of one name, so that comes with its run's."""
        parts = Path(self.name).parts
        return "/".join(parts[-2:] if parts[-1:] == (MODEL,) else parts[-1:])


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' bars and reports: whatever matters in them, we check and say ourselves."""
    logging = transformers.utils.logging
    with PROCESS_STATE:  # transformers also patches torch, for all threads, while it loads a model.
        level, had_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        try:
            with warnings.catch_warnings(action="ignore"):
                yield
        finally:
            logging.set_verbosity(level)
            if had_bars:
                logging.enable_progress_bar()


@contextmanager
def _opening(flag: str, name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except Exception as error:  # The hub, JSON, safetensors and each architecture raise their own kinds.
        if "trust_remote_code" in str(error):
            raise InputError(
                f"{flag} {name} needs to run its own Python code. If you trust it, pass --trust-remote-code."
            ) from None
        raise InputError(
            f"{flag} {name} cannot be opened ({brief(error)}). "
            "Give a hub name, a model folder, an adapter folder, or a finished run's folder."
        ) from error


def find_model(model: Any, flag: str, trust_remote_code: bool, tokenizer: Any = None) -> ModelSpec:
    if isinstance(model, tuple):
        model, tokenizer = model
    if isinstance(model, nn.Module):
        return _from_object(model, flag, trust_remote_code, tokenizer)
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"{flag} is of type {type(model).__name__}. Give a name, a folder or a loaded model."
        )
    name = os.fspath(model)
    with _opening(flag, name):
        chain = [_locate(name, flag)]
        while (base := _base_of_adapter(chain[0])) is not None:
            if base in chain:
                raise InputError(f"{flag} {name}: the adapter is its own base. Fix adapter_config.json.")
            chain.insert(0, _locate(base, f"{flag} {name} is an adapter, and its base"))
        config = AutoConfig.from_pretrained(chain[0], trust_remote_code=trust_remote_code)
        if tokenizer is None:
            own = [place for place in chain[1:] if Path(place, "tokenizer_config.json").exists()]
            tokenizer = _tokenizer((own or chain[:1])[-1], trust_remote_code)
    return ModelSpec(name, flag, config, tokenizer, chain[0], tuple(chain[1:]), trust_remote_code)


def _locate(name: str, flag: str) -> str:
    path = Path(name).expanduser()
    if path.is_dir():
        return str(exported_model(path).resolve())
    if path.exists() or path.is_absolute() or name.startswith(".") or len(path.parts) != 1 + name.count("/"):
        raise InputError(f"{flag} {name} is not a folder. Give a model's folder or a hub name.")
    return name


def _base_of_adapter(place: str) -> str | None:
    if Path(place, "config.json").exists() or find_adapter_config_file(place) is None:
        return None
    return PeftConfig.from_pretrained(place).base_model_name_or_path or place


def _tokenizer(place: str, trust_remote_code: bool) -> Any:
    tokenizer = AutoTokenizer.from_pretrained(place, trust_remote_code=trust_remote_code)
    # Given no tokenizer files, transformers makes up one that has only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{place} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    return tokenizer


def _from_object(model: Any, flag: str, trust_remote_code: bool, tokenizer: Any) -> ModelSpec:
    if not hasattr(model, "config"):
        raise InputError(f"{flag} is a {type(model).__name__}, not a transformers model.")
    name = model.config.name_or_path or type(model).__name__
    if tokenizer is None:
        if not model.config.name_or_path:
            raise InputError(f"{flag} is a loaded model with no tokenizer. Give it as (model, tokenizer).")
        with _opening(flag, name):
            tokenizer = _tokenizer(name, trust_remote_code)
    return ModelSpec(name, flag, model.config, tokenizer, model, (), trust_remote_code)


def context_length(config: Any) -> int:
    config = config.get_text_config()
    rope = getattr(config, "rope_parameters", None) or {}
    if rope.get("rope_type") == "longrope":
        # Past this point the longest row of a batch changes the positions of all the others.
        return rope.get("original_max_position_embeddings") or config.original_max_position_embeddings
    limit = getattr(config, "max_position_embeddings", None) or getattr(config, "max_seq_len", None)
    return limit if limit and limit > 0 else _UNLIMITED


def chat_tokenizer(
    spec: ModelSpec,
    prompting: Prompting,
    train_on: Sequence[Prompt | Reply | Comparison] = (),
    conventions: Conventions | None = None,
) -> ChatTokenizer:
    """Stop ids are all that is taken from a generation config: its other settings would skew sampling."""
    generation = getattr(spec.base, "generation_config", None)
    if isinstance(spec.base, str):
        try:
            with quietly():
                generation = GenerationConfig.from_pretrained(spec.base)
        except (OSError, ValueError):
            generation = None
    eos_ids: list[int] = []
    for holder in (generation, spec.config.get_text_config()):
        ids = getattr(holder, "eos_token_id", None)
        eos_ids += [ids] if isinstance(ids, int) else ids or []
    embeddings = getattr(spec.config.get_text_config(), "vocab_size", None)
    return ChatTokenizer(
        spec.tokenizer, prompting, eos_ids, context_length(spec.config), embeddings, train_on, conventions
    )
