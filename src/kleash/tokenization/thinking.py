"""How a chat template marks a model's thinking, and how to split a reply at those marks."""

import re
from dataclasses import dataclass
from typing import NamedTuple

from kleash.tokenization.sequences import shared_length

REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
"""The keys of a message under which templates look for its reasoning. Records use the first."""

# A tag such as <think>, </seed:think> or [/THINK].
_TAG = r"([<\[◁]){slash}([\w:]*(?i:think|thought|reason)\w*[>\]▷])"


class Parts(NamedTuple):
    """A reply, which is these four joined. With no thinking it is all `answer`."""

    opener: str
    reasoning: str
    closer: str
    """Empty if the reply was cut off while thinking."""
    answer: str

    @property
    def has_thinking(self) -> bool:
        return bool(self.opener or self.closer)


@dataclass(frozen=True)
class ThinkingTags:
    """What stands before and after the reasoning, with the whitespace that the template puts there."""

    opener: str = "<think>\n"
    closer: str = "\n</think>\n\n"
    in_template: bool = False
    """If not, the template takes the tags for ordinary text."""
    has_key: bool = False
    """The template reads reasoning from a key of the message, and not only from its content."""

    def split(self, reply: str, needs_opener: bool = True) -> Parts:
        """Data from another model often has `<think>`, and no opener if that model's template wrote it."""
        for tags in (self, ThinkingTags()):
            opener, closer = tags.opener.strip(), tags.closer.strip()
            if reply.lstrip().startswith(opener):
                start = reply.index(opener) + len(opener)
                return Parts(reply[:start], *reply[start:].partition(closer))
            reasoning, found, answer = reply.partition(closer)
            if found and not needs_opener and opener not in reasoning:
                return Parts("", reasoning, found, answer)
        return Parts("", "", "", reply)

    def around(self, reasoning: str, answer: str) -> Parts:
        """A reply made of these two, spaced as the template spaces them."""
        opener = self.opener.rstrip()
        lead, closer, trail = self.closer.partition(self.closer.strip())
        return Parts(opener, f"{self.opener[len(opener) :]}{reasoning}{lead}", closer, trail + answer)

    def left_open(self, prompt: str) -> str:
        """The opener at the end of a prompt, with the whitespace after it, or ""."""
        return _tail(prompt, self.opener)

    def left_closed(self, prompt: str) -> str:
        """The empty block with which a prompt turns thinking off, or ""."""
        closer = _tail(prompt, self.closer)
        return closer and self.left_open(prompt.removesuffix(closer)) + closer


_GEMMA_4 = ThinkingTags("<|channel>thought\n", "\n<channel|>", in_template=True)

# For a model whose template is unknown. The last of each is gpt-oss's.
_ANY_OPENER, _ANY_CLOSER = (
    re.compile("|".join([_TAG.format(slash=slash), *map(re.escape, others)]))
    for slash, *others in (
        ("", _GEMMA_4.opener.strip(), "<|channel|>analysis<|message|>"),
        ("/", _GEMMA_4.closer.strip(), "<|channel|>final<|message|>"),
    )
)


def without_thinking(reply: str) -> str:
    """The answer in any model's reply, or "" if it was cut off while thinking."""
    answer = _ANY_CLOSER.split(reply)[-1]
    return "" if answer == reply and _ANY_OPENER.match(reply.lstrip()) else answer


def _tail(text: str, tag: str) -> str:
    return text[text.rindex(tag.strip()) :] if text.rstrip().endswith(tag.strip()) else ""


def tags_from_rendering(opened: str, plain: str, before: str, closer: str) -> ThinkingTags:
    """From a template that reads a reasoning key, given what it wrote for one question.

    `opened` is the prompt, and `plain` runs up to an answer that has no reasoning. With reasoning, `before`
    runs up to it, and `closer` lies between it and the answer.
    """
    if paired := re.fullmatch(_TAG.format(slash="/"), closer.strip()):
        opener = _tail(before, paired[1] + paired[2])
    else:  # Thinking has a channel or a message of its own, as in gpt-oss.
        opener = before[len(opened) if before.startswith(opened) else shared_length(plain, before) :]
    if not (opener.strip() and closer.strip()):
        return ThinkingTags(has_key=True)
    return ThinkingTags(opener, closer, in_template=True, has_key=True)


def tags_from_source(source: str, opened: str) -> ThinkingTags:
    """From any other template: the tags that its source mentions, or that it leaves open after a prompt."""
    found = re.search(_TAG.format(slash="/"), source) or re.search(_TAG.format(slash="") + r"\s*$", opened)
    if found:
        return ThinkingTags(f"{found[1]}{found[2]}\n", f"\n{found[1]}/{found[2]}\n\n", in_template=True)
    return _GEMMA_4 if _GEMMA_4.closer.strip() in source else ThinkingTags()


def tags_in(reply: str) -> ThinkingTags:
    """The tags of a reply whose template is unknown: one that it opens with, or one that it closes."""
    found = re.match(r"\s*" + _TAG.format(slash=""), reply) or re.search(_TAG.format(slash="/"), reply)
    if found:
        return ThinkingTags(f"{found[1]}{found[2]}", f"{found[1]}/{found[2]}")
    return _GEMMA_4 if "<|channel>" in reply or _GEMMA_4.closer.strip() in reply else ThinkingTags()
