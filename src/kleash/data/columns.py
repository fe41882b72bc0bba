"""Which column holds what, going by its name."""

import functools
import re
import unicodedata
from collections.abc import Iterable, Mapping
from typing import Any

from kleash.errors import InputError, suggest
from kleash.terminal import excerpt

# The columns of a table with one message in each row, and the names that each goes by.
MESSAGE_ROLES = {
    "role": ("role", "from", "speaker", "sender", "author"),
    "content": ("content", "text", "value", "message", "utterance"),
    "conversation_id": (
        *("conversationid", "convid", "dialogueid", "dialogid", "chatid", "threadid", "sessionid"),
        *("conversation", "thread", "session"),
    ),
    "message_id": ("messageid", "id"),
    "parent_id": ("parentid", "parentmessageid", "parent"),
}
# The names that each role goes by, the most telling first, as `plain` spells them.
_NAMES = {
    "prompt": "prompt instruction question query problem input prompttext userprompt usermessage userinput "
    "prompts questions instructions user human context history text sentence turns",
    "input": "input context",
    "system": "system systemprompt systemmessage",
    "history": "history",
    "tools": "tools functions",
    "messages": "messages conversations conversation chat dialog dialogue",
    "completion": "completion response output reply answer assistant generation solution target",
    "reasoning": "reasoningcontent thinking",
    "liked": "ktotag liked thumbsup thumbs label",
    "chosen": "chosen preferredoutput responsej chosenresponse responsechosen textchosen chosentext "
    "chosenreply chosenanswer preferredresponse accepted preferred "
    "chosenmessages chosenconversation chosencompletion chosenoutput",
    "rejected": "rejected nonpreferredoutput responsek rejectedresponse responserejected textrejected "
    "rejectedtext rejectedreply rejectedanswer nonpreferredresponse nonpreferred dispreferred "
    "rejectedmessages rejectedconversation rejectedcompletion rejectedoutput",
    "reply_a": "left first",
    "reply_b": "right second",
    "winner": "winner preference preferred betterresponseid better best choice vote selected verdict "
    "humanpreference overallpreference preferredresponse chosen label labels",
    "probability": "probability proba pa probabilitya softlabel",
    "margin": "margin",
    "score_a": "",
    "score_b": "",
    "ranked": "ranked rankedresponses rankedreplies rankedcompletions rankedanswers rankedoutputs",
    "replies": "replies responses completions answers outputs candidates generations",
    "scores": "scores ratings rewards score rating reward",
    "ranks": "ranks rank",
    "order": "order",
    **dict.fromkeys(MESSAGE_ROLES, ""),
}
ROLES = {role: tuple(names.split()) for role, names in _NAMES.items()}

_REPLY = (
    "reply|response|output|answer|completion|conversation|candidate|generation|summary|option|text|humanref"
)
_SERIES = {
    kind: re.compile(
        rf"(?:({stems})(?:model)?([a-h]|\d{{1,3}})|(?:model|{_REPLY})?([a-h]|\d{{1,3}})({stems}))"
    )
    for kind, stems in {"reply": _REPLY, "score": "score|rating|reward", "rank": "rank"}.items()
}
_KNOWN = {name for names in ROLES.values() for name in names} | {
    "winnermodela",
    "winnermodelb",
    "winnertie",
    "annotations",
}


@functools.lru_cache(maxsize=4096, typed=True)
def plain(name: Any) -> str:
    """A name without case, spaces or punctuation: "Reply A" and "reply_a" are one name."""
    folded = unicodedata.normalize("NFKC", str(name)).casefold()
    return re.sub(r"[\W_]+", "", folded) or folded.strip()


@functools.lru_cache(maxsize=256)
def split_path(path: str) -> tuple[str, ...]:
    """The steps of a nested column path: `summaries.0.text`, or `summaries[0].text`."""
    return tuple(filter(None, re.split(r"[.\[\]]", path)))


