"""Weights stay in their files until they are placed, are held in the compute dtype, and lose nothing."""

import json
import sys

import architectures
import opened
import psutil
import pytest
import tiny
import torch
import transformers
from outputs import column, weights
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

import kleash
from kleash import KleashError
from kleash.cli import main
from kleash.devices.lazy import LazyWeight, as_lazy, loaded
from kleash.devices.memory import release_file_pages
from kleash.devices.placement import HOST
from kleash.models import shards
from kleash.models.finding import find_model
from kleash.models.memory import ModelSize, Workload, estimate
from kleash.models.weights import fingerprint, read_weights

ROWS = [{"prompt": "the film", "completion": " was good"}, {"prompt": "ab", "completion": " cd"}]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")


def test_a_lazy_weight_acts_as_its_values_and_never_changes_its_source():
    source = torch.arange(6.0).view(2, 3).bfloat16()
    weight = torch.nn.Parameter(as_lazy(source, torch.float32, HOST), requires_grad=False)
    assert_close(torch.nn.functional.linear(torch.ones(3), weight), torch.tensor([3.0, 12.0]))
    with torch.inference_mode():
        assert weight.t()[2].tolist() == [2, 5]
    weight.data += 1
    weight.mul_(2)
    assert_close(loaded(weight), 2 * (source.float() + 1))
    assert source.flatten().tolist() == [0, 1, 2, 3, 4, 5]


@on_linux
def test_only_unchanged_pages_of_a_file_are_given_back(tmp_path):
    def resident():
        return sum(part.rss for part in psutil.Process().memory_maps() if part.path == str(path))

    path = tmp_path / "weights.safetensors"
    save_file({"weight": torch.ones(2**22)}, path)
    mapped, own = load_file(path)["weight"], torch.ones(2**22)
    assert mapped.sum() == 2**22 and resident() >= mapped.nbytes
    release_file_pages(mapped)
    assert resident() < mapped.nbytes / 10
    mapped[2**21] = 2
    for tensor in (mapped, own):
        release_file_pages(tensor)
    assert (mapped.sum(), own.sum()) == (2**22 + 1, 2**22)


@pytest.mark.parametrize("name", ["Gemma 2", "Mixtral"])
def test_reading_copies_no_matrix_and_gives_the_float32_model(name, tmp_path):
    """The config says bf16, but one weight is stored more precisely, and Gemma's scale is no bf16 number."""
    base = architectures.save(name, tmp_path / "base")
    AutoModelForCausalLM.from_pretrained(base).bfloat16().save_pretrained(base)
    stored = load_file(base / "model.safetensors")
    stored["model.norm.weight"] = stored["model.norm.weight"].float() + 1e-4
    save_file({key: weight.clone() for key, weight in stored.items()}, base / "model.safetensors")
    network, _ = read_weights(find_model(base, "--policy", False), AutoModelForCausalLM, lambda *_: False)
    for weight in (weight for weight in network.parameters() if weight.ndim > 1):
        assert isinstance(weight, LazyWeight)
        first, second = weight.source.read(), weight.source.read()
        assert first.dtype == torch.bfloat16
        assert (first.data_ptr() != second.data_ptr()) == (
            weight.ndim == 3
        )  # Experts are fused as they are read.
    plain = AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)
    tokens = torch.arange(5, 15)[None]
    with torch.no_grad():
        assert torch.equal(network(tokens).logits, plain(tokens).logits)
    assert opened.language_model(base, dtype="bfloat16").fingerprint() == fingerprint(plain)


