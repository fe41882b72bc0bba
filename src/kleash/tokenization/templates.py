"""Chat templates: applying one without losing anything, and a plain one for models that have none."""

import copy
import json
import re
from collections.abc import Mapping, Sequence
from datetime import date
from functools import cache, partial
from pathlib import Path
from typing import Any

from jinja2 import Environment, TemplateError, TemplateSyntaxError

from kleash.data.records import Comparison, Message, Prompt, Reply
from kleash.data.sources.text import open_text
from kleash.errors import InputError, brief, suggest
from kleash.runs.folder import Conventions, Rules
from kleash.settings.base import PathSource

MARK = "kleash"
"""Stands for a message's text, to see what a template does with it."""

_GENERATION_TAG = re.compile(r"\{%-?\s*(end)?generation\s*-?%\}")


class UnusableRow(InputError):
    """A row that this model cannot take. `reason` is the same for every row with that fault."""

    def __init__(self, prompt: Prompt, reason: str, cure: str) -> None:
        super().__init__(f"{prompt.place or 'A prompt'}: {reason}. {cure}")
        self.reason = reason


def has_turns(record: Prompt | Reply | Comparison) -> bool:
    """Whether any part of it is messages rather than a string."""
    if isinstance(record, Comparison):
        return any(map(has_turns, record.replies))
    if isinstance(record, Reply):
        return has_turns(record.prompt) or not isinstance(record.completion, str)
    return not isinstance(record.content, str)


def read_template(file: PathSource) -> str:
    """The file of --chat-template."""
    path = Path(file).expanduser()
    if not path.is_file():
        raise InputError(
            f"--chat-template: there is no file {path}. Give a file that holds a Jinja template."
        )
    source = "".join(open_text(path, None).lines())
    if not re.search(r"\{[{%][^}]*\bmessages\b", source) or path.suffix == ".json":
        raise InputError(
            f"--chat-template {path} is not a Jinja template that reads `messages`. Give a file that holds "
            "only the template, like a model's chat_template.jinja."
        )
    try:
        # transformers adds loop controls, and a tag that marks the assistant's words.
        Environment(extensions=["jinja2.ext.loopcontrols"]).parse(_GENERATION_TAG.sub("", source))
    except TemplateSyntaxError as error:
        raise InputError(f"--chat-template {path}, line {error.lineno}: {error.message} Fix it.") from None
    return source


def transcript_template(opening: str, after_reply: str, closing: str) -> str:
    """The layout of hh-rlhf, "\\n\\nHuman: ...\\n\\nAssistant: ...", between the given special tokens."""
    opening, after_reply, closing = (
        f"{{{{ {json.dumps(text)} }}}}" for text in (opening, after_reply, closing)
    )
    return (
        opening + "{% if tools %}{{ '\\n\\nTools: ' + tools | tojson }}{% endif %}"
        "{% for turn in messages %}"
        "{{ '\\n\\n' + ('Human' if turn.role == 'user' else turn.role | capitalize) + ':' }}"
        "{% if turn.content %}{{ ' ' + turn.content }}{% endif %}"
        "{% if turn.tool_calls %}{{ ' ' + turn.tool_calls | tojson }}{% endif %}"
        "{% if turn.role == 'assistant' %}" + after_reply + "{% endif %}"
        "{% endfor %}"
        "{% if add_generation_prompt %}{{ '\\n\\nAssistant:' }}{% else %}" + closing + "{% endif %}"
    )


def transcript(prompt: Prompt) -> str:
    """A chat as text, up to its reply, where there is no policy to lend its template."""
    opened = _bare_template().render(messages=prompt.messages, tools=prompt.tools, add_generation_prompt=True)
    return f"{opened} "


@cache
def _bare_template() -> Any:
    environment = Environment()
    environment.filters["tojson"] = partial(json.dumps, ensure_ascii=False)  # Jinja's own escapes for HTML.
    return environment.from_string(transcript_template("", "", ""))


@cache
def _with_date(source: str, today: date) -> str:
    """The template with its date written in, so that prompts stay the same past midnight and on a resume."""
    call = r"""strftime_now\(\s*(["'])(.*?)\1\s*\)"""
    return re.sub(call, lambda found: found[1] + today.strftime(found[2]) + found[1], source)


