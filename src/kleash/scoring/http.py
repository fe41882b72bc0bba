"""JSON requests to a server, with time-outs, bounded retries and bounded concurrency."""

import json
import os
import threading
import time
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

import httpx

from kleash.errors import InputError, brief
from kleash.scoring.scorer import ScoringError
from kleash.settings.base import without_secrets
from kleash.terminal import excerpt

T = TypeVar("T")
R = TypeVar("R")

CONCURRENCY = 4
RETRY_DELAYS = (0.5, 1.0, 2.0, 4.0)
_LONGEST_WAIT = 60.0
_LONGEST_ERROR = 400


class ServerError(ScoringError):
    pass


class RequestRefused(ServerError):
    """The server will not take this request, so sending it again cannot help."""

    def __init__(self, message: str, reason: str) -> None:
        super().__init__(message)
        self.reason = reason
        """In the server's own words."""


class Server:
    def __init__(self, url: str, timeout: float, *key_variables: str) -> None:
        """The key is taken from the first of the environment variables that is set."""
        self.name = without_secrets(url)
        try:
            has_host = bool(httpx.URL(url).host)
        except httpx.InvalidURL:
            has_host = False
        if not has_host:
            raise InputError(
                f"{self.name} is not a valid URL. Give one like http://localhost:5000/get_reward."
            )
        self._url, self._timeout = url, timeout
        self._key_variables = key_variables
        self.key_variable = next((name for name in key_variables if os.environ.get(name, "").strip()), None)
        key = os.environ[self.key_variable].strip() if self.key_variable else ""
        parts = httpx.URL(url)
        self._secrets = [key, parts.password, *parts.params.values()]
        self._client = httpx.Client(
            timeout=timeout, headers={"Authorization": f"Bearer {key}"} if key else {}
        )
        self._abandoned = threading.Event()

    def each(self, ask: Callable[[T], R], items: Iterable[T]) -> list[R]:
        """Call `ask` on the items concurrently. A failure or an interrupt cancels those that are waiting."""
        self._abandoned.clear()
        pool = ThreadPoolExecutor(CONCURRENCY)
        try:
            return list(pool.map(ask, items))
        finally:
            self._abandoned.set()
            pool.shutdown(wait=False, cancel_futures=True)

    def post(self, body: dict[str, Any], read: Callable[[Any], R]) -> R:
        """POST `body`, and parse the answer with `read`. If that raises, the request is retried."""
        for delay in (*RETRY_DELAYS, None):
            wait = delay or 0.0
            try:
                response, content = self._post_within_timeout(body)
                if response.is_success:
                    return read(json.loads(content))
                reason = self.error_text(content.decode("utf-8", "replace"))
                fault = f"answered {response.status_code} {response.reason_phrase}"
                fault += f' ("{reason}")' if reason else ""
                if response.status_code < 500 and response.status_code not in (408, 429):
                    cure = "Check the address, and the server's log"
                    if response.status_code in (401, 403):
                        cure = f"Put its key in {' or '.join(self._key_variables)}"
                    raise RequestRefused(f"{self.name} {fault}. {cure}.", reason)
                if (asked := response.headers.get("Retry-After", "")).isdigit():
                    wait = min(max(wait, float(asked)), _LONGEST_WAIT)
            except (httpx.TimeoutException, TimeoutError):
                fault = "did not answer within --server-timeout"
            except httpx.HTTPError as error:
                fault = f"could not be reached ({without_secrets(brief(error))})"
            except (ValueError, LookupError, TypeError) as error:
                fault = f"gave an answer that cannot be used ({brief(error)})"
            if delay is None or self._abandoned.wait(wait):
                break
        raise ServerError(
            f"{self.name} {fault}, in {len(RETRY_DELAYS) + 1} tries. Once it works, run the command again."
        )

    def _post_within_timeout(self, body: dict[str, Any]) -> tuple[httpx.Response, bytes]:
        """httpx times each read, so a server that sends a byte now and then would never be given up on.

        The request has its own thread, which can be left behind even while the headers trickle in.
        """
        deadline = time.monotonic() + self._timeout
        answer: Future[tuple[httpx.Response, bytes]] = Future()

        def request() -> None:
            try:
                with self._client.stream("POST", self._url, json=body) as response:
                    content = bytearray()
                    for chunk in response.iter_bytes():
                        if time.monotonic() > deadline:
                            raise TimeoutError
                        content += chunk
                answer.set_result((response, bytes(content)))
            except Exception as error:
                answer.set_exception(error)

        threading.Thread(target=request, daemon=True).start()
        return answer.result(self._timeout)

    def error_text(self, body: str) -> str:
        return error_text(body, self._secrets)


def error_text(body: str, secrets: Iterable[str]) -> str:
    """A server's own words for an error, without any secret of the request that it quotes."""
    with suppress(ValueError, RecursionError):
        body = _message(json.loads(body)) or body
    for secret in (one for one in secrets if len(one) > 3):
        body = body.replace(secret, "***")
    return excerpt(without_secrets(body), _LONGEST_ERROR)


def _message(error: Any) -> str | None:
    """Servers nest it in different ways: OpenAI's under "error", and Gemini's in a list too."""
    if isinstance(error, list) and error:
        return _message(error[0])
    if isinstance(error, dict):
        return _message(error.get("error")) or _message(error.get("message") or error.get("detail"))
    return error if isinstance(error, str) else None
