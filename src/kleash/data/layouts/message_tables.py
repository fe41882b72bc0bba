"""Tables with one message in each row, joined into conversations by an id, or into trees by their parents."""

from collections.abc import Iterable, Mapping, Sequence
from datetime import UTC, datetime
from typing import Any

from kleash.data.columns import MESSAGE_ROLES, ROLES, Columns, listed, plain, split_path
from kleash.data.layouts import trees
from kleash.data.layouts.cells import Flat, Wanted, as_number, decoded, is_blank, optional_number, shown
from kleash.data.layouts.chats import as_chat, role_of
from kleash.data.limits import BadRow
from kleash.data.paths import value_at
from kleash.errors import InputError

# The columns that may order a conversation's messages, the most telling first.
_POSITIONS = (
    *("messageindex", "messagenumber", "turnindex", "turnidx", "turnid", "turnnumber", "turn", "position"),
    *("order", "index", "idx", "seq", "sequence", "timestamp", "createdat", "sentat", "time"),
)
_TEXT_ROLES = ("prompt", "messages", "completion", "chosen", "replies")


def find_message_columns(
    source: str, rows: Sequence[Flat], given: Mapping[str, Any]
) -> dict[str, str] | None:
    """The column of each role, if these rows are messages."""
    names = {plain(name): str(name) for keys in dict.fromkeys(map(tuple, rows)) for name in keys}
    found = {
        role: str(given[role] or "") if role in given else next(filter(None, map(names.get, known)), "")
        for role, known in MESSAGE_ROLES.items()
    }
    if not given and not found["role"] and value_at(rows[0], "message.role") is not None:
        found |= {"role": "message.role", "content": "message.content"}
    for role in given.keys() & MESSAGE_ROLES.keys():
        if found[role] and all(value_at(row, found[role]) is None for row in rows):
            Columns(source, rows, {role: found[role]})  # Raises if there is no such column.
    if not (found["role"] and found["content"]) or given.keys() - MESSAGE_ROLES.keys():
        return None
    if not given:
        others = names.keys() - map(plain, found.values()) - {"user", "context"}
        speakers = [role_of(value_at(row, found["role"])) for row in rows]
        has_other_text = any(others.intersection(ROLES[role]) for role in _TEXT_ROLES)
        is_dialogue = "assistant" in speakers and speakers.count(None) <= len(speakers) / 2
        # An assistant under a name of its own is a bad row to report. Its messages are no prompts.
        has_stranger = {"user", None} <= set(speakers) and (found["parent_id"] or found["conversation_id"])
        if has_other_text or not (is_dialogue or has_stranger):
            return None
    if found["message_id"] and found["parent_id"]:
        found["conversation_id"] = ""
    elif found["conversation_id"] or "conversation_id" in given:
        found["message_id"] = found["parent_id"] = ""
    else:
        raise InputError(
            f"{source} has one message in each row, and no known column says which belong together. If it is "
            f"one of {listed(names.values())}, pass --columns conversation_id=NAME. If all the rows are one "
            "conversation, pass --columns conversation_id=."
        )
    return {role: name for role, name in found.items() if name}


