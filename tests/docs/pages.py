"""The manual's pages, taken apart into code, links and headings."""

import re
from collections import Counter
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = sorted(str(path.relative_to(ROOT)) for path in (*ROOT.glob("*.md"), *ROOT.glob("docs/**/*.md")))


def read(page):
    return (ROOT / page).read_text(encoding="utf-8")


def _tokens(text):
    for token in MarkdownIt().enable("table").parse(text):
        yield token
        yield from token.children or ()


def blocks(text):
    """The language and content of each block of code."""
    return [(token.info, token.content) for token in _tokens(text) if token.type in ("fence", "code_block")]


def inline_code(text):
    return [token.content for token in _tokens(text) if token.type == "code_inline"]


def links(text):
    for token in _tokens(text):
        if token.type in ("link_open", "image"):
            yield token.attrs.get("href") or token.attrs["src"]
        elif token.type in ("html_inline", "html_block"):
            yield from re.findall(r'(?:href|src)="([^"]*)"', token.content)


@cache
def anchors(text):
    """As GitHub makes them from the headings."""
    tokens = list(_tokens(text))
    titles = [tokens[place + 1] for place, token in enumerate(tokens) if token.type == "heading_open"]
    words = ("".join(part.content for part in title.children).lower() for title in titles)
    counts = Counter(re.sub(r"[^\w\- ]", "", title).replace(" ", "-") for title in words)
    return {f"{name}-{again}" if again else name for name, count in counts.items() for again in range(count)}
