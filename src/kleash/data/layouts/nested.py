"""Layouts that keep their columns inside other values, brought up to one flat row or several."""

from collections.abc import Mapping
from itertools import cycle, product
from typing import Any

from kleash.data.columns import ROLES, plain
from kleash.data.layouts import trees
from kleash.data.layouts.cells import Flat, Wanted, decoded, shown
from kleash.data.layouts.chats import assistant, user
from kleash.data.layouts.labelled import is_pair_row
from kleash.data.limits import MAX_COLUMNS, MAX_LISTED_REPLIES, BadRow, check_size, too_many_replies, too_wide

_PROMPT_NAMES = (*ROLES["prompt"], "messages")


def flatten(raw: Any, chat_column: str, wanted: Wanted) -> list[Flat]:
    """A row that is a bare conversation is put under `chat_column`."""
    if isinstance(raw, BadRow):
        raise raw
    if isinstance(raw, str):
        return [{"prompt": raw}]
    if not isinstance(raw, Mapping):
        raw = decoded(raw)
        if not isinstance(raw, list | tuple):
            raise BadRow("not a row", f"it is {shown(raw)}; expected text, a list of messages or an object")
        raw = {chat_column: raw}
    if len(raw) > MAX_COLUMNS:
        raise too_wide()
    check_size(raw if isinstance(raw, dict) else dict(raw))
    if is_pair_row(raw):
        return [raw]
    names = {plain(name): name for name in raw}

    def inner(name: str) -> Any:
        return decoded(raw[names[name]]) if name in names else None

    def all_but(name: str) -> dict[Any, Any]:
        return {key: value for key, value in raw.items() if key != names[name]}

    if "annotations" in names and isinstance(task := inner("data"), Mapping):
        answers = [answer for _, answer in label_studio_answers(inner("annotations"))]
        return [{**task, "winner": answer} for answer in answers or [None]]
    # OpenAI's preference format
    if (
        "preferredoutput" in names
        and isinstance(request := inner("input"), Mapping)
        and "messages" in request
    ):
        return [{**all_but("input"), **request}]
    # OpenAssistant's trees. As a prompt, the first message is read as it stands.
    if wanted != "prompts" and trees.is_tree(root := inner("prompt")):
        nodes = () if trees.is_deleted(root) else trees.walk(trees.nested_tree(root))
        rows = [row for node, chat in nodes for row in trees.rows_at(node, chat, wanted, is_ranked=True)]
        return [{**all_but("prompt"), **row} for row in rows or [{"prompt": [root], "replies": []}]]
    # Self-Instruct
    if "instruction" in names and (instances := _objects(inner("instances"))):
        return [{**all_but("instances"), **instance} for instance in instances]
    # RewardBench 2 and ms-swift may list several replies on a side.
    sides = [next((name for name in ROLES[role] if name in names), None) for role in ("chosen", "rejected")]
    listed = {names[name]: texts for name in sides if name and (texts := _texts(raw[names[name]]))}
    if (
        listed
        and wanted != "prompts"
        and sides[1]
        and (sides[0] or (wanted is None and sides[1] != "rejected"))
    ):
        if (count := sum(map(len, listed.values()))) > MAX_LISTED_REPLIES:
            raise too_many_replies(count)
        return [{**raw, **dict(zip(listed, pair, strict=True))} for pair in product(*listed.values())]
    # LIMA and UltraChat list the turns as plain texts, the user's first.
    name = "data" if names.keys() == {"id", "data"} else "conversations"
    if name in names and (turns := _texts(raw[names[name]])) and names.keys().isdisjoint(_PROMPT_NAMES):
        chat = [speaker(text) for speaker, text in zip(cycle((user, assistant)), turns)]
        return [{**all_but(name), "conversations": chat}]
    return [raw]


def _texts(value: Any) -> list[str]:
    """A list of strings. A string that only spells one may be a reply, and is left alone."""
    found = None if isinstance(value, str) else decoded(value)
    return found if isinstance(found, list) and all(isinstance(item, str) for item in found) else []


def _objects(value: Any) -> list[Flat]:
    return [item for item in value if isinstance(item, Mapping)] if isinstance(value, list | tuple) else []


def label_studio_answers(annotations: Any) -> list[tuple[Any, Any]]:
    """Each person, and their answer. Predictions, drafts and cancelled annotations are not answers."""
    answers = []
    for annotation in _objects(annotations):
        if annotation.get("was_cancelled"):
            continue
        values = _objects([result.get("value") for result in _objects(annotation.get("result"))])
        picked = [value["selected"] for value in values if value.get("selected")]
        picked = picked or [value["choices"] for value in values if value.get("choices")]
        if len(picked) > 1:
            raise BadRow(
                "several questions", "one annotation answers several questions; keep only one of them"
            )
        answers += [(annotation.get("completed_by"), answer) for answer in picked]
    return answers