class MessageTable:
    """Holds every message, since the rows of a conversation may be anywhere in the file.

    A conversation is given at the row of its last reply, and a tree's replies at the row that they answer.
    """

    def __init__(self, rows: Iterable[tuple[int, Any]], columns: Mapping[str, str], wanted: Wanted) -> None:
        self.columns, self._wanted = columns, wanted
        self.joined: dict[int, list[Flat]] = {}
        """By row number. The messages that other rows have joined are not here."""
        self.skipped: dict[int, str] = {}
        self.bad: dict[int, BadRow] = {}
        self.notes: dict[str, None] = {}
        nodes = [trees.Node(self._message(number, row), number=number) for number, row in rows]
        if "parent_id" in columns:
            self._join_trees(nodes)
        else:
            self._join_conversations(nodes)

    def _message(self, number: int, row: Any) -> Flat:
        if not isinstance(row, Mapping):
            problem = BadRow("not a message", f"it is {shown(row)}; expected a message with role and content")
            self.bad[number] = row if isinstance(row, BadRow) else problem
            return {}
        own = {plain(self.columns[role]) for role in ("role", "content")}
        message = {key: value for key, value in row.items() if plain(key) not in own}
        if holder := ".".join(split_path(self.columns["role"])[:-1]):  # Its tool calls and reasoning too.
            message |= inner if isinstance(inner := decoded(value_at(row, holder)), Mapping) else {}
        message |= {role: value_at(row, self.columns[role]) for role in ("role", "content")}
        message |= {key: value for key in ("rank", "score") if (value := value_at(row, key)) is not None}
        try:
            if is_blank(message["role"]):
                raise BadRow("unknown role", f'its "{self.columns["role"]}" is empty')
            as_chat(message, self.columns["role"])
            if "parent_id" in self.columns:
                optional_number(message.get("rank"), "rank")
        except BadRow as problem:
            self.bad[number] = problem
        return message

    def _id(self, node: trees.Node, role: str) -> str | None:
        value = value_at(node.message, self.columns[role]) if role in self.columns else "all"
        # pandas turns a column of ids with an empty cell into floats.
        return None if is_blank(value) else str(value).strip().removesuffix(".0")

    def _join_conversations(self, nodes: list[trees.Node]) -> None:
        conversations: dict[str | None, list[trees.Node]] = {}
        latest = None
        for node in nodes:
            # In a spreadsheet, the id is often typed only in the conversation's first row.
            latest = self._id(node, "conversation_id") or latest
            conversations.setdefault(latest, []).append(node)
        for members in map(self._in_order, conversations.values()):
            if any(node.number in self.bad for node in members):
                self.skipped |= {node.number: "in a conversation with a bad row" for node in members}
                continue
            last = next((node for node in reversed(members) if node.is_reply), members[-1])
            rest = trees.other_columns(last.message)
            rest.pop(self.columns.get("conversation_id"), None)
            self.joined[last.number] = [{"messages": [node.message for node in members], **rest}]

    def _join_trees(self, nodes: list[trees.Node]) -> None:
        by_id: dict[str | None, trees.Node] = {}
        roots = []
        for node in nodes:
            if by_id.setdefault(name := self._id(node, "message_id"), node) is not node and name is not None:
                self.bad.setdefault(
                    node.number, BadRow("repeated id", f"an earlier row has its id, {shown(name)}")
                )
        for node in nodes:
            if trees.is_deleted(node.message):
                self.skipped[node.number] = "deleted"
            elif node.number not in self.bad:
                self.skipped[node.number] = "an earlier message is missing"  # Until a root leads to it.
                parent = self._id(node, "parent_id")
                if parent in by_id and parent is not None:
                    by_id[parent].children.append(node)
                elif parent in (None, "None", "null", "nan", "NULL", "-1", "0") and not node.is_reply:
                    roots.append(node)
        is_ranked = any(node.is_reply and node.score is not None for node in nodes)
        for root in roots:
            self._join_tree(root, is_ranked)

    def _join_tree(self, root: trees.Node, is_ranked: bool) -> None:
        for node, chat in trees.walk(root):
            speakers = [role_of(message["role"]) for message in chat]
            if self._wanted != "prompts":
                rows, reason = trees.rows_at(node, chat, self._wanted, is_ranked), "no reply"
            else:
                is_first = speakers[-1] == "user" and set(speakers[:-1]) <= {"system"}
                rows = [{**trees.other_columns(node.message), "prompt": chat}] if is_first else []
                reason = "not a first prompt"
            self.skipped[node.number] = reason
            if rows:
                self.joined[node.number] = rows
            if rows or (self._wanted != "prompts" and (node.is_reply or node.children)):
                del self.skipped[node.number]

    def _in_order(self, members: list[trees.Node]) -> list[trees.Node]:
        """By a column of positions or times if there is one, and else as in the file."""
        names = {plain(key): key for key in members[0].message}
        keys = list(filter(None, map(names.get, _POSITIONS)))
        for key in keys:
            positions = [_position(node.message.get(key)) for node in members]
            if None not in positions:
                return [members[i] for i in sorted(range(len(members)), key=lambda i: positions[i] or 0.0)]
        if keys:  # 01/02/2024 has two meanings, so other ways to write a time are not guessed at.
            problem = f'"{keys[0]}" is not a number or a time such as 2024-03-14 09:30'
            self.notes[f"messages are kept in the file's order where {problem}"] = None
        return members


def _position(value: Any) -> float | None:
    if (number := as_number(value)) is not None:
        return number
    try:
        time = datetime.fromisoformat(str(value).strip())
    except ValueError:
        return None
    return time.replace(tzinfo=time.tzinfo or UTC).timestamp()
