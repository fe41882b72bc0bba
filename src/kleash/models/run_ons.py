"""Replies that run on from their prompt with no space between, as those from a spreadsheet's cells do."""

import re
from collections.abc import Iterable

from kleash.data.records import Comparison, Prompt, Reply
from kleash.terminal import warn

# Two words, so that a script written without spaces is left alone.
_WORDS = re.compile(r"\w\S* \w")
_ENDS_A_WORD = re.compile(r"[\w.,!?:;)]")
_SHOWN = 20


def warn_of_run_ons(records: Iterable[Prompt | Reply | Comparison]) -> None:
    """For replies that continue their prompt. A few may rightly finish its last word, but not most."""
    replies = [
        reply
        for record in records
        if not isinstance(record, Prompt)
        for reply in (record.replies if isinstance(record, Comparison) else [record])
    ]
    run_ons = [reply for reply in replies if _runs_on(reply)]
    if 2 * len(run_ons) > len(replies):
        first = run_ons[0]
        warn(
            f"{len(run_ons):,} of {len(replies):,} replies follow their prompt with no space, as in "
            f"{first.prompt.text[-_SHOWN:] + first.text[:_SHOWN]!r} ({first.prompt.place}). "
            "Begin each with a space, or pass --prompt-format chat to make them turns of a conversation."
        )


def _runs_on(reply: Reply) -> bool:
    prompt, text = reply.prompt.content, reply.completion
    return (
        isinstance(prompt, str)
        and isinstance(text, str)
        and bool(_ENDS_A_WORD.match(prompt[-1:]) and _WORDS.match(text))
    )
