"""Run a user's code for many episodes at once, and give up on a call that takes too long."""

import asyncio
import ctypes
import inspect
import threading
import time
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from kleash.world import WORKER_THREAD, use_world

# An event loop that does not answer within this many seconds is blocked by a call that never awaits.
_SECONDS_TO_ANSWER = 1.0


class TimedOut(BaseException):
    """It is not an `Exception`, so that the code in which it is raised does not catch it."""


class Lane:
    """The calls of one episode run in order on one thread, since objects such as SQLite's insist on that."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._jobs: SimpleQueue[Callable[[], None] | None] = SimpleQueue()

    def submit(self, job: Callable[[], None]) -> None:
        if self._thread is None:
            # A daemon, so that a stuck call cannot keep the process from exiting.
            self._thread = threading.Thread(target=_work, args=[self._jobs], name=WORKER_THREAD, daemon=True)
            self._thread.start()
        self._jobs.put(job)

    def close(self) -> None:
        """Let its thread end. A later call gets a new one."""
        self._jobs.put(None)
        self._thread, self._jobs = None, SimpleQueue()

    def abandon(self) -> None:
        """A thread cannot be killed, but this ends a loop of Python code, which would slow all the others."""
        if self._thread is not None and self._thread.ident is not None:
            self._thread.name = "kleash abandoned"
            raise_in_thread = ctypes.pythonapi.PyThreadState_SetAsyncExc
            raise_in_thread(ctypes.c_ulong(self._thread.ident), ctypes.py_object(TimedOut))
        self.close()


def _work(jobs: "SimpleQueue[Callable[[], None] | None]") -> None:
    with suppress(TimedOut):
        while job := jobs.get():
            job()


@dataclass(eq=False)
class Call:
    lane: Lane
    function: Callable[[], Any]
    """It may be `async`."""
    timeout: float | None = None
    result: Any = None
    error: BaseException | None = None


class Workers:
    def __init__(self, threads: int) -> None:
        """At most `threads` plain calls run at once. With 0 they run on the caller's own, untimed."""
        self._threads = threads
        self._loop: asyncio.AbstractEventLoop | None = None

    def run(self, calls: Sequence[Call]) -> None:
        """Give each call its result or its error. A call's time counts only from when it starts."""
        waiting: dict[Lane, deque[Call]] = {}
        for call in calls:
            waiting.setdefault(call.lane, deque()).append(call)
        ready = deque(lane.popleft() for lane in waiting.values())
        answers: SimpleQueue[tuple[Call, Any, BaseException | None]] = SimpleQueue()
        deadlines: dict[Call, float] = {}
        awaited: dict[Call, Future[None]] = {}

        def settle(call: Call, result: Any, error: BaseException | None) -> None:
            call.result, call.error = result, error
            del deadlines[call]
            awaited.pop(call, None)
            if waiting[call.lane]:
                ready.append(waiting[call.lane].popleft())

        try:
            while ready or deadlines:
                while ready and len(deadlines) - len(awaited) < max(self._threads, 1):
                    call = ready.popleft()
                    deadlines[call] = time.monotonic() + (call.timeout or threading.TIMEOUT_MAX / 2)
                    self._start(call, answers.put)
                first = min(deadlines, key=deadlines.__getitem__)
                try:
                    call, result, error = answers.get(timeout=max(deadlines[first] - time.monotonic(), 0))
                except Empty:
                    self._give_up(first, awaited.get(first))
                    settle(first, None, TimedOut())
                    continue
                if call not in deadlines:  # It was given up on.
                    continue
                if inspect.isawaitable(result):
                    awaited[call] = self._await(call, result, answers.put)
                else:
                    settle(call, result, error)
        finally:
            for call in deadlines:  # After an interrupt.
                awaited[call].cancel() if call in awaited else call.lane.abandon()

    def close(self) -> None:
        if self._loop is not None:
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._loop = None

    def _start(self, call: Call, answer: Callable[[Any], None]) -> None:
        def job() -> None:
            try:
                with use_world():  # If it calls kleash, it does so alone.
                    answer((call, call.function(), None))
            except BaseException as error:  # A tool that runs the policy's code can meet `sys.exit()`.
                if isinstance(error, KeyboardInterrupt) and not self._threads:
                    raise
                answer((call, None, error))

        call.lane.submit(job) if self._threads else job()

    def _await(self, call: Call, awaitable: Awaitable[Any], answer: Callable[[Any], None]) -> Future[None]:
        """All share one event loop, since async clients bind to it."""

        async def job() -> None:
            try:
                answer((call, await awaitable, None))
            except BaseException as error:
                answer((call, None, error))

        if self._loop is None:
            self._loop = asyncio.new_event_loop()
            threading.Thread(target=_run_loop, args=[self._loop], name=WORKER_THREAD, daemon=True).start()
        return asyncio.run_coroutine_threadsafe(job(), self._loop)

    def _give_up(self, call: Call, awaited: Future[None] | None) -> None:
        if awaited is None:
            call.lane.abandon()
            return
        awaited.cancel()
        if self._loop is not None:
            answered = threading.Event()
            self._loop.call_soon_threadsafe(answered.set)
            if not answered.wait(_SECONDS_TO_ANSWER):
                self.close()  # Later calls get a new loop.


def _run_loop(loop: asyncio.AbstractEventLoop) -> None:
    loop.run_forever()
    loop.close()
