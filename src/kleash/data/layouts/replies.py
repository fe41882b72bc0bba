"""Rows that hold one reply: beside its prompt, or at the end of a conversation."""

from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Cells, Parsed, as_number, shown
from kleash.data.layouts.chats import (
    as_chat,
    as_completion,
    is_empty_reply,
    last_reply,
    text_or_chat,
    unweighted,
)
from kleash.data.layouts.prompts import build_prompt, explicit_prompt
from kleash.data.limits import BadRow
from kleash.data.records import Chat, Reply

EMPTY = "empty reply"
DISLIKED = "disliked"
_THUMBS = {
    **dict.fromkeys(["true", "yes", "up", "thumbsup", "good", "liked", "like", "desirable", "👍"], True),
    **dict.fromkeys(
        ["false", "no", "down", "thumbsdown", "bad", "disliked", "dislike", "undesirable", "👎"], False
    ),
}


def as_thumb(value: Any) -> bool | None:
    if (number := as_number(value)) is not None:
        return {1.0: True, 0.0: False, -1.0: False}.get(number)
    return _THUMBS.get(plain(value)) if isinstance(value, str) else None


def _with_thumb(cells: Cells, replies: tuple[Reply, ...], cut: str | None = None) -> Parsed:
    if cells.has("liked"):
        if (value := cells.get("liked")) is None:
            return Parsed(replies, "not labelled")
        if (liked := as_thumb(value)) is None:
            raise BadRow(
                "unknown label", f'"{cells.name("liked")}" is {shown(value)}; expected true or false'
            )
        if not liked:
            return Parsed(replies, DISLIKED)
    return Parsed(replies, EMPTY if all(is_empty_reply(reply.completion) for reply in replies) else None, cut)


def answer(cells: Cells, content: str | Chat, reply: str | Chat) -> Reply:
    """A reply to the stated prompt. One that is a whole conversation repeats the prompt in itself."""
    if not isinstance(reply, str) and reply and reply[0]["role"] in ("system", "user"):
        start = len(content) if not isinstance(content, str) and reply[: len(content)] == content else 0
        start = start or last_reply(reply) or len(reply)
        content, reply = reply[:start], reply[start:]
    prompt = build_prompt(cells, content)
    # LLaMA-Factory trains on the replies in an Alpaca row's history too.
    has_history = cells.get("history") is not None and last_reply(prompt.messages) is not None
    return Reply(prompt, as_completion(reply), whole_conversation=has_history)


def parse_reply(cells: Cells) -> Parsed:
    reply = text_or_chat(cells.need("completion"), cells.name("completion"))
    return _with_thumb(cells, (answer(cells, explicit_prompt(cells), reply),))


def parse_conversation(cells: Cells) -> Parsed:
    chat = as_chat(cells.need("messages"), cells.name("messages"))
    last = last_reply(chat)
    if last is None:
        return Parsed((Reply(build_prompt(cells, chat), ""),), "no reply")
    cut = "turns after the last reply" if last < len(chat) - 1 else None

    def reply_at(index: int, whole: bool = False) -> Reply:
        return Reply(build_prompt(cells, chat[:index]), as_completion(chat[index : index + 1]), whole)

    if left_out := unweighted(cells.need("messages")):
        kept = [i for i, turn in enumerate(chat) if i and turn["role"] == "assistant" and i not in left_out]
        return (
            _with_thumb(cells, tuple(map(reply_at, kept)), cut)
            if kept
            else Parsed((reply_at(last),), "weight 0")
        )
    # A thumb is given to the last reply alone.
    whole = last_reply(chat[:last]) is not None and not cells.has("liked")
    return _with_thumb(cells, (reply_at(last, whole),), cut)
