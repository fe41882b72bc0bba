"""Reward models that are not transformers' own classifiers score as the code that trained them does."""

import json

import pytest
import tiny
import torch
import transformers
from outputs import rows
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file

import kleash
from kleash import InputError

REPLIES = [{"prompt": "a b", "completion": " c d e f a b c d e f" + " a" * extra} for extra in range(3)]
OWN_CODE = """
from types import SimpleNamespace
from torch import nn
from transformers import LlamaConfig, LlamaModel, LlamaPreTrainedModel

class Config(LlamaConfig):
    model_type = "gated"

class Gated(LlamaPreTrainedModel):
    config_class = Config

    def __init__(self, config):
        super().__init__(config)
        self.model, self.regression = LlamaModel(config), nn.Linear(config.hidden_size, 5)
        self.post_init()

    def forward(self, input_ids, attention_mask=None):
        last = self.model(input_ids, attention_mask=attention_mask)[0][:, -1]
        return SimpleNamespace(score=self.regression(last).tanh().sum(-1))
"""


def scores(reward, tmp_path, **settings):
    return [row["score"] for row in rows(kleash.score(reward, REPLIES, tmp_path / "s.jsonl", **settings).out)]


@torch.no_grad()
def last_states(network):
    texts = [row["prompt"] + row["completion"] for row in REPLIES]
    ids = [tiny.word_tokenizer()(text, return_tensors="pt")["input_ids"] for text in texts]
    return torch.stack([network(one, output_hidden_states=True).hidden_states[-1][0, -1] for one in ids])


class WithValueHead(torch.nn.Module):
    def __init__(self, network, head):
        super().__init__()
        self.pretrained_model, self.config = network, network.config
        self.v_head = torch.nn.ModuleDict({"summary": head})


@pytest.mark.parametrize("layout", ["safetensors", "bin", "adapter", "among the weights", "loaded"])
def test_a_value_head_scores_the_last_token(tmp_path, layout):
    network, tokenizer = tiny.language_model(pad_token_id=1)
    reward = folder = tmp_path / "reward"
    tiny.save((network, tokenizer), folder)
    head = torch.nn.Linear(32, 1)
    stored = {f"v_head.summary.{name}": weight for name, weight in head.state_dict().items()}
    if layout == "adapter":
        config = LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM")
        network = get_peft_model(transformers.AutoModelForCausalLM.from_pretrained(folder), config)
        network.save_pretrained(reward := tmp_path / "adapter")
    if layout == "loaded":
        reward = (WithValueHead(network, head), tokenizer)
    elif layout == "bin":
        torch.save(stored, folder / "value_head.bin")
    elif layout == "among the weights":
        path = folder / "model.safetensors"
        save_file(load_file(path) | stored, path, metadata={"format": "pt"})
    else:
        save_file(stored, reward / "value_head.safetensors")
    assert scores(reward, tmp_path) == pytest.approx(head(last_states(network))[:, 0].tolist(), abs=1e-5)


def test_a_value_head_of_another_model_is_refused(tmp_path):
    folder = tiny.save(tiny.language_model(), tmp_path / "reward")
    save_file({"v_head.summary.weight": torch.ones(1, 8)}, f"{folder}/value_head.safetensors")
    with pytest.raises(InputError, match=r"value head of shape \(1, 8\)"):
        scores(folder, tmp_path)


@pytest.mark.parametrize(
    ("auto_class", "model_type"), [("AutoModelForSequenceClassification", "llama"), ("AutoModel", "gated")]
)
def test_a_class_in_the_models_own_code(tmp_path, monkeypatch, auto_class, model_type):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    network, tokenizer = tiny.language_model(pad_token_id=0)
    folder, head = tmp_path / f"own_{model_type}", torch.nn.Linear(32, 5)
    tiny.save((network, tokenizer), folder)
    weights = network.model.state_dict(prefix="model.") | head.state_dict(prefix="regression.")
    save_file(weights, folder / "model.safetensors", metadata={"format": "pt"})
    (folder / "mine.py").write_text(OWN_CODE, encoding="utf-8")
    auto_map = {auto_class: "mine.Gated"} | ({"AutoConfig": "mine.Config"} if model_type == "gated" else {})
    own = {"architectures": ["Gated"], "auto_map": auto_map, "model_type": model_type}
    (folder / "config.json").write_text(json.dumps(network.config.to_dict() | own), encoding="utf-8")
    if model_type == "llama":
        (folder / "mine.py").write_text(OWN_CODE.replace("= Config", "= LlamaConfig"), encoding="utf-8")
    with pytest.raises(InputError, match="--trust-remote-code"):
        scores(folder, tmp_path)
    expected = head(last_states(network)).tanh().sum(-1).tolist()
    assert scores(folder, tmp_path, trust_remote_code=True) == pytest.approx(expected, abs=1e-5)
