"""A prompt and its reply as a classifier's tokens."""

import copy
from collections.abc import Iterable
from typing import Any, Self

from kleash.data.records import Comparison, Reply
from kleash.errors import InputError
from kleash.runs.folder import Conventions, Rules
from kleash.settings.shared import RewardFormat
from kleash.tokenization.chat import turn_writer
from kleash.tokenization.sequences import Example, Tokens, cuts_made, shared_length
from kleash.tokenization.templates import ChatTemplate, has_turns, transcript_template
from kleash.tokenization.text import TextTokenizer, naming

_FORMAT_KEY = "kleash_reward_format"
"""In the tokenizer's config of a model that `kleash reward` made."""


class ClassifierTokenizer:
    """Gives a classifier its input in one of the formats of --reward-format."""

    def __init__(self, tokenizer: Any, context: int, embeddings: int) -> None:
        self.pretrained, self.context = tokenizer, context
        self.text = TextTokenizer(tokenizer, embeddings)
        self.vocabulary = self.text.vocabulary
        self.known_format: RewardFormat | None = tokenizer.init_kwargs.get(_FORMAT_KEY) or (
            "template" if tokenizer.chat_template else None
        )
        """The format that the model was trained on, if its files tell."""
        self._use(self.known_format or "plain", Conventions())

    def with_format(self, format_: RewardFormat, conventions: Conventions, flag: str) -> Self:
        if format_ == "template" and not self.pretrained.chat_template:
            raise InputError(
                f"{flag} template: the model has no chat template. Choose pair, transcript or plain."
            )
        changed = copy.copy(self)
        changed._use(format_, conventions)
        return changed

    def _use(self, format_: RewardFormat, conventions: Conventions) -> None:
        text = self.text
        stand_in = transcript_template(text.spelled(text.opening), "", text.spelled(text.closing))
        template = ChatTemplate(self.pretrained, stand_in, {}, conventions, use_own=format_ == "template")
        self.format, self._writer = format_, turn_writer(template, self.pretrained, (), conventions)
        self._stores_format = conventions.rules > Rules.FIRST

    def for_training(
        self, pairs: Iterable[Comparison], context: int, format_: RewardFormat, conventions: Conventions
    ) -> Self:
        """A copy for these pairs. If any is a chat, every string is a turn, as it will be in the export."""
        if format_ == "auto":
            format_ = self.known_format or "plain"
            format_ = "transcript" if format_ == "plain" and any(map(has_turns, pairs)) else format_
        fitted = self.with_format(format_, conventions, "--reward-format")
        fitted.context = context
        return fitted

    def for_export(self) -> Any:
        tokenizer = self._writer.template.tokenizer_for_export(self.format == "transcript")
        tokenizer.model_max_length = self.context  # So that it cuts texts as it did in training.
        if self._stores_format:
            tokenizer.init_kwargs[_FORMAT_KEY] = "template" if self.format == "transcript" else self.format
        return tokenizer

    def encode(self, reply: Reply) -> tuple[Tokens, set[str]]:
        """The tokens, and what was cut to make them fit: the prompt's start first, then the reply's end."""
        tokens = self._whole(reply)
        excess = len(tokens) - self.context
        if excess <= 0:
            return tokens, set()
        if self.format == "pair":
            before, _, closing = self.text.pair_specials
            opening, prompt_length = len(before), len(before) + len(self._pair(reply)[0])
        else:
            opening, closing = shared_length(tokens, self.text.opening), self.text.closing
            prompt_length = shared_length(tokens, self._whole(Reply(reply.prompt, "")))
        cut = max(min(excess, prompt_length - opening), 0)
        tokens = tokens[:opening] + tokens[opening + cut :]
        if cut < excess:
            tokens = tokens[: self.context - len(closing)] + closing
        return tokens, cuts_made(cut, excess)

    def token_types(self, tokens: Tokens) -> Tokens | None:
        """Which text of a pair each token belongs to, for the models that ask, such as BERT."""
        if self.format != "pair" or "token_type_ids" not in self.pretrained.model_input_names:
            return None
        before, between, _ = self.text.pair_specials
        # The texts are escaped, so the first separator is the real one. A self-check's tokens have none.
        rest = tokens[len(before) :]
        first = (
            len(before) + rest.index(between[0]) + len(between)
            if between and between[0] in rest
            else len(tokens)
        )
        return tuple(self.text.second_token_type * (index >= first) for index in range(len(tokens)))

    def _pair(self, reply: Reply) -> tuple[Tokens, Tokens]:
        escape = self._writer.control.escape
        return self.text.ids(escape(reply.prompt.text)), self.text.ids(escape(reply.text))

    def _whole(self, reply: Reply) -> Tokens:
        prompt, text = reply.prompt, self.text
        with naming(prompt):
            if self.format == "pair":
                (before, between, after), (first, second) = text.pair_specials, self._pair(reply)
                return before + first + between + second + after
            if self.format != "plain" or has_turns(reply):
                return text.ids(self._writer.conversation(reply))
            words = self._writer.control.escape(reply.text)
            space = "" if text.joins_cleanly(prompt.text, words) else " "
            return text.opening + text.ids(prompt.text + space + words) + text.closing


class ScoredTokens(tuple[int, ...]):
    """Tokens that also say which of them are the reply's."""

    example: Example


class ImplicitTokenizer(ClassifierTokenizer):
    """For an implicit reward model, which scores each token of the reply, and the choice to end it."""

    def _use(self, format_: RewardFormat, conventions: Conventions) -> None:
        if format_ == "pair":
            raise InputError(
                "An implicit reward model reads one text, not a pair. Choose the format template, "
                "transcript or plain."
            )
        if not self.text.closing and (end := self.pretrained.eos_token_id) is not None:
            self.text.closing = (end,)
        super()._use(format_, conventions)

    def encode(self, reply: Reply) -> tuple[Tokens, set[str]]:
        tokens, cuts = super().encode(reply)
        if len(tokens) < 2:
            return (), cuts
        # The reply begins where the text parts from that of another reply.
        whole, other = self._whole(reply), Reply(reply.prompt, "" if reply.text.strip() else self.text.word)
        reply_length = len(whole) - shared_length(whole, self._whole(other))
        # Nothing predicts the first token.
        first = max(len(tokens) - max(reply_length, 1), 1)
        scored = ScoredTokens(tokens)
        scored.example = Example(tokens, range(first, len(tokens)))
        return scored, cuts
