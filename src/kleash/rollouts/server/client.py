"""Requests to a vLLM server. They run in the background, and fail once the server has died or stalled."""

import asyncio
import os
import re
import threading
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import Any

import httpx
import torch

from kleash.errors import KleashError, brief
from kleash.scoring.http import error_text
from kleash.settings.base import without_secrets
from kleash.world import WORKER_THREAD

Body = Mapping[str, Any] | None

_KEY_VARIABLE = "VLLM_API_KEY"
# Each request has a connection of its own, and a process may often open only 1,024 files.
_CONNECTIONS = 512
_RETRY_DELAYS = (0.2, 1.0, 3.0)
# A server that still reports its counters gets so many times as long. They stand still during an engine step,
# and one step can be the prefill of a whole batch.
_SLOW_ENGINE_STEP = 8
_TOKEN_COUNTERS = re.compile(r"^vllm:(?:prompt|generation)_tokens_total\b.*$", re.MULTILINE)


class ServerLost(KleashError):
    """The server has died or stalled."""


class Refusal(KleashError):
    """The server answered with an error."""


class Client:
    def __init__(self, url: str, timeout: float, log: Path | None = None) -> None:
        """`timeout` is how long the server may make no progress. `log` is its log, if we started it."""
        self._url = httpx.URL(url)
        self.name = f"The vLLM server at {without_secrets(url)}"
        self.timeout = timeout
        self.is_local = self._url.host in ("localhost", "127.0.0.1", "::1")
        self.is_on_a_cpu = self.is_local and not torch.cuda.is_available()
        self.is_lost = False
        self.see_log = f"See {log}" if log else "See its log"
        key = os.environ.get(_KEY_VARIABLE, "").strip()
        self._secrets = [key, self._url.password, *self._url.params.values()]
        self._headers = {"Authorization": f"Bearer {key}"} if key else {}
        self._tls = httpx.create_ssl_context()
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name=WORKER_THREAD, daemon=True)
        self._thread.start()

    def get(self, route: str) -> Any:
        return self.submit("GET", route, [None]).result()[0]

    def post(self, route: str, body: Body = None, extra_seconds: float = 0.0) -> Any:
        return self.submit("POST", route, [body], extra_seconds).result()[0]

    def submit(
        self, method: str, route: str, bodies: Sequence[Body], extra_seconds: float = 0.0
    ) -> Future[list[Any]]:
        """Send the requests at once. The result has each answer, as JSON where it is JSON."""
        work = self._watched(method, route, bodies, self.timeout + extra_seconds)
        return asyncio.run_coroutine_threadsafe(work, self._loop)

    def cancel(self) -> None:
        """Drop every open request. vLLM stops working on a request when its connection closes."""

        async def cancel_others() -> None:
            others = asyncio.all_tasks() - {asyncio.current_task()}
            for task in others:
                task.cancel()
            await asyncio.gather(*others, return_exceptions=True)

        asyncio.run_coroutine_threadsafe(cancel_others(), self._loop).result()

    def close(self) -> None:
        self.cancel()
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()

    async def _watched(self, method: str, route: str, bodies: Sequence[Body], patience: float) -> list[Any]:
        """A long reply may take any time, so what is limited is the time with no answer and no new token."""
        slots = asyncio.Semaphore(_CONNECTIONS)

        async def send(body: Body) -> Any:
            async with slots:
                return await self._send(method, route, body)

        tasks = [asyncio.create_task(send(body)) for body in bodies]
        # Intervals are counted, not timed, so that a pause of this process is not blamed on the server.
        interval, idle, waiting = min(patience / 4, 2.0), 0.0, set(tasks)
        counts: list[str] = []
        try:
            while waiting:
                done, waiting = await asyncio.wait(
                    waiting, timeout=interval, return_when=asyncio.FIRST_EXCEPTION
                )
                for task in done:
                    task.result()
                if done:
                    idle = 0.0
                    continue
                try:
                    reported = await asyncio.wait_for(self._token_counts(), interval)
                    idle += interval / _SLOW_ENGINE_STEP if reported else interval
                except TimeoutError:
                    reported, idle = [], idle + 2 * interval
                if reported and reported != counts:
                    idle, counts = 0.0, reported
                if idle >= patience:
                    raise self._lost(
                        f"has stalled: it makes no progress on {route}",
                        "If it is only slow, raise --server-timeout. ",
                    )
            return [task.result() for task in tasks]
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)

    async def _token_counts(self) -> list[str]:
        """/health cannot tell: it answers 200 for as long as the engine's process exists."""
        with suppress(httpx.HTTPError):
            return _TOKEN_COUNTERS.findall((await self._request("GET", "/metrics", None)).text)
        return []

    async def _send(self, method: str, route: str, body: Body) -> Any:
        delays = iter(_RETRY_DELAYS)
        while True:
            try:
                response = await self._request(method, route, body)
                break
            except httpx.HTTPError as error:
                if (delay := next(delays, None)) is None:
                    cause = without_secrets(brief(error))
                    raise self._lost(f"cannot be reached, or has died ({cause})") from None
                await asyncio.sleep(delay)
        if response.is_success:
            with suppress(ValueError):
                return response.json()
            return response.text
        fault = f'answered {route} with {response.status_code} ("{error_text(response.text, self._secrets)}")'
        if response.status_code in (401, 403):
            raise KleashError(f"{self.name} {fault}. Put its key in {_KEY_VARIABLE}.")
        if response.is_server_error and not await self._is_healthy():
            raise self._lost(f"has died: it {fault}")
        raise Refusal(f"{self.name} {fault}.")

    async def _is_healthy(self) -> bool:
        with suppress(httpx.HTTPError):
            return (await self._request("GET", "/health", None)).is_success
        return False

    async def _request(self, method: str, route: str, body: Body) -> httpx.Response:
        prefix, asked = self._url.path.rstrip("/").removesuffix("/v1"), httpx.URL(route)
        url = self._url.copy_with(path=prefix + asked.path).copy_merge_params(asked.params)
        # No shared pool: httpx's takes time quadratic in the number of its connections.
        async with httpx.AsyncClient(
            headers=self._headers, verify=self._tls, timeout=None, trust_env=not self.is_local
        ) as client:
            return await client.request(method, url, json=body)

    def _lost(self, fault: str, advice: str = "") -> ServerLost:
        self.is_lost = True
        return ServerLost(f"{self.name} {fault}. {advice}{self.see_log}, then run the command again.")
