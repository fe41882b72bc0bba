"""What the manual takes for granted that its reader has: made-up files, tiny models and earlier runs."""

import csv
import json
import re
import shutil
from contextlib import chdir

import agents
import tiny
from docs.pages import ROOT

import kleash

_PROMPTS = [f"the film {number} was" for number in range(60)]
_FUNCTION = "def {}(completions):\n    return [sum(map(ord, str(reply))) % {} for reply in completions]\n"
# A folder takes the place of the hub's model of the same name.
_MODELS = {
    "distilbert/distilgpt2": lambda: _language_model(),
    "HuggingFaceTB/SmolLM2-135M-Instruct": lambda: _language_model(tiny.CHAT_TEMPLATE, n_positions=384),
    "Qwen/Qwen2.5-0.5B-Instruct": lambda: _language_model(agents.chatml()),
    "distilbert/distilbert-base-uncased-finetuned-sst-2-english": lambda: tiny.classifier(
        id2label={0: "NEGATIVE", 1: "POSITIVE"}
    ),
    "sentence-transformers/all-MiniLM-L6-v2": tiny.classifier,
    "sentence-transformers/all-MiniLM-L12-v2": tiny.classifier,
    "cross-encoder/ms-marco-MiniLM-L6-v2": tiny.classifier,
    "base-model": lambda: _language_model(),
    "tuned-model": lambda: _language_model(seed=1),
    "reward-model": tiny.classifier,
    "grpo-output/checkpoint-10": lambda: _language_model(seed=1),
}
_PPO = {"policy": "base-model", "prompts": "prompts.txt", "reward": "rewards.py:score"}
_RUNS = {
    "runs/sft": ("sft", {"policy": "base-model", "data": "examples.jsonl"}),
    "runs/rm": ("reward", {"base": "base-model", "data": "votes.csv"}),
    "runs/ensemble": ("reward", {"base": "base-model", "data": "votes.csv", "members": 2}),
    "runs/ppo": ("ppo", _PPO),
    "runs/a": ("ppo", _PPO),
    "runs/b": ("ppo", {**_PPO, "beta": 0}),
}


def _language_model(template=None, seed=0, **sizes):
    return tiny.language_model("gpt2", tiny.text_tokenizer(template), seed, n_layer=1, **sizes)


def _jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def _replies(text):
    return _jsonl({"prompt": prompt, "completion": text} for prompt in _PROMPTS[:16])


def _chat(prompt):
    return [{"role": "user", "content": prompt}, {"role": "assistant", "content": "good"}]


def _arguments(prompts):
    sides = {"chosen": "the film was a good film.", "rejected": "bad."}
    return _jsonl({"prompt": prompt, **sides} for prompt in prompts)


_FILES = {
    "arguments-train.jsonl": _arguments(_PROMPTS[:4]),
    "arguments-test.jsonl": _arguments(_PROMPTS[4:6]),
    "prompts.txt": "\n".join(_PROMPTS),
    "prompts.jsonl": _jsonl({"prompt": prompt} for prompt in _PROMPTS),
    "fresh.jsonl": _jsonl({"prompt": f"user {number}"} for number in range(8)),
    "sums.jsonl": _jsonl({"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(9)),
    "products.jsonl": _jsonl({"prompt": f"{n} x 7?", "answer": 7 * n} for n in range(9)),
    "secrets.jsonl": _jsonl({"prompt": "Guess.", "secret": n} for n in range(4)),
    "examples.jsonl": _replies(" good"),
    "chats.jsonl": _jsonl({"messages": _chat(prompt)} for prompt in _PROMPTS[:4]),
    "old.jsonl": _replies(" bad."),
    "new.jsonl": _replies(" good."),
    "support.txt": "The reply is good\n",
    **{
        f"verl-rollouts/{step}.jsonl": _jsonl(
            {"input": one, "output": "good", "score": step} for one in prompts
        )
        for step, prompts in ((1, _PROMPTS[:4]), (2, _PROMPTS[4:8]))
    },
    "rewards.py": _FUNCTION.format("score", 7),
    "judge.py": _FUNCTION.format("quality", 11),
    "ppo.toml": "".join(f'{key} = "{value}"\n' for key, value in {**_PPO, "out": "runs/large"}.items()),
}


class Givens:
    """Built once, and laid out afresh for each page."""

    def __init__(self, store):
        self._store = store
        for name, build in _MODELS.items():
            tiny.save(build(), store / "models" / name)
        self.lay_out(store / "work")

    def lay_out(self, folder):
        shutil.copytree(ROOT / "examples", folder / "examples")
        # A recipe looks for folders beside itself.
        for place in (folder, *(recipe.parent for recipe in folder.rglob("recipe.toml"))):
            for model in (self._store / "models").iterdir():
                (place / model.name).symlink_to(model)
        for name, text in _FILES.items():
            (folder / name).parent.mkdir(exist_ok=True)
            (folder / name).write_text(text, encoding="utf-8")
        votes = [(prompt, " good", " bad", "A") for prompt in _PROMPTS[:16]]
        with (folder / "votes.csv").open("w", encoding="utf-8", newline="") as file:
            csv.writer(file).writerows([("prompt", "reply_a", "reply_b", "winner"), *votes])

    def supply_runs(self, command, folder):
        """The earlier runs that a command reads, unless the page has made them."""
        for name in re.findall(r"(?<!--out )\bruns/[\w-]+", command):
            if name in _RUNS and not (folder / name).exists():
                function, settings = _RUNS[name]
                if not (self._store / "work" / name).exists():
                    with chdir(self._store / "work"):
                        getattr(kleash, function)(**settings, out=name)
                shutil.copytree(self._store / "work" / name, folder / name)
