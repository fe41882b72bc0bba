"""Any checkpoint is a model, and `export` writes it as a plain folder with a true card."""

import json
import shutil
from pathlib import Path
from unittest.mock import patch

import pytest
import tiny
from enumerable import log_probabilities, order_reward
from huggingface_hub import ModelCard
from mock_hub import TOKEN, mock_hub
from outputs import column, rows, snapshot
from peft import AutoPeftModelForCausalLM
from safetensors.torch import load_file
from torch.testing import assert_close

import kleash
from kleash import InputError, KleashError
from kleash.cli import main
from kleash.models.cards import Card, public
from kleash.models.finding import find_model

REPLIES = [{"prompt": prompt, "completion": " a b"} for prompt in tiny.prompts()[:4]]
PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()[:4]]
SUPERVISED = {"batch_size": 4, "lr": 0.01, "lr_schedule": "constant"}


def tensors(folder):
    return load_file(Path(folder, "model.safetensors"))


def step(run, number):
    return Path(run, "checkpoints", f"step-{number:06}")


def card(folder):
    return ModelCard.load(Path(folder, "README.md"))


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    """Under LoRA and at a constant rate, so that step 2 of the long run is the end of the short one."""
    folder = tmp_path_factory.mktemp("runs")
    base = tiny.save(tiny.language_model(), folder / "private base")
    settings = {"batch_size": 8, "max_new_tokens": 4, "eval_size": 4, "eval_every": 9, "beta": 0.1}
    settings |= {"lora_rank": 2, "lora_alpha": 7, "lr": 0.01, "lr_schedule": "constant"}
    with patch("kleash.evaluation.conclusion.write_run_page"):
        for name, steps in (("short", 2), ("long", 3)):
            kleash.ppo(base, tiny.prompts(), order_reward, folder / name, steps=steps, **settings)
    return folder


def test_a_checkpoint_is_the_model_of_its_step_wherever_one_is_taken(runs, tmp_path, train, no_report):
    checkpoint, model = step(runs / "long", 2), runs / "short"
    before = snapshot(runs)
    assert_close(tensors(kleash.export(runs / "long", tmp_path / "2", step=2).out), tensors(model / "model"))
    for name, policy in (("a", checkpoint), ("b", model)):
        kleash.generate(policy, tiny.prompts(), tmp_path / f"{name}.jsonl", max_new_tokens=4)
    assert rows(tmp_path / "a.jsonl") == rows(tmp_path / "b.jsonl")
    audit = kleash.audit(model, checkpoint, tmp_path / "audit", prompts=["a", "b"], max_new_tokens=4)
    assert audit.figures["kl"]["mean"] < 1e-9
    assert column(train(policy=model, reference=checkpoint, steps=1), "kl")[0] < 1e-9
    fitted = [
        kleash.reward(base, PAIRS, tmp_path / f"reward-{base.name}", eval_data=PAIRS, lr=0).model
        for base in (checkpoint, model)
    ]
    assert_close(*(tensors(one)["model.layers.1.mlp.up_proj.weight"] for one in fitted))
    assert snapshot(runs) == before


