"""The failures that kleash explains. Each message says where, what, and what to do."""

import difflib
from collections.abc import Iterable


class KleashError(Exception):
    """Work could not go on, for a reason that the message gives. The command exits with 1."""


class InputError(KleashError, ValueError):
    """A setting, file, model or reward cannot be used as given. The command exits with 2."""


def suggest(word: str, known: Iterable[str]) -> str:
    """The sentence " Did you mean X?" for a known word that this may be a slip for, or else nothing.

    A slip has nearly the same spelling, has the same letters in another order, or is the start of one word.
    """
    by_spelling = {name.lstrip("-").lower(): name for name in known}
    word = word.lstrip("-").lower()
    longer = [name for name in by_spelling if len(word) >= 3 and name.startswith(word)]
    near = (
        difflib.get_close_matches(word, by_spelling, n=1, cutoff=0.75)
        or [name for name in by_spelling if sorted(name) == sorted(word)]
        or (longer if len(longer) == 1 else [])
    )
    return f" Did you mean {by_spelling[near[0]]}?" if near else ""


def brief(error: BaseException) -> str:
    """The first line of a library's error, to quote inside one of ours."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:300]}" if lines else type(error).__name__
