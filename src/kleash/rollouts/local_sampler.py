"""The decoding loop, in the training process and on its own copy of the policy."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kleash.errors import KleashError
from kleash.models.language_model import LanguageModel
from kleash.rollouts.stopping import StopRule
from kleash.rollouts.trajectory import Completion, FinishReason, Request

# Reading tokens back makes the host wait for an accelerator, so there it is done only this often.
_TOKENS_BETWEEN_SYNCS = 8


def sample_tokens(log_distribution: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, by inverting the cumulative distribution: far cheaper than `multinomial`."""
    cumulative = log_distribution.exp().cumsum(-1)
    # 1 - u lies in (0, 1], so the search cannot land on a token of probability 0.
    target = (1 - uniform[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target)[:, 0].clamp(max=cumulative.shape[1] - 1)


class LocalSampler:
    def __init__(
        self, model: LanguageModel, stop: Sequence[str] = (), temperature: float | None = None
    ) -> None:
        """Tokens are drawn at `temperature` if it is given. Log-probabilities stay at the model's own."""
        self.model = model
        self._temperature = model.temperature if temperature is None else temperature
        self._stop = StopRule(model.tokenizer, stop)
        self._sync_every = 1 if model.placement.device.type == "cpu" else _TOKENS_BETWEEN_SYNCS
        self._step = 0
        self._hidden_states: list[Tensor] | None = None

    def sync_weights(self, step: int) -> None:
        self._step = step  # It reads the trained parameters themselves, so there is nothing to copy.

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        with self.model.unsharded_head(), self.model.sampling() as model:
            results = model.placement.retry_on_oom(lambda: self._generate(model, requests))
        self._hidden_states = [hidden for _, hidden in results]
        return [completion for completion, _ in results]

    def take_hidden_states(self) -> list[Tensor] | None:
        hidden_states, self._hidden_states = self._hidden_states, None
        return hidden_states

    def _generate(self, model: LanguageModel, requests: Sequence[Request]) -> list[tuple[Completion, Tensor]]:
        results: dict[int, tuple[Completion, Tensor]] = {}
        for rows in self._batches(requests, model.placement.cached_tokens):
            results.update(zip(rows, self._decode(model, [requests[row] for row in rows]), strict=True))
        return [results[row] for row in range(len(requests))]

    def _batches(self, requests: Sequence[Request], budget: int) -> Iterator[list[int]]:
        """Rows of similar length, as many at a time as the KV cache may hold."""
        rows = sorted(
            range(len(requests)), key=lambda row: (-len(requests[row].tokens), requests[row].tokens)
        )
        new_tokens = max((request.max_new_tokens for request in requests), default=0)
        while rows:
            longest = len(requests[rows[0]].tokens)
            count = max(budget // (longest + new_tokens), 1)
            if not self.model.forward_mode.packed:
                # A model's own cache is padded to the longest prompt, and must fit in its context.
                room = self.model.tokenizer.context - longest
                count = next(
                    (i for i, row in enumerate(rows[:count]) if requests[row].max_new_tokens > room), count
                )
            yield rows[:count]
            rows = rows[count:]

    def _decode(self, model: LanguageModel, requests: Sequence[Request]) -> list[tuple[Completion, Tensor]]:
        new_tokens = max(request.max_new_tokens for request in requests)
        draws = [np.random.default_rng(request.seed).random(new_tokens, np.float32) for request in requests]
        uniform = torch.from_numpy(np.stack(draws)).to(model.placement.device)
        decoding = model.backbone.decode([request.tokens for request in requests], new_tokens)
        hidden = decoding.hidden.new_empty(*uniform.shape, decoding.hidden.shape[1])
        logprobs, sampled = torch.zeros_like(uniform), torch.zeros_like(uniform, dtype=torch.long)
        replies: list[list[int]] = [[] for _ in requests]
        finish_reasons: dict[int, FinishReason] = {}
        live, start = list(range(len(requests))), 0
        while True:
            rows = sampled.new_tensor(live)
            end = min(start + self._sync_every, *(requests[row].max_new_tokens for row in live))
            for position in range(start, end):
                hidden[rows, position] = decoding.hidden
                tokens, logprobs[rows, position] = _next_tokens(
                    model, decoding.hidden, uniform[rows, position], self._temperature
                )
                sampled[rows, position] = tokens
                if position + 1 < end:
                    decoding.advance(range(len(live)), tokens)
            for row, new in zip(live, sampled[rows, start:end].tolist(), strict=True):
                if reason := self._stop.extend(requests[row], replies[row], new):
                    finish_reasons[row] = reason
            kept = _survivors([row not in finish_reasons for row in live])
            if not kept:
                break
            live, start = [live[index] for index in kept], end
            decoding.advance(kept, tokens[kept])
        values = np.array(logprobs.tolist())
        if not np.isfinite(values).all():
            raise KleashError(
                "The policy's probabilities are not finite. Lower --lr, or use --dtype float32."
            )
        return [
            (
                Completion(
                    tuple(reply), tuple(values[row, : len(reply)].tolist()), finish_reasons[row], self._step
                ),
                hidden[row, : len(reply)],
            )
            for row, reply in enumerate(replies)
        ]


def _next_tokens(
    model: LanguageModel, hidden: Tensor, uniform: Tensor, temperature: float
) -> tuple[Tensor, Tensor]:
    tokens, logprobs = [], []
    for rows in model.head.chunks(len(hidden)):
        distribution = model.head.log_distribution(hidden[rows])
        if temperature == model.temperature:
            tokens.append(sample_tokens(distribution, uniform[rows]))
        elif temperature == 0:
            tokens.append(distribution.argmax(-1))
        else:
            retempered = (distribution * (model.temperature / temperature)).log_softmax(-1)
            tokens.append(sample_tokens(retempered, uniform[rows]))
        logprobs.append(distribution.gather(1, tokens[-1][:, None])[:, 0])
    return torch.cat(tokens), torch.cat(logprobs)


def _survivors(goes_on: list[bool]) -> list[int]:
    """The rows that go on, ordered so that few move: the last ones fill the gaps."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
