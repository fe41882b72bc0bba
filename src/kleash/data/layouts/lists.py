"""Rows that hold several replies, ranked or scored. Every two of them make a pair."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import combinations
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Cells, Parsed, as_list, optional_number, shown
from kleash.data.layouts.chats import is_empty_reply, text_or_chat
from kleash.data.layouts.implicit import open_transcript
from kleash.data.layouts.pairs import UNLABELLED, unfit
from kleash.data.layouts.prompts import explicit_prompt
from kleash.data.layouts.replies import EMPTY, answer
from kleash.data.limits import MAX_LISTED_REPLIES, BadRow, too_many_replies
from kleash.data.records import Comparison, Reply
from kleash.errors import InputError

_TEXT_KEYS = ("response", "completion", "answer", "reply", "output", "text", "content", "messages")
_SCORE_KEYS = ("score", "overallscore", "rating", "reward", "pmscore", "finegrainedscore", "rank")

# Each reply's score: higher is better, and None is not scored.
Scores = Sequence[float | None]


def score_key(item: Any) -> str | None:
    """The key under which a listed reply carries its own score or rank."""
    return _first_key(item, _SCORE_KEYS) if isinstance(item, Mapping) else None


def _first_key(item: Mapping[Any, Any], names: Sequence[str]) -> Any:
    """The first of these keys that the item has. One that is null may be Arrow's padding, and comes last."""
    keys = {plain(key): key for key in item}
    present = [keys[name] for name in names if name in keys]
    return min(present, key=lambda key: item[key] is None, default=None)


def _score(value: Any, column: str, is_rank: bool) -> float | None:
    number = optional_number(value, column)
    return -number if is_rank and number is not None else number


def _replies(cells: Cells, items: Sequence[Any], column: str) -> list[Reply]:
    if len(items) > MAX_LISTED_REPLIES:
        raise too_many_replies(len(items))
    content = explicit_prompt(cells)
    turns = open_transcript(content)
    replies = []
    for item in items:
        if isinstance(item, Mapping) and not item.get("role") and not item.get("from"):
            if (key := _first_key(item, _TEXT_KEYS)) is None:
                raise BadRow("not text", f'"{column}" holds {shown(item)}; expected its reply under "text"')
            item = item[key]
        reply = text_or_chat(item, column)
        replies.append(
            answer(cells, turns or content, reply.strip() if turns and isinstance(reply, str) else reply)
        )
    return replies


def compare_all(replies: Sequence[Reply], scores: Scores) -> Parsed:
    scored = [(score, reply) for score, reply in zip(scores, replies, strict=True) if score is not None]
    if len(replies) < 2:
        return Parsed((), "fewer than two replies")
    if len(scored) < 2:
        first, *others = replies
        return Parsed(
            tuple(Comparison(first.prompt, first.completion, o.completion, 0.5) for o in others), UNLABELLED
        )
    scored.sort(key=lambda entry: -entry[0])
    pairs = tuple(
        Comparison(replies[0].prompt, better.completion, worse.completion, 1.0 if high > low else 0.5)
        for (high, better), (low, worse) in combinations(scored, 2)
    )
    reasons = [unfit(pair) for pair in pairs]
    cut = "replies with no score" if len(scored) < len(replies) else None
    return Parsed(pairs, reasons[0] if all(reasons) else None, cut)


def list_parser(scores: Callable[[Cells, list[Any]], Scores]) -> Callable[[Cells], Parsed]:
    def parse(cells: Cells) -> Parsed:
        role = "ranked" if cells.has("ranked") else "replies"
        items = as_list(cells.need(role), cells.name(role))
        return compare_all(_replies(cells, items, cells.name(role)), scores(cells, items))

    return parse


def best_first(cells: Cells, items: list[Any]) -> Scores:
    return [-float(position) for position in range(len(items))]


def inline_scores(cells: Cells, items: list[Any]) -> Scores:
    keys = [score_key(item) for item in items]
    return [
        _score(item[key], key, plain(key) == "rank") if key else None
        for item, key in zip(items, keys, strict=True)
    ]


def _parallel_list(cells: Cells, role: str, count: int) -> list[Any]:
    values = [None] * count if cells.get(role) is None else as_list(cells.get(role), cells.name(role))
    if len(values) != count:
        raise BadRow("unlike lists", f'"{cells.name(role)}" has {len(values)} values for {count} replies')
    return values


def listed_scores(cells: Cells, items: list[Any]) -> Scores:
    role = "scores" if cells.has("scores") else "ranks"
    return [
        _score(value, cells.name(role), role == "ranks") for value in _parallel_list(cells, role, len(items))
    ]


def _from_order(order: Sequence[float | None]) -> Scores | None:
    """Scores from the replies' positions, best first and counted from 0 or 1. None if it is no such list."""
    for first in (0, 1):
        if set(order) == set(range(first, first + len(order))):
            return [-float(order.index(position + first)) for position in range(len(order))]
    return None


def ordered_scores(cells: Cells, items: list[Any]) -> Scores:
    values = [
        _score(value, cells.name("order"), False) for value in _parallel_list(cells, "order", len(items))
    ]
    if (scores := _from_order(values)) is None and any(value is not None for value in values):
        raise BadRow(
            "bad order",
            f'"{cells.name("order")}" is {shown(cells.get("order"))}; expected each position once',
        )
    return scores or values


def ranking_scores(cells: Cells, items: list[Any]) -> Scores:
    """A "ranking" is either each reply's rank or the replies' order. It is taken where the two agree."""
    scores = listed_scores(cells, items)
    as_order = _from_order([None if score is None else -score for score in scores])
    if as_order is not None:
        positions = range(len(items))
        if sorted(positions, key=lambda i: as_order[i] or 0) != sorted(
            positions, key=lambda i: scores[i] or 0
        ):
            name = cells.name("ranks")
            raise InputError(
                f'{cells.place}: "{name}" is {shown(cells.get("ranks"))}, which is ambiguous. Pass --columns '
                f"ranks={name} if it gives each reply's rank, or --columns order={name} if it lists their "
                "positions, best first."
            )
    return scores


def column_parser(labels: Sequence[str], is_rank: bool) -> Callable[[Cells], Parsed]:
    """A column for each reply, and another for its score or rank."""

    def parse(cells: Cells) -> Parsed:
        scores = {
            label: _score(cells.get(f"worth {label}"), cells.name(f"worth {label}"), is_rank)
            for label in labels
        }
        filled = [
            label for label in labels if cells.get(f"reply {label}") is not None or scores[label] is not None
        ]
        replies = _replies(
            cells, [cells.get(f"reply {label}") for label in filled], cells.name(f"reply {labels[0]}")
        )
        return compare_all(replies, [scores[label] for label in filled])

    return parse


def _with_model(reply: Reply, item: Any) -> Reply:
    """A listed reply that names its model gets it as a column, as it would have in a row of its own."""
    if not isinstance(item, Mapping) or not item.get("model"):
        return reply
    columns = {"model": item["model"], **reply.prompt.columns}
    return replace(reply, prompt=replace(reply.prompt, columns=columns))


def parse_unranked(cells: Cells) -> Parsed:
    name = cells.name("replies")
    items = as_list(cells.need("replies"), name)
    replies = list(map(_with_model, _replies(cells, items, name), items))
    return Parsed(
        tuple(replies), EMPTY if all(is_empty_reply(reply.completion) for reply in replies) else None
    )
