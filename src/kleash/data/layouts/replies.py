"""Rows that hold one reply: beside its prompt, or at the end of a conversation."""

from dataclasses import replace
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Cells, Parsed, as_number, as_text, shown
from kleash.data.layouts.chats import (
    as_chat,
    as_completion,
    is_empty_reply,
    last_reply,
    text_or_chat,
)
from kleash.data.layouts.masks import masked_by_columns, masked_turns
from kleash.data.layouts.prompts import as_turns, build_prompt, explicit_prompt
from kleash.data.limits import BadRow
from kleash.data.records import LIMIT_FLAGS, Chat, EpisodeRecord, Reply, model_texts

EMPTY = "empty reply"
DISLIKED = "disliked"
_EPISODE_COLUMNS = {"turns", "tool_calls", "tool_errors", "limit"}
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
    trains_history = (
        (history := cells.get("history")) is not None
        and last_reply(prompt.messages) is not None
        and not masked_turns(history, cells.name("history"))
    )
    return Reply(prompt, as_completion(reply), whole_conversation=trains_history)


def parse_reply(cells: Cells) -> Parsed:
    value, column = cells.need("completion"), cells.name("completion")
    content, reply = explicit_prompt(cells), text_or_chat(value, column)
    whole = answer(cells, content, reply)
    if (reasoning := cells.get("reasoning")) is not None and len(whole.turns) == 1:
        turn = dict(whole.turns[0])
        turn.setdefault("reasoning_content", as_text(reasoning, cells.name("reasoning")))
        whole = replace(whole, completion=(turn,))
    if not isinstance(reply, str) and (masked := masked_turns(value, column)):
        before = () if reply[0]["role"] in ("system", "user") else as_turns(content)
        chat = (*before, *reply)
        start, masked = len(chat) - len(whole.turns), {len(before) + index for index in masked}
        if any(index >= start and chat[index]["role"] == "assistant" for index in masked):
            return _unmasked_replies(cells, chat, masked | set(range(start)))
    is_episode = not isinstance(reply, str) and cells.rest.keys() >= _EPISODE_COLUMNS
    return _with_thumb(cells, (_as_episode(whole, cells) if is_episode else whole,))


def _as_episode(reply: Reply, cells: Cells) -> Reply:
    """A row from `generate` or `rollouts.jsonl`, which scorers must read as they did when it was played."""
    calls, errors = (int(as_number(cells.column(name)) or 0) for name in ("tool_calls", "tool_errors"))
    limit = cells.column("limit")
    limit = limit if limit in tuple(LIMIT_FLAGS) else None
    episode = EpisodeRecord(model_texts(reply.turns), "", calls, errors, limit)
    return replace(reply, finished=limit is None, episode=episode)


def parse_conversation(cells: Cells) -> Parsed:
    value, column = cells.need("messages"), cells.name("messages")
    chat = as_chat(value, column)
    last = last_reply(chat)
    if last is None:
        return Parsed((Reply(build_prompt(cells, chat), ""),), "no reply")
    cut = "turns after the last reply" if last < len(chat) - 1 else None
    if masked := masked_turns(value, column) | masked_by_columns(cells, chat):
        return _unmasked_replies(cells, chat, masked, cut)
    # A thumb is given to the last reply alone.
    whole = last_reply(chat[:last]) is not None and not cells.has("liked")
    return _with_thumb(cells, (_reply_at(cells, chat, last, whole),), cut)


def _reply_at(cells: Cells, chat: Chat, index: int, whole: bool = False) -> Reply:
    return Reply(build_prompt(cells, chat[:index]), as_completion(chat[index : index + 1]), whole)


def _unmasked_replies(cells: Cells, chat: Chat, masked: set[int], cut: str | None = None) -> Parsed:
    """A record for each assistant turn that is trained. A masked turn is only context for later ones."""
    replies = [index for index, turn in enumerate(chat) if turn["role"] == "assistant"]
    if trained := [index for index in replies if index and index not in masked]:
        return _with_thumb(cells, tuple(_reply_at(cells, chat, index) for index in trained), cut)
    return Parsed((_reply_at(cells, chat, replies[-1]),), "weight 0")
