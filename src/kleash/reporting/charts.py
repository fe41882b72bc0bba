"""Line charts as inline SVG. Colours are the page's CSS variables, so they follow its light or dark theme."""

import io
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import matplotlib as mpl
import numpy as np
from markupsafe import Markup
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import FuncFormatter, MaxNLocator

from kleash.diagnosis.statistics import as_values
from kleash.world import PROCESS_STATE

COLOURS = 8
_DASHES = ("solid", "dashed", "dotted")
_VARIABLES = ("muted", "rule", "card", "ink", *(f"series-{number}" for number in range(COLOURS)))
# Matplotlib needs real colours, so each variable is drawn in a placeholder colour that is then replaced.
_PLACEHOLDER = {name: f"#0101{number:02x}" for number, name in enumerate(_VARIABLES)}
_MOST_POINTS = 400
_STYLE = {
    "svg.fonttype": "none",
    "font.size": 9.5,
    "text.parse_math": False,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "axes.spines.left": False,
    "axes.edgecolor": _PLACEHOLDER["rule"],
    "axes.labelcolor": _PLACEHOLDER["muted"],
    "axes.axisbelow": True,
    "xtick.color": _PLACEHOLDER["rule"],
    "xtick.labelcolor": _PLACEHOLDER["muted"],
    "ytick.labelcolor": _PLACEHOLDER["muted"],
    "ytick.left": False,
    "grid.color": _PLACEHOLDER["rule"],
}


@dataclass(frozen=True, kw_only=True)
class Line:
    x: Sequence[float | None]
    y: Sequence[float | None]
    low: Sequence[float | None] | None = None
    high: Sequence[float | None] | None = None
    series: int = 0
    """Picks the colour, and once the colours run out, the dashes."""
    marked: int | None = None
    """The index of the point to mark with a ring."""


@dataclass(frozen=True)
class Chart:
    title: str
    svg: Markup


def dashes(series: int) -> str:
    return _DASHES[series // COLOURS % len(_DASHES)]


def draw(
    title: str,
    lines: Sequence[Line],
    x_label: str,
    *,
    is_share: bool = False,
    is_large: bool = False,
    level: float | None = None,
    marker_label: str = "",
) -> Chart:
    """`level` is a dotted line to compare with."""
    # The user's own matplotlibrc, which may ask for LaTeX or other fonts, has no say in a report.
    defaults = {key: value for key, value in mpl.rcParamsDefault.items() if key != "backend"}
    style: dict[Any, Any] = {**defaults, **_STYLE, "svg.hashsalt": title + x_label}
    with PROCESS_STATE, mpl.rc_context(style):
        figure = Figure(figsize=(4.4, 2.9) if is_large else (3.3, 1.9))
        left, bottom = (0.125, 0.16) if is_large else (0.18, 0.23)
        axes = figure.add_axes((left, bottom, 0.96 - left, 0.96 - bottom))
        for line in lines:
            _plot(axes, line, is_large, marker_label)
        if level is not None:
            axes.axhline(level, color=_PLACEHOLDER["muted"], linewidth=0.8, linestyle="dotted")
        axes.set_xlabel(x_label)
        axes.grid(axis="y", linewidth=0.6)
        axes.margins(x=0.04, y=0.16 if marker_label else 0.08)
        axes.xaxis.set_major_locator(MaxNLocator(5, integer=x_label == "step", steps=[1, 2, 5, 10]))
        axes.yaxis.set_major_locator(MaxNLocator(6 if is_large else 4, steps=[1, 2, 5, 10]))
        plain = FuncFormatter(lambda value, _: f"{value:z.4g}".replace("-", "−"))
        axes.yaxis.set_major_formatter(FuncFormatter(_percent) if is_share else plain)
        if is_share:
            low, high = axes.get_ylim()
            axes.set_ylim(max(low, -0.04), min(high, 1.15 if marker_label else 1.04))
        file = io.StringIO()
        figure.savefig(file, format="svg", transparent=True)
    return Chart(title, _inline(file.getvalue(), title))


def _percent(share: float, _: object) -> str:
    return f"{100 * share:z.4g}%" if -1e-9 < share < 1 + 1e-9 else ""


def _plot(axes: Axes, line: Line, is_large: bool, marker_label: str) -> None:
    colour = _PLACEHOLDER[f"series-{line.series % COLOURS}"]
    x, y = as_values(line.x), as_values(line.y)
    if line.low is not None and line.high is not None:
        # Bars, since KL can turn back on itself and a band would then fold over.
        axes.vlines(x, as_values(line.low), as_values(line.high), color=colour, alpha=0.3, linewidth=2.5)
    if line.marked is not None and np.isfinite(x[line.marked] + y[line.marked]):
        point = (x[line.marked], y[line.marked])
        ring = colour if not marker_label else _PLACEHOLDER["ink"]
        axes.plot(*point, "o", markersize=12, fillstyle="none", color=ring, markeredgewidth=1.4, zorder=4)
        across = (point[0] - np.nanmin(x)) / (np.nanmax(x) - np.nanmin(x) or np.inf)
        side = "left" if across < 0.2 else "right" if across > 0.8 else "center"
        if marker_label:
            axes.axvline(point[0], ymax=0.92, color=_PLACEHOLDER["muted"], linewidth=0.8, linestyle="dashed")
            axes.text(point[0], 0.95, marker_label, transform=axes.get_xaxis_transform(), ha=side, color=ring)
    known = ~np.isnan(x + y)
    x, y = x[known], y[known]
    if len(x) > _MOST_POINTS:
        x, y = (np.array([part.mean() for part in np.array_split(v, _MOST_POINTS)]) for v in (x, y))
    # A line that turned back would be a scribble, so it joins only the points that reach further.
    ahead = x >= np.maximum.accumulate(x)
    if not ahead.all():
        axes.plot(x[~ahead], y[~ahead], "o", color=colour, markersize=4, alpha=0.55)
        x, y = x[ahead], y[ahead]
    marker = "o" if is_large or len(x) == 1 else ""
    axes.plot(x, y, color=colour, linewidth=1.7, linestyle=dashes(line.series), marker=marker, markersize=4)


def _inline(svg: str, title: str) -> Markup:
    """Strip what only a file needs, and what would clash between several charts on one page."""
    box = re.search(r'viewBox="[^"]*"', svg)
    assert box is not None
    body = svg[svg.index(">", box.end()) + 1 :]
    body = re.sub(r"<metadata>.*?</metadata>|<style.*?</style>", "", body, flags=re.DOTALL)
    body = re.sub(r'<g id="[^"]*"', "<g", body)
    body = re.sub(r"font-family: [^;\"]*;?", "", body)
    for name, colour in _PLACEHOLDER.items():
        body = body.replace(colour, f"var(--{name})")
    opening = Markup('<svg role="img" aria-label="{}" ').format(title)
    return opening + Markup(f"{box.group()}>" + re.sub(r"\s+", " ", body))
