"""A run that began under `Rules.FIRST` must get the same records from its data, or it could not resume.

Those rules honour no mask but `"weight": 0`, keep Arrow's null padding, leave reasoning where it is, know no
presets, prefills or tables of messages, and take any legacy encoding for cp1252.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

_apply = ContextVar("first_rules_apply", default=False)


def first_rules_apply() -> bool:
    return _apply.get()


@contextmanager
def reading_rules(are_first: bool) -> Iterator[None]:
    token = _apply.set(are_first)
    try:
        yield
    finally:
        _apply.reset(token)
