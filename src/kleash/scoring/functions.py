"""A Python function as a reward: call it, wait for it, and say where it failed."""

import asyncio
import functools
import inspect
import threading
import traceback
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from typing import Any

from kleash.data.records import Reply
from kleash.errors import brief
from kleash.scoring.calling import Call, Caller, OpenRLHFCaller, TRLCaller, caller_for
from kleash.scoring.formats import Formatting
from kleash.scoring.scorer import ScoringContext, ScoringError, describe_reply
from kleash.scoring.versions import code_version, function_fingerprint, function_identity
from kleash.world import WORKER_THREAD

# A reward that runs the policy's code can meet `sys.exit(0)`, which must not pass for success.
_FAILURES = (Exception, SystemExit, asyncio.CancelledError)


class FunctionScorer:
    may_change_on_resume = True

    def __init__(
        self, function: Callable[..., Any], formatting: Formatting, caller: Caller | None = None
    ) -> None:
        plain = function.func if isinstance(function, functools.partial) else function
        self.name: str = getattr(plain, "__name__", type(plain).__name__)
        self.identity = f"function {function_identity(function)}"
        self.version = code_version(plain)
        self.fingerprint = function_fingerprint(function)
        self._formatting = formatting
        self._caller = caller or caller_for(function, self.name, formatting)
        self.uses_format = isinstance(self._caller, OpenRLHFCaller) or (
            isinstance(self._caller, TRLCaller) and formatting.format == "template"
        )

    def choose_format(self, replies: Sequence[Reply]) -> None:
        if isinstance(self._caller, OpenRLHFCaller):
            self._caller.queries.announce(replies[0])

    def score(self, replies: Sequence[Reply], context: ScoringContext) -> Sequence[Any]:
        calls = self._caller.calls(replies, context)
        try:
            results = self._run(calls)
        except _FAILURES as error:
            frame = traceback.extract_tb(error.__traceback__)[-1]
            raise ScoringError(
                f"{self.name} raised {brief(error)} ({frame.filename}, line {frame.lineno}) "
                f"on {self._failing_reply(replies, context)}. {self._cure(error, replies[0])}"
            ) from error
        return self._caller.scores(results, context)

    def _cure(self, error: BaseException, reply: Reply) -> str:
        cure = "Fix the function, and run the same command again."
        if reply.episode and reply.episode.instance is not None and "thread" in str(error):
            return f"If an environment must stay on one thread, pass --tool-threads 0. Otherwise: {cure}"
        got_strings = isinstance(self._caller, TRLCaller) and not self._caller.gets_messages(reply)
        if got_strings and isinstance(error, TypeError | AttributeError):
            return (
                "It got strings, since the prompts are strings. If it expects lists of messages, pass "
                f"{self._formatting.flag}-format template. Otherwise: {cure}"
            )
        return cure

    def _run(self, calls: Sequence[Call]) -> list[Any]:
        results = [call() for call in calls]
        return self._wait_for(results) if any(map(inspect.isawaitable, results)) else results

    @functools.cached_property
    def _loop(self) -> asyncio.AbstractEventLoop:
        """All calls share one event loop, since async clients bind to it."""
        return asyncio.new_event_loop()

    def _wait_for(self, awaitables: Sequence[Any]) -> list[Any]:
        """On another thread, since a notebook already runs a loop. A stuck daemon does not block an exit."""
        loop, outcome = self._loop, Future[list[Any]]()
        tasks = [loop.create_task(_result_or_error(one)) for one in awaitables]

        def run() -> None:
            outcome.set_result(loop.run_until_complete(asyncio.gather(*tasks, return_exceptions=True)))

        threading.Thread(target=run, name=WORKER_THREAD, daemon=True).start()
        try:
            results = outcome.result()
        finally:
            for task in tasks:
                loop.call_soon_threadsafe(task.cancel)
        for result in results:
            if isinstance(result, BaseException):
                raise result
        return results

    def _failing_reply(self, replies: Sequence[Reply], context: ScoringContext) -> str:
        """Name the reply that the function fails on, by bisecting the batch while the failure repeats."""
        while len(replies) > 1:
            for half in (replies[: len(replies) // 2], replies[len(replies) // 2 :]):
                try:
                    self._run(self._caller.calls(half, context.without_logs()))
                except _FAILURES:
                    replies = half
                    break
            else:
                return f"a batch of {len(replies)} that begins with {describe_reply(replies[0])}"
        return describe_reply(replies[0])


async def _result_or_error(awaitable: Any) -> Any:
    """A `SystemExit` that escaped a task would stop the event loop."""
    try:
        return await awaitable
    except BaseException as error:
        return error
