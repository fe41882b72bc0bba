"""Conversations as text under `Rules.FIRST`, so that a run which began under them resumes on the same tokens.

They take a template's output as it comes: nothing is escaped, and a prefill is a finished turn.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from kleash.data.records import Message, Prompt, Reply
from kleash.tokenization.control import ControlTokens
from kleash.tokenization.sequences import shared_length
from kleash.tokenization.templates import MARK, ChatTemplate
from kleash.tokenization.turns import TurnWriter


class FirstTurnWriter(TurnWriter):
    def __init__(self, template: ChatTemplate, tokenizer: Any, stop_tokens: Iterable[str] = ()) -> None:
        super().__init__(template, tokenizer)
        self.control, self.footer = ControlTokens(()), ""

    def prompt(self, prompt: Prompt) -> str:
        return self.template.render(prompt, prompt.messages, True)

    def conversation(self, reply: Reply) -> str:
        return self.template.render(reply.prompt, self._turns(reply), False)

    def after_prompt(self, prompt_text: str, reply: str) -> str:
        return reply

    def turn(self, prompt: Prompt, history: Sequence[Message], turn: Message) -> tuple[str, str]:
        opened = self.template.render(prompt, history, True)
        whole = self.template.render(prompt, [*history, turn], False)
        if whole.startswith(opened):
            return opened, whole[len(opened) :]
        marked = self.template.render(prompt, [*history, {**turn, "content": MARK}], False)
        tag = opened[shared_length(opened, marked) :]
        return opened, turn["content"].removeprefix(tag) + marked.rpartition(MARK)[2]

    def _turns(self, reply: Reply) -> list[Message]:
        return [*reply.prompt.messages, *reply.turns]
