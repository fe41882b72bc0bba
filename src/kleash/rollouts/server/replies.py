"""From requests to completions, through a server's /v1/completions. Only token ids go in and out."""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from kleash.errors import KleashError, brief
from kleash.rollouts.server.client import Client, Refusal
from kleash.rollouts.stopping import StopRule
from kleash.rollouts.trajectory import Completion, FinishReason, Request

# What vLLM takes in one request.
_STOP_TEXTS, _BIASED_TOKENS = 4, 1024
_MOST_ROUNDS_WITHOUT_A_TOKEN = 50
# On a CPU, vLLM's engine dies if it has to split the prefill of a request that has a seed. It splits once a
# step has more tokens than this.
_TOKENS_IN_A_CPU_STEP = 2048

# A field that is left out is filled in from the model's generation config, or from the server's flags.
_PLAIN_SAMPLING = {
    "top_p": 1.0,
    "top_k": 0,
    "min_p": 0.0,
    "repetition_penalty": 1.0,
    "presence_penalty": 0.0,
    "frequency_penalty": 0.0,
    "min_tokens": 0,
    "ignore_eos": True,  # Only `stop_token_ids` end a reply.
    "skip_special_tokens": False,
    "include_stop_str_in_output": True,
    "logprobs": 0,
    "return_token_ids": True,
}


@dataclass(frozen=True)
class Sampling:
    """What all the requests of a batch have in common."""

    model: str
    """The server's name for the base or for an adapter."""
    policy_step: int
    temperature: float
    stop: StopRule | None
    padding: range
    """The rows of the output layer that have no token."""

    def fields(self) -> dict[str, Any]:
        return {
            **_PLAIN_SAMPLING,
            "model": self.model,
            "temperature": self.temperature,
            "stop_token_ids": sorted(self.stop.ids) if self.stop else [],
            "stop": list(self.stop.texts[:_STOP_TEXTS]) if self.stop else [],
            "logit_bias": {str(token): -100.0 for token in self.padding[:_BIASED_TOKENS]} or None,
        }


@dataclass
class _Draft:
    request: Request
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    finish_reason: FinishReason | None = None


class Batch:
    """Replies that the server is sampling in the background.

    Our own `StopRule` says where each ends. The server's stop conditions only save it work: a reply that it
    ends too early, or in which it samples a padding row, is continued by another request.
    """

    def __init__(
        self, client: Client, sampling: Sampling, requests: Sequence[Request], extra_seconds: float = 0.0
    ) -> None:
        self._client, self._sampling, self._extra_seconds = client, sampling, extra_seconds
        self._drafts = [_Draft(request) for request in requests]
        self._rounds = itertools.count()
        self._send()

    def completions(self) -> list[Completion]:
        """Wait for them. Call it before the server's weights change."""
        fruitless = 0
        while self._groups:
            fruitless = 0 if self._receive() else fruitless + 1
            if fruitless == _MOST_ROUNDS_WITHOUT_A_TOKEN:
                raise KleashError(
                    f"{self._client.name} returns no token that the tokenizer has. Pass --sampler local."
                )
            self._send()
        step = self._sampling.policy_step
        return [
            Completion(tuple(draft.tokens), tuple(draft.logprobs), draft.finish_reason, step)
            for draft in self._drafts
            if draft.finish_reason
        ]

    def _send(self) -> None:
        """One request for each distinct prompt: the prompts of one request would all share its seed."""
        groups: dict[tuple[tuple[int, ...], int], list[_Draft]] = defaultdict(list)
        for draft in self._drafts:
            if draft.finish_reason is None:
                room = draft.request.max_new_tokens - len(draft.tokens)
                groups[(*draft.request.tokens, *draft.tokens), room].append(draft)
        self._groups = list(groups.values())
        shared, attempt = self._sampling.fields(), next(self._rounds)
        is_greedy = self._sampling.temperature == 0  # vLLM then refuses an `n` above 1.
        size = sum((len(tokens) + room) * len(group) for (tokens, room), group in groups.items())
        takes_seeds = size <= _TOKENS_IN_A_CPU_STEP or not self._client.is_on_a_cpu
        bodies = [
            {
                **shared,
                "prompt": [tokens],
                "max_tokens": room,
                "n": 1 if is_greedy else len(group),
                "seed": _seed(group[0].request, attempt) if takes_seeds else None,
            }
            for (tokens, room), group in groups.items()
        ]
        if bodies:
            self._answers = self._client.submit("POST", "/v1/completions", bodies, self._extra_seconds)

    def _receive(self) -> int:
        """Returns how many tokens were added."""
        try:
            answers = self._answers.result()
        except Refusal as refusal:
            raise KleashError(f"{refusal} {self._client.see_log}, then run the command again.") from None
        added = 0
        for group, answer in zip(self._groups, answers, strict=True):
            for draft, (tokens, logprobs) in zip(group, self._samples(answer, len(group)), strict=True):
                added += self._extend(draft, tokens, logprobs)
        return added

    def _samples(self, answer: Any, count: int) -> Iterator[tuple[list[int], list[float]]]:
        try:
            choices = answer["choices"] * (count if self._sampling.temperature == 0 else 1)
            if len(choices) != count:
                raise ValueError(f"{len(choices)} choices in place of {count}")
            for choice in choices:
                tokens = list(map(int, choice["token_ids"]))
                logprobs = list(map(float, choice["logprobs"]["token_logprobs"]))
                if len(tokens) != len(logprobs) or not np.isfinite(logprobs).all():
                    raise ValueError("not every token has a finite log-probability")
                yield tokens, logprobs
        except (LookupError, TypeError, ValueError) as error:
            raise KleashError(
                f"{self._client.name} gave an answer that cannot be used ({brief(error)}). "
                "It must be a vLLM that returns token_ids and logprobs."
            ) from None

    def _extend(self, draft: _Draft, tokens: list[int], logprobs: list[float]) -> int:
        stop, before = self._sampling.stop, len(draft.tokens)
        real = list(itertools.takewhile(lambda token: token < self._sampling.padding.start, tokens))
        if stop:
            draft.finish_reason = stop.extend(draft.request, draft.tokens, real)
        else:
            draft.tokens += real
            draft.finish_reason = "length" if len(real) == len(tokens) > 0 else None
        draft.logprobs += logprobs[: len(draft.tokens) - before]
        return len(draft.tokens) - before


def _seed(request: Request, attempt: int) -> int:
    """A request's samples use seed + index, so the seeds of requests must lie far apart."""
    return int(np.random.default_rng([*request.seed, attempt]).integers(2**62))
