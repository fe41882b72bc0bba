"""`NAME@REVISION`, on a hub's cache that the test fills."""

import hashlib
import json

import pytest
import tiny
import torch
from outputs import column, rows, weights

import kleash
from kleash import InputError
from kleash.settings.ppo import PPOSettings
from kleash.settings.recipe_paths import anchored

PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()[:6]]


@pytest.fixture
def publish(tmp_path, monkeypatch):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)

    def put(name, revision, *parts):
        repository = tmp_path / "hub" / f"models--{name.replace('/', '--')}"
        commit = hashlib.sha1(revision.encode()).hexdigest()
        (repository / "refs" / revision).parent.mkdir(parents=True, exist_ok=True)
        (repository / "refs" / revision).write_text(commit, encoding="utf-8")
        return tiny.save(parts, repository / "snapshots" / commit)

    return put


@pytest.mark.parametrize("revision", ["v1.0", "refs/pr/3"])
def test_a_policy_a_reference_and_a_base(publish, train, new_folder, revision):
    publish("org/lm", "main", *tiny.language_model(seed=1))
    folder, name = publish("org/lm", revision, *tiny.language_model(seed=2)), f"org/lm@{revision}"
    assert column(train(policy=folder, reference=name, steps=1), "kl")[0] < 1e-9
    for command in (kleash.reward, kleash.sft):
        named, local = (command(model, PAIRS, new_folder(), lora_rank=2) for model in (name, folder))
        assert torch.equal(weights(named.out), weights(local.out))
    config = json.loads((named.out / "adapter" / "adapter_config.json").read_text(encoding="utf-8"))
    assert (config["base_model_name_or_path"], config["revision"]) == ("org/lm", revision)
    assert column(train(policy=named.out / "adapter", reference=named.out, steps=1), "kl")[0] < 1e-9


def test_a_reward_with_a_label(publish, tmp_path):
    labels = {"id2label": {0: "bad", 1: "good"}}
    publish("rm", "main", *tiny.classifier(seed=1, **labels))
    folder = publish("rm", "v1.0", *tiny.classifier(seed=2, **labels))
    named, local, main = (
        [
            row["chosen_score"]
            for row in rows(kleash.score(f"{model}:good", PAIRS, tmp_path / f"{n}.jsonl").out)
        ]
        for n, model in enumerate(("rm@v1.0", folder, "rm"))
    )
    assert named == local != main


def test_a_revision_that_cannot_be_had_is_never_replaced_by_another(publish, tmp_path, monkeypatch):
    publish("org/lm", "main", *tiny.language_model())
    monkeypatch.chdir(tmp_path)
    tiny.save(tiny.language_model(), "local")
    for name, message in [
        ("org/lm@v9", "org/lm@v9 cannot be opened"),
        ("org/lm@", "names no revision"),
        ("local@v1", "has no revisions"),
    ]:
        with pytest.raises(InputError, match=message):
            kleash.sft(name, PAIRS, tmp_path / "run")


def test_a_recipe_does_not_take_a_revision_for_a_path(tmp_path):
    values = {"policy": "org/lm@refs/pr/3", "reference": "lm@v1.0", "judge": "org/rm@v1.0:good"}
    assert anchored(values, PPOSettings, tmp_path) == values
