"""Rows that hold two replies to one prompt."""

from collections.abc import Callable
from typing import TypeAlias

from kleash.data.columns import ROLES, plain
from kleash.data.layouts.cells import Cells, Parsed, as_list, as_number, as_text
from kleash.data.layouts.chats import as_completion, assistant, is_empty_reply, last_reply, text_or_chat, user
from kleash.data.layouts.implicit import (
    is_transcript,
    open_transcript,
    split_chats,
    split_texts,
    split_transcripts,
)
from kleash.data.layouts.prompts import build_prompt, explicit_prompt
from kleash.data.layouts.replies import EMPTY
from kleash.data.limits import BadRow
from kleash.data.records import Chat, Comparison, Message, Prompt

Sides: TypeAlias = tuple[Prompt, str | Chat, str | Chat]

IDENTICAL = "identical replies"
UNLABELLED = "not labelled"


def unfit(pair: Comparison) -> str | None:
    """Why nothing can be learned from a pair."""
    if is_empty_reply(pair.chosen) or is_empty_reply(pair.rejected):
        return EMPTY
    return IDENTICAL if pair.chosen == pair.rejected else None


def _is_conversation(side: str | Chat) -> bool:
    return not isinstance(side, str) and bool(side) and side[0]["role"] in ("system", "user")


def read_sides(cells: Cells, roles: tuple[str, str]) -> Sides | None:
    """None if the two sides answer different prompts."""
    first, second = (text_or_chat(cells.need(role), cells.name(role)) for role in roles)
    if (
        not isinstance(first, str)
        and not _is_conversation(second)
        and plain(cells.name(roles[0])) in ROLES["messages"]
    ):
        # ms-swift: the chosen reply ends "messages", and the rejected one takes its place.
        second = (*first[: last_reply(first)], *((assistant(second),) if isinstance(second, str) else second))
    is_explicit = cells.has("prompt") or cells.has("messages")
    found: tuple[str | Chat, str | Chat, str | Chat] | None
    if _is_conversation(first) or _is_conversation(second):
        if (
            isinstance(first, str)
            or isinstance(second, str)
            or not (_is_conversation(first) and _is_conversation(second))
        ):
            if is_empty_reply(first) or is_empty_reply(second):
                return None
            raise BadRow("unlike sides", "one side is a whole conversation and the other is only a reply")
        if cells.has("winner") and (turn := as_number(cells.column("turn"))):
            first, second = _up_to(first, turn), _up_to(second, turn)
        found = split_chats(first, second)
        # A prompt column that the sides do not repeat, such as a system turn, goes in front of them.
        before = explicit_prompt(cells) if cells.has("prompt") else ""
        if found and not isinstance(before, str) and not any(turn in first for turn in before):
            found = ((*before, *first[: len(found[0])]), found[1], found[2])
    elif (
        isinstance(first, str) and isinstance(second, str) and is_transcript(first) and is_transcript(second)
    ):
        found = split_transcripts(first, second)
    elif is_explicit:
        found = explicit_prompt(cells), as_completion(first), as_completion(second)
        if turns := open_transcript(found[0]):
            found = turns, _trimmed(found[1]), _trimmed(found[2])
    elif isinstance(first, str) and isinstance(second, str):
        found = split_texts(first, second)
    else:
        found = "", as_completion(first), as_completion(second)
    if found is None:
        return None
    return build_prompt(cells, found[0], may_be_empty=not is_explicit and found[0] == ""), found[1], found[2]


def _up_to(chat: Chat, turn: float) -> Chat:
    """MT-Bench's judgements keep the whole conversation, and say which turn the vote was on."""
    ends = [index + 1 for index, message in enumerate(chat) if message["role"] == "assistant"]
    return chat[: ends[int(turn) - 1]] if 1 <= turn <= len(ends) else chat


def _trimmed(reply: str | Chat) -> str | Chat:
    return reply.strip() if isinstance(reply, str) else reply


def read_turn_lists(cells: Cells, roles: tuple[str, str]) -> Sides:
    """Chatbot Arena lists each side's turns. The vote is on the whole exchange after the first prompt."""

    def texts(role: str) -> list[str]:
        return [as_text(turn, cells.name(role)) for turn in as_list(cells.need(role), cells.name(role))]

    asked = texts("prompt")
    prompt = build_prompt(cells, asked[0] if asked else "")
    sides = []
    for role in roles:
        answered = texts(role)
        if len(answered) != len(asked):
            raise BadRow(
                "unlike sides", f'"{cells.name(role)}" has {len(answered)} turns for {len(asked)} prompts'
            )
        turns: list[Message] = []
        for question, reply in zip(asked, answered, strict=True):
            turns += [user(question), assistant(reply)]
        sides.append(as_completion(tuple(turns[1:])))
    return prompt, sides[0], sides[1]


def pair_parser(
    roles: tuple[str, str],
    sides: Callable[[Cells, tuple[str, str]], Sides | None],
    first_wins: Callable[[Cells], float | None],
) -> Callable[[Cells], Parsed]:
    def parse(cells: Cells) -> Parsed:
        found = sides(cells, roles)
        if found is None:
            return Parsed((), "the sides share no prompt")
        prompt, first, second = found
        probability, margin = first_wins(cells), cells.number("margin") or 0.0
        if probability is None:
            return Parsed((Comparison(prompt, first, second, 0.5),), UNLABELLED)
        if probability < 0.5:
            first, second, probability = second, first, round(1 - probability, 12)
        pair = Comparison(prompt, first, second, probability, margin)
        return Parsed((pair,), unfit(pair))

    return parse
