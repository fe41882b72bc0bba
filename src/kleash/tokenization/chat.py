"""Text to a policy's tokens, and its tokens back to text."""

import copy
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

from kleash.data.records import Comparison, Message, Prompt, Reply
from kleash.errors import InputError
from kleash.runs.folder import Rules
from kleash.settings.shared import Prompting
from kleash.terminal import warn
from kleash.tokenization.sequences import Example, Tokens, shared_length
from kleash.tokenization.templates import ChatTemplate, UnusableRow, has_turns, transcript_template
from kleash.tokenization.text import TextTokenizer, Untokenizable, naming

# Stands for a reply, to see what a template writes around one.
_MARK = "kleash"

_SHOWN = 20


class ChatTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        prompting: Prompting,
        eos_ids: Iterable[int],
        context: int,
        embeddings: int | None = None,
        train_on: Sequence[Prompt | Reply | Comparison] = (),
        rules: Rules = Rules.CURRENT,
    ) -> None:
        """If any record in `train_on` is a chat, every string is a user turn, as it will be in the export."""
        self.pretrained = tokenizer
        self.context = context
        self._rules = rules
        self._tokens = TextTokenizer(tokenizer, embeddings)
        self.vocabulary = self._tokens.vocabulary
        self.ids, self._opening = self._tokens.ids, self._tokens.opening
        known = tuple(
            i for i in (tokenizer.eos_token_id, *eos_ids) if i is not None and 0 <= i < self.vocabulary
        )
        stand_in = transcript_template(
            self._tokens.spelled(self._opening), self._tokens.spelled(known[:1]), ""
        )
        self.template = ChatTemplate(tokenizer, stand_in, prompting.template_options)
        before, after = self._around_a_reply()
        self._template_adds_space = before == " "
        self.stop_ids: Tokens = tuple(dict.fromkeys([*known, *self._end_of_turn(after)]))
        has_chats = self.template.is_own or any(map(has_turns, train_on))
        self._strings_are_turns = {"chat": True, "raw": False, "auto": has_chats}[prompting.prompt_format]
        if not self._strings_are_turns:
            warn_of_missing_spaces(train_on)

    def with_context(self, context: int) -> Self:
        """A copy whose texts must also fit in another model's context."""
        limited = copy.copy(self)
        limited.context = min(self.context, context)
        return limited

    def for_export(self) -> Any:
        return self.template.tokenizer_for_export(self._strings_are_turns)

    def is_chat(self, prompt: Prompt) -> bool:
        return self._strings_are_turns or not isinstance(prompt.content, str)

    def prompt_text(self, prompt: Prompt) -> str:
        """What the model reads, special tokens of the template included."""
        return self.template.render(prompt, prompt.messages, True) if self.is_chat(prompt) else prompt.text

    def prompt(self, prompt: Prompt) -> Tokens:
        with naming(prompt):
            ids = self.ids(self.prompt_text(prompt))
        if not ids:
            raise UnusableRow(prompt, "the prompt has no tokens", "Fill it in or remove the row.")
        # A template writes its own BOS, and so may the text.
        has_opening = self.is_chat(prompt) or ids[: len(self._opening)] == self._opening
        return ids if has_opening else self._opening + ids

    def examples(self, reply: Reply) -> list[Example]:
        """The assistant's turns with one terminator each, after exactly the tokens that a sampler would see.

        That is one example, unless the template rewrites earlier turns, as some do to drop their thinking.
        """
        with naming(reply.prompt):
            return self._examples(reply)

    def _examples(self, reply: Reply) -> list[Example]:
        prompt = reply.prompt
        if not self.is_chat(prompt) and isinstance(reply.completion, str):
            # With no prompt, a text begins as it did in pretraining: after BOS, or after the last one's end.
            ids = self.prompt(prompt) if prompt.text else self._opening or self.stop_ids[:1]
            return [Example.of(ids, self._terminated(self._continuation(prompt.text, reply.completion)))]
        turns = [*prompt.messages, *reply.turns]
        first = 1 if reply.whole_conversation else len(prompt.messages)
        examples: list[Example] = []
        for index in range(first, len(turns)):
            if turns[index]["role"] == "assistant":
                example = self._turn(prompt, turns[:index], turns[index])
                if examples and example.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                    example = Example(example.tokens, [*examples.pop().trained, *example.trained])
                examples.append(example)
        return examples

    def reply_text(self, prompt_ids: Tokens, reply_ids: Sequence[int], is_chat: bool) -> str:
        """A raw continuation is decoded after its prompt, which decides whether it begins with a space."""
        lead = () if is_chat else prompt_ids[-4:]
        before, whole = self._decode(lead), self._decode((*lead, *reply_ids))
        if is_chat and self._template_adds_space:
            return whole.removeprefix(" ")
        return whole[len(before) :] if whole.startswith(before) else self._decode(reply_ids)

    def token_texts(self, prompt_ids: Tokens, reply_ids: Tokens, is_chat: bool, text: str) -> tuple[str, ...]:
        """`text` cut into one piece for each token. Part of a character, or a stop token, gets ""."""
        ends = [0]
        for count in range(1, len(reply_ids)):
            so_far = self.reply_text(prompt_ids, reply_ids[:count], is_chat)
            ends.append(max(shared_length(so_far, text), ends[-1]))
        return tuple(text[start:end] for start, end in pairwise([*ends, len(text)]))

    def _decode(self, ids: Sequence[int]) -> str:
        return self.pretrained.decode(list(ids), skip_special_tokens=True, clean_up_tokenization_spaces=False)

    def _turn(self, prompt: Prompt, history: Sequence[Message], turn: Message) -> Example:
        opened = self.template.render(prompt, history, True)
        whole = self.template.render(prompt, [*history, turn], False)
        text = whole[len(opened) :]
        if not whole.startswith(opened):
            # The template opens a reply with a thinking tag or the like, and drops it from a finished one.
            marked = self.template.render(prompt, [*history, {**turn, "content": _MARK}], False)
            tag = opened[shared_length(opened, marked) :]
            text = turn["content"].removeprefix(tag) + marked.rpartition(_MARK)[2]
        reply = self._terminated(self._continuation(opened, text))
        return Example.of(self.ids(opened), reply)

    def _continuation(self, before: str, text: str) -> Tokens:
        """The ids of `text` when it follows `before`, whose own ids must not change."""
        # Where a token would span the join, follow a new line instead: encoded on its own, the text
        # would gain a leading space from some tokenizers.
        for lead in (before, "\n") if self._tokens.joins_cleanly(before, text) else ("\n",):
            lead_ids, ids = self.ids(lead), self.ids(lead + text)
            if ids[: len(lead_ids)] == lead_ids:
                return ids[len(lead_ids) :]
        return self.ids(text)

    def _terminated(self, ids: Tokens) -> Tokens:
        """End on exactly one stop token: the template's if it wrote one, without what follows it."""
        if not self.stop_ids:
            raise InputError("The model has no end-of-sequence token. Set eos_token in its tokenizer.")
        end = None
        for index in reversed(range(len(ids))):
            if ids[index] in self.stop_ids:
                end = index
            elif self.pretrained.decode([ids[index]]).strip():
                break
        return (*ids, self.stop_ids[0]) if end is None else ids[: end + 1]

    def _around_a_reply(self) -> tuple[str, str]:
        """What the template writes before and after a reply's words, from where the sampler takes over."""
        question, answer = Prompt("?"), {"role": "assistant", "content": _MARK}
        try:
            opened = self.template.render(question, question.messages, True)
            whole = self.template.render(question, [*question.messages, answer], False)
        except UnusableRow:
            return "", ""
        before, _, after = whole.removeprefix(opened).rpartition(_MARK)
        return before, after

    def _end_of_turn(self, closing: str) -> Tokens:
        """The special token with which the template closes a reply. Configs often fail to list it."""
        try:
            first = self.ids(closing.strip())[:1]
        except Untokenizable:
            return ()
        special = {i for i, token in self.pretrained.added_tokens_decoder.items() if token.special}
        return first if first and first[0] in special - {self._tokens.unknown} else ()


# Two words, so that a script written without spaces is left alone.
_WORDS = re.compile(r"\w\S* \w")

_ENDS_A_WORD = re.compile(r"[\w.,!?:;)]")


def warn_of_missing_spaces(records: Iterable[Prompt | Reply | Comparison]) -> None:
    """For replies that continue their prompt. A few may rightly finish its last word, but not most."""
    replies = [
        reply
        for record in records
        if not isinstance(record, Prompt)
        for reply in (record.replies if isinstance(record, Comparison) else [record])
    ]
    glued = [reply for reply in replies if _lacks_space(reply)]
    if 2 * len(glued) > len(replies):
        first = glued[0]
        warn(
            f"{len(glued):,} of {len(replies):,} replies follow their prompt with no space, as in "
            f"{first.prompt.text[-_SHOWN:] + first.text[:_SHOWN]!r} ({first.prompt.place}). "
            "Begin each with a space, or pass --prompt-format chat to make them turns of a conversation."
        )


def _lacks_space(reply: Reply) -> bool:
    prompt, text = reply.prompt.content, reply.completion
    return (
        isinstance(prompt, str)
        and isinstance(text, str)
        and bool(_ENDS_A_WORD.match(prompt[-1:]) and _WORDS.match(text))
    )
