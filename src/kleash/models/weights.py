"""Read a model's weights, with none dropped and none made up, and fingerprint them."""

import hashlib
import os
import re
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from kleash.devices.lazy import LazyWeight, deferred, reading
from kleash.devices.placement import HOST
from kleash.errors import InputError
from kleash.models.adapters import Adapter, has_adapters, merge_adapters, some_of
from kleash.models.draft_layers import draft_keys
from kleash.models.networks import exact, make_lazy_float32, plain_copy
from kleash.models.places import from_place
from kleash.models.quiet import not_logging
from kleash.models.spec import ModelSpec, needs_own_code, opening
from kleash.runs.folder import Rules
from kleash.terminal import warn

# Masks, positions and other constants that earlier versions of transformers stored among the weights.
_CONSTANTS = re.compile(
    r"(\.(attn|attention|crossattention)\.(masked_)?bias|\.rotary_emb\.\w+|\.inv_freq|\.causal_mask"
    r"|\b(position|token_type)_ids|\.num_batches_tracked|\._extra_state|embeddings\._weight)$"
)

_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"


def read_weights(
    spec: ModelSpec, model_class: Any, is_spare: Callable[[Any, str], object], **options: Any
) -> tuple[Any, set[str]]:
    """The model in float32 with its adapters merged, and the names of randomly initialized parameters.

    Its matrices are lazy: they stay in their files, in the stored precision, until they are used or placed.
    `is_spare(network, key)` says whether a stored weight that the network has no place for may be left out.
    Merging is what makes a starting adapter part of the reference. A caller's own model is left as it was.
    """
    if getattr(spec.config, "quantization_config", None):
        raise InputError(f"{spec.flag} {spec.name} is quantized. Give the unquantized model.")
    with opening(spec.flag, spec.name):
        if isinstance(spec.base, nn.Module):
            network = plain_copy(spec.base)
            return (merge_adapters(network) if has_adapters(network) else network), set()
        # transformers applies an adapter that lies beside whole weights, and returns that one's report alone.
        is_checked_here = not Path(spec.base, "adapter_config.json").exists()
        with ExitStack() as stack:
            if is_checked_here:
                stack.enter_context(not_logging("transformers.modeling_utils", "LOAD REPORT"))
                stack.enter_context(_leaving_weights_in_files())
            network, report = from_place(
                model_class,
                spec.base,
                dtype=torch.float32,
                trust_remote_code=spec.trust_remote_code,
                output_loading_info=True,
                ignore_mismatched_sizes=is_checked_here or "config" in options,
                **options,
            )
        make_lazy_float32(network)
        initialized = {*report["missing_keys"], *(key for key, *_ in report["mismatched_keys"])}
        draft = draft_keys(spec.config)
        left_out = [k for k in report["unexpected_keys"] if not (_CONSTANTS.search(k) or draft.search(k))]
        if dropped := [key for key in left_out if not is_spare(network, key)]:
            _refuse_misfit(spec, f"holds {some_of(dropped)}, for which {type(network).__name__} has no place")
        if has_adapters(network):
            network = merge_adapters(network)
        for place in spec.adapters:
            adapted = Adapter.read(place).attach(network)
            saved_whole = set(getattr(adapted.active_peft_config, "modules_to_save", None) or ())
            initialized = {key for key in initialized if not any(f".{m}." in f".{key}" for m in saved_whole)}
            network = merge_adapters(adapted)
        return network, initialized


def read_saved(folder: Path, model_class: Any) -> Any:
    """A model that was just saved, in float32 and with lazy matrices."""
    with _leaving_weights_in_files():
        network = model_class.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    make_lazy_float32(network)
    return network


@contextmanager
def _leaving_weights_in_files() -> Iterator[None]:
    """Use it inside `quietly`. A torch mode holds for one thread, so transformers must not start others."""
    before = os.environ.get(_NO_THREADS)
    os.environ[_NO_THREADS] = "1"
    try:
        with _NoCopies():
            yield
    finally:
        del os.environ[_NO_THREADS]
        os.environ.update({} if before is None else {_NO_THREADS: before})


class _NoCopies(TorchFunctionMode):
    """transformers maps a checkpoint's files, and copies a weight only to cast it or to fuse experts.

    This puts both off. Asking for the stored dtype instead would round whatever is stored more precisely than
    the config says, and would build the model's constants and any new head in that dtype.
    """

    def __torch_function__(
        self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Mapping[str, Any] | None = None
    ) -> Any:
        options = dict(kwargs or {})
        if func is Tensor.to and options.get("dtype") == torch.float32:
            if args[0].dtype in (torch.bfloat16, torch.float16):
                del options["dtype"]
        elif func in (torch.stack, torch.cat) and args and _are_experts(func, args[0]):
            parts, rest = tuple(args[0]), args[1:]

            def fuse() -> Tensor:
                with ExitStack() as stack:
                    return func([stack.enter_context(reading(part)) for part in parts], *rest, **options)

            like = func([torch.empty(part.shape, device="meta") for part in parts], *rest, **options)
            return deferred(fuse, like, HOST)
        return func(*args, **options)


def _are_experts(func: Any, parts: Sequence[Tensor]) -> bool:
    if func is torch.cat:
        return any(isinstance(part, LazyWeight) for part in parts)
    return all(part.is_cpu and part.ndim == 2 and part.is_floating_point() for part in parts)


def refuse_missing(spec: ModelSpec, missing: Collection[str]) -> None:
    if missing:
        _refuse_misfit(spec, f"has no weights of the right size for {some_of(missing)}")


def _refuse_misfit(spec: ModelSpec, problem: str) -> None:
    """The stored weights are not those of the model that the config describes."""
    message = f"{spec.flag} {spec.name} {problem}."
    if spec.rules == Rules.FIRST:
        warn(f"{message} The run goes on as it began.")
    elif getattr(spec.config, "auto_map", None) and not spec.trust_remote_code:
        raise needs_own_code(spec.flag, spec.name)
    else:
        raise InputError(
            f"{message} It would be another model than the one that was saved. Check that its config.json "
            "belongs to these weights, or load it with the code that made it and give the loaded model."
        )


def fingerprint(network: nn.Module, without: Collection[str] = ()) -> str:
    """Tells one model from another by a few thousand values spread over each of its weights.

    Runs keep it, so the weights' names and order have no part in it: transformers may change those.
    """
    digests = []
    for name, weight in network.named_parameters():
        if name not in without:
            with reading(exact(weight)) as values:
                spread = values.flatten()[:: values.numel() // 4096 + 1].float().cpu().contiguous()
            digests.append(hashlib.sha256(spread.numpy().tobytes()).digest())
    return hashlib.sha256(b"".join(sorted(digests))).hexdigest()[:16]
