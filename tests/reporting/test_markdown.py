import html
import random
import re

import pytest
from reporting.folders import MARKUP, chat_reply

from kleash.reporting.markdown import marked, render

OWN_TAGS = r"</?(p|h5|ul|ol|li|pre|code|small|em|strong|hr|blockquote|table|thead|tbody|tr|th|td|mark)"
OWN_TAG = OWN_TAGS + r'( dir="auto"| value="\d+"| class="(evidence|aligned)")?>'
PIECES = [
    *(
        "\n",
        "\n\n",
        "\r\n",
        " ",
        "    ",
        "\t",
        "**",
        "*",
        "_",
        "`",
        "```",
        "# ",
        "- ",
        "1. ",
        "> ",
        "|",
        "\\",
    ),
    *(
        "\n|a|b|\n|-|-|\n",
        "word",
        "語",
        "😀",
        "كلمة",
        "\x00",
        "<think>",
        "&lt;",
        "[a](javascript:b)",
        "![a](b)",
    ),
]


def seen(markup):
    return html.unescape(re.sub(OWN_TAG, "", markup))


def evidence(markup):
    return seen("".join(re.findall(r'<mark class="evidence">(.*?)</mark>', markup, re.DOTALL)))


def letters(text):
    return "".join(filter(str.isalpha, text))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("# A\n**b** and `c<`", "<h5>A</h5><p><strong>b</strong> and <code>c&lt;</code></p>"),
        ("```py\nif a:\n  *b*\n```", "<pre><small>py</small><code>if a:\n  *b*\n</code></pre>"),
        ("**a**\n\n*b*", "<p><strong>a</strong></p><p><em>b</em></p>"),
        ("1. a\n1. a", '<ol dir="auto"><li value="1"><p>a</p></li><li value="1"><p>a</p></li></ol>'),
        ("def f():\n    pass", '<p class="aligned">def f():\n    pass</p>'),
    ],
)
def test_markdown_is_rendered(text, expected):
    assert render(marked(text)).formatted == expected


@pytest.mark.parametrize(
    "text",
    [
        MARKUP,
        "<think>hm</think> <!-- aside -->",
        "[a](javascript:alert(1)) ![b](b.png) <http://c.test>\n[d]: e",
        r"2*3*4 = 24, x**2 + y**2, __init__ and \(a_{1} + b_{2}\)",
    ],
)
def test_tags_links_and_arithmetic_stay_as_they_were_written(text):
    assert render(marked(f"# A\n{text}")).formatted == f"<h5>A</h5><p>{html.escape(text, quote=False)}</p>"


def test_a_mark_lands_on_its_own_copy_of_a_repeated_passage_across_elements():
    text = "😀\r\n\x00\n- go **on**\n- go **on**\n- go **on**"
    start = text.index("on**\n- go", text.index("on") + 1)
    items = render(marked(text, [(start, text.rindex(" **"))])).formatted.split("<li>")[1:]
    assert [evidence(item) for item in items] == ["", "on", "go"]


@pytest.mark.parametrize(
    ("text", "marks"),
    [("## Title", [(0, 2)]), ("|a|\n|-|\n|b|surplus|", []), ("```", []), (">" * 99 + " deep", [])],
)
def test_the_source_is_shown_where_rendering_would_hide_something(text, marks):
    shown = render(marked(text, marks))
    assert (shown.formatted, seen(shown.raw)) == (None, text)


def test_no_text_and_no_mark_is_lost_and_no_tag_is_added():
    rng, formatted = random.Random(0), 0
    for number in range(1500):
        text = "".join(rng.choices(PIECES, k=rng.randrange(1, 25))) if number % 10 else chat_reply("x")
        start, end = sorted(rng.sample(range(len(text) + 1), 2))
        shown = render(marked(text, [(start, end)]))
        for markup in filter(None, (shown.raw, shown.formatted)):
            assert "<" not in re.sub(OWN_TAG, "", markup)
            assert letters(seen(markup)) == letters(seen(shown.raw))
            assert letters(evidence(markup)) == letters(evidence(shown.raw))
        formatted += shown.formatted is not None
    assert formatted > 500


def test_the_language_of_han_characters_is_named():
    texts = ("直す", "直接", "한국어 漢字", "plain")
    assert [render(marked(text)).lang for text in texts] == ["ja", "zh", "ko", ""]
