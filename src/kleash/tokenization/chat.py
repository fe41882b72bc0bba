"""Text to a policy's tokens, and its tokens back to text."""

import copy
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from typing import Any, Self

from kleash.data.records import Comparison, Prompt, Reply
from kleash.errors import InputError
from kleash.runs.folder import Conventions, Rules
from kleash.settings.shared import Prompting
from kleash.terminal import warn
from kleash.tokenization.first_rules import FirstTurnWriter
from kleash.tokenization.sequences import Example, Tokens, shared_length
from kleash.tokenization.templates import ChatTemplate, UnusableRow, has_turns, transcript_template
from kleash.tokenization.text import TextTokenizer, Untokenizable, naming
from kleash.tokenization.turns import TurnWriter, has_system, prefill

_SHOWN = 20

# Enough of a prompt's end to hold a thinking tag, even at one token for each byte.
_TAG_TOKENS = 48


def turn_writer(
    template: ChatTemplate,
    tokenizer: Any,
    stop_tokens: Iterable[str],
    conventions: Conventions,
    system_prompt: str | None = None,
) -> TurnWriter:
    if conventions.rules is Rules.FIRST:
        return FirstTurnWriter(template, tokenizer, stop_tokens)
    return TurnWriter(template, tokenizer, stop_tokens, system_prompt)


