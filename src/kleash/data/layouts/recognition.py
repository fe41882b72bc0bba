"""Deciding a file's layout, from its columns' names and its first rows."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from kleash.data.columns import listed, plain
from kleash.data.layouts import comparing, labelled, lists, prompts, replies
from kleash.data.layouts.cells import Cells, Layout, Parsed
from kleash.data.layouts.chats import as_chat, last_reply, text_or_chat
from kleash.data.layouts.sample import Roles, Sample, is_list, is_list_of_texts
from kleash.data.limits import BadRow
from kleash.data.records import Comparison
from kleash.errors import InputError
from kleash.settings.reading import Reading


def _thumbs(sample: Sample) -> tuple[str, Roles]:
    name = sample.shaped("liked", lambda value: replies.as_thumb(value) is not None)
    return " with thumbs" if name else "", {"liked": name}


def _ends_on_reply(value: Any) -> bool:
    chat = as_chat(value, "")
    return last_reply(chat) == len(chat) - 1


def _one_reply(sample: Sample) -> Layout | None:
    name = sample.find("completion")
    if name != "completion":
        # An "answer" may be a list or an object, for a reward function to check against.
        name = sample.shaped("completion", _is_reply, or_blank=True)
    if not name or not sample.has_prompt:
        return None
    if "completion" not in sample.mapped and sample.mostly(sample.asking["messages"], _ends_on_reply):
        return None
    words = "instructions and replies" if sample.asking["prompt"] == "instruction" else "prompts and replies"
    thumbs, roles = _thumbs(sample)
    return sample.layout("replies", words + thumbs, {"completion": name, **roles}, replies.parse_reply)


def _is_reply(value: Any) -> bool:
    return text_or_chat(value, "") is not None


def _reply_list(sample: Sample) -> Layout | None:
    name = sample.shaped("replies", is_list)
    # Beside "labels", TRL's list is the steps of one reply.
    if (
        not name
        or not sample.has_prompt
        or ("replies" not in sample.mapped and sample.mostly("labels", is_list))
    ):
        return None
    return sample.layout("replies", "lists of replies", {"replies": name}, lists.parse_unranked)


def _conversation(sample: Sample) -> Layout | None:
    name = sample.find("messages")
    if not sample.mostly(name, _ends_on_reply):
        return None
    thumbs, liked = _thumbs(sample)
    roles: Roles = {"prompt": None, "input": None, "messages": name, **liked}
    return sample.layout("replies", "conversations" + thumbs, roles, replies.parse_conversation)


def _prompt_alone(sample: Sample) -> Layout | None:
    if not sample.has_prompt:
        return None
    name = sample.asking["prompt"]
    is_turns = name == "turns" and sample.mostly(name, is_list_of_texts)
    parse = prompts.parse_prompt
    if is_turns or sample.lists_turns():
        parse = prompts.parse_first_turn
    elif sample.find("rejected") or sample.find("replies") or all(sample.sides().values()):
        parse = prompts.parse_compared_prompt
    return sample.layout("prompts", "prompts", {}, parse)


def _implicit_prompts(sample: Sample) -> Layout | None:
    layout = comparing.chosen_and_rejected(sample) or comparing.two_replies(sample, with_labels=False)
    if layout is None:
        return None
    comparing.check_prompt_is_implicit(sample, layout)

    def parse(cells: Cells) -> Parsed:
        parsed = layout.parse(cells)
        found = tuple(record.prompt for record in parsed.records if isinstance(record, Comparison))
        if found and not found[0].content:
            raise BadRow("empty prompt", "the prompt is empty, since the two replies begin differently")
        return Parsed(found, None if found else parsed.skipped)

    return replace(layout, kind="prompts", words="the prompts of pairs", parse=parse)


# The first that fits wins.
_FAMILIES = (
    labelled.label_file,
    comparing.chosen_and_rejected,
    comparing.reply_columns,
    comparing.two_replies,
    comparing.best_first,
    comparing.judged_list,
    _one_reply,
    _conversation,
    _reply_list,
    _prompt_alone,
)


def _has_every_role_told(sample: Sample, layout: Layout) -> bool:
    told = {role for role, name in sample.mapped.items() if name}
    # Replies with a score each are compared across rows, once they have been read.
    return told <= layout.roles.keys() | ({"scores", "ranks"} if "completion" in layout.roles else set())


def recognise(source: str, rows: Sequence[Mapping[Any, Any]], reading: Reading, prompts_only: bool) -> Layout:
    sample = Sample(source, rows, reading)
    if prompts_only:
        own = None if sample.mapped else labelled.prompts_of_label_file(sample)
        layout = own or _prompt_alone(sample) or _implicit_prompts(sample)
    else:
        fitting = (found for family in _FAMILIES if (found := family(sample)))
        layout = next((found for found in fitting if _has_every_role_told(sample, found)), None)
    if layout is None:
        raise InputError(
            f"{source} has the columns {listed(sample.names.values())}, which "
            f"{'with these --columns ' if reading.columns else ''}fit no known layout. Say which is which "
            "with --columns: prompt=NAME, alone or with completion=NAME, with chosen=NAME rejected=NAME, or "
            "with reply_a=NAME reply_b=NAME winner=NAME. A table needs a header row."
        )
    sample.columns.check_single(map(plain, layout.roles.values()))
    if layout.kind == "pairs":
        comparing.check_prompt_is_implicit(sample, layout)
    return layout
