"""Tokens as plain transformers makes them."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor


def prompt_ids(tokenizer: Any, row: Mapping[str, Any]) -> list[int]:
    if isinstance(row["prompt"], str):
        return tokenizer(row["prompt"])["input_ids"]
    return tokenizer.apply_chat_template(row["prompt"], add_generation_prompt=True)["input_ids"]


def generated_tokens(replies: Tensor, end: int) -> int:
    """In a padded batch: those up to each reply's first end token, which counts."""
    is_end = (replies == end).long()
    return int((is_end.cumsum(1) - is_end == 0).sum())


def checksum_reward(completions: list[str], **_: Any) -> list[float]:
    """A reward that costs nothing, for random models."""
    return [sum(completion.encode()) % 8 / 8 for completion in completions]