@pytest.mark.parametrize("name", [pytest.param("GPT-2", marks=pytest.mark.long), "Gemma 2", "Mixtral"])
def test_a_float32_model_is_held_in_bf16_as_estimated_and_exported_with_no_loss(name, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    model = opened.language_model(base, dtype="bfloat16")
    held = dict(model.network.named_parameters())
    in_float32 = {key.split(".")[-2] for key, w in held.items() if w.ndim > 1 and w.dtype == torch.float32}
    assert in_float32 <= {"wpe", "gate"}  # Positions, and routers.
    need = estimate(ModelSize.of(model.network.config), Workload(), model.placement)
    assert need.state == sum(weight.nbytes for weight in held.values())
    for rank in (0, 2):
        result = kleash.sft(base, ROWS, tmp_path / str(rank), dtype="bfloat16", lora_rank=rank, lr=0)
        assert result.loss == result.loss_before  # The policy starts as the reference, though in float32.
        found, expected = (load_file(folder / "model.safetensors") for folder in (result.model, base))
        assert_close(found, expected, atol=0, rtol=0)


@pytest.mark.parametrize("name", ["GPT-2", "Mixtral"])
def test_an_export_in_shards_holds_the_same_tensors(name, tmp_path, monkeypatch):
    base = architectures.save(name, tmp_path / "base")
    whole = kleash.sft(base, ROWS, tmp_path / "whole", lora_rank=2, lr=1e-2)
    monkeypatch.setattr(shards, "SHARD_BYTES", 1)
    split = kleash.sft(base, ROWS, tmp_path / "split", lora_rank=2, lr=1e-2)
    files = {path.name: load_file(path) for path in split.model.glob("*.safetensors")}
    index = json.loads((split.model / "model.safetensors.index.json").read_bytes())
    assert len(files) > 2
    assert index["weight_map"] == {key: file for file, tensors in files.items() for key in tensors}
    found = {key: weight for tensors in files.values() for key, weight in tensors.items()}
    assert_close(found, load_file(whole.model / "model.safetensors"), atol=0, rtol=0)


@pytest.mark.parametrize("rank", [pytest.param(0, marks=pytest.mark.long), 2])
def test_an_export_in_bf16_is_the_float32_export_rounded(train, rank):
    exact, rounded = (train(lora_rank=rank, steps=1, lr=1e-2, export_dtype=one) for one in ("fp32", "bf16"))
    assert AutoModelForCausalLM.from_pretrained(rounded.model).dtype == torch.bfloat16
    assert_close(weights(rounded.out), weights(exact.out).bfloat16(), atol=0, rtol=0)
    assert column(rounded, "kl") == column(exact, "kl")
    assert 0 < json.loads((rounded.out / "export.json").read_bytes())["kl_per_token"] < 1e-3


def test_a_bf16_export_with_a_wrong_weight_is_refused(train, monkeypatch):
    monkeypatch.setattr(shards, "loaded", lambda weight, copy: loaded(weight) * 1.01)
    with pytest.raises(KleashError, match="differs from the trained one"):
        train(lora_rank=2, steps=1, export_dtype="bfloat16")


def test_a_dry_run_needs_only_configs_and_writes_nothing(tmp_path, capsys):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_key_value_heads": 8, "vocab_size": 128256}
    folder = tiny.save((transformers.LlamaConfig(**sizes), tiny.word_tokenizer()), tmp_path / "8b")

    def printed(*flags):
        needed = [
            "--policy",
            folder,
            "--prompts",
            "none.txt",
            "--out",
            str(tmp_path / "run"),
            "--device",
            "cuda",
        ]
        assert main(["ppo", *needed, "--gradient-checkpointing", *flags, "--dry-run"]) == 0
        lines = [line.split() for line in capsys.readouterr().out.splitlines() if line.endswith(" GB")]
        return {" ".join(words[:-2]): float(words[-2]) for words in lines}

    in_bf16, in_4_bits = (printed("--reward", "none.py:f", *flags) for flags in ([], ["--quantize", "4bit"]))
    assert in_bf16["--quantize 4bit"] == in_4_bits["Total"] < 24
    # 6.98 billion weights at 4.5 bits, 1.05 billion at 16, and 42 million trained ones at 16 bytes.
    assert in_4_bits["Weights, gradients and optimizer"] == 6.7
    with_a_model = printed("--reward", folder, "--quantize", "4bit")
    assert with_a_model["Total"] - in_4_bits["Total"] == pytest.approx(16.1, abs=0.11)
    assert not (tmp_path / "run").exists()
