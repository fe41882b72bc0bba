"""A result's report, shown inline by Jupyter and other notebooks."""

from html import escape
from pathlib import Path


def inline(page: Path) -> str | None:
    """The page in a sandboxed frame, where its styles and script cannot meet the notebook's.

    None, for a page that is gone, makes the notebook show the result as text.
    """
    try:
        content = page.read_text(encoding="utf-8")
    except (OSError, ValueError):
        return None
    # Or a link to one of the page's own sections would load the notebook's address into the frame.
    content = content.replace("<head>", '<head><base href="about:srcdoc">', 1)
    return (
        f'<iframe title="kleash report" sandbox="allow-scripts" srcdoc="{escape(content)}" '
        'style="width: 100%; height: 720px; border: 0"></iframe>'
    )
