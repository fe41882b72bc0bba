"""Text that spells a control token, such as `<|im_end|>`, must stay text.

Otherwise a data file could end a turn early, and a policy could forge turns for its reward model or judge.
"""

import re
from collections.abc import Iterable

BREAK = "\ufdd0"
"""Put inside a spelled token, and removed by `TextTokenizer`. Unicode reserves it for such internal uses."""

_ZERO_WIDTH_SPACE = "\u200b"

# The shapes of control tokens in the common chat templates.
_USUAL = re.compile(
    r"<[|｜][^\s<>]*>|<[^\s<>]*[|｜]>|</?s>|<[be]os>|<(?:start|end)_of_\w+>|\[/?(?:INST|SYSTEM_PROMPT)\]"
)


class ControlTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self.tokens = frozenset(token for token in tokens if len(token.strip()) > 1)
        self._pattern = re.compile(
            "|".join(re.escape(token.strip()) for token in sorted(self.tokens)) or "(?!)"
        )

    def escape(self, text: str) -> str:
        """The text with a `BREAK` after the first character of each control token."""
        return self._pattern.sub(lambda found: found[0][0] + BREAK + self.escape(found[0][1:]), text)


def for_server(escaped: str) -> str:
    """A server tokenizes the text itself, so there each break has to be a real, invisible character."""
    return escaped.replace(BREAK, _ZERO_WIDTH_SPACE)


def for_unknown_model(text: str) -> str:
    """The text with whatever looks like a control token broken up, for a server whose model is unknown."""
    return _USUAL.sub(lambda found: found[0][0] + _ZERO_WIDTH_SPACE + found[0][1:], text)
