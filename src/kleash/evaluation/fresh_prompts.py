"""The rules for evaluation prompts that training and `audit` share."""

from collections.abc import Sized

MOST_REPLIES_TO_A_PROMPT = 16


def are_enough(fresh: Sized, given: Sized) -> bool:
    """Whether the given prompts that were trained on can be left out."""
    return len(fresh) >= len(given) / 2
