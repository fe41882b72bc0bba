"""Each popular architecture is sampled, trained, exported and opened again, or is refused before any work."""

from pathlib import Path

import architectures
import pytest
import torch
import transformers
from outputs import column, resolved, rows
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close

import kleash

TELLING = ["Falcon-H1", "Llama 4", "Mistral 3", "Qwen3.5 MoE"]
POLICIES = [name for name in architectures.ARCHITECTURES if name not in ("T5", "BART")]
PROMPTS = ["the film", "ab cd was", "was the film good", "user", "bad film", "ab"]
PAIRS = [{"prompt": prompt, "chosen": " was good", "rejected": " bad"} for prompt in PROMPTS]
TEXT = torch.arange(5, 25)[None]
pytestmark = pytest.mark.usefixtures("no_report")


def manuals_table():
    page = (Path(__file__).parents[2] / "docs" / "models.md").read_text(encoding="utf-8")
    lines = [line for line in page.partition("## Architectures")[2].splitlines() if line.startswith("| ")]
    head, *body = ([cell.strip() for cell in line.strip("|").split("|")] for line in lines)
    return {name: dict(zip(head, row, strict=True)) for row in body for name in row[0].split(", ")}


TABLE = manuals_table()


def some_by_default(names):
    return [pytest.param(name, marks=[] if name in TELLING else pytest.mark.long) for name in names]


def opened(folder):
    """As the class that its config names, with no weight left over or missing."""
    kind = getattr(transformers, transformers.AutoConfig.from_pretrained(folder).architectures[0])
    model, report = kind.from_pretrained(folder, dtype=torch.float32, output_loading_info=True)
    assert not any(report.values())
    return model


@torch.no_grad()
def logits(model):
    return model(input_ids=TEXT).logits


def letters(completions):
    return [sum(map(ord, text)) % 7 for text in completions]


def assert_stands_in_for(base, result):
    """The export has the checkpoint's class, files and tensors, and only its text model has changed."""
    original, exported = opened(base), opened(result.model)
    assert type(exported) is type(original)
    assert {path.name for path in base.iterdir()} <= {path.name for path in result.model.iterdir()}
    before, after = (load_file(folder / "model.safetensors") for folder in (base, result.model))
    assert before.keys() == after.keys()
    changed = [key for key in before if not torch.equal(before[key].float(), after[key])]
    assert not [key for key in changed if any(part in key for part in ("vis", "projector", "connector"))]
    assert not torch.allclose(logits(exported), logits(original), atol=1e-3)
    if (result.out / "adapter").is_dir():
        assert_close(
            logits(PeftModel.from_pretrained(original, result.out / "adapter")),
            logits(exported),
            atol=1e-4,
            rtol=0,
        )
    return changed


@pytest.mark.parametrize("name", some_by_default(POLICIES))
def test_ppo_under_lora(name, train, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    settings = {"prompts": PROMPTS, "reward": letters, "lora_rank": 2, "lr": 1e-2, "eval_size": 2}
    result = train(policy=base, steps=2, epochs=1, minibatches=2, **settings)
    assert max(column(result, "sampler_gap")) < 1e-4
    assert column(result, "kl")[0] < 1e-6 < column(result, "kl")[1]
    changed = assert_stands_in_for(base, result)
    adapter = load_file(result.out / "adapter" / "adapter_model.safetensors")
    assert not [key for key, weight in adapter.items() if "lora_B" in key and not weight.any()]
    has_experts = any("experts." in key for key in load_file(base / "model.safetensors"))
    assert any(".experts." in key or "_moe." in key for key in changed) or not has_experts
    replies = [
        rows(kleash.generate(result.out / kind, PROMPTS, tmp_path / f"{kind}.jsonl", max_new_tokens=4).out)
        for kind in ("model", "adapter")
    ]
    assert replies[0] == replies[1]
    assert TABLE[name]["Fast path"] == ("yes" if resolved(result)["fast_path"] else "no")


@pytest.mark.long
@pytest.mark.parametrize("name", POLICIES)
@pytest.mark.parametrize(("lora_rank", "dtype"), [(0, "float32"), (2, "bfloat16")])
def test_sft(name, lora_rank, dtype, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    if dtype == "bfloat16":
        opened(base).bfloat16().save_pretrained(base)
    settings = {"lora_rank": lora_rank, "dtype": dtype, "gradient_checkpointing": True, "lr": 1e-2}
    assert_stands_in_for(base, kleash.sft(base, PAIRS, tmp_path / "run", epochs=2, **settings))


@pytest.mark.long
@pytest.mark.parametrize("name", POLICIES)
def test_reward_model(name, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    if TABLE[name]["Reward model"] == "refused":
        with pytest.raises(kleash.InputError, match="transformers has no sequence classifier"):
            kleash.reward(base, PAIRS, tmp_path / "run")
        assert not (tmp_path / "run").exists()
        return
    result = kleash.reward(base, PAIRS, tmp_path / "run", lora_rank=2, epochs=2, lr=1e-2)
    model, tokenizer = opened(result.model), transformers.AutoTokenizer.from_pretrained(result.model)
    with torch.no_grad():
        texts = [tokenizer(f"{prompt} was good<eos>", return_tensors="pt")["input_ids"] for prompt in PROMPTS]
        expected = [model(input_ids=ids).logits.item() for ids in texts]
    for kind in ("model", "adapter"):
        scored = rows(kleash.score(result.out / kind, PAIRS, tmp_path / f"{kind}.jsonl").out)
        assert [row["chosen_score"] for row in scored] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("name", ["T5", "BART"])
def test_an_encoder_decoder_is_refused(name, tmp_path):
    base = architectures.save(name, tmp_path / "base")
    for command, reason in ((kleash.sft, "decoder-only"), (kleash.reward, "encoder-decoder")):
        with pytest.raises(kleash.InputError, match=reason):
            command(base, PAIRS, tmp_path / "run")
        assert not (tmp_path / "run").exists()


def test_the_manuals_table_has_the_architectures_that_are_tried():
    assert TABLE.keys() == architectures.ARCHITECTURES.keys()
    assert {name for name, row in TABLE.items() if row["Policy"] == "yes"} == set(POLICIES)