def series(names: Iterable[str], kind: str) -> dict[str, str]:
    """Columns that differ only in a letter or number, such as reply_a and reply_b, by that letter."""
    groups: dict[str, dict[str, str]] = {}
    for name in names:
        if match := _SERIES[kind].fullmatch(name):
            groups.setdefault(match[1] or match[4], {})[match[2] or match[3]] = name
        elif kind == "reply" and name in ("a", "b", "c", "d"):
            groups.setdefault("", {})[name] = name
    stems = [*_REPLY.split("|"), "score", "rating", "reward", "rank", ""]
    group = next((groups[stem] for stem in stems if len(groups.get(stem, ())) > 1), {})
    return dict(sorted(group.items(), key=lambda item: item[0].zfill(3)))


def count_known(cells: Iterable[Any], mapping: Mapping[str, Any]) -> int:
    """How many of a row's cells are names of columns that mean something, if they could be a header."""
    names = {plain(cell) for cell in cells if isinstance(cell, str) and 0 < len(cell) < 200}
    mapped = names & {plain(name) for path in mapping.values() for name in (path, *split_path(str(path))[:1])}
    if all(names.intersection(MESSAGE_ROLES[role]) for role in ("role", "content")):
        mapped |= names.intersection((*MESSAGE_ROLES["role"], *MESSAGE_ROLES["content"]))
    sides = set(series(names, "reply").values())
    # "A" and "B" are values more often than they are names.
    leads = (
        mapped
        or any(len(side) > 1 for side in sides)
        or any(names & set(ROLES[role]) for role in ("prompt", "messages", "rejected"))
    )
    return len(names & _KNOWN | mapped | sides) if leads or {"data", "annotations"} <= names else 0


def listed(names: Iterable[Any]) -> str:
    shown = [f'"{excerpt(str(name), 40)}"' for name in names]
    return ", ".join(shown[:15]) + (f" and {len(shown) - 15} more" if len(shown) > 15 else "")


class MissingColumn(InputError):
    """--columns gives a role to a column that the file lacks."""

    def __init__(self, message: str, role: str = "") -> None:
        super().__init__(message)
        self.role = role


class Columns:
    """The columns of one file, and the roles that `--columns` maps to them."""

    def __init__(self, source: str, rows: Iterable[Mapping[Any, Any]], mapping: Mapping[str, Any]) -> None:
        self.source = source
        self.spelling: dict[str, str] = {}
        self._repeated: set[str] = set()
        for keys in dict.fromkeys(tuple(row) for row in rows):
            seen: set[str] = set()
            for key in keys:
                (self._repeated if plain(key) in seen else seen).add(plain(key))
                self.spelling.setdefault(plain(key), str(key))
        # An empty name says that no column has the role.
        self.mapped = {role: plain(name) if name not in ("", None) else "" for role, name in mapping.items()}
        for role, name in self.mapped.items():
            if role not in ROLES:
                raise InputError(
                    f'--columns: "{role}" is not a role.{suggest(role, ROLES)} Write ROLE=NAME, where '
                    f"NAME is your column and ROLE is one of {', '.join(ROLES)}."
                )
            if name and name not in self.spelling:
                raise MissingColumn(
                    f'{source} has no column "{mapping[role]}", which --columns names. '
                    f"Its columns are {listed(self.spelling.values())}. For a value inside one, write a path "
                    "such as info.post or answers.0.text.",
                    role,
                )

    def find(self, role: str, taken: Iterable[str | None] = ()) -> str | None:
        """The column that has a role, as `plain` spells it."""
        if role in self.mapped:
            return self.mapped[role] or None
        others = {*taken, *self.mapped.values()}
        return next((name for name in ROLES[role] if name in self.spelling and name not in others), None)

    def check_single(self, names: Iterable[str]) -> None:
        for name in self._repeated.intersection(names):
            raise InputError(
                f'{self.source} has more than one column named "{self.spelling[name]}". Rename all but one.'
            )