def test_a_run_that_starts_from_a_checkpoint_outlives_it(runs, tmp_path):
    parent = shutil.copytree(runs / "long", tmp_path / "parent")
    child = kleash.sft(step(parent, 2), REPLIES, tmp_path / "child", eval_data=REPLIES, lora_rank=2, lr=0.01)
    shutil.rmtree(parent)
    assert_close(tensors(child.out / "start"), tensors(runs / "short" / "model"))
    assert "applies to the run's copy of the starting weights" in card(child.out / "adapter").text
    adapted = AutoPeftModelForCausalLM.from_pretrained(child.out / "adapter")
    assert_close(*(log_probabilities(one, ["a b"]) for one in (adapted, child.model)), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("kind", "architecture", "settings"),
    [
        ("sft", "gpt2", {"lora_rank": 0}),
        ("reward", "llama", {"lora_rank": 2}),
        ("reward", "bert", {"lora_rank": 0, "members": 2}),
        pytest.param("sft", "llama", {"quantize": "4bit"}, marks=pytest.mark.long),
        pytest.param("sft", "gpt2", {"lora_rank": 2, "dtype": "bfloat16"}, marks=pytest.mark.long),
        pytest.param("dpo", "llama", {"lora_rank": 2, "max_new_tokens": 2}, marks=pytest.mark.long),
        pytest.param("reward", "bert", {"lora_rank": 2, "members": 2}, marks=pytest.mark.long),
        pytest.param("reward", "gpt2", {"lora_rank": 0}, marks=pytest.mark.long),
    ],
)
def test_every_kind_of_run_from_a_loaded_model(tmp_path, no_report, kind, architecture, settings):
    model = tiny.classifier("bert") if architecture == "bert" else tiny.language_model(architecture)
    data = REPLIES if kind == "sft" else PAIRS
    short, long = (
        getattr(kleash, kind)(
            model, data, tmp_path / str(n), eval_data=data, epochs=n, **SUPERVISED, **settings
        )
        for n in (1, 2)
    )
    exported = kleash.export(step(long.out, 1), tmp_path / "export")
    assert_close(tensors(exported.out), tensors(short.model))
    for name in ("config.json", "tokenizer.json"):
        assert (exported.out / name).read_bytes() == (short.model / name).read_bytes()
    if kind == "reward":
        for name, reward in (("a", step(long.out, 1)), ("b", short.model)):
            kleash.score(reward, REPLIES, tmp_path / f"{name}.jsonl")
        assert_close(*([row["score"] for row in rows(tmp_path / f"{name}.jsonl")] for name in "ab"))
        with pytest.raises(InputError, match="decoder-only"):
            kleash.generate(step(long.out, 1), ["a"], tmp_path / "replies.jsonl")


def test_runs_of_the_first_format(tmp_path):
    stored = shutil.copytree(Path(__file__).parents[1] / "compatibility" / "format-1", tmp_path / "stored")
    exported = kleash.export(stored / "finished", tmp_path / "final")
    assert_close(tensors(exported.out), tensors(stored / "finished" / "model"))
    assert card(exported.out).data.kleash_verdict == "no-gain"
    with pytest.raises(InputError, match=r"unfinished\. It has kept step 3\. Pass --step"):
        kleash.export(stored / "unfinished", tmp_path / "3")
    held = load_file(step(stored / "unfinished", 3) / "tensors.safetensors")
    layer = "model.layers.0.self_attn.q_proj"
    down, up = (held[f"policy.{layer}.lora_{part}.default.weight"] for part in "AB")
    merged = tensors(kleash.export(stored / "unfinished", tmp_path / "3", step=3).out)
    assert up.abs().max() > 1e-3
    assert_close(merged[f"{layer}.weight"], tensors(stored / "base")[f"{layer}.weight"] + 2 * up @ down)
    for name, reward in (("a", step(stored / "reward", 2)), ("b", stored / "reward")):
        kleash.score(reward, REPLIES, tmp_path / f"{name}.jsonl")
    assert rows(tmp_path / "a.jsonl") == rows(tmp_path / "b.jsonl")


def test_the_start_is_found_after_a_move_and_never_mistaken(runs, tmp_path):
    base = tiny.save(tiny.language_model(), tmp_path / "old" / "base")
    run = kleash.sft(base, REPLIES, tmp_path / "old" / "run", eval_data=REPLIES, lora_rank=2, epochs=2).out
    expected = tensors(kleash.export(run, tmp_path / "export", step=1).out)
    moved = (tmp_path / "old").rename(tmp_path / "new")
    assert_close(tensors(kleash.export(moved / "run", tmp_path / "export", step=1).out), expected)
    tiny.save(tiny.language_model(seed=1), moved / "base")
    with pytest.raises(InputError, match="missing or has changed"):
        kleash.export(moved / "run", tmp_path / "export", step=1)
    assert_close(tensors(tmp_path / "export"), expected)


@pytest.mark.parametrize(
    ("kind", "settings"),
    [
        ("sft", {}),
        ("reward", {}),
        pytest.param("sft", {"dtype": "bfloat16"}, marks=pytest.mark.long),
        pytest.param("sft", {"quantize": "4bit"}, marks=pytest.mark.long),
    ],
)
def test_an_adapter_is_not_put_on_a_base_that_has_been_replaced(tmp_path, no_report, kind, settings):
    base, data = tiny.save(tiny.language_model(), tmp_path / "base"), REPLIES if kind == "sft" else PAIRS
    run = getattr(kleash, kind)(base, data, tmp_path / "run", eval_data=data, lora_rank=2, **settings).out
    assert find_model(run / "adapter", "--policy", False).base == str(base)
    tiny.save(tiny.language_model(seed=1), base)
    with pytest.raises(InputError, match=r"adapter applies to the model .* missing or has changed"):
        find_model(run / "adapter", "--policy", False)


