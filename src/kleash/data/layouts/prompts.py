"""A row's prompt, from its text or conversation and the columns that add to it."""

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from kleash.data.columns import plain
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts.cells import Cells, Parsed, as_list, as_text, shown
from kleash.data.layouts.chats import (
    as_chat,
    as_tools,
    assistant,
    is_empty,
    last_reply,
    text_of,
    text_or_chat,
    user,
)
from kleash.data.layouts.implicit import open_transcript
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.data.records import Chat, Message, Prompt


def explicit_prompt(cells: Cells) -> str | Chat:
    """What the prompt's own column holds, with Alpaca's input joined to it as LLaMA-Factory does."""
    if not cells.has("prompt"):
        return as_chat(cells.need("messages"), cells.name("messages")) if cells.has("messages") else ""
    content = text_or_chat(cells.need("prompt"), cells.name("prompt"))
    if isinstance(content, str) and (extra := cells.get("input")) is not None:
        return "\n".join(filter(None, [content, as_text(extra, cells.name("input"))]))
    return content


def as_turns(content: str | Chat) -> Chat:
    return (user(content),) if isinstance(content, str) else content


def build_prompt(cells: Cells, content: str | Chat, may_be_empty: bool = False) -> Prompt:
    if is_empty(content) and not may_be_empty:
        raise BadRow("empty prompt", "the prompt is empty")
    if (history := cells.get("history")) is not None and (
        earlier := _history(history, cells.name("history"))
    ):
        content = earlier + as_turns(content)
    if (system := cells.get("system")) is not None:
        turns = as_turns(content)
        # A conversation's own system turn overrides the column.
        if turns[0]["role"] != "system":
            content = ({"role": "system", "content": text_of(system, cells.name("system"))}, *turns)
    tools = as_tools(cells.get("tools"), cells.name("tools")) if cells.has("tools") else ()
    # A conversation that is split between two of the assistant's turns leaves no prefill.
    last = as_turns(content)[-1:]
    ends_turn = last_reply(last) == 0 and last != as_turns(explicit_prompt(cells))[-1:]
    return Prompt(content, tools, cells.rest, cells.place, ends_turn)


def _history(value: Any, column: str) -> Chat:
    turns: list[Message] = []
    for exchange in as_list(value, column):
        if isinstance(exchange, dict):
            turns += as_chat(exchange, column)
        elif isinstance(exchange, list | tuple) and len(exchange) == 2:
            turns += [user(as_text(exchange[0], column)), assistant(as_text(exchange[1], column))]
        else:
            raise BadRow("bad history", f'"{column}" holds {shown(exchange)}; expected [prompt, reply]')
    return tuple(turns)


def parse_prompt(cells: Cells) -> Parsed:
    content = explicit_prompt(cells)
    # A whole conversation is a prompt up to its final reply.
    ends_on_reply = not isinstance(content, str) and last_reply(content) == len(content) - 1
    if ends_on_reply and not cells.has("prompt") and not ends_on_prefill(cells.need("messages")):
        content = content[:-1]
    return Parsed((build_prompt(cells, content),))


def parse_task(parse: Callable[[Cells], Parsed], cells: Cells) -> Parsed:
    """For an environment, whose `reset` may supply the prompt, and gets every column as it does in TRL."""
    try:
        parsed = parse(cells)
    except BadRow as problem:
        if problem.reason not in ("empty prompt", "missing column"):
            raise
        parsed = Parsed((build_prompt(cells, (user(""),), may_be_empty=True),))
    # `generate` writes these columns beside the prompt, where a history would be read into it once more.
    left_out = ("prompt", plain(cells.name("history")) if cells.has("history") else "")
    columns = {str(name): value for name, value in cells.row.items() if plain(name) not in left_out}
    tasks = (replace(one, columns=columns) for one in parsed.records if isinstance(one, Prompt))
    return parsed._replace(records=tuple(tasks))


def ends_on_prefill(messages: Any) -> bool:
    """DeepSeek's and Mistral's APIs mark a reply's opening words as a "prefix", and Kimi's as "partial"."""
    is_marked = any(value_at(messages, f"-1.{key}") is True for key in ("prefix", "partial"))
    return is_marked and not first_rules_apply()


def parse_compared_prompt(cells: Cells) -> Parsed:
    """Beside replies that are compared, a transcript is a conversation, as it is when those are read."""
    turns = open_transcript(explicit_prompt(cells))
    return Parsed((build_prompt(cells, turns),)) if turns else parse_prompt(cells)


def parse_first_turn(cells: Cells) -> Parsed:
    """Chatbot Arena and MT-Bench list the user's turns. Only the first stands without a reply."""
    turns = as_list(cells.need("prompt"), cells.name("prompt"))
    prompt = build_prompt(cells, as_text(turns[0], cells.name("prompt")) if turns else "")
    return Parsed((prompt,), cut="only the first turn is the prompt" if len(turns) > 1 else None)
