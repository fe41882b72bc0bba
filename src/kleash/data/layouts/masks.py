"""Per-turn loss masks: which turns of a conversation its row keeps out of training."""

from collections.abc import Mapping
from typing import Any

from kleash.data.columns import plain
from kleash.data.layouts.cells import as_boolean, as_number, decoded, shown
from kleash.data.layouts.chats import role_of
from kleash.data.limits import BadRow

# False or 0 masks the turn: OpenAI, LLaMA-Factory, ms-swift, axolotl and slime.
_TRAINED = {"weight", "lossweight", "loss", "lossscale", "train", "training", "trainable"}
_TRAINED |= {"lossmask", "steplossmask"}
# True masks the turn: torchtune.
_MASKED = {"mask", "masked"}
# These list the spans of a turn, each of which may have a mask of its own.
_SPANS = {"content", "traindetail", "traindetails", "trainingdetail", "trainingdetails"}


def masked_turns(messages: Any, column: str, masked_roles: Any = None) -> set[int]:
    """The positions of the masked turns. `masked_roles` is NeMo's "mask" column, which names speakers."""
    turns = decoded(messages)
    roles = set(map(role_of, masked_roles.split(","))) if isinstance(masked_roles, str) else set()
    masked = set()
    for index, turn in enumerate(turns if isinstance(turns, list | tuple) else [turns]):
        if not isinstance(turn, Mapping):
            continue
        keys = {plain(key): value for key, value in turn.items()}
        if role_of(keys.get("role") or keys.get("from")) != "assistant":
            # Never trained. Yet a weight of 0 here splits the row by reply, and stored runs hold those records.
            is_masked = turn.get("weight") == 0
        else:
            is_masked = "assistant" in roles or _is_masked(keys, column)
        if is_masked:
            masked.add(index)
    return masked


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
