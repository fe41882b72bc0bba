"""Deciding a file's layout, from its columns' names and its first rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from kleash.data.columns import listed, plain
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts import comparing, labelled, lists, prompts, replies
from kleash.data.layouts.cells import Cells, Layout, Parsed, Wanted
from kleash.data.layouts.chats import as_chat, last_reply
from kleash.data.layouts.preview import Preview, Roles, is_list, is_list_of_texts, is_reply
from kleash.data.limits import BadRow
from kleash.data.records import Comparison
from kleash.errors import InputError
from kleash.settings.reading import Reading


def _thumbs(preview: Preview) -> tuple[str, Roles]:
    name = preview.find_matching("liked", lambda value: replies.as_thumb(value) is not None)
    return " with thumbs" if name else "", {"liked": name}


def _ends_on_reply(value: Any) -> bool:
    chat = as_chat(value, "")
    return last_reply(chat) == len(chat) - 1 and not prompts.ends_on_prefill(value)


def _one_reply(preview: Preview) -> Layout | None:
    name = preview.find("completion")
    if name != "completion":
        # An "answer" may be a list or an object, for a reward function to check against.
        name = preview.find_matching("completion", is_reply, or_blank=True)
    if not name or not preview.has_prompt:
        return None
    if "completion" not in preview.mapped and preview.mostly(
        preview.prompt_roles["messages"], _ends_on_reply
    ):
        return None
    description = (
        "instructions and replies"
        if preview.prompt_roles["prompt"] == "instruction"
        else "prompts and replies"
    )
    thumbs, roles = _thumbs(preview)
    # A "thinking" column may also be a switch, such as "on".
    reasoning = preview.find_matching("reasoning", lambda value: isinstance(value, str) and " " in value)
    roles = {"completion": name, "reasoning": None if first_rules_apply() else reasoning, **roles}
    return preview.layout("replies", description + thumbs, roles, replies.parse_reply)


def _reply_list(preview: Preview) -> Layout | None:
    name = preview.find_matching("replies", is_list)
    # Beside "labels", TRL's list is the steps of one reply.
    if (
        not name
        or not preview.has_prompt
        or ("replies" not in preview.mapped and preview.mostly("labels", is_list))
    ):
        return None
    return preview.layout("replies", "lists of replies", {"replies": name}, lists.parse_unranked)


def _conversation(preview: Preview) -> Layout | None:
    name = preview.find("messages")
    if not preview.mostly(name, _ends_on_reply):
        return None
    thumbs, liked = _thumbs(preview)
    roles: Roles = {"prompt": None, "input": None, "messages": name, **liked}
    return preview.layout("replies", "conversations" + thumbs, roles, replies.parse_conversation)


def _prompt_alone(preview: Preview) -> Layout | None:
    if not preview.has_prompt:
        return None
    name = preview.prompt_roles["prompt"]
    is_turns = name == "turns" and preview.mostly(name, is_list_of_texts)
    parse = prompts.parse_prompt
    if is_turns or preview.lists_turns():
        parse = prompts.parse_first_turn
    elif preview.find("rejected") or preview.find("replies") or all(preview.sides().values()):
        parse = prompts.parse_compared_prompt
    return preview.layout("prompts", "prompts", {}, parse)


def _implicit_prompts(preview: Preview) -> Layout | None:
    layout = comparing.chosen_and_rejected(preview) or comparing.two_replies(preview, with_labels=False)
    layout = layout or comparing.opposite_names(preview)
    if layout is None:
        return None
    comparing.check_prompt_is_implicit(preview, layout)

    def parse(cells: Cells) -> Parsed:
        parsed = layout.parse(cells)
        found = tuple(record.prompt for record in parsed.records if isinstance(record, Comparison))
        if found and not found[0].content:
            raise BadRow("empty prompt", "the prompt is empty, since the two replies begin differently")
        return Parsed(found, None if found else parsed.skipped)

    return replace(layout, kind="prompts", description="the prompts of pairs", parse=parse)


# The first that fits wins.
_RECOGNISERS = (
    labelled.label_file,
    comparing.chosen_and_rejected,
    comparing.reply_and_rejected,
    comparing.reply_columns,
    comparing.two_replies,
    comparing.best_first,
    comparing.scored_list,
    _one_reply,
    _conversation,
    _reply_list,
    comparing.opposite_names,
    _prompt_alone,
)


def _has_every_mapped_role(preview: Preview, layout: Layout) -> bool:
    given = {role for role, name in preview.mapped.items() if name}
    # Replies with a score each are compared across rows, once they have been read.
    return given <= layout.roles.keys() | ({"scores", "ranks"} if "completion" in layout.roles else set())


def _tasks(preview: Preview) -> Layout:
    """Rows for an environment. Columns such as "a" and "b" are its arguments, and no pair of replies."""
    layout = _prompt_alone(preview) or (_implicit_prompts(preview) if preview.find("rejected") else None)
    layout = layout or preview.layout("prompts", "rows with no prompt", {}, prompts.parse_prompt)
    return replace(layout, parse=partial(prompts.parse_task, layout.parse))


def recognise(
    source: str, rows: Sequence[Mapping[Any, Any]], reading: Reading, wanted: Wanted, has_environment: bool
) -> Layout:
    preview = Preview(source, rows, reading)
    layout: Layout | None
    if wanted == "prompts" and has_environment:
        layout = _tasks(preview)
    elif wanted == "prompts":
        own = None if preview.mapped else labelled.prompts_of_label_file(preview)
        layout = own or _prompt_alone(preview) or _implicit_prompts(preview)
    else:
        # To learn from replies, a rejected one beside each is just another column.
        passed_over = comparing.reply_and_rejected if wanted == "replies" else None
        fitting = (found for one in _RECOGNISERS if one is not passed_over and (found := one(preview)))
        layout = next((found for found in fitting if _has_every_mapped_role(preview, found)), None)
    if layout is None:
        raise InputError(
            f"{source} has the columns {listed(preview.names.values())}, which "
            f"{'with these --columns ' if reading.columns else ''}fit no known layout. Say which is which "
            "with --columns: prompt=NAME, alone or with completion=NAME, with chosen=NAME rejected=NAME, or "
            "with reply_a=NAME reply_b=NAME winner=NAME. A table needs a header row."
        )
    preview.columns.check_single(map(plain, layout.roles.values()))
    if layout.kind == "pairs":
        comparing.check_prompt_is_implicit(preview, layout)
    return layout
