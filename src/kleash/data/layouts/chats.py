"""Conversations in their several dialects, as the messages that chat templates take."""

import re
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

from kleash.data.columns import plain
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts.cells import as_list, as_text, decoded, is_blank, shown
from kleash.data.limits import BadRow
from kleash.data.padding import has_null_property, without_nulls, without_padding
from kleash.data.paths import value_at
from kleash.data.records import Chat, Message

# ShareGPT's and ms-swift's speakers whose whole message is a tool call.
_CALLERS = ("functioncall", "toolcall")
_SPEAKERS = {
    "user": ("user", "human", "prompter", "customer"),
    "assistant": (
        *("assistant", "gpt", "chatgpt", "bing", "bard", "bot", "chatbot", "agent", "model", "ai"),
        *_CALLERS,
    ),
    "system": ("system", "developer"),
    "tool": ("tool", "observation", "function", "functionresponse", "toolresponse", "ipython"),
}
_ROLE_OF = {name: role for role, names in _SPEAKERS.items() for name in names}
_TEMPLATE_KEYS = ("name", "tool_call_id", "reasoning_content", "thinking")
_CONTENT_KEYS = ("content", "value", "text", "parts")
_REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")
_TEXT_PARTS = (None, "text", "input_text", "output_text")
_CALL_PARTS = ("tool_call", "tool_use")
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


def role_of(speaker: Any) -> str | None:
    """The chat templates' name for a speaker, such as "user" for "Human"."""
    return _ROLE_OF.get(plain(speaker)) if isinstance(speaker, str) else None


def as_chat(value: Any, column: str) -> Chat:
    if is_blank(value):
        return ()
    value = decoded(value)
    turns = [value] if isinstance(value, Mapping) else as_list(value, column)
    # Data that has been through Arrow gives every message every key, the user's "tool_calls" included.
    is_padded = any(isinstance(turn, Mapping) and turn.get("tool_calls", ()) is None for turn in turns)
    return tuple(_message(without_padding(turn) if is_padded else turn, column) for turn in turns)


def _first_present(keys: Mapping[str, Any], names: Iterable[str]) -> Any:
    """Arrow gives every object every key, so a null is a key that was not there."""
    return next((keys[name] for name in names if keys.get(name) is not None), None)


def _message(turn: Any, column: str) -> Message:
    keys = {str(key).lower(): value for key, value in turn.items()} if isinstance(turn, Mapping) else {}
    speaker = keys.get("role") or keys.get("from")
    has_content = any(key in keys for key in (*_CONTENT_KEYS, "tool_calls", "function_call"))
    if not isinstance(speaker, str) or not has_content:
        raise BadRow(
            "not a message", f'"{column}" holds {shown(turn)}; expected a message with role and content'
        )
    if (role := role_of(speaker)) is None:
        raise BadRow(
            "unknown role",
            f'"{column}" has the role {shown(speaker)}; expected user, assistant, system or tool',
        )
    content, calls = (
        _first_present(keys, _CONTENT_KEYS),
        _first_present(keys, ("tool_calls", "function_call")),
    )
    if plain(speaker) in _CALLERS:
        content, calls = "", content
    parts = _read_content(content, column)
    message: Message = {"role": role, "content": parts.text}
    if not is_blank(calls) and (calls := decoded(calls)):
        parts.calls += calls if isinstance(calls, list) else [calls]
    if parts.calls:
        message["tool_calls"] = [_call(call, column) for call in parts.calls]
    if len(keys) > 2 or parts.reasoning:
        if not first_rules_apply():
            stated = (keys.get(key) for key in _REASONING_KEYS)
            texts = (text_of(one, column) for one in stated if isinstance(one, str | list))
            reasoning = next((text for text in texts if text.strip()), parts.reasoning)
            keys["reasoning_content"] = as_text(reasoning, column)
        message.update({key: keys[key] for key in _TEMPLATE_KEYS if not is_blank(keys.get(key))})
    return message


@dataclass(slots=True)
class _Content:
    text: str = ""
    reasoning: str = ""
    calls: list[Any] = field(default_factory=list)


def _read_content(content: Any, column: str) -> _Content:
    """A message's content is a string, a list of typed parts, or Arena-Hard's answer and thought."""
    if not isinstance(content, str):
        content = decoded(content)
    if isinstance(content, Mapping) and "answer" in content:
        return _Content(as_text(content["answer"], column), as_text(content.get("thought"), column))
    if not isinstance(content, list | tuple):
        return _Content(as_text(content, column))
    found = _Content()
    for part in content:
        keys = part if isinstance(part, Mapping) else {"text": part}
        kind = keys.get("type")
        if kind in (*_REASONING_KEYS, "reasoning_text", "redacted_thinking"):
            reasoning = _first_present(keys, (*_REASONING_KEYS, *_CONTENT_KEYS, "summary"))
            found.reasoning += _read_content(reasoning, column).text
        elif keys.get("thought") is True:  # Gemini
            found.reasoning += as_text(keys.get("text"), column)
        elif keys.get("reasoningContent"):  # Bedrock
            found.reasoning += as_text(value_at(keys, "reasoningContent.reasoningText.text"), column)
        elif kind in _CALL_PARTS:
            found.calls.append(decoded(keys.get("value") or keys.get("tool_call") or keys))
        elif isinstance(text := _first_present(keys, _text_keys(kind)), str):
            found.text += as_text(text, column)
        else:
            what = (
                f"a part of type {shown(kind)}"
                if kind
                else "an image, a sound, a file or another part that is not text"
            )
            raise BadRow("not text", f'"{column}" holds {what}; only text can be trained on')
    return found


def text_of(content: Any, column: str) -> str:
    """The text of a string, or of a list of parts."""
    return _read_content(content, column).text


def _text_keys(kind: Any) -> tuple[str, ...]:
    """The "value" of an image is its address, and no text."""
    return ("text", "value", "content") if kind in _TEXT_PARTS else ("text",)


def _call(call: Any, column: str) -> dict[str, Any]:
    function = call.get("function") or call if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or not function.get("name"):
        raise BadRow(
            "bad tool call", f'"{column}" has the tool call {shown(call)}; expected name and arguments'
        )
    # OpenAI writes the arguments as a JSON string. Templates expect the object.
    arguments = decoded(function.get("arguments") or function.get("input") or {})
    named = {"name": function["name"], "arguments": arguments}
    return {**({"id": call["id"]} if call.get("id") else {}), "type": "function", "function": named}


def as_tools(value: Any, column: str) -> tuple[Mapping[str, Any], ...]:
    tools = [] if value is None else [decoded(tool) for tool in as_list(value, column)]
    if not all(isinstance(tool, Mapping) for tool in tools):
        raise BadRow("bad tool", f'"{column}" is {shown(value)}; expected a list of JSON schemas')
    if any(map(has_null_property, tools)):
        tools = without_nulls(tools)
    return tuple(tool if "function" in tool else {"type": "function", "function": tool} for tool in tools)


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
