"""Undoing Arrow's null padding.

Arrow gives all the objects of a column one schema, and fills each key that an object lacks with null. Chat
templates write out tool schemas and a call's arguments whole, so there those nulls would be trained on.
"""

from collections.abc import Mapping
from typing import Any

_WRITTEN_WHOLE = ("arguments", "tools", "functions")


def without_nulls(value: Any) -> Any:
    """The value without null keys, at any depth. A null in a list is data, and stays."""
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def without_padding(value: Any) -> Any:
    """A row or a message, without the null keys of its tool schemas and tool calls' arguments."""
    if isinstance(value, dict):
        whole = (*_WRITTEN_WHOLE, "input") if value.get("type") == "tool_use" else _WRITTEN_WHOLE
        return {
            key: without_nulls(item) if key in whole else without_padding(item) for key, item in value.items()
        }
    if getattr(value, "dtype", None) == "object":  # pandas holds a nested list as a NumPy array.
        value = value.tolist()
    return list(map(without_padding, value)) if isinstance(value, list) else value


def has_null_property(schema: Any) -> bool:
    """Whether a tool's schema shows padding. No JSON schema has a property that is null."""
    if not isinstance(schema, Mapping):
        return False
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and any(value is None for value in properties.values()):
        return True
    return any(map(has_null_property, schema.values()))
