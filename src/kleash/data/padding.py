"""Undoing Arrow's null padding.

Arrow gives all the objects of a column one schema, and fills each key that an object lacks with null. Chat
templates write out tool schemas and a call's arguments whole, so there those nulls would be trained on.
"""

from collections.abc import Mapping
from typing import Any

from kleash.data.first_rules import first_rules_apply


def without_nulls(value: Any) -> Any:
    """The value without null keys, at any depth. A null in a list is data, and stays."""
    if first_rules_apply():
        return value
    if isinstance(value, Mapping):
        return {key: without_nulls(item) for key, item in value.items() if item is not None}
    if hasattr(value, "tolist"):
        value = value.tolist()
    return list(map(without_nulls, value)) if isinstance(value, list) else value


def without_padding(row: Any) -> Any:
    """A row without the null keys of its tool schemas and tool calls. Other columns keep their nulls."""
    if isinstance(row, list):
        return [without_padding(item) if isinstance(item, dict) else item for item in row]
    if not isinstance(row, dict):
        return row
    if isinstance(kind := row.get("type"), str) and kind in ("tool_use", "tool_call"):
        return without_nulls(row)
    is_message = "role" in row or "from" in row
    whole = ("tool_calls", "function_call") if is_message else ("tools", "functions")
    found = dict(row)
    for key, value in row.items():
        if key in whole:
            found[key] = without_nulls(value)
        elif isinstance(value, list) or (isinstance(value, dict) and value.keys() & {"role", "messages"}):
            found[key] = without_padding(value)
    return found


def has_null_property(schema: Any) -> bool:
    """Whether a tool's schema shows padding. No JSON schema has a property that is null."""
    if not isinstance(schema, Mapping):
        return False
    properties = schema.get("properties")
    if isinstance(properties, Mapping) and any(value is None for value in properties.values()):
        return True
    return any(map(has_null_property, schema.values()))
