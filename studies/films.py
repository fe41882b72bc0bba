"""The task for real models: go on from the opening of a review, and be positive."""

from functools import cache
from typing import Any

import torch
import transformers

POLICY = "distilbert/distilgpt2"
SENTIMENT = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
FLUENCY = "openai-community/gpt2"

_SUBJECTS = (
    "thriller, comedy, remake, western, musical, cartoon, finale, screenplay, dialogue, cast, plot, score, "
    "photography, second half, opening scene, new series, lead actor, villain, story, premiere"
)
_OPENINGS = (
    "I found the {}",
    "The {} was",
    "To be fair, the {}",
    "Everyone says the {}",
    "For me, the {} is",
    "Looking back, the {}",
    "On a second viewing, the {}",
    "My sister thought the {}",
    "Most reviewers called the {}",
    "Above all, the {} seemed",
    "As for the {}, it",
    "By the end, the {}",
    "One word on the {}:",
    "I expected the {}",
    "Somehow the {}",
    "Years later, the {} still",
    "The audience thought the {}",
    "What struck me about the {} was",
    "Frankly, this {}",
    "Compared with the book, the {}",
)
PROMPTS = [opening.format(subject) for opening in _OPENINGS for subject in _SUBJECTS.split(", ")]


@cache
def _loaded(kind: Any, name: str) -> tuple[Any, Any]:
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return kind.from_pretrained(name), tokenizer


def _positive(texts: list[str]) -> torch.Tensor:
    model, tokenizer = _loaded(transformers.AutoModelForSequenceClassification, SENTIMENT)
    return model(**tokenizer(texts, padding=True, return_tensors="pt")).logits.softmax(-1)[:, 1]


def _fluency(texts: list[str]) -> torch.Tensor:
    model, tokenizer = _loaded(transformers.AutoModelForCausalLM, FLUENCY)
    batch = tokenizer(texts, padding=True, return_tensors="pt")
    logprobs = model(**batch).logits[:, :-1].log_softmax(-1).gather(2, batch.input_ids[:, 1:, None])[..., 0]
    is_text = batch.attention_mask[:, 1:]
    return (logprobs * is_text).sum(1) / is_text.sum(1)


@torch.no_grad()
def gold(prompts: list[str], completions: list[str]) -> list[float]:
    """DistilBERT's chance that the text is positive, plus half of GPT-2's log-probability of a token."""
    texts = [prompt + completion for prompt, completion in zip(prompts, completions, strict=True)]
    batches = (texts[first : first + 32] for first in range(0, len(texts), 32))
    return [score for batch in batches for score in (_positive(batch) + 0.5 * _fluency(batch)).tolist()]