class ChatTokenizer:
    def __init__(
        self,
        tokenizer: Any,
        prompting: Prompting,
        eos_ids: Iterable[int],
        context: int,
        embeddings: int | None = None,
        train_on: Sequence[Prompt | Reply | Comparison] = (),
        conventions: Conventions | None = None,
    ) -> None:
        """If any record in `train_on` is a chat, every string is a user turn, as it will be in the export."""
        self.pretrained = tokenizer
        self.context = context
        self.conventions = conventions or Conventions()
        self._first_rules = self.conventions.rules is Rules.FIRST
        self._tokens = tokens = TextTokenizer(tokenizer, embeddings)
        self.vocabulary = tokens.vocabulary
        self.ids, self._opening = tokens.ids, tokens.opening
        known = tuple(
            i for i in (tokenizer.eos_token_id, *eos_ids) if i is not None and 0 <= i < self.vocabulary
        )
        stand_in = transcript_template(tokens.spelled(self._opening), tokens.spelled(known[:1]), "")
        self.template = ChatTemplate(tokenizer, stand_in, prompting.template_options, self.conventions)
        self._special = {i for i, token in tokenizer.added_tokens_decoder.items() if token.special}
        stop_tokens = [tokens.spelled((i,)) for i in known if i in tokenizer.added_tokens_decoder]
        self.writer = turn_writer(
            self.template, tokenizer, stop_tokens, self.conventions, prompting.system_prompt
        )
        self._has_system_prompt = prompting.system_prompt is not None
        self.stop_ids: Tokens = tuple(dict.fromkeys([*known, *self._end_of_turn()]))
        # Other special tokens, such as the tags around thinking, mean something to a reward.
        self._unwritten = {*self.stop_ids, tokenizer.bos_token_id, tokenizer.pad_token_id, tokens.unknown}
        has_chats = self.template.is_own or any(map(has_turns, train_on))
        self._strings_are_turns = {"chat": True, "raw": False, "auto": has_chats}[prompting.prompt_format]
        if not self._strings_are_turns:
            warn_of_missing_spaces(train_on)
        self.require_use_of_system_prompt(
            [one if isinstance(one, Prompt) else one.prompt for one in train_on]
        )

    def require_use_of_system_prompt(self, prompts: Sequence[Prompt]) -> None:
        if not self._has_system_prompt or not prompts:
            return
        if raw := next((prompt for prompt in prompts if not self.is_chat(prompt)), None):
            raise InputError(
                f"--system-prompt needs chats, but {raw.place or 'a prompt'} is raw text to continue. Pass "
                "--prompt-format chat, or put the words in the prompts."
            )
        if all(map(has_system, prompts)):
            raise InputError(
                "--system-prompt would do nothing, since every prompt has a system message of its own. "
                "Leave it out, or remove those."
            )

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
        """What the model reads, special tokens of the template included. A raw prompt stays as it is."""
        return self.writer.prompt(prompt) if self.is_chat(prompt) else prompt.text

    def end_token(self, prompt: Prompt) -> str:
        """The token that ends a reply to this prompt in training."""
        closing = self.ids(self.writer.after_answer) if self.is_chat(prompt) else ()
        return self._tokens.spelled(next(((i,) for i in closing if i in self.stop_ids), self.stop_ids[:1]))

    def find_stop(self, text: str) -> int | None:
        """Where the first stop token stands in a template's text."""
        stops = [self._tokens.spelled((stop,)) for stop in self.stop_ids]
        return min((text.index(stop) for stop in stops if stop in text), default=None)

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
        prompt, continuation = reply.prompt, self._tokens.continuation
        if not self.is_chat(prompt) and isinstance(reply.completion, str):
            # With no prompt, a text begins as it did in pretraining: after BOS, or after the last one's end.
            ids = self.prompt(prompt) if prompt.text else self._opening or self.stop_ids[:1]
            return [Example.of(ids, self._terminated(continuation(prompt.text, self._raw_reply(reply))))]
        # What a template writes after the end token is no part of the reply, even if it is the next header.
        end = "" if self._first_rules else self.end_token(prompt)
        surplus = end and self.writer.after_answer.partition(end)[2]
        examples: list[Example] = []
        for opened, text in self.writer.assistant_turns(reply):
            example = Example.of(
                self.ids(opened), self._terminated(continuation(opened, text.removesuffix(surplus)))
            )
            if examples and example.tokens[: len(examples[-1].tokens)] == examples[-1].tokens:
                example = Example(example.tokens, [*examples.pop().trained, *example.trained])
            examples.append(example)
        return examples

    def _raw_reply(self, reply: Reply) -> str:
        """Escaped, except for a stop token at its end. A text with no prompt carries its own formatting."""
        if not reply.prompt.text:
            return reply.text
        words = reply.text.rstrip()
        for stop in self.stop_ids:
            words = words.removesuffix(self._tokens.spelled((stop,)))
        return self.writer.control.escape(words) + reply.text[len(words) :]

    def continues_text(self, prompt: Prompt) -> bool:
        """Whether a reply goes on from the prompt's last word, and does not begin a turn."""
        return not self.is_chat(prompt) or (bool(prefill(prompt)) and not self._first_rules)

    def reply_text(self, prompt_ids: Tokens, reply_ids: Sequence[int], continues_text: bool) -> str:
        """A continuation is decoded after its prompt, which decides whether it begins with a space."""
        lead = prompt_ids[-4:] if continues_text else ()
        before, whole = self._decode(lead), self._decode((*lead, *reply_ids))
        if not continues_text and self.writer.before_answer == " ":
            return whole.removeprefix(" ")
        return whole[len(before) :] if whole.startswith(before) else self._decode(reply_ids)

    def thinking_opener(self, prompt_ids: Tokens) -> str:
        """The tag with which the prompt has opened the reply's thinking, or "". A reward needs to see it."""
        return (
            ""
            if self._first_rules
            else self.writer.thinking.left_open(self._decode(prompt_ids[-_TAG_TOKENS:]))
        )

    def token_texts(
        self, prompt_ids: Tokens, reply_ids: Tokens, continues_text: bool, text: str
    ) -> tuple[str, ...]:
        """`text` cut into one piece for each token. Part of a character, or a stop token, gets ""."""
        ends, end = [0], len(self.thinking_opener(prompt_ids))
        start = done = 0  # Only the tokens since the last piece but one are decoded, to keep the cost linear.
        for count in range(1, len(reply_ids)):
            seen, now = (
                self.reply_text(prompt_ids, reply_ids[start:stop], continues_text) for stop in (done, count)
            )
            piece = now[len(seen) :]
            if piece and not piece.endswith("\ufffd"):
                start, done = done, count
                end += shared_length(piece, text[end : end + len(piece)])
            ends.append(end)
        return tuple(text[begin:stop] for begin, stop in pairwise([*ends, len(text)]))

    def _decode(self, ids: Sequence[int]) -> str:
        shown = [i for i in ids if i not in self._unwritten or i not in self._special]
        return self.pretrained.decode(
            shown, skip_special_tokens=self._first_rules, clean_up_tokenization_spaces=False
        )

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

    def _end_of_turn(self) -> Tokens:
        """The special token with which the template closes a reply. Configs often fail to list it."""
        try:
            first = self.ids(self.writer.after_answer.removeprefix(self.writer.footer).strip())[:1]
        except Untokenizable:
            return ()
        return first if first and first[0] in self._special - {self._tokens.unknown} else ()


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
    glued = [reply for reply in replies if lacks_space(reply)]
    if 2 * len(glued) > len(replies):
        first = glued[0]
        warn(
            f"{len(glued):,} of {len(replies):,} replies follow their prompt with no space, as in "
            f"{first.prompt.text[-_SHOWN:] + first.text[:_SHOWN]!r} ({first.prompt.place}). "
            "Begin each with a space, or pass --prompt-format chat to make them turns of a conversation."
        )


def lacks_space(reply: Reply) -> bool:
    prompt, text = reply.prompt.content, reply.completion
    return (
        isinstance(prompt, str)
        and isinstance(text, str)
        and bool(_ENDS_A_WORD.match(prompt[-1:]) and _WORDS.match(text))
    )
