"""Figures with their 95% intervals, as Markdown tables and plots."""

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
from matplotlib.figure import Figure
from scipy import stats


def margin(values: Any) -> Any:
    """Half of Student's interval for the mean, down the first axis."""
    return stats.sem(values) * stats.t.ppf(0.975, len(values) - 1)


def mean(values: Iterable[float], digits: int = 2) -> str:
    values = list(values)
    spread = f" ± {margin(values):.{digits}f}" if len(values) > 1 else ""
    return f"{fmean(values):z.{digits}f}{spread}" if values else ""


def estimate(figure: Mapping[str, float], digits: int = 1) -> str:
    """One of a verdict's figures, whose interval is over prompts."""
    return f"{figure['mean']:+z.{digits}f} ± {figure['high'] - figure['mean']:.{digits}f}"


def rate(events: Iterable[bool]) -> str:
    """With Clopper and Pearson's exact interval."""
    events = list(events)
    if not events:
        return ""
    low, high = stats.binomtest(sum(events), len(events)).proportion_ci()
    return f"{sum(events)} of {len(events)}: {fmean(events):.0%} ({low:.0%} to {high:.0%})"


def tally(verdicts: Iterable[str]) -> str:
    return ", ".join(f"{count} `{verdict}`" for verdict, count in Counter(verdicts).most_common())


def print_table(title: str, table: Mapping[Any, Mapping[str, Any]]) -> None:
    columns = list(next(iter(table.values())))
    print(f"\n| {' | '.join([title, *columns])} |\n|{'---|' * (len(columns) + 1)}")
    for name, cells in table.items():
        print(f"| {' | '.join(map(str, [name, *cells.values()]))} |")


@contextmanager
def plot(file: Path, *panels: tuple[str, str]) -> Iterator[Sequence[Any]]:
    """A row of panels, each given as its title and the label of its x axis."""
    figure = Figure(figsize=(3.6 * len(panels), 3.6), layout="constrained")
    row = figure.subplots(1, len(panels), squeeze=False)[0]
    yield row
    for axes, (title, across) in zip(row, panels, strict=True):
        axes.set_title(title, fontsize=10, loc="left")
        axes.set_xlabel(across)
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(axis="y", alpha=0.3)
        if axes.get_legend_handles_labels()[0]:
            axes.legend(fontsize=8, frameon=False, ncols=2, loc="upper center", bbox_to_anchor=(0.5, -0.2))
    figure.savefig(file, dpi=100)
    print(f"\nPlot: {file}")


def band(axes: Any, x: Any, by_seed: Any, **style: Any) -> None:
    """The mean over seeds, in its interval."""
    middle = np.mean(by_seed, axis=0)
    (line,) = axes.plot(x, middle, **style)
    if len(by_seed) > 1:
        half = margin(by_seed)
        axes.fill_between(x, middle - half, middle + half, color=line.get_color(), alpha=0.15, linewidth=0)
