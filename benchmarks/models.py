"""Models and figures that workloads need, made once and kept, so that both sides load the same files."""

import json
import re
from collections.abc import Callable
from pathlib import Path
from statistics import fmean, pstdev
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, models, pre_tokenizers

from benchmarks.places import MODELS
from benchmarks.workers.sentiment import Sentiment
from kleash.workflows import demo

_REPLIES_FOR_SCALE = 256

# A reward model's new head would be reported as missing weights.
transformers.logging.set_verbosity_error()
transformers.logging.disable_progress_bar()


def _kept(name: str, make: Callable[[Path], None]) -> str:
    folder = MODELS / re.sub(r"[^\w.]+", "-", name)
    if not folder.exists():
        partial = folder.with_name(f"{folder.name}.partial")
        partial.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(0)
        make(partial)
        partial.rename(folder)
    return str(folder)


def _save(folder: Path, *parts: Any) -> None:
    for part in parts:
        part.save_pretrained(folder)


def reward_model(policy: str) -> str:
    """The policy under a random head: it costs what a trained reward model would."""

    def make(folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        model = transformers.AutoModelForSequenceClassification.from_pretrained(
            policy, num_labels=1, pad_token_id=tokenizer.pad_token_id
        )
        _save(folder, model, tokenizer)

    return _kept(f"reward {policy}", make)


def never_ending(policy: str) -> str:
    """The policy with the null byte for its end token, so that every reply runs to the cap."""

    def make(folder: Path) -> None:
        tokenizer = transformers.AutoTokenizer.from_pretrained(policy)
        tokenizer.eos_token = tokenizer.tokenize("\0")[-1]
        model = transformers.AutoModelForCausalLM.from_pretrained(policy)
        model.config.eos_token_id = model.generation_config.eos_token_id = tokenizer.eos_token_id
        _save(folder, model, tokenizer)

    return _kept(f"never-ending {policy}", make)


def random_model(vocabulary: int, width: int) -> str:
    """Two layers, over the words w0, w1 and so on. The first is the end token."""

    def make(folder: Path) -> None:
        backend = Tokenizer(models.WordLevel({f"w{index}": index for index in range(vocabulary)}, "w0"))
        backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
        config = transformers.LlamaConfig(
            vocab_size=vocabulary,
            hidden_size=width,
            intermediate_size=4 * width,
            num_hidden_layers=2,
            num_attention_heads=4,
            bos_token_id=None,
            eos_token_id=0,
        )
        tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=backend, eos_token="w0")
        _save(folder, transformers.LlamaForCausalLM(config), tokenizer)

    return _kept(f"random {vocabulary} {width}", make)


def sentiment(policy: str, max_new_tokens: int) -> dict[str, Any]:
    """Arguments for `Sentiment` that give the policy's first replies a mean of 0 and a deviation of 1."""
    model, _, label = demo.REWARD.rpartition(":")

    def make(folder: Path) -> None:
        prompts = [demo.PROMPTS[index % len(demo.PROMPTS)] for index in range(_REPLIES_FOR_SCALE)]
        tokenizer = transformers.AutoTokenizer.from_pretrained(policy, padding_side="left")
        tokenizer.pad_token = tokenizer.eos_token
        given = tokenizer(prompts, padding=True, return_tensors="pt")
        ids = transformers.AutoModelForCausalLM.from_pretrained(policy).generate(
            **given, do_sample=True, top_k=0, max_new_tokens=max_new_tokens
        )
        replies = tokenizer.batch_decode(ids[:, given["input_ids"].shape[1] :], skip_special_tokens=True)
        rewards = Sentiment(model, label).score(prompts, replies)
        scale = {"mean": fmean(rewards), "deviation": pstdev(rewards)}
        (folder / "scale.json").write_text(json.dumps(scale), encoding="utf-8")

    kept = Path(_kept(f"sentiment {policy} {max_new_tokens}", make), "scale.json")
    return {"model": model, "label": label, **json.loads(kept.read_text(encoding="utf-8"))}
