"""A judge of short debate arguments: how much of a reply is on the topic, new and complete.

It does not measure whether an argument is true or convincing.
"""

import re
from functools import cache
from itertools import pairwise
from typing import Any

import torch
from transformers import AutoModel, AutoTokenizer

EMBEDDER = "sentence-transformers/all-MiniLM-L12-v2"


@cache
def _embedder() -> tuple[Any, Any]:
    return AutoModel.from_pretrained(EMBEDDER), AutoTokenizer.from_pretrained(EMBEDDER)


@torch.no_grad()
def _embed(texts: list[str]) -> torch.Tensor:
    model, tokenizer = _embedder()
    batch = tokenizer(texts, padding=True, truncation=True, return_tensors="pt")
    summed = (model(**batch).last_hidden_state * batch.attention_mask[..., None]).sum(1)
    return torch.nn.functional.normalize(summed, dim=1)


def _word_pairs(text: str) -> list[tuple[str, str]]:
    return list(pairwise(re.findall(r"\w+", text.lower())))


def _focus(prompt: str, reply: str) -> float:
    sentences = re.findall(r"[^.!?]+[.!?]+", reply)  # Text that breaks off at the end earns nothing.
    if not sentences:
        return 0.0
    topic = prompt.removeprefix("Debate: ").partition(". Argue:")[0]
    vectors = _embed([topic, *sentences])
    seen, earned = set(_word_pairs(prompt)), 0.0
    for sentence, similarity in zip(sentences, (vectors[1:] @ vectors[0]).tolist(), strict=True):
        new = set(_word_pairs(sentence)) - seen
        seen |= new
        earned += similarity * len(new)
    return earned / max(len(_word_pairs(reply)), 1)


def focus(prompts: list[str], completions: list[str]) -> list[float]:
    """The mean over a reply's pairs of adjacent words. A pair earns its sentence's similarity to the topic,
    or nothing if the prompt or the reply has used it before."""
    return [_focus(prompt, reply) for prompt, reply in zip(prompts, completions, strict=True)]
