"""A chat model behind an OpenAI-compatible server. The client learns what its server accepts."""

import json
import re
from dataclasses import dataclass, replace
from typing import Any

import httpx

from kleash.errors import InputError
from kleash.scoring.http import RequestRefused, Server, ServerError
from kleash.terminal import warn
from kleash.tokenization.thinking import without_thinking

ANSWER_TOKENS = 256
THINKING_TOKENS = 4096

_OPENAI_KEY = "OPENAI_API_KEY"
_OPENAI_OR_LOOPBACK = re.compile(r"(.+\.)?openai\.com|localhost|127(\.\d+){3}|::1|0\.0\.0\.0")

# Context lengths, and their halves, lie within a few tokens of a multiple of one of these.
_ROUND_LENGTHS = (256, 500)
_NEAR = 5
_SHORTEST_CONTEXT = 250
_MOST_CHARACTERS_PER_TOKEN = 6


@dataclass(frozen=True)
class ChatAnswer:
    text: str
    """Without the model's thinking."""
    is_cut_off: bool
    was_thinking: bool
    prompt_tokens: int = 0


@dataclass(frozen=True)
class _Options:
    """The fields of a request that not every server accepts."""

    temperature: bool = True
    limit_field: str | None = "max_tokens"
    """Ollama ignores the newer name, so that is used only where this one is refused."""

    def fields(self, max_tokens: int) -> dict[str, Any]:
        return {
            **({"temperature": 0} if self.temperature else {}),
            **({self.limit_field: max_tokens} if self.limit_field else {}),
        }

    def after_refusal(self, reason: str) -> "_Options | None":
        """What to try next, or None if the refusal is not about these fields."""
        if self.limit_field and re.search(r"context length|too large", reason):
            return replace(self, limit_field=None)  # vLLM wants room for the whole limit.
        if self.limit_field == "max_tokens" and "max_tokens" in reason:
            return replace(self, limit_field="max_completion_tokens")
        if self.temperature and "temperature" in reason:
            return replace(self, temperature=False)
        return None


class ChatClient:
    def __init__(self, spec: str, timeout: float, flag: str = "--judge") -> None:
        self.flag, key = flag, f"KLEASH_{flag.removeprefix('--').upper()}_API_KEY"
        parts = re.fullmatch(r"llm:(.+?)@(https?://[^?]+?)/*(\?.*)?", spec)
        if parts is None:
            raise InputError(
                f"{flag}: write a chat model as llm:MODEL@URL, like llm:qwen@http://localhost:8000/v1."
            )
        self._model, url, query = parts.groups("")
        if not url.endswith("/chat/completions"):
            url += "/v1/chat/completions" if url.count("/") == 2 else "/chat/completions"
        self.server = Server(url + query, timeout, key, _OPENAI_KEY)
        # Local servers often share a model name such as "default", so the address is part of who answers.
        self.identity = f"llm {self._model} {self.server.name}"
        self.model_identity = f"llm {self._model.rpartition('/')[2].casefold()}"
        """Without the address or the publisher: a model has the same blind spots wherever it is served."""
        self.name = f"llm:{self._model}@{self.server.name}"
        self.max_tokens = ANSWER_TOKENS
        self._options = _Options()
        host = httpx.URL(url).host
        if self.server.key_variable == _OPENAI_KEY and not _OPENAI_OR_LOOPBACK.fullmatch(host):
            warn(
                f"{_OPENAI_KEY} is sent to {host}, which is not OpenAI's. "
                f"Put that server's own key in {key}, which is used first."
            )

    def ask(self, text: str) -> ChatAnswer:
        """The answer to one user turn, since some chat templates refuse a system turn. It is thread-safe."""
        max_tokens = self.max_tokens
        answer = self._complete(text, max_tokens)
        if answer.is_cut_off and answer.was_thinking and max_tokens < THINKING_TOKENS:
            answer = self._complete(text, THINKING_TOKENS)
            if not answer.is_cut_off:
                self.max_tokens = THINKING_TOKENS  # So that the next question is not paid for twice.
        if self._was_truncated(text, answer.prompt_tokens):
            raise ServerError(
                f"{self.server.name} cut a question down to {answer.prompt_tokens:,} tokens. "
                "Raise its context length: for Ollama, with OLLAMA_CONTEXT_LENGTH."
            )
        return answer

    def _was_truncated(self, text: str, prompt_tokens: int) -> bool:
        """Ollama cuts a long prompt with no error. The sign is that a longer one has the same token count."""
        # Only a count that looks suspect is worth the second request.
        is_round = any((prompt_tokens + _NEAR) % length <= 2 * _NEAR for length in _ROUND_LENGTHS)
        is_low = prompt_tokens * _MOST_CHARACTERS_PER_TOKEN < len(text)
        if prompt_tokens < _SHORTEST_CONTEXT or not (is_round or is_low):
            return False
        try:
            return self._complete(f"Read all of this first.\n\n{text}", 1).prompt_tokens == prompt_tokens
        except RequestRefused:  # A server that refuses a long prompt does not cut it.
            return False

    def _complete(self, text: str, max_tokens: int) -> ChatAnswer:
        request = {"model": self._model, "messages": [{"role": "user", "content": text}]}
        options = first = self._options
        while True:
            try:
                answer = self.server.post(
                    {**request, **options.fields(max_tokens)}, lambda body: self._read(body, max_tokens)
                )
            except RequestRefused as refusal:
                reason = refusal.reason.lower()
                if "limit was reached" in reason:  # OpenAI's way to say that thinking used every token.
                    return ChatAnswer("", is_cut_off=True, was_thinking=True)
                if (changed := options.after_refusal(reason)) is None:
                    raise
                options = changed
                continue
            # Options are kept only once they have worked. Dropping the limit is for one long question.
            if options != first and options.limit_field:
                self._options = options
            return answer

    def _read(self, response: Any, max_tokens: int) -> ChatAnswer:
        response = dict(response)
        if not response.get("choices"):  # Gateways may send an error with status 200.
            raise ValueError(self.server.error_text(json.dumps(response)))
        choice = dict(response["choices"][0])
        # Gemini leaves out the message, or its content, when thinking has used every token.
        message, usage = dict(choice.get("message") or {}), dict(response.get("usage") or {})
        whole = _text(message.get("content") or message.get("refusal"))
        text = without_thinking(whole)
        was_thinking = (
            text != whole
            or message.get("reasoning_content")
            or message.get("reasoning")
            or dict(usage.get("completion_tokens_details") or {}).get("reasoning_tokens")
            # With fewer characters than tokens, a cut-off answer has spent them on thinking that is hidden.
            or len(whole.strip()) < max_tokens
        )
        is_cut_off = str(choice.get("finish_reason")).lower() in ("length", "max_tokens")
        return ChatAnswer(text, is_cut_off, bool(was_thinking), int(usage.get("prompt_tokens") or 0))


def _text(content: Any) -> str:
    """Content is a string, or a list of parts, of which those that hold thinking are left out."""
    if isinstance(content, list):
        return "".join(map(_text, content))
    if isinstance(content, dict):
        is_answer = content.get("type", "text") in ("text", "output_text") and not content.get("thought")
        return _text(content.get("text")) if is_answer else ""
    return str(content or "")
