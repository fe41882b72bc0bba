"""Per-turn loss masks: which turns of a conversation its row keeps out of training."""

from collections.abc import Mapping
from typing import Any

from kleash.data.columns import plain
from kleash.data.first_rules import first_rules_apply
from kleash.data.layouts.cells import Cells, as_boolean, as_number, decoded, shown
from kleash.data.layouts.chats import role_of
from kleash.data.limits import BadRow
from kleash.data.records import Chat

# False or 0 masks the turn: OpenAI, LLaMA-Factory, ms-swift, axolotl and slime.
_TRAINED = {"weight", "lossweight", "loss", "lossscale", "train", "training", "trainable"}
_TRAINED |= {"lossmask", "steplossmask"}
# True masks the turn: torchtune.
_MASKED = {"mask", "masked"}
_COLUMNS = _TRAINED | _MASKED | {"trainonturn", "trainturn", "turnweight"}
# These list the spans of a turn, each of which may have a mask of its own.
_SPANS = {"content", "traindetail", "traindetails", "trainingdetail", "trainingdetails"}


def masked_turns(messages: Any, column: str) -> set[int]:
    """The positions of the turns that mask themselves."""
    turns = decoded(messages)
    masked = set()
    for index, turn in enumerate(turns if isinstance(turns, list | tuple) else [turns]):
        if not isinstance(turn, Mapping):
            continue
        keys = {plain(key): value for key, value in turn.items()}
        is_reply = role_of(keys.get("role") or keys.get("from")) == "assistant"
        # No other turn is trained. Yet its weight of 0 splits the row by reply, as stored runs expect.
        if _is_masked(keys, column) if is_reply and not first_rules_apply() else turn.get("weight") == 0:
            masked.add(index)
    return masked


def masked_by_columns(cells: Cells, chat: Chat) -> set[int]:
    """The replies that a column masks. It has a value for each turn or reply, or names speakers (NeMo)."""
    if first_rules_apply():
        return set()
    replies = [index for index, turn in enumerate(chat) if turn["role"] == "assistant"]
    masked = set()
    for column, value in cells.rest.items():
        if (name := plain(column)) not in _COLUMNS and (name := name.removesuffix("s")) not in _COLUMNS:
            continue
        if isinstance(flags := decoded(value), list | tuple) and len(flags) in (len(chat), len(replies)):
            turns = range(len(chat)) if len(flags) == len(chat) else replies
            key = name if name in _MASKED else "train"
            masked |= {i for i, flag in zip(turns, flags, strict=True) if _is_masked({key: flag}, column)}
        elif name == "mask" and isinstance(value, str) and "assistant" in map(role_of, value.split(",")):
            masked.update(replies)
    return masked.intersection(replies)


def _is_masked(turn: Mapping[Any, Any], column: str) -> bool:
    """A turn is trained whole or not at all, so one masked span masks it."""
    for key, value in turn.items():
        name = plain(key)
        if name in _SPANS and isinstance(value, list | tuple):
            if any(isinstance(span, Mapping) and _is_masked(span, column) for span in value):
                return True
        elif name == "mask" and not isinstance(value, bool) and as_number(value) is not None:
            raise BadRow(
                "ambiguous mask",
                f'"{column}" has a turn whose "mask" is {shown(value)}, which may mean trained or masked; '
                'rename that key to "train" or "masked"',
            )
        elif (name in _TRAINED or name in _MASKED) and as_boolean(value) is (name in _MASKED):
            return True
    return False
