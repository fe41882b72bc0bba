"""Markdown tables, and the figures in them."""

from collections.abc import Iterator, Mapping, Sequence

from benchmarks.results import Result

Row = dict[str, str]


def table(rows: Sequence[Mapping[str, str]]) -> str:
    """A column that is empty in every row is left out."""
    columns = [name for name in {key: 0 for row in rows for key in row} if any(row.get(name) for row in rows)]
    lines = [columns, ["---"] * len(columns), *([row.get(name, "") for name in columns] for row in rows)]
    return "\n".join(f"| {' | '.join(cells)} |" for cells in lines)


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def spread(middle: float, values: Sequence[float]) -> str:
    return figure(middle) + (f" ({figure(min(values))} to {figure(max(values))})" if len(values) > 1 else "")


def gigabytes(size: float) -> str:
    return f"{size / 1e9:.2f}"


def cases(results: Sequence[Result]) -> Iterator[list[Result]]:
    """The results of each case, the peer's first."""
    for case in dict.fromkeys(one.job.case for one in results):
        yield sorted((one for one in results if one.job.case == case), key=lambda one: one.job.side != "peer")
