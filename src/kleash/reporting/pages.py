"""Templates to files. Everything from a user or a model is escaped, and a page runs only its own script."""

import base64
import hashlib
import re
from collections.abc import Mapping
from functools import cache
from importlib.resources import files
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from kleash.diagnosis.statistics import number
from kleash.reporting.markdown import marked, render
from kleash.reporting.replies import conversation
from kleash.runs.files import atomic_text, to_json
from kleash.terminal import printable
from kleash.tokenization.sequences import shared_length


def write_page(template: str, path: Path, **content: Any) -> Path:
    """Fill a template that extends `layout.html`."""
    page = _environment().get_template(template).render(content)
    with atomic_text(path) as file:
        file.write(page)
    return path


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=PackageLoader("kleash.reporting"),
        autoescape=True,
        undefined=StrictUndefined,
        finalize=_visible,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {
        "figure": _figure,
        "interval": _interval,
        "ci": _ci,
        "flags": _flags,
        "setting": _setting,
        "marked": marked,
        "render": render,
        "conversation": conversation,
        "ends": _ends,
        "changed_from": _changed_from,
    }
    script = (files("kleash.reporting") / "templates/report.js").read_text(encoding="utf-8")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    environment.globals |= {"script": Markup(script), "script_hash": script_hash}
    return environment


def _visible(value: Any) -> Any:
    is_raw_text = isinstance(value, str) and not isinstance(value, Markup)
    return printable(value.replace("\r\n", "\n")) if is_raw_text else value


def _figure(value: float | None, share: bool = False, signed: bool = False) -> str:
    if value is None:
        return "–"
    return number(value, share=share, signed=signed).replace("-", "−")


def _interval(estimate: Mapping[str, Any], share: bool = False, signed: bool = False) -> str:
    if estimate["low"] is None:
        return "no interval"
    low, high = estimate["low"], estimate["high"]
    if share:  # A t interval can reach past what a share can be.
        low, high = max(low, -1), min(high, 1)
    return f"{_figure(low, share, signed)} to {_figure(high, share, signed)}"


def _ci(estimate: Mapping[str, Any], share: bool = False, signed: bool = False) -> str:
    """An interval that says what it is, for where no heading does."""
    return ("" if estimate["low"] is None else "95% CI ") + _interval(estimate, share, signed)


def _flags(text: str) -> Markup:
    """Set each --flag as code, which also keeps it from breaking at a hyphen, and each `command` too."""

    def as_code(found: re.Match[str]) -> str:
        return f'<code class="command">{found[1]}</code>' if found[1] else f"<code>{found[0]}</code>"

    return Markup(re.sub(r"`([^`]+)`|--[a-z][a-z-]*", as_code, str(escape(printable(text)))))


def _ends(text: str, most: int) -> str:
    """One line. If it is longer than `most`, it loses its middle, and any short word that the cuts split."""
    line = " ".join(text.split())
    if len(line) <= most:
        return line
    start, end = re.sub(r" \S{,15}$", "", line[: most // 2]), re.sub(r"^\S{,15} ", "", line[-most // 2 :])
    return f"{start} […] {end}"


def _changed_from(edited: str, original: str) -> list[tuple[int, int]]:
    """The passage between what two texts share at their start and at their end, as a list of marks."""
    start = shared_length(edited, original)
    end = len(edited) - shared_length(edited[start:][::-1], original[start:][::-1])
    return [(start, end)] if start < end else []


def _setting(value: Any) -> str:
    if isinstance(value, list):
        return ", ".join(map(_setting, value))
    return value if isinstance(value, str) else to_json(value)
