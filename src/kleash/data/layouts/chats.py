"""Conversations in their several dialects, as the messages that chat templates take."""

import re
from collections.abc import Mapping
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import as_list, as_text, decoded, is_blank, shown
from kleash.data.limits import BadRow
from kleash.data.records import Chat, Message

_SPEAKERS = {
    "user": ("user", "human", "prompter"),
    "assistant": ("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "model", "ai", "functioncall"),
    "system": ("system", "developer"),
    "tool": ("tool", "observation", "function", "functionresponse", "ipython"),
}
_ROLE_OF = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEMPLATE_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")
_SERIALIZED_CHAT = re.compile(r"""\s*\[\s*\{\s*["'](?:role|content|from|value)["']\s*:""")
_SERIALIZED_MESSAGE = re.compile(
    r"""\{["'](?:from|role)["']: ?["'](?:gpt|assistant)["'], ?["'](?:value|content)"""
)


def text_or_chat(value: Any, column: str) -> str | Chat:
    if isinstance(value, str):
        if _SERIALIZED_CHAT.match(value) or _SERIALIZED_MESSAGE.match(value):
            found = decoded(value)
            first = found[0] if isinstance(found, list) else found
            if isinstance(first, dict) and ("role" in first or "from" in first):
                return as_chat(found, column)
        return as_text(value, column)
    value = decoded(value)
    return as_chat(value, column) if isinstance(value, list | tuple | Mapping) else as_text(value, column)


def as_chat(value: Any, column: str) -> Chat:
    if is_blank(value):
        return ()
    value = decoded(value)
    return tuple(
        _message(turn, column) for turn in ([value] if isinstance(value, Mapping) else as_list(value, column))
    )


def _message(turn: Any, column: str) -> Message:
    # Parquet gives every message every key, so a null is a key that was not there.
    keys = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    speaker = keys.get("role") or keys.get("from")
    has_content = any(key in keys for key in ("content", "value", "text", "tool_calls", "function_call"))
    if not isinstance(speaker, str) or not has_content:
        raise BadRow(
            "not a message", f'"{column}" holds {shown(turn)}; expected a message with role and content'
        )
    if plain(speaker) not in _ROLE_OF:
        raise BadRow(
            "unknown role",
            f'"{column}" has the role {shown(speaker)}; expected user, assistant, system or tool',
        )
    content = next((keys[key] for key in ("content", "value", "text") if keys.get(key) is not None), "")
    calls = keys.get("tool_calls")
    calls = keys.get("function_call") if calls is None else calls
    if plain(speaker) == "functioncall":
        content, calls = "", content
    message: Message = {"role": _ROLE_OF[plain(speaker)], "content": _content(content, column)}
    if calls := decoded(calls):
        message["tool_calls"] = [
            _call(call, column) for call in (calls if isinstance(calls, list) else [calls])
        ]
    if len(keys) > 2:
        message.update({key: keys[key] for key in _TEMPLATE_KEYS if not is_blank(keys.get(key))})
    return message


def _content(content: Any, column: str) -> str:
    if not isinstance(content, list | tuple):
        return as_text(content, column)
    texts = [part.get("text") if isinstance(part, Mapping) else part for part in content]
    if not all(isinstance(text, str) for text in texts):
        raise BadRow("not text", f'"{column}" holds an image, a sound or a file; only text can be trained on')
    return "".join(as_text(text, column) for text in texts)


def _call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise BadRow(
            "bad tool call", f'"{column}" has the tool call {shown(call)}; expected name and arguments'
        )
    # OpenAI writes the arguments as a JSON string. Templates expect the object.
    named = {"name": function["name"], "arguments": decoded(function.get("arguments") or {})}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": named}


def as_tools(value: Any, column: str) -> tuple[Mapping[str, Any], ...]:
    tools = [] if value is None else [decoded(tool) for tool in as_list(value, column)]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("bad tool", f'"{column}" is {shown(value)}; expected a list of JSON schemas')
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


def unweighted(value: Any) -> set[int]:
    """The positions of the turns that OpenAI's `"weight": 0` keeps out of training."""
    turns = decoded(value)
    return {
        index
        for index, turn in enumerate(turns if isinstance(turns, list | tuple) else ())
        if turn.get("weight") == 0
    }


def user(text: str) -> Message:
    return {"role": "user", "content": text}


def assistant(text: str) -> Message:
    return {"role": "assistant", "content": text}


def as_completion(reply: str | Chat) -> str | Chat:
    """A reply that is one plain turn is its text, so that every layout gives the same record."""
    if isinstance(reply, str):
        return reply
    if len(reply) == 1 and reply[0]["role"] == "assistant" and len(reply[0]) == 2:
        return reply[0]["content"]
    return reply or ""


def is_empty(content: str | Chat) -> bool:
    if isinstance(content, str):
        return not content.strip()
    return not any(turn["content"].strip() or "tool_calls" in turn for turn in content)


def is_empty_reply(reply: str | Chat) -> bool:
    return is_empty(reply if isinstance(reply, str) else tuple(t for t in reply if t["role"] == "assistant"))


def last_reply(chat: Chat) -> int | None:
    return next((index for index in reversed(range(len(chat))) if chat[index]["role"] == "assistant"), None)