class ChatTemplate:
    def __init__(
        self,
        tokenizer: Any,
        stand_in: str,
        options: Mapping[str, Any],
        conventions: Conventions,
        use_own: bool = True,
    ) -> None:
        self.is_own = use_own and bool(tokenizer.chat_template)
        self.source: str = tokenizer.get_chat_template() if self.is_own else ""
        self._stand_in = stand_in
        self._tokenizer = tokenizer
        self._options = dict(options)
        self._today = conventions.today
        self._checks_text = conventions.rules > Rules.FIRST
        self._roles_kept = {"assistant"}  # Many templates rightly drop the words beside a tool call.
        # Templates for multimodal models, such as SmolVLM's, may read content only as a list of parts.
        self._wants_parts = False
        if self._checks_text and not self._keeps_a_question():
            self._wants_parts = True
            self._wants_parts = self._keeps_a_question()
        for option in options:
            if option not in self.source:
                words = {word for word in self.source.replace("(", " ").split() if word.isidentifier()}
                raise InputError(
                    f'--template-options: the model has no chat template that uses "{option}".'
                    f"{suggest(option, words) or ' Leave it out.'}"
                )

    def tokenizer_for_export(self, strings_are_turns: bool) -> Any:
        """A model that learned the stand-in template keeps it."""
        tokenizer = copy.deepcopy(self._tokenizer)
        if strings_are_turns and not self.is_own:
            tokenizer.chat_template = self._stand_in
        return tokenizer

    def render(self, prompt: Prompt, turns: Sequence[Message], open_reply: bool) -> str:
        """The conversation as text; with `open_reply`, up to where the assistant's next turn begins."""
        text = self._apply(prompt, turns, prompt.tools, open_reply)
        # Many templates have no place for tools, and leave them out in silence.
        cure = "Use a model whose chat template handles tools, or teach it one with sft --chat-template."
        if prompt.tools and text == self._apply(prompt, turns, (), open_reply):
            raise UnusableRow(prompt, "the model's chat template drops tool definitions", cure)
        if any(turn.get("tool_calls") for turn in turns):
            bare = [{key: value for key, value in turn.items() if key != "tool_calls"} for turn in turns]
            try:
                dropped = text == self._apply(prompt, bare, prompt.tools, open_reply)
            except UnusableRow:  # It misses them, so it uses them.
                dropped = False
            if dropped:
                raise UnusableRow(prompt, "the model's chat template drops tool calls", cure)
        if self._checks_text:
            self._require_every_role(prompt, turns, open_reply)
        return text

    def _require_every_role(self, prompt: Prompt, turns: Sequence[Message], open_reply: bool) -> None:
        for role in sorted({turn["role"] for turn in turns if turn["content"]} - self._roles_kept):
            marked = [{**turn, "content": MARK if turn["role"] == role else "?"} for turn in turns]
            if MARK not in self._apply(prompt, marked, prompt.tools, open_reply):
                reason = f"the model's chat template drops the text of {role} turns"
                raise UnusableRow(prompt, reason, "Move that text into a user turn.")
            self._roles_kept.add(role)

    def _source_for(self, tools: list[Any] | None) -> str:
        """Some tokenizers have a second template for tools."""
        source = self._tokenizer.get_chat_template(tools=tools) if self.is_own else self._stand_in
        return _with_date(source, self._today)

    def _keeps_a_question(self) -> bool:
        question = Prompt(MARK)
        try:
            return MARK in self._apply(question, question.messages, (), True)
        except UnusableRow:
            return False

    def _apply(self, prompt: Prompt, turns: Sequence[Message], tools: Sequence[Any], open_reply: bool) -> str:
        if self._wants_parts:
            turns = [{**turn, "content": [{"type": "text", "text": turn["content"]}]} for turn in turns]
        try:
            return self._tokenizer.apply_chat_template(
                list(turns),
                tools=list(tools) or None,
                chat_template=self._source_for(list(tools) or None),
                add_generation_prompt=open_reply,
                tokenize=False,
                **self._options,
            )
        except (TemplateError, TypeError, ValueError) as error:
            reason = f"the model's chat template refuses the conversation ({brief(error)})"
            raise UnusableRow(prompt, reason, "Fix the row's turns.") from None
