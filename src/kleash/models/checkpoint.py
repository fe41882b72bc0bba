"""A checkpoint as a model: the run's start, with the parameters that the checkpoint holds."""

import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftConfig, get_peft_model
from torch import Tensor

from kleash.devices.lazy import as_lazy, deferred, loaded, replace_parameters
from kleash.devices.placement import HOST
from kleash.errors import InputError
from kleash.models.adapters import merge_adapters, some_of
from kleash.models.cards import hub_name
from kleash.models.classifier import new_reward_network
from kleash.models.initialization import SeededInit
from kleash.models.language_model import read_network, towers
from kleash.models.lora import lora_config
from kleash.models.networks import other_modalities, sharing_weights
from kleash.models.places import stored_json
from kleash.models.spec import ModelSpec, describe_model, opening
from kleash.models.start import LORA
from kleash.models.stored_tensors import SHARDS, WHOLE, lazy_tensors
from kleash.models.weights import fingerprint
from kleash.runs.checksums import find_damage
from kleash.runs.files import read_json
from kleash.runs.folder import Rules
from kleash.runs.layout import (
    ADAPTER,
    CHECKPOINT_STATE,
    CHECKPOINTS,
    MODEL,
    RECORD,
    RESULT,
    START,
    START_RECORD,
)
from kleash.terminal import note


def is_checkpoint(path: Path) -> bool:
    """Also one that its run has not kept, or that has been damaged."""
    exists = os.path.exists  # Path.exists raises on a name that is too long.
    is_in_a_run = path.parent.name == CHECKPOINTS and exists(path.parent.parent / RECORD)
    has_its_files = exists(path / CHECKPOINT_STATE) and (exists(path / WHOLE) or exists(path / SHARDS))
    return (is_in_a_run and path.name.startswith("step-")) or has_its_files


