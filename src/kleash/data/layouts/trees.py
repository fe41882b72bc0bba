"""OpenAssistant's trees of messages: a prompt has several replies, and each may have follow-ups."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import Flat, Wanted, as_boolean, as_list, as_number, decoded, is_blank, shown
from kleash.data.layouts.chats import role_of
from kleash.data.limits import BadRow

# The rest of a message's row goes with the records that it gives, but for these.
_OWN_KEYS = ("role", "content", "text", "replies", "rank", "score")


@dataclass
class Node:
    message: Flat
    children: list["Node"] = field(default_factory=list)
    number: int = 0
    """Its row, in a table."""

    @property
    def is_reply(self) -> bool:
        return role_of(self.message.get("role")) == "assistant"

    @property
    def score(self) -> float | None:
        """Higher is better. OpenAssistant's best reply has rank 0."""
        rank = as_number(self.message.get("rank"))
        return as_number(self.message.get("score")) if rank is None else -rank


def is_deleted(message: Flat) -> bool:
    """Deleted, or rejected by its reviewers. What follows such a message goes with it."""
    return as_boolean(message.get("deleted")) is True or as_boolean(message.get("review_result")) is False


def other_columns(message: Flat) -> dict[Any, Any]:
    return {key: value for key, value in message.items() if plain(key) not in _OWN_KEYS}


def is_tree(value: Any) -> bool:
    return isinstance(value, Mapping) and "role" in value and "replies" in value


def nested_tree(message: Any) -> Node:
    """A message that holds its "replies", each of which holds its own."""
    if not isinstance(message, Mapping):
        raise BadRow(
            "not a message", f'"replies" holds {shown(message)}; expected a message with role and text'
        )
    replies = [] if is_blank(decoded(message.get("replies"))) else as_list(message["replies"], "replies")
    children = map(nested_tree, replies)
    return Node(message, [child for child in children if not is_deleted(child.message)])


def walk(root: Node) -> Iterator[tuple[Node, list[Flat]]]:
    """Each message, with the conversation that ends on it."""
    stack = [(root, [root.message])]
    while stack:
        node, chat = stack.pop()
        yield node, chat
        stack += [(child, [*chat, child.message]) for child in reversed(node.children)]


def rows_at(node: Node, chat: list[Flat], wanted: Wanted, is_ranked: bool) -> list[Flat]:
    """The replies to one message, as a row in the layout of a list of replies. No row if it has none."""
    replies = [child for child in node.children if child.is_reply]
    if node.is_reply or not replies:
        return []
    if wanted == "replies":
        best = max((reply.score for reply in replies if reply.score is not None), default=None)
        replies = [reply for reply in replies if reply.score == best]
    # Each reply is a conversation of one turn, so that the other keys of its message are not read as a score.
    row = {**other_columns(node.message), "prompt": chat, "replies": [[reply.message] for reply in replies]}
    # OpenAssistant's "labels" rate the message. Beside a list of replies, they would mean its steps' labels.
    row.pop("labels", None)
    return [{**row, "scores": [reply.score for reply in replies]} if is_ranked and wanted is None else row]
