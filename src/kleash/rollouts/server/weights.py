"""Put a version of the model on the server: as a LoRA adapter where that works, or else by a weight reload.

Both go through a folder that the server must be able to read.
"""

import copy
import itertools
import secrets
import shutil
import time
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from peft import PeftConfig
from safetensors.torch import save_file
from torch import nn
from torch.distributed.tensor import DTensor
from transformers import GenerationConfig

from kleash.errors import InputError, KleashError
from kleash.models.adapters import Adapter, include_start
from kleash.models.export import merged_copy, saving
from kleash.models.language_model import LanguageModel
from kleash.models.shards import save_model
from kleash.models.trainable import TrainableModel, with_whole_models
from kleash.rollouts.server.client import Client, Refusal
from kleash.runs.files import writing
from kleash.terminal import warn
from kleash.world import rank0_only, run_on_rank0, world

START = "the starting model"

_ORIGINAL = "the weights that the server was started with"
# It outlives a run that is killed, so that the resume knows that the server needs its own weights back.
_CHANGED = "changed-server.txt"
# A slow network disk's. The server has this long, beyond --server-timeout, to read a folder.
_BYTES_A_SECOND = 2e7
_DEV_MODE = "start it with VLLM_SERVER_DEV_MODE=1"


@dataclass(frozen=True)
class Version:
    name: str
    """For messages. Versions of one name have the same weights."""
    model: LanguageModel
    weights: TrainableModel


def is_plain_lora(trainable: TrainableModel) -> bool:
    """vLLM takes low-rank pairs on linear layers. It has no place for trained token rows."""
    if trainable.adapted is None:
        return False
    config = trainable.adapted.active_peft_config
    return not (config.trainable_token_indices or config.target_parameters)


def write_weights(folder: Path, version: Version, untied: bool = False) -> None:
    """A model folder, with any adapters merged. Every process must call this."""

    def write(whole: TrainableModel) -> None:
        with saving(folder) as partial:
            merged = merged_copy(whole)
            merged.generation_config = GenerationConfig()  # Nothing reads it, and not every one can be saved.
            if untied:
                output_layer = merged.get_output_embeddings()
                output_layer.weight = nn.Parameter(output_layer.weight.clone(), requires_grad=False)
            save_model(merged, partial, version.model.placement.dtype, whole.was_sharded)
            version.model.tokenizer.pretrained.save_pretrained(partial)

    with_whole_models([version.weights], write)


