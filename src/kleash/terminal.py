"""Notes, warnings and progress, all on stderr. Text from users and models is never read as markup."""

import re
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.text import Text

from kleash.world import world


def _open_console() -> Console:
    """In a notebook it writes plain lines. As rich's HTML, they would be spaced out and clipped."""
    # A notebook's kernel sets FORCE_COLOR, by which rich would take it for a terminal.
    is_terminal = False if Console().is_jupyter else None
    return Console(
        stderr=True,
        markup=False,
        highlight=False,
        emoji=False,
        force_jupyter=False,
        force_terminal=is_terminal,
    )


_console = _open_console()
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069\ud800-\udfff]")
_SECONDS_BETWEEN_LOG_LINES = 10.0
# A live display replaces sys.stderr, so only one thread at a time has one. The others log lines.
_live_display = threading.RLock()


def printable(text: str) -> str:
    """The text with control characters escaped, so that it cannot send commands to a terminal."""
    return _CONTROL.sub(lambda match: ascii(match.group())[1:-1], text)


def excerpt(text: str, width: int = 80) -> str:
    """One printable line of at most `width` characters."""
    line = printable(" ".join(text.split()))
    return line if len(line) <= width else line[: width - 3] + "..."


def note(message: str) -> None:
    if world().is_rank0:
        _console.print(printable(message), soft_wrap=True)


def warn(message: str, from_any_process: bool = False) -> None:
    if world().is_rank0 or from_any_process:
        _console.print(printable(f"warning: {message}"), style="yellow", soft_wrap=True)


class Progress:
    """A progress counter with the time left: redrawn in place on a terminal, or logged now and then."""

    def __init__(self, title: str, total: int | None, done: int, live: Live | None) -> None:
        self._title, self._total, self._done, self._live = title, total, done, live
        self._done_at_start = done
        self._started = time.monotonic()
        self._logged: float | None = None

    def advance(self, count: int = 1, figures: str = "", sample: str = "") -> None:
        self._done += count
        now = time.monotonic()
        line = "  ".join(filter(None, [self._position(), figures, self._time_left(now)]))
        if self._live is not None:
            bar = ProgressBar(total=self._total, completed=self._done)
            shown = Text(excerpt(sample, 2 * _console.width), style="dim")
            self._live.update(Group(Text(line), bar, shown))
        elif self._is_time_to_log(now):
            self._logged = now
            note(f"{line}\n    {excerpt(sample, 200)}" if sample else line)

    def _is_time_to_log(self, now: float) -> bool:
        first_or_last = self._logged is None or self._done == self._total
        return first_or_last or now - (self._logged or now) >= _SECONDS_BETWEEN_LOG_LINES

    def _position(self) -> str:
        return f"{self._title} {self._done}" + (f"/{self._total}" if self._total else "")

    def _time_left(self, now: float) -> str:
        if not self._total or self._done == self._done_at_start:
            return ""
        pace = (now - self._started) / (self._done - self._done_at_start)
        return f"{timedelta(seconds=round(pace * max(self._total - self._done, 0)))} left"


@contextmanager
def progress(title: str, total: int | None, done: int = 0) -> Iterator[Progress]:
    if not (_console.is_terminal and world().is_rank0 and _live_display.acquire(blocking=False)):
        yield Progress(title, total, done, live=None)
        return
    try:
        with Live(Text(title), console=_console, refresh_per_second=2, redirect_stdout=False) as live:
            yield Progress(title, total, done, live)
    finally:
        _live_display.release()
