"""Describe a model: from a hub name, a model, adapter or run folder, or an object that is already loaded."""

import copy
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AutoConfig, AutoTokenizer, GenerationConfig, ProcessorMixin
from transformers.integrations.mistral.tokenizer import convert_tekken_tokenizer

from kleash.data.records import Comparison, Prompt, Reply
from kleash.errors import InputError, brief
from kleash.models.networks import unwrapped
from kleash.models.places import WEIGHTS, from_place, locate, split_revision, stored_file, stored_json
from kleash.models.quiet import quietly
from kleash.runs.folder import Conventions, Rules
from kleash.runs.layout import CHECKPOINTS, MODEL
from kleash.settings.shared import Prompting
from kleash.tokenization.chat import ChatTokenizer

_UNLIMITED = 2**31

_PROCESSOR_TEMPLATE = "chat_template.json"
_PROCESSOR_FILES = (
    "preprocessor_config.json",
    "processor_config.json",
    "video_preprocessor_config.json",
    _PROCESSOR_TEMPLATE,
)


@dataclass(frozen=True)
class ModelSpec:
    """What to load. Its config and tokenizer have been read, but not its weights."""

    name: str
    flag: str
    config: Any
    tokenizer: Any
    base: Any
    """The place of the weights (see `places`), or the loaded model."""
    adapters: tuple[str, ...]
    """To merge into the base, in this order."""
    trust_remote_code: bool
    rules: Rules = Rules.CURRENT
    processor_files: tuple[Path, ...] = ()
    """What a multimodal model needs for its other inputs, and an export must keep."""
    value_head: dict[str, Tensor] = field(default_factory=dict)
    """The head of TRL's wrapper, if a loaded model came in one."""
    origin: str | None = None
    """The place of `base` or, for a checkpoint, of its run's start. A caller's loaded model has none."""

    @property
    def title(self) -> str:
        """A short name. Every run exports to a folder of one name, so that comes with its run's."""
        name, revision = split_revision(self.name)
        parts = Path(name).parts
        if parts[-2:-1] == (CHECKPOINTS,):
            return "/".join((*parts[-3:-2], parts[-1]))
        return "/".join(parts[-2:] if parts[-1:] == (MODEL,) else parts[-1:]) + (
            f"@{revision}" if revision else ""
        )

    def with_tokenizer_of(self, place: str) -> "ModelSpec":
        return replace(self, tokenizer=_tokenizer(place, self.trust_remote_code, self.rules))

    def with_chat_template(self, source: str) -> "ModelSpec":
        tokenizer = copy.deepcopy(self.tokenizer)  # It may be the caller's.
        tokenizer.chat_template = source
        return replace(self, tokenizer=tokenizer)


def needs_own_code(flag: str, name: str) -> InputError:
    return InputError(
        f"{flag} {name} needs to run its own Python code. If you trust it, pass --trust-remote-code."
    )


@contextmanager
def opening(flag: str, name: str) -> Iterator[None]:
    try:
        with quietly():
            yield
    except (InputError, MemoryError, torch.OutOfMemoryError):
        raise
    except ImportError as error:
        raise InputError(
            f"{flag} {name} needs a package that is missing ({brief(error)}). Install it."
        ) from error
    except Exception as error:  # The hub, JSON, safetensors and each architecture raise their own kinds.
        if "trust_remote_code" in str(error):
            raise needs_own_code(flag, name) from None
        raise InputError(
            f"{flag} {name} cannot be opened ({brief(error)}). "
            "Give a hub name, a model folder, an adapter folder, a finished run's folder, or a checkpoint."
        ) from error


def describe_model(
    model: Any, flag: str, trust_remote_code: bool, tokenizer: Any = None, rules: Rules = Rules.CURRENT
) -> ModelSpec:
    tokenizer = usable_tokenizer(tokenizer, flag, trust_remote_code)
    if isinstance(model, nn.Module):
        return _from_object(model, flag, trust_remote_code, tokenizer, rules)
    if not isinstance(model, str | os.PathLike):
        raise InputError(
            f"{flag} is of type {type(model).__name__}. Give a name, a folder or a loaded model."
        )
    name = os.fspath(model)
    with opening(flag, name):
        chain = [locate(name, flag)]
        while (base := _base_of_adapter(chain[0])) is not None:
            if (base := locate(base, f"{flag} {name} is an adapter, and its base")) in chain:
                raise InputError(f"{flag} {name}: the adapter is its own base. Fix adapter_config.json.")
            chain.insert(0, base)
        config = from_place(AutoConfig, chain[0], trust_remote_code=trust_remote_code)
        if tokenizer is None:
            own = [place for place in chain[1:] if stored_file(place, "tokenizer_config.json")]
            tokenizer = _tokenizer((own or chain[:1])[-1], trust_remote_code, rules)
        files = _processor_files(config, chain)
    base, adapters = chain[0], tuple(chain[1:])
    return ModelSpec(
        name, flag, config, tokenizer, base, adapters, trust_remote_code, rules, files, origin=base
    )