@dataclass(frozen=True)
class StoredRun:
    """The folder of a run, for reading its models."""

    path: Path
    record: Mapping[str, Any]

    @classmethod
    def open(cls, path: Path) -> Self:
        return cls(path, read_json(path / RECORD, command=str, settings=dict, resolved=dict, inputs=dict))

    @property
    def is_reward(self) -> bool:
        return self.record["command"] == "reward"

    @property
    def kept(self) -> dict[int, Path]:
        folders = {path.name.removeprefix("step-"): path for path in self.path.glob(f"{CHECKPOINTS}/step-*")}
        return dict(sorted((int(step), path) for step, path in folders.items() if step.isdecimal()))

    @property
    def exported_step(self) -> int | None:
        """The step that `model/` holds, if the run is finished."""
        result = read_json(self.path / RESULT) if (self.path / RESULT).exists() else {}
        return result.get("exported_step", result.get("steps"))

    @property
    def export_dtype(self) -> str:
        return {**self.record["resolved"], **self.record["settings"]}.get("export_dtype", "float32")

    def describe_kept(self) -> str:
        steps = ", ".join(map(str, self.kept))
        return f"It has kept step{'s' * (len(self.kept) > 1)} {steps}" if steps else "It has no checkpoints"

    def not_kept(self, step: int | str) -> InputError:
        cure = "To keep more, train with a higher --keep-checkpoints, and a lower --checkpoint-every"
        if step == 0:
            cure = f"Step 0 is the model that it started from, {self._start_name}"
        elif isinstance(step, int) and step > max(self.kept, default=step):
            cure = "The run has not got that far"
        return InputError(f"{self.path} has no checkpoint of step {step}. {self.describe_kept()}. {cure}.")

    def model(self, flag: str, trust_remote_code: bool) -> ModelSpec:
        """`model/`, loaded."""
        spec = describe_model(self.path, flag, trust_remote_code)
        return _with_network(spec, self._read(spec)[0])

    def checkpoint(self, step: int, flag: str, trust_remote_code: bool) -> ModelSpec:
        """Loaded, with its adapters merged. Its matrices are lazy, so they stay in their files."""
        if (folder := self.kept.get(step)) is None:
            raise self.not_kept(step)
        checksums = read_json(folder / CHECKPOINT_STATE).get("checksums", {})
        if damage := find_damage(folder, checksums):
            raise InputError(f"{folder} is damaged ({damage}). Restore it, or use another checkpoint.")
        with opening(flag, str(folder)):
            members = self._trained_parameters(lazy_tensors(folder))
            is_lora = bool(self.record["resolved"]["lora_rank"])
            found = self._find_start(flag, trust_remote_code)
            has_model = (self.path / MODEL).is_dir()
            if found is None and has_model and step == self.exported_step and self.export_dtype == "float32":
                return self.model(flag, trust_remote_code)
            if found is None and (is_lora or not has_model):
                raise self._lost_start(folder)
            if found is None:  # Full fine-tuning replaces every weight, so any model of this shape will do.
                spec = self.model(flag, trust_remote_code)
                found = spec, spec.base
            spec, start = found
            networks = [self._trained(start, one, is_lora, folder) for one in members]
            if len(networks) > 1:
                note(f"{folder} holds an ensemble. Its members' weights are averaged.")
            return _with_network(spec, networks[0] if len(networks) == 1 else _averaged(networks))

    def check_adapter(self, spec: ModelSpec) -> None:
        """`adapter/` names its base by a folder, whose weights may since have been replaced."""
        start = stored_json(str(self.path), f"{START}/{START_RECORD}") or {}
        is_on_the_start = start.get("places", [])[:1] == [spec.base] and Path(spec.base).is_dir()
        if is_on_the_start and self._read(replace(spec, adapters=()))[1] != start["fingerprint"]:
            raise self._lost_start(self.path / ADAPTER)

    def _trained_parameters(self, stored: Mapping[str, Tensor]) -> list[dict[str, Tensor]]:
        """By their names in the network, for each member of an ensemble. The critic and Adam are left out."""
        count = self.record["settings"].get("members", 1)
        prefixes = ["policy." if self.record["command"] == "ppo" else ""]
        return [
            {
                name.removeprefix(prefix): tensor
                for name, tensor in stored.items()
                if name.startswith(prefix) and not name.startswith("adam.")
            }
            for prefix in (prefixes if count == 1 else [f"{member}." for member in range(count)])
        ]

    @property
    def _rules(self) -> Rules:
        return Rules(self.record.get("rules", Rules.FIRST))

    def _read(self, spec: ModelSpec) -> tuple[Any, str]:
        """The network, in the class that the run trained, and its fingerprint."""
        if self.record["settings"].get("implicit"):
            raise InputError(
                f"{self.path} holds an implicit reward model, which is two models, so it can be used only as "
                "the run exported it. Give the run's folder, with no step and no dtype."
            )
        if self.is_reward:
            network, _, drawn = new_reward_network(spec, self.record["settings"]["seed"])
            return network, fingerprint(network, drawn)
        network = read_network(spec)
        return network, fingerprint(network, towers(spec, network))

    def _find_start(self, flag: str, trust_remote_code: bool) -> tuple[ModelSpec, Any] | None:
        """The first place that still has the starting weights, with the tokenizer that the run trained on."""
        places, expected = self._starts()
        with_tokenizer = [self.path / name for name in (START, MODEL) if (self.path / name).is_dir()]
        for place in places:
            spec = describe_model(place, flag, trust_remote_code, rules=self._rules)
            if with_tokenizer:
                spec = spec.with_tokenizer_of(str(with_tokenizer[0]))
            network, found = self._read(spec)
            if expected in (None, found):
                return spec, network
        return None

    def _starts(self) -> tuple[Iterator[str], str | None]:
        """Where the starting model may be, and its fingerprint if it needs checking."""
        if (self.path / START / "config.json").exists():
            return iter([str(self.path / START)]), None
        if (self.path / START / START_RECORD).exists():
            start = read_json(self.path / START / START_RECORD, places=list, fingerprint=str)
            paths = (os.path.normpath(self.path.resolve() / p) if p[0] == "." else p for p in start["places"])
            return (p for p in paths if _has_model(p) or not Path(p).is_absolute()), start["fingerprint"]
        # Not every run has `start/`. Its settings name the model, maybe from the folder that it was run in.
        settings, inputs = self.record["settings"], self.record["inputs"]
        name = self._start_name
        adapter = stored_json(str(self.path), f"{ADAPTER}/adapter_config.json") or {}
        folders = [
            str(parent / Path(name).expanduser()) for parent in (*self.path.resolve().parents, Path.cwd())
        ]
        expected = inputs.get("base") if self.is_reward else inputs.get("reference")
        if settings.get("reference") is None:
            folders.append(adapter.get("base_model_name_or_path") or "")
        else:
            expected = None  # It is the other model's.
        places = [*filter(_has_model, dict.fromkeys(folders)), *[name] * (hub_name(name) is not None)]
        return iter(places), expected

    @property
    def _start_name(self) -> str:
        if (self.path / START / START_RECORD).exists():
            return (read_json(self.path / START / START_RECORD)["places"] or [str(self.path / START)])[0]
        name = self.record["settings"].get("base" if self.is_reward else "policy")
        return name if isinstance(name, str) and not name.startswith("<") else "a loaded model"

    def _lost_start(self, folder: Path) -> InputError:
        return InputError(
            f"{folder} applies to the model that its run started from, {self._start_name}, which is "
            "missing or has changed. Put it back, or give the run's folder to use the model that it exported."
        )

    def _trained(self, start: Any, trained: Mapping[str, Tensor], is_lora: bool, folder: Path) -> Any:
        network, adapted = sharing_weights(start), None
        if is_lora:
            with SeededInit(0):  # The stored weights replace what is drawn.
                adapted = get_peft_model(network, self._lora_config(network, trained)).eval()
        weights, frozen = dict(network.named_parameters()), other_modalities(network)
        needed = {
            n for n, weight in weights.items() if (weight.requires_grad if is_lora else n not in frozen)
        }
        misfits = {
            name for name in trained if name not in weights or weights[name].shape != trained[name].shape
        }
        if misfits := misfits | (needed - trained.keys()):
            raise InputError(
                f"{folder} does not fit {self._start_name}, which its run started from: they differ in "
                f"{some_of(misfits)}. Check that the checkpoint belongs to this run."
            )
        # Only whole matrices are worth leaving in their file.
        values = {
            weights[name]: loaded(one, copy=True)
            if is_lora or one.ndim < 2
            else as_lazy(one, one.dtype, HOST)
            for name, one in trained.items()
        }
        replace_parameters(network, lambda weight: values.get(weight, weight))
        return (network if adapted is None else merge_adapters(adapted)).requires_grad_(False)

    def _lora_config(self, network: Any, names: Collection[str]) -> Any:
        if (self.path / START / LORA).is_dir():
            config = PeftConfig.from_pretrained(str(self.path / START / LORA))
            config.base_model_name_or_path, config.inference_mode = None, False
            return config
        new = sorted(
            {name.partition(".modules_to_save.")[0] for name in names if ".modules_to_save." in name}
        )
        adapter = stored_json(str(self.path), f"{ADAPTER}/adapter_config.json") or {}
        tokens: Any = next(iter((adapter.get("trainable_token_indices") or {}).values()), ())
        return lora_config(network, self.record["resolved"]["lora_rank"], new, tokens, self._rules)


