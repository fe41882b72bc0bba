"""Ctrl-C and SIGTERM. They stop a command at once, unless a step or a write has to finish first."""

import signal
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import FrameType

from kleash.terminal import note

_SIGNALS = (signal.SIGINT, signal.SIGTERM)


@contextmanager
def _handled_by(handler: object) -> Iterator[None]:
    if threading.current_thread() is not threading.main_thread():
        yield  # Only the main thread is ever interrupted.
        return
    previous = [signal.signal(number, handler) for number in _SIGNALS]  # type: ignore[arg-type]
    try:
        yield
    finally:
        for number, earlier in zip(_SIGNALS, previous, strict=True):
            signal.signal(number, earlier or signal.SIG_DFL)


@dataclass
class Deferral:
    """A pending interrupt. All ranks must stop at the same point, so it waits for their next all-gather."""

    asked: bool = False
    holds: int = 0

    @property
    def is_due(self) -> bool:
        return self.asked and not self.holds

    def ask(self, number: int, frame: FrameType | None) -> None:
        self.asked = True


_deferrals: list[Deferral] = []


@contextmanager
def deferred() -> Iterator[Deferral]:
    _deferrals.append(Deferral())
    try:
        with _handled_by(_deferrals[-1].ask):
            yield _deferrals[-1]
    finally:
        _deferrals.pop()


@contextmanager
def interruptible() -> Iterator[None]:
    """SIGTERM raises `KeyboardInterrupt`, as Ctrl-C does."""
    with _handled_by(_deferrals[-1].ask if _deferrals else signal.default_int_handler):
        yield


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold an interrupt back until the block ends. A second one does not wait."""
    if _deferrals:
        _deferrals[-1].holds += 1
        try:
            yield
        finally:
            _deferrals[-1].holds -= 1
        return
    asked = False

    def hold(number: int, frame: FrameType | None) -> None:
        nonlocal asked
        if asked:
            raise KeyboardInterrupt
        asked = True
        note("Stopping once this step is safe. Interrupt again to stop now.")

    with _handled_by(hold):
        yield
    if asked:
        raise KeyboardInterrupt
