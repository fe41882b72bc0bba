"""A file's first rows, and the questions about them that tell layouts apart."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, TypeAlias

from kleash.data.columns import Columns, plain, series
from kleash.data.layouts.cells import Cells, Layout, Parsed, RecordKind, decoded, is_blank
from kleash.data.layouts.chats import text_or_chat
from kleash.data.limits import BadRow
from kleash.settings.reading import Comparisons, Reading

# The column, if any, that has each role, as `plain` spells it.
Roles: TypeAlias = dict[str, str | None]

_VALUES_TESTED = 100
# Beside a conversation, a column with one of these names is something else.
_VAGUE_NAMES = ("context", "history", "text", "user", "input")


def is_list(value: Any) -> bool:
    return isinstance(decoded(value), list | tuple)


def is_list_of_texts(value: Any) -> bool:
    return is_list(value) and all(item is None or isinstance(item, str) for item in decoded(value))


def is_reply(value: Any) -> bool:
    return text_or_chat(value, "") is not None


def _is_list_of_objects(value: Any) -> bool:
    return is_list(value) and all(isinstance(decoded(item), Mapping) for item in decoded(value))


class Preview:
    """The first rows of a source, from which its layout is recognised."""

    def __init__(self, source: str, rows: Sequence[Mapping[Any, Any]], reading: Reading) -> None:
        self.source, self.rows = source, rows
        self.winners = reading.winners if isinstance(reading, Comparisons) else {}
        self.columns = Columns(source, rows, reading.columns)
        self.find, self.names, self.mapped = self.columns.find, self.columns.spelling, self.columns.mapped
        self._filled: dict[str | None, list[Any]] = {}
        for key, value in (cell for row in rows for cell in row.items()):
            if not is_blank(value):
                self._filled.setdefault(plain(key), []).append(value)
        self.prompt_roles = self._prompt_roles()
        self.has_prompt = bool(self.prompt_roles["prompt"] or self.prompt_roles["messages"])

    def mostly(self, name: str | None, test: Callable[[Any], object]) -> bool:
        """Whether most of a column's filled cells pass a test."""
        values = self._filled.get(name, [])[:_VALUES_TESTED]
        passed = 0
        for value in values:
            with suppress(BadRow):
                passed += bool(test(value))
        return passed > len(values) / 2

    def find_matching(self, role: str, test: Callable[[Any], object], or_blank: bool = False) -> str | None:
        """A column with a role's name has that role only if its values suit, or the user says so."""
        name = self.find(role)
        if name is None or role in self.mapped or (or_blank and name not in self._filled):
            return name
        return name if self.mostly(name, test) else None

    def _prompt_roles(self) -> Roles:
        """The columns that make up the prompt."""
        messages = (
            "messages" if self.find("messages") == "messages" else self.find_matching("messages", is_list)
        )
        history = self.find_matching("history", is_list, or_blank=True)
        prompt = self.find("prompt", [history])
        if messages and "prompt" not in self.mapped and (prompt in _VAGUE_NAMES or "messages" in self.mapped):
            prompt = None
        takes_input = prompt == "instruction" or "input" in self.mapped
        return {
            "prompt": prompt,
            "messages": None if prompt else messages,
            "input": self.find("input", [prompt]) if takes_input else None,
            "system": self.find("system"),
            "history": history,
            "tools": self.find_matching("tools", _is_list_of_objects, or_blank=True),
        }

    def sides(self) -> Roles:
        """The two replies of a layout that names a winner."""
        found = list(series(self.names, "reply").values())
        if len(found) != 2 or self.mapped.keys() & {"reply_a", "reply_b"}:
            return {"reply_a": self.find("reply_a"), "reply_b": self.find("reply_b")}
        return {"reply_a": found[0], "reply_b": found[1]}

    def lists_turns(self) -> bool:
        """Whether the prompt and both replies are lists of turns, as Chatbot Arena's are."""
        names = [self.prompt_roles["prompt"], *self.sides().values()]
        return all(self.mostly(name, is_list_of_texts) for name in names)

    def column_names(self, roles: Roles) -> dict[str, str]:
        """These roles and the prompt's, each with its column as the file spells it."""
        return {role: self.names[name] for role, name in {**self.prompt_roles, **roles}.items() if name}

    def layout(
        self, kind: RecordKind, description: str, roles: Roles, parse: Callable[[Cells], Parsed]
    ) -> Layout:
        return Layout(kind, description, self.column_names(roles), parse)