class ServerWeights:
    """Every process calls `load`, but only rank 0 writes files and talks to the server."""

    def __init__(
        self,
        client: Client,
        folder: Path,
        card: dict[str, Any],
        start: Version,
        lacks: Sequence[str],
        takes_adapters: bool,
    ) -> None:
        """`card` is the server's account of its model, which is `start` without the adapters in `lacks`."""
        self._client, self._folder, self._lacks = client, folder, lacks
        self._base_name, self.root = card["id"], card.get("root") or card["id"]
        self._takes_adapters = takes_adapters
        self._in_base: str | None = _ORIGINAL
        self._adapters: deque[str] = deque()
        self._last_weights: Path | None = None
        self._start, network = start, start.model.network
        self._bytes = 4 * sum(weight.numel() for weight in network.parameters())
        # On a CPU, vLLM keeps a packed copy of a tied output layer, which a reload renews only if the files
        # name that layer. Stored models do not.
        is_tied = network.get_output_embeddings().weight is network.get_input_embeddings().weight
        self._unties = is_tied and client.is_on_a_cpu
        self.holds_adapter = False
        """Whether the last version was sent as an adapter."""
        # A name or path is never used twice, even by another run: the prefix cache is keyed by them.
        prefix = f"kleash-{secrets.token_hex(4)}"
        self._names = (f"{prefix}-{number}" for number in itertools.count(1))

    def take_over(self, cards: Sequence[dict[str, Any]]) -> None:
        """Note what a run in this folder left on the server when it was killed."""
        self._adapters += (
            card["id"] for card in cards if Path(card.get("root") or "").parent == self._folder
        )
        note = self._folder / _CHANGED
        if run_on_rank0(lambda: note.is_file() and note.read_bytes() == self._client.name.encode()):
            self._in_base = None

    def load(self, version: Version) -> str:
        """Returns the name under which the server now offers this version."""
        self.holds_adapter = False
        if version.name == START and not self._lacks:
            self._reload_original()
            return self._base_name
        if self._takes_adapters and (version.name == START or is_plain_lora(version.weights)):
            self._reload_original()
            if name := self._load_adapter(version):
                self.holds_adapter = True
                return name
        self._load_whole(version)
        return self._base_name

    @rank0_only
    def can_reload(self) -> bool:
        try:
            self._client.post("/reset_prefix_cache")
        except Refusal:
            return False
        return True

    def require_reloads(self, why: str) -> None:
        if not self.can_reload():
            raise InputError(f"{why} {self._client.name} cannot reload its weights: {_DEV_MODE}.")

    def restore(self) -> None:
        """Leave the server as it was found. Only rank 0 calls this, as a single process."""
        self._unload(keep=0)
        self._reload_original()

    @property
    def is_changed(self) -> bool:
        return self._in_base != _ORIGINAL

    def _new_name(self) -> str:
        return run_on_rank0(lambda: next(self._names))

    def _load_adapter(self, version: Version) -> str | None:
        name = self._new_name()
        trained = _trained_adapter(version.weights) if version.weights.adapted else None
        if refusal := run_on_rank0(lambda: self._send_adapter(name, trained, version.model)):
            self.require_reloads(
                f"{refusal} To take adapters, it needs VLLM_ALLOW_RUNTIME_LORA_UPDATING=1, --enable-lora, a "
                f"large enough --max-lora-rank, and access to {self._folder}. Nor can whole weights be sent."
            )
            warn(f"{refusal} Whole weights are sent in place of adapters, which is slower.")
            self._takes_adapters = False
            return None
        return name

    def _send_adapter(self, name: str, trained: Adapter | None, model: LanguageModel) -> str | None:
        """Returns the reason, if the adapter cannot be served."""
        folder, beneath = self._folder / name, list(self._lacks)
        last = trained or Adapter.read(beneath.pop()).fitted_to(model.network)
        with saving(folder) as partial:
            last.config.save_pretrained(str(partial))
            save_file(last.weights, partial / "adapter_model.safetensors", metadata={"format": "pt"})
            include_start(partial, beneath, model.network)
        if beneath and PeftConfig.from_pretrained(str(folder)).r == last.config.r:
            return f"{beneath[-1]} and the adapter on top of it do not add up to one adapter."
        self._unload(keep=1)  # The engine may not have let go of the last one yet.
        self._adapters.append(name)
        try:
            seconds = sum(weight.nbytes for weight in last.weights.values()) / _BYTES_A_SECOND
            self._client.post("/v1/load_lora_adapter", {"lora_name": name, "lora_path": str(folder)}, seconds)
        except Refusal as refusal:
            return str(refusal)
        return None

    def _unload(self, keep: int) -> None:
        while len(self._adapters) > keep:
            name = self._adapters.popleft()
            with suppress(Refusal):
                self._client.post("/v1/unload_lora_adapter", {"lora_name": name})
            shutil.rmtree(self._folder / name, ignore_errors=True)

    def _load_whole(self, version: Version) -> None:
        if self._in_base == version.name:
            return
        folder = self._folder / self._new_name()
        write_weights(folder, version, self._unties)
        self._reload(str(folder), version.name)
        if self._last_weights and world().is_rank0:
            shutil.rmtree(self._last_weights, ignore_errors=True)
        self._last_weights = folder

    def _reload_original(self) -> None:
        if self.is_changed:
            if self._unties:
                self._load_whole(self._start)
            self._reload(self.root, _ORIGINAL)
            run_on_rank0(lambda: (self._folder / _CHANGED).unlink(missing_ok=True))

    def _reload(self, place: str, name: str) -> None:
        self._in_base = None  # A reload that fails leaves the model half loaded.
        self._send_weights(place)
        self._in_base = name

    @rank0_only
    def _send_weights(self, place: str) -> None:
        client = self._client
        with writing(self._folder):
            self._folder.mkdir(exist_ok=True)
            (self._folder / _CHANGED).write_text(client.name, encoding="utf-8")
        call = {"method": "reload_weights", "kwargs": {"weights_path": place}}
        try:
            client.post("/collective_rpc", call, self._bytes / _BYTES_A_SECOND)
            # The cache holds keys and values of the old weights. It is not cleared while a request runs.
            deadline = time.monotonic() + client.timeout
            while isinstance(reset := client.post("/reset_prefix_cache"), dict) and not reset.get("success"):
                if time.monotonic() > deadline:
                    raise KleashError(
                        f"{client.name} cannot clear its prefix cache, since other requests hold it. "
                        "Give this run a server of its own."
                    )
                time.sleep(0.1)
        except Refusal as refusal:
            raise KleashError(
                f"{refusal} It could not load {place}: it must be able to read that, and you must "
                f"{_DEV_MODE}. {client.see_log}."
            ) from None


def clear_folder(folder: Path, keep_note: bool) -> None:
    """Delete what was written for the server, but for the note that its weights are still ours."""
    for entry in folder.glob("*"):
        if entry.is_dir():
            shutil.rmtree(entry, ignore_errors=True)
        elif not (keep_note and entry.name == _CHANGED):
            entry.unlink()
    with suppress(OSError):
        folder.rmdir()


@torch.no_grad()
def _trained_adapter(trainable: TrainableModel) -> Adapter:
    """Under peft's stored names. Of a sharded model, only the adapter is gathered."""
    assert trainable.adapted is not None
    weights = {
        f"base_model.model.{name.replace('.default.', '.')}": (
            weight.full_tensor() if isinstance(weight, DTensor) else weight.detach()
        ).cpu()
        for name, weight in trainable.parameters.items()
    }
    return Adapter("", copy.deepcopy(trainable.adapted.active_peft_config), weights)
