"""A prompt and its reply as a classifier's tokens."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from kleash.data.records import Comparison, Reply
from kleash.tokenization.sequences import Tokens, cuts_made, shared_length
from kleash.tokenization.templates import ChatTemplate, has_turns, transcript_template
from kleash.tokenization.text import TextTokenizer, naming


class ClassifierTokenizer:
    """Through the model's chat template or, with none, as `prompt + reply`."""

    def __init__(self, tokenizer: Any, context: int, embeddings: int) -> None:
        self.context = context
        self._tokens = tokens = TextTokenizer(tokenizer, embeddings)
        self.vocabulary = tokens.vocabulary
        stand_in = transcript_template(tokens.spelled(tokens.opening), "", tokens.spelled(tokens.closing))
        self._template = ChatTemplate(tokenizer, stand_in, {})
        self._strings_are_turns = self._template.is_own

    def for_training(self, pairs: Iterable[Comparison], context: int) -> Self:
        """A copy for these pairs. If any is a chat, every string is a turn, as it will be in the export."""
        fitted = copy.copy(self)
        fitted.context = context
        fitted._strings_are_turns |= any(map(has_turns, pairs))
        return fitted

    def for_export(self) -> Any:
        tokenizer = self._template.tokenizer_for_export(self._strings_are_turns)
        tokenizer.model_max_length = self.context  # So that it cuts texts as it did in training.
        return tokenizer

    def encode(self, reply: Reply) -> tuple[Tokens, set[str]]:
        """The tokens, and what was cut to make them fit: the prompt's start first, then the reply's end."""
        tokens = self._whole(reply)
        excess = len(tokens) - self.context
        if excess <= 0:
            return tokens, set()
        opening = shared_length(tokens, self._tokens.opening)
        prompt_length = shared_length(tokens, self._whole(Reply(reply.prompt, "")))
        cut = max(min(excess, prompt_length - opening), 0)
        tokens = tokens[:opening] + tokens[opening + cut :]
        if cut < excess:
            tokens = tokens[: self.context - len(self._tokens.closing)] + self._tokens.closing
        return tokens, cuts_made(cut, excess)

    def _whole(self, reply: Reply) -> Tokens:
        prompt, tokens = reply.prompt, self._tokens
        with naming(prompt):
            if self._strings_are_turns or has_turns(reply):
                return tokens.ids(self._template.render(prompt, [*prompt.messages, *reply.turns], False))
            space = "" if tokens.joins_cleanly(prompt.text, reply.text) else " "
            return tokens.opening + tokens.ids(prompt.text + space + reply.text) + tokens.closing
