"""Prompts as a sampler takes them: encoded, and known to leave room for a reply."""

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass

from kleash.data.records import Prompt
from kleash.errors import InputError
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Tokens
from kleash.tokenization.templates import UnusableRow

DEFAULT_MAX_NEW_TOKENS = 64


@dataclass(frozen=True, slots=True)
class EncodedPrompt:
    prompt: Prompt
    tokens: Tokens
    max_new_tokens: int
    continues_text: bool
    """Whether the reply goes on from raw text or a prefill, and does not begin a turn."""
    is_raw: bool = False
    """Whether it is text to continue, and no chat."""


def encode_prompt(prompt: Prompt, tokenizer: ChatTokenizer, max_new_tokens: int | None) -> EncodedPrompt:
    """The default `max_new_tokens` shrinks to fit the context. A value that was given must fit."""
    tokens = tokenizer.prompt(prompt)
    room = tokenizer.context - len(tokens)
    if room < 1:
        reason = f"the prompt leaves no room in the model's context of {tokenizer.context} tokens"
        raise UnusableRow(prompt, reason, f"It has {len(tokens)}: shorten it, or pass --skip-bad-rows.")
    if max_new_tokens is not None and max_new_tokens > room:
        reason = (
            f"the prompt and {max_new_tokens} new tokens exceed the model's context of {tokenizer.context}"
        )
        raise UnusableRow(prompt, reason, f"Lower --max-new-tokens to {room}, or pass --skip-bad-rows.")
    limit = max_new_tokens or min(DEFAULT_MAX_NEW_TOKENS, room)
    return EncodedPrompt(
        prompt, tokens, limit, tokenizer.continues_text(prompt), not tokenizer.is_chat(prompt)
    )


def encode_prompts(
    prompts: Iterable[Prompt], tokenizer: ChatTokenizer, max_new_tokens: int | None, skip_bad_rows: bool
) -> list[EncodedPrompt]:
    encoded: list[EncodedPrompt] = []
    skipped: Counter[str] = Counter()
    for prompt in prompts:
        try:
            encoded.append(encode_prompt(prompt, tokenizer, max_new_tokens))
        except UnusableRow as problem:
            if not skip_bad_rows:
                raise
            skipped[problem.reason] += 1
    tokenizer.require_use_of_system_prompt([one.prompt for one in encoded])
    reasons = "; ".join(f"{count} because {reason}" for reason, count in skipped.items())
    if not encoded:
        raise InputError(f"No prompt is left. Skipped {reasons}.")
    if skipped:
        warn(f"Prompts skipped: {reasons}.")
    if max_new_tokens is None and (short := sum(p.max_new_tokens < DEFAULT_MAX_NEW_TOKENS for p in encoded)):
        warn(f"{short} prompts leave room for fewer than {DEFAULT_MAX_NEW_TOKENS} tokens of reply.")
    return encoded
