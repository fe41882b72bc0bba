"""Conversations as the text that a model reads and writes: thinking, prefills and control tokens."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any

from kleash.data.records import Message, Prompt, Reply
from kleash.tokenization.control import ControlTokens
from kleash.tokenization.templates import MARK, ChatTemplate, UnusableRow
from kleash.tokenization.thinking import (
    REASONING_KEYS,
    Parts,
    ThinkingTags,
    tags_from_rendering,
    tags_from_source,
)

# Marks where a prefill ends, in the text that a template makes of it.
_PREFILL_END = "\ufdd1"

_QUESTION = Prompt("?")

_ANSWER = {"role": "assistant", "content": MARK}


def prefill(prompt: Prompt) -> str | None:
    """The opening words of the reply, if the prompt ends on an assistant's turn."""
    last = prompt.messages[-1]
    is_open = last["role"] == "assistant" and not last.get("tool_calls") and not prompt.ends_turn
    return last["content"] if is_open else None


def has_system(prompt: Prompt) -> bool:
    return prompt.messages[0]["role"] in ("system", "developer")


class TurnWriter:
    """Many templates write a finished turn differently from one that is being sampled. This reconciles them.

    Its texts are for `TextTokenizer`, since control tokens that a message spells are escaped in them.
    """

    def __init__(
        self,
        template: ChatTemplate,
        tokenizer: Any,
        stop_tokens: Iterable[str] = (),
        system_prompt: str | None = None,
    ) -> None:
        self.template = template
        self._system = [] if system_prompt is None else [{"role": "system", "content": system_prompt}]
        opened, finished = self._try([], True), self._try([_ANSWER], False)
        plain, self.after_answer = (
            finished.rpartition(MARK)[0],
            finished.removeprefix(opened).rpartition(MARK)[2],
        )
        self.before_answer = plain[len(opened) :] if plain.startswith(opened) else ""
        self.thinking = self._find_thinking(opened, plain)
        tags = {self.thinking.opener.strip(), self.thinking.closer.strip()}
        # A system prompt may name the thinking tags. In a reply, only those around its thinking are tags.
        self.control = ControlTokens({*self._structural_tokens(tokenizer), *stop_tokens} - tags)
        self._in_reply = (
            ControlTokens(self.control.tokens | tags) if self.thinking.in_template else self.control
        )

        # Where thinking is a message of its own, the token that ends a message does not end the reply.
        mid_reply = (token for token in self.control.tokens if token in self.thinking.closer)
        self.footer = next((token for token in mid_reply if self.after_answer.startswith(token)), "")

    def prompt(self, prompt: Prompt) -> str:
        """Up to where the model takes over."""
        if prefill(prompt) is None:
            return self.render(prompt, prompt.messages, True)
        *history, last = prompt.messages
        if not last["content"]:
            return self.render(prompt, history, True)
        return self.turn(prompt, history, _continued(last, {"content": ""}))[0]

    def assistant_turns(self, reply: Reply) -> list[tuple[str, str]]:
        """For each turn to train, what the model reads and what it should write."""
        turns = self._turns(reply)
        first = 1 if reply.whole_conversation else len(turns) - len(reply.turns)
        return [
            self.turn(reply.prompt, turns[:index], turns[index])
            for index in range(first, len(turns))
            if turns[index]["role"] == "assistant"
        ]

    def conversation(self, reply: Reply) -> str:
        """A finished conversation, as a classifier reads it."""
        if reply.episode is not None:
            try:
                return self.conversation(replace(reply, episode=None))
            except (
                UnusableRow
            ):  # It was written for the policy's template, and this one has no place for tools.
                return self.conversation(_without_tools(reply, reply.episode.texts))
        # Without this, a policy could hide its reply from a template that drops all before a closing tag.
        turns = [self._message(turn, needs_opener=True) for turn in self._turns(reply)]
        return self.template.render(self._escaped(reply.prompt), turns, False).replace(_PREFILL_END, "")

    def after_prompt(self, prompt_text: str, reply: str) -> str:
        """A sampled reply as it followed the prompt: escaped, and without an opener that the prompt has."""
        header = self.before_answer if reply.startswith(self.before_answer) else ""
        parts = self._escaped_parts(self.thinking.split(reply.removeprefix(header)))
        if (opener := self.thinking.left_open(prompt_text)) and parts.opener:
            return "".join(parts).removeprefix(opener if reply.startswith(opener) else parts.opener)
        return header + "".join(parts)

    def turn(self, prompt: Prompt, history: Sequence[Message], turn: Message) -> tuple[str, str]:
        """What the model reads before an assistant's turn, and the turn as it should write it."""
        opened = self.render(prompt, history, True)
        whole = self.render(prompt, [*history, turn], False)
        parts, tags, text = self._parts(turn), self.thinking, whole[len(opened) :]
        is_left_open = tags.left_open(opened) and tags.closer.strip() not in text
        may_be_dropped = parts.has_thinking and tags.in_template and not tags.has_key
        if not whole.startswith(opened) or is_left_open or may_be_dropped:
            marked = self.render(prompt, [*history, {**_without_reasoning(turn), "content": MARK}], False)
            if turn.get("tool_calls"):  # Some templates write the calls before the turn's words.
                bare = self.render(prompt, [*history, {"role": "assistant", "content": MARK}], False)
                header, before_words = bare.rpartition(MARK)[0], marked.rpartition(MARK)[0]
                if before_words.startswith(header):
                    parts = parts._replace(answer=before_words.removeprefix(header) + parts.answer)
            opened, text = self._compose(opened, parts)
            text += marked.rpartition(MARK)[2] if MARK in marked else marked.removeprefix(opened)
        words, found, rest = text.partition(_PREFILL_END)
        return (opened + words, rest) if found else (opened, text)

    def _compose(self, opened: str, parts: Parts) -> tuple[str, str]:
        """The prompt, and a reply after it in which the thinking block is opened once and closed once."""
        tags = self.thinking
        if not parts.has_thinking:
            return opened, (tags.closer if tags.left_open(opened) else self.before_answer) + parts.answer
        rest = parts.reasoning + tags.closer.strip() + parts.answer
        if opener := tags.left_open(opened):
            return opened, rest.removeprefix(opener[len(opener.rstrip()) :])
        if empty_block := tags.left_closed(opened):
            if not parts.reasoning.strip():
                return opened, parts.answer.lstrip()
            opened = opened.removesuffix(empty_block)
        return opened, tags.opener.rstrip() + rest

    def _turns(self, reply: Reply) -> list[Message]:
        """The whole conversation, in which a prefill and its continuation are one turn."""
        history, (first, *others) = reply.prompt.messages, reply.turns
        words = prefill(reply.prompt)
        if words is None or reply.whole_conversation or first["role"] != "assistant":
            return [*history, first, *others]
        if opener := self.thinking.left_open(words):
            first = {**first, "content": first["content"].removeprefix(opener)}
        return [*history[:-1], _continued(history[-1], first) if words else first, *others]

    def render(self, prompt: Prompt, turns: Sequence[Message], open_reply: bool) -> str:
        messages = [self._message(turn) for turn in (*([] if has_system(prompt) else self._system), *turns)]
        return self.template.render(self._escaped(prompt), messages, open_reply)

    def _message(self, turn: Message, needs_opener: bool = False) -> Message:
        """The turn, escaped, with its reasoning where the template looks for it."""
        message = self._escaped_value(_without_reasoning(turn))
        if turn["role"] != "assistant":
            return message
        parts, tags = self._parts(turn, needs_opener), self.thinking
        if not parts.has_thinking:
            return {**message, "content": parts.answer}
        if tags.has_key:
            reasoning = dict.fromkeys(REASONING_KEYS, parts.reasoning.strip())
            return {**message, **reasoning, "content": parts.answer.lstrip()}
        if tags.in_template:
            parts = parts._replace(opener=tags.opener.rstrip(), closer=tags.closer.strip())
        return {**message, "content": "".join(parts)}

    def _parts(self, turn: Message, needs_opener: bool = False) -> Parts:
        tags, content = self.thinking, turn["content"].removesuffix(self.footer)
        parts = tags.split(content, needs_opener or not tags.in_template)
        if reasoning := next(filter(None, map(turn.get, REASONING_KEYS)), None):
            parts = tags.around(reasoning, content)
        elif parts.opener.strip() not in ("", tags.opener.strip()):  # Another model's tags.
            parts = tags.around(parts.reasoning.strip(), parts.answer.lstrip())
        elif not parts.has_thinking and self.before_answer.strip():
            # A sampled reply begins with the header of its answer, which the template writes again.
            parts = parts._replace(answer=content.removeprefix(self.before_answer))
        return self._escaped_parts(parts)

    def _escaped_parts(self, parts: Parts) -> Parts:
        escape = self._in_reply.escape
        return parts._replace(reasoning=escape(parts.reasoning), answer=escape(parts.answer))

    def _escaped(self, prompt: Prompt) -> Prompt:
        return replace(prompt, tools=tuple(self._escaped_value(prompt.tools))) if prompt.tools else prompt

    def _escaped_value(self, value: Any) -> Any:
        if isinstance(value, Mapping):
            return {self._escaped_value(key): self._escaped_value(item) for key, item in value.items()}
        if isinstance(value, list | tuple):
            return [self._escaped_value(item) for item in value]
        return self.control.escape(value) if isinstance(value, str) else value

    def _try(self, after: Sequence[Message], open_reply: bool, before: Sequence[Message] = ()) -> str:
        """What the template makes of one question and the given turns, or "" if it refuses them."""
        try:
            return self.template.render(_QUESTION, [*before, *_QUESTION.messages, *after], open_reply)
        except UnusableRow:
            return ""

    def _find_thinking(self, opened: str, plain: str) -> ThinkingTags:
        reasoned = self._try([{**_ANSWER, **dict.fromkeys(REASONING_KEYS, _PREFILL_END)}], False)
        before, found, rest = reasoned.partition(_PREFILL_END)
        if found and MARK in rest:
            return tags_from_rendering(opened, plain, before, rest.partition(MARK)[0])
        return tags_from_source(self.template.source, opened)

    def _structural_tokens(self, tokenizer: Any) -> set[str]:
        """The tokens that delimit turns. The tokenizer's other added tokens are words for data to use."""
        system, turns = [{"role": "system", "content": "?"}], [_ANSWER, *_QUESTION.messages]
        written = self._try(turns, True) + self._try([_ANSWER], False, system) + self.after_answer
        added = {
            token.content
            for token in tokenizer.added_tokens_decoder.values()
            if token.content in written or (token.special and token.content in self.template.source)
        }
        named = (getattr(tokenizer, f"{name}_token") for name in ("bos", "eos", "pad", "sep", "cls", "mask"))
        # Some tokenizers add ordinary words, which a template's own system prompt may well contain.
        return {token for token in added if not token.strip().isalnum()} | set(filter(None, named))


def _without_tools(reply: Reply, texts: Sequence[str]) -> Reply:
    """An episode in which calls are the text that the model wrote, and their results are the user's turns."""
    own, turns = iter(texts), list[Message]()
    for is_own, run in groupby(reply.turns, lambda turn: turn["role"] == "assistant"):
        content = next(own) if is_own else "\n".join(turn["content"] for turn in run)
        turns.append({"role": "assistant" if is_own else "user", "content": content})
    return Reply(replace(reply.prompt, tools=()), tuple(turns))


def _without_reasoning(turn: Message) -> Message:
    return {key: value for key, value in turn.items() if key not in REASONING_KEYS}


def _continued(start: Message, rest: Message) -> Message:
    return {**start, **rest, "content": start["content"] + _PREFILL_END + rest["content"]}
