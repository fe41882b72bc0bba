"""A prompt or a reply as HTML: its Markdown rendered, and chosen passages of its source marked.

Every character of the output is either one of this module's tags or escaped source text. Links, images, HTML
and entities are not parsed at all, so they fetch nothing and stay readable, as do `<think>` and LaTeX.
"""

import re
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from html import escape
from itertools import accumulate

from markdown_it import MarkdownIt
from markdown_it.token import Token
from markupsafe import Markup

from kleash.terminal import printable

EVIDENCE = "evidence"

_PARSER = MarkdownIt("zero").enable(
    ["code", "fence", "blockquote", "hr", "list", "heading", "table", "backticks", "emphasis"]
)
_ONLY_MARKUP = re.compile(r"[\s#>*+_`~|:.)\\-]*")
# Indented code with no fence, or columns lined up by hand.
_ALIGNED = re.compile(r"\n(?: {2,}|\t)\S|\S {3,}\S.*\n|\n[+|│].*[+|│]$", re.MULTILINE)
# A browser needs the language to choose between the Japanese, Korean and Chinese forms of a character.
_SCRIPTS = {"ja": re.compile("[ぁ-ヺ]"), "ko": re.compile("[가-힣]"), "zh": re.compile("[一-鿿]")}


@dataclass(frozen=True)
class Span:
    text: str
    style: str = ""
    """The CSS class of the mark around it, if it has one."""


@dataclass(frozen=True)
class Rendering:
    raw: Markup
    formatted: Markup | None
    """None if the text has no Markdown, or if rendering it would hide some of the text or of the evidence."""
    has_markdown: bool
    lang: str


def marked(text: str, marks: Iterable[Sequence[int]] = ()) -> list[Span]:
    """The text in spans, with each (start, end) of `marks` as evidence."""
    spans, at = [], 0
    for start, end in marks:
        spans += [Span(text[at:start]), Span(text[start:end], EVIDENCE)]
        at = end
    return [span for span in (*spans, Span(text[at:])) if span.text]


def render(spans: Sequence[Span]) -> Rendering:
    spans = [Span(printable(span.text.replace("\r\n", "\n")), span.style) for span in spans]
    text = "".join(span.text for span in spans)
    raw = Markup("".join(_html(span.text, span.style) for span in spans))
    lang = next((name for name, script in _SCRIPTS.items() if script.search(text)), "")
    writer = _Writer(spans)
    html = "".join(writer.write(_PARSER.parse(text)))
    is_usable = writer.has_markdown and writer.shows_everything()
    return Rendering(raw, Markup(html) if is_usable else None, writer.has_markdown, lang)


def _html(text: str, style: str) -> str:
    escaped = escape(text, quote=False)
    return f'<mark class="{style}">{escaped}</mark>' if style else escaped


def _is_operator(emphasis: Token, text_before: str) -> bool:
    """2*3*4 and __init__ are not meant as emphasis."""
    return "_" in emphasis.markup or bool(re.search(r"[A-Za-z0-9)\]}]\Z", text_before))


class _Writer:
    """The parser gives no character offsets, so each token's text is found again, in order, in the source."""

    def __init__(self, spans: Sequence[Span]) -> None:
        self.has_markdown = False
        self._spans, self._source = spans, "".join(span.text for span in spans)
        self._ends = list(accumulate(len(span.text) for span in spans))
        self._at = 0
        self._lost_text = False
        self._shown: set[int] = set()

    def shows_everything(self) -> bool:
        """The parser drops a table's surplus cells, and evidence may be nothing but markup."""
        evidence = {index for index, span in enumerate(self._spans) if span.style == EVIDENCE}
        is_complete = not self._lost_text and _ONLY_MARKUP.fullmatch(self._source, self._at)
        return bool(is_complete and self._shown and evidence <= self._shown)

    def write(self, tokens: Sequence[Token]) -> Iterator[str]:
        is_literal: list[bool] = []
        for index, token in enumerate(tokens):
            if token.type == "inline":
                yield from self.write(token.children or ())
            elif token.type == "text":
                yield self._text(token.content)
            elif token.type == "paragraph_open":
                is_aligned = bool(_ALIGNED.search(tokens[index + 1].content))
                self.has_markdown |= is_aligned
                yield '<p class="aligned">' if is_aligned else "<p>"
            elif token.type == "paragraph_close":
                yield "</p>"
            elif token.tag in ("em", "strong"):
                if token.nesting > 0:
                    is_literal.append(_is_operator(token, tokens[index - 1].content if index else ""))
                literal = is_literal[-1] if token.nesting > 0 else is_literal.pop()
                yield self._text(token.markup) if literal else self._element(token)
            else:
                yield self._element(token)

    def _element(self, token: Token) -> str:
        self.has_markdown = True
        # A reply's headings must not join the outline of the page.
        tag = "h5" if token.type.startswith("heading") else token.tag
        if token.nesting < 0:
            return f"</{tag}>"
        if token.type == "code_inline":
            return f"<code>{self._text(token.content)}</code>"
        if token.type in ("fence", "code_block"):
            info = f"<small>{self._text(token.info.strip())}</small>" if token.info.strip() else ""
            return f"<pre>{info}<code>{self._text(token.content)}</code></pre>"
        if tag == "li" and token.info:
            self._skip_to(token.info)
            return f'<li value="{int(token.info)}">'  # The model's own numbering, right or wrong.
        return f'<{tag} dir="auto">' if tag in ("ul", "ol", "blockquote", "table") else f"<{tag}>"

    def _skip_to(self, text: str) -> int | None:
        """Move past the next place where the source has `text`, and say where that starts."""
        start = -1 if self._lost_text else self._source.find(text, self._at)
        if start < 0 or not _ONLY_MARKUP.fullmatch(self._source, self._at, start):
            self._lost_text = True
            return None
        self._at = start + len(text)
        return start

    def _text(self, content: str) -> str:
        # The parser strips indentation from lines, and the backslash from a table's "\|".
        return "".join(map(self._piece, re.split(r"([\n|])", content)))

    def _piece(self, piece: str) -> str:
        core = piece.strip()
        if not core or (start := self._skip_to(core)) is None:
            return _html(piece, "")
        lead = piece.index(core)
        if start >= lead and self._source.startswith(piece, start - lead):
            self._at = start - lead + len(piece)
            return self._slice(start - lead, self._at)
        return piece[:lead] + self._slice(start, self._at) + piece[lead + len(core) :]

    def _slice(self, start: int, end: int) -> str:
        parts = []
        while start < end:
            index = bisect_right(self._ends, start)
            stop = min(end, self._ends[index])
            parts.append(_html(self._source[start:stop], self._spans[index].style))
            self._shown.add(index)
            start = stop
        return "".join(parts)