def _base_of_adapter(place: str) -> str | None:
    """Some trainers save the base's config beside an adapter, so only whole weights make it a model."""
    is_whole = any(Path(place, file + index).exists() for file in WEIGHTS for index in ("", ".index.json"))
    if is_whole or (stored := stored_json(place, "adapter_config.json")) is None:
        return None
    base, revision = stored.get("base_model_name_or_path") or place, stored.get("revision")
    return f"{base}@{revision}" if revision and "@" not in base and not Path(base).is_dir() else base


def _tokenizer(place: str, trust_remote_code: bool, rules: Rules = Rules.CURRENT) -> Any:
    # mistral-common's tokenizer, which transformers prefers if it is installed, has no chat template to read.
    tokenizer = from_place(AutoTokenizer, place, trust_remote_code=trust_remote_code, mistral_format=False)
    # Given no tokenizer files, transformers makes up one that has only special tokens.
    if len(tokenizer) <= len(set(tokenizer.all_special_ids)):
        raise InputError(f"{place} has no tokenizer. Save one there with tokenizer.save_pretrained.")
    if tokenizer.chat_template or rules == Rules.FIRST:
        return tokenizer
    if stored := stored_json(place, _PROCESSOR_TEMPLATE):
        tokenizer.chat_template = stored["chat_template"]
    elif tekken := stored_file(place, "tekken.json"):
        # Mistral's own format implies a template and special tokens, which only the conversion fills in.
        converted = convert_tekken_tokenizer(str(tekken))
        if not stored_file(place, "tokenizer_config.json"):
            return converted
        tokenizer.chat_template = converted.chat_template
    return tokenizer


def usable_tokenizer(tokenizer: Any, flag: str, trust_remote_code: bool) -> Any:
    """A caller's processor gives its tokenizer, and mistral-common's is read again from its files."""
    if isinstance(processor := tokenizer, ProcessorMixin):
        tokenizer = copy.deepcopy(processor.tokenizer)
        tokenizer.chat_template = tokenizer.chat_template or processor.chat_template
    if type(tokenizer).__name__ == "MistralCommonBackend":
        with opening(flag, "with mistral-common's tokenizer"):
            return _tokenizer(str(Path(tokenizer._tokenizer_path).parent), trust_remote_code)
    return tokenizer


def _processor_files(config: Any, places: Sequence[str]) -> tuple[Path, ...]:
    if not any(hasattr(config, part) for part in ("text_config", "vision_config", "audio_config")):
        return ()
    found = {
        file: path for place in places for file in _PROCESSOR_FILES if (path := stored_file(place, file))
    }
    return tuple(found.values())


def _from_object(wrapped: Any, flag: str, trust_remote_code: bool, tokenizer: Any, rules: Rules) -> ModelSpec:
    model = unwrapped(wrapped, flag)
    if not hasattr(model, "config"):
        raise InputError(f"{flag} is a {type(model).__name__}, not a transformers model.")
    origin = model.config.name_or_path
    name = origin or type(model).__name__
    if tokenizer is None:
        if not origin:
            raise InputError(f"{flag} is a loaded model with no tokenizer. Give it as (model, tokenizer).")
        with opening(flag, name):
            tokenizer = _tokenizer(origin, trust_remote_code, rules)
    files: tuple[Path, ...] = ()
    with suppress(OSError, ValueError):  # The folder that it was loaded from may be gone.
        files = _processor_files(model.config, [origin] if origin else [])
    head = {k.rpartition(".")[2]: w for k, w in wrapped.named_parameters() if "v_head.summary." in k}
    return ModelSpec(name, flag, model.config, tokenizer, model, (), trust_remote_code, rules, files, head)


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
                generation = from_place(GenerationConfig, spec.base)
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