def _has_model(place: str) -> bool:
    files = ("config.json", "adapter_config.json", f"{MODEL}/config.json")
    return bool(place) and any(Path(place, file).exists() for file in files)


def _with_network(spec: ModelSpec, network: Any) -> ModelSpec:
    return replace(spec, base=network, adapters=(), config=network.config)


def _averaged(networks: Sequence[Any]) -> Any:
    def mean(name: str) -> Tensor:
        return torch.stack([loaded(network.get_parameter(name)) for network in networks]).mean(0)

    average = sharing_weights(networks[0])
    names = {weight: name for name, weight in average.named_parameters()}
    replace_parameters(average, lambda weight: deferred(partial(mean, names[weight]), weight))
    return average


def checkpoint_of(path: Path, flag: str) -> tuple[StoredRun, int]:
    """The run that a checkpoint's folder is in, and its step."""
    path = path.resolve()
    if not (path.parent.name == CHECKPOINTS and (path.parent.parent / RECORD).exists()):
        raise InputError(
            f"{flag} {path} is a checkpoint outside its run, which knows what model it belongs to. Put it "
            f"back in the run's {CHECKPOINTS} folder. For a copy that stands alone, use kleash export --step."
        )
    run, step = StoredRun.open(path.parent.parent), path.name.removeprefix("step-")
    if not step.isdecimal():
        raise run.not_kept(step)
    return run, int(step)