def test_checkpoints_that_cannot_be_used(runs, tmp_path, capsys):
    assert main(["export", str(runs / "long"), "--step", "1", "--out", str(tmp_path / "export")]) == 2
    assert (
        "It has kept steps 2, 3. To keep more, train with a higher --keep-checkpoints"
        in capsys.readouterr().err
    )
    damaged = shutil.copytree(runs / "long", tmp_path / "damaged")
    with (step(damaged, 2) / "tensors.safetensors").open("r+b") as file:
        file.seek(-8, 2)
        file.write(b"changed!")
    for policy, message in [
        (step(runs / "long", 1), "has kept steps 2, 3"),
        (step(runs / "long", 0), "the model that it started from, .*private base"),
        (step(runs / "long", 4), "has not got that far"),
        (step(damaged, 2), "is damaged"),
        (shutil.copytree(step(damaged, 3), tmp_path / "alone"), "outside its run"),
    ]:
        with pytest.raises(InputError, match=message):
            kleash.generate(policy, ["a"], tmp_path / "replies.jsonl")
    with pytest.raises(InputError, match="not a run's folder"):
        kleash.export(runs / "private base", tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_an_export_replaces_only_an_untouched_export(runs, tmp_path):
    out = tmp_path / "export"
    kleash.export(runs / "long", out)
    assert kleash.export(runs / "long", out, dtype="bf16").step == 3
    rounded = {name: weight.bfloat16() for name, weight in tensors(runs / "long" / "model").items()}
    assert_close(tensors(out), rounded, atol=0, rtol=0)
    assert "kleash_verdict" not in card(out).data
    for name in ("notes.txt", "README.md"):
        (out / name).write_text("mine", encoding="utf-8")
        before = snapshot(tmp_path)
        with pytest.raises(InputError, match=f"holds {name}, which kleash export did not write"):
            kleash.export(runs / "long", out)
        assert snapshot(tmp_path) == before
        (out / name).unlink()
    for taken in ("", "model", "run.json", "model/copy", "checkpoints/step-000009"):
        with pytest.raises(InputError, match="Give a new or empty folder"):
            kleash.export(runs / "long", runs / "long" / taken)


def test_an_export_fills_the_working_folder_and_replaces_one_with_subfolders(runs, tmp_path, monkeypatch):
    run = shutil.copytree(runs / "long", tmp_path / "run")
    (run / "model/additional_chat_templates").mkdir()
    (run / "model/additional_chat_templates/tool_use.jinja").write_text("{{ tools }}", encoding="utf-8")
    (tmp_path / "here/.staged").mkdir(parents=True)  # As a kill would leave it.
    monkeypatch.chdir(tmp_path / "here")
    files = {".kleash-export.json", *(path.name for path in (run / "model").iterdir())}
    kleash.export(run / "adapter", ".")
    assert {path.name for path in Path().iterdir()} == files
    kleash.export(run, ".", step=2)
    assert {path.name for path in Path().iterdir()} == files - {"additional_chat_templates"}
    assert_close(tensors("."), tensors(runs / "short" / "model"))


def test_only_what_was_judged_claims_the_verdict(runs, tmp_path):
    verdict = json.loads((runs / "long" / "verdict.json").read_bytes())
    final, earlier = (kleash.export(runs / "long", tmp_path / str(n), step=n).out for n in (3, 2))
    for folder in (final, runs / "long" / "model", runs / "long" / "adapter"):
        assert card(folder).data.kleash_verdict == verdict["verdict"]
        assert verdict["sentence"] in card(folder).text
    assert card(runs / "long" / "adapter").data.library_name == "peft"
    assert verdict["verdict"] not in card(earlier).content
    for told in ("after step 2 of 3", "private base", "PPO", "LoRA of rank 2", "| `--lora-alpha` | `7.0` |"):
        assert told in card(earlier).text
    for file in (*final.iterdir(), *earlier.iterdir(), runs / "long" / "adapter" / "README.md"):
        assert str(runs).encode() not in file.read_bytes()


def test_a_card_lists_only_the_settings_that_had_an_effect(train):
    ppo, rloo = (card(train(advantage=name, steps=1).model).text for name in ("gae", "rloo"))
    assert "`--critic`" in ppo and "`--critic`" not in rloo
    assert not any(flag in ppo for flag in ("--max-turns", "--sft-weight", "--spread-weight"))


def test_a_card_tells_of_texts_extensions_and_implicit_rewards_as_they_were(tmp_path):
    def written(command, settings, step=None, **resolved):
        record = {"format": 1, "command": command, "settings": settings, "resolved": resolved}
        (tmp_path / "run.json").write_text(json.dumps(record), encoding="utf-8")
        Card(tmp_path, {"steps": 9}, step).write(tmp_path)
        return card(tmp_path)

    texts = {"system_prompt": "/no_think Say yes/no.", "stop": ["/", "```"]}
    shown = written("ppo", {"policy": "/a/b", **texts}).text.splitlines()
    assert [json.loads(line.split("`")[3]) for line in shown[-3:]] == ["b", *texts.values()]
    assert "extended from `--steps` 2, then 4." in written("ppo", {}, earlier_steps=[2, 4]).text
    assert "extended" not in written("ppo", {}, step=2, earlier_steps=[2, 4]).text
    implicit = written("reward", {"implicit": True})
    assert implicit.data.pipeline_tag is None and "kleash score" in implicit.text


def test_a_card_names_the_hubs_model_that_it_descends_from(runs, tmp_path, monkeypatch):
    network, tokenizer = tiny.language_model()
    network.config.name_or_path = "someone/tiny"
    monkeypatch.setattr("kleash.models.cards.try_to_load_from_cache", lambda *_, **__: "cached")
    parent = kleash.sft((network, tokenizer), REPLIES, tmp_path / "parent", eval_data=REPLIES)
    child = kleash.sft(step(parent.out, 1), REPLIES, tmp_path / "child", eval_data=REPLIES)
    assert card(parent.model).data.base_model == card(child.model).data.base_model == "someone/tiny"
    assert "starting from `parent/step-000001`, which descends from `someone/tiny`" in card(child.model).text
    assert card(runs / "long" / "model").data.base_model is None


@pytest.mark.parametrize(
    ("given", "shown"),
    [
        ("/home/ann/my work/rewards.py:brevity", "rewards.py:brevity"),
        (r"C:\Users\ann\prompts.jsonl", "prompts.jsonl"),
        (["~/data/a.csv", "someone/model@v2"], ["a.csv", "someone/model@v2"]),
        ("llm:judge@https://ann:pass@host/t0ken/v1?key=1", "llm:judge@<server>"),
        ("Read /home/ann/notes.txt and/or stop.", "Read notes.txt and/or stop."),
        ("Use hf_" + "x" * 30, "Use <secret>"),
        ({"api_key": "1", "stop": "</answer>"}, {"api_key": "<secret>", "stop": "</answer>"}),
    ],
)
def test_a_card_shows_nothing_private(given, shown):
    assert public(given) == shown


def test_a_push_is_private_and_a_failed_one_loses_nothing(runs, tmp_path, monkeypatch):
    with mock_hub() as (url, repositories):
        monkeypatch.setenv("HF_ENDPOINT", url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", "a-wrong-token")
        with pytest.raises(KleashError, match=r"could not be pushed .* Set HF_TOKEN"):
            kleash.export(runs / "long", tmp_path, push="tuned")
        files = {path.name: path.read_bytes() for path in tmp_path.glob("[!.]*")}
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        assert kleash.export(runs / "long", tmp_path, push="tuned").url == f"{url}/me/tuned"
        assert repositories == {"me/tuned": {"private": True, "files": files}}

        others = ("LICENSE", "model.safetensors.index.json", "adapter_config.json")
        repositories["me/tuned"]["files"] |= dict.fromkeys(others, b"")
        kleash.export(runs / "long", tmp_path, step=2, push="me/tuned")
        pushed = repositories["me/tuned"]["files"]
        assert pushed.keys() == {*files, "LICENSE"}
        assert pushed["model.safetensors"] != files["model.safetensors"]
