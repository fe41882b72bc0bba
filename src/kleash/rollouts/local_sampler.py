"""The decoding loop, in the training process and on its own copy of the policy.

Replies are decoded side by side, each in a row of the KV cache. When a reply ends, its row goes to a request
that is waiting (continuous batching). Between the turns of an episode, a copy of its row is kept.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from kleash.devices.placement import KEPT_HIDDEN_BYTES
from kleash.errors import KleashError
from kleash.forward import graphs
from kleash.forward.backbone import CachedDecoding, Decoding
from kleash.forward.kv_cache import History
from kleash.models.language_model import LanguageModel
from kleash.rollouts.drawing import draw_tokens
from kleash.rollouts.stopping import StopRule
from kleash.rollouts.trajectory import Completion, FinishReason, Request
from kleash.tokenization.sequences import Tokens

# Reading tokens back makes the host wait for an accelerator, so there it is done only this often.
_TOKENS_BETWEEN_SYNCS = 16
# Reading prompts takes a forward pass however few they are, so it waits until this share of the rows is free.
_FREE_SHARE_TO_REFILL = 1 / 8
# For a rollout of fewer tokens than this, compiling would cost more time than it saves.
_TOKENS_WORTH_COMPILING = 16_384
# The padded fallback reads all its prompts in one pass, so its batch is limited to this many micro-batches.
_PADDED_MICRO_BATCHES = 16

_Step = Callable[[Tensor, Tensor, Tensor, range], graphs.Outputs]


class _Reply:
    """A request, and what has been sampled for it so far."""

    def __init__(self, request: Request, index: int, history: History | None) -> None:
        self.request, self.index, self.history = request, index, history
        self.uniform = np.random.default_rng(request.seed).random(request.max_new_tokens, np.float32)
        self.tokens: list[int] = []
        self.logprobs: list[float] = []
        self.finish_reason: FinishReason | None = None

    @property
    def room(self) -> int:
        return len(self.request.tokens) + self.request.max_new_tokens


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
        self._hidden: Tensor | None = None
        self._lengths: list[int] = []
        self._cache_size = 0
        self._cache_limit = 2**63
        self._keeps_histories = False
        self._histories: dict[Tokens, History] = {}
        self._room_for_histories = 0

    def sync_weights(self, step: int) -> None:
        self._step = step  # It reads the trained parameters themselves, so there is nothing to copy.

    @torch.no_grad()
    def generate(self, requests: Sequence[Request]) -> list[Completion]:
        self._cache_size = 0
        with self.model.unsharded_head(), self.model.sampling() as model:
            replies = model.placement.retry_on_oom(lambda: self._generate(model, requests))
        self._lengths = [len(reply.tokens) for reply in replies]
        return [
            Completion(
                tuple(reply.tokens), tuple(reply.logprobs), reply.finish_reason or "length", self._step
            )
            for reply in replies
        ]

    @contextmanager
    def keeping_histories(self) -> Iterator[None]:
        self._keeps_histories = True
        try:
            yield
        finally:
            self._keeps_histories, self._histories = False, {}

    def take_hidden_states(self) -> list[Tensor] | None:
        hidden, self._hidden = self._hidden, None
        return None if hidden is None else [row[:n] for row, n in zip(hidden, self._lengths, strict=True)]

    def _generate(self, model: LanguageModel, requests: Sequence[Request]) -> list[_Reply]:
        if self._cache_size:  # An earlier attempt ran out of memory with a cache of this size.
            self._cache_limit = self._cache_size // 2
        self._hidden = None
        self._hidden = _room_for_hidden_states(model, requests)
        replies = [
            _Reply(request, index, self._histories.get(request.tokens[: request.history]))
            for index, request in enumerate(requests)
        ]
        self._histories = {}  # So an attempt after running out of memory does without them.
        draw = partial(draw_tokens, model, self._temperature)
        is_graphed = model.forward_mode.packed and graphs.can_capture(model.network, model.placement)
        is_large = sum(request.max_new_tokens for request in requests) >= _TOKENS_WORTH_COMPILING
        with graphs.cast_once(model.network, model.placement) if is_graphed else nullcontext():
            for batch, rows in self._batches(model, replies):
                columns = max(reply.room for reply in batch)
                self._cache_size = rows * columns
                with closing(model.backbone.decode(rows, columns)) as decoding, ExitStack() as stack:
                    step: _Step = partial(graphs.plain_step, decoding, draw)
                    if is_graphed and isinstance(decoding, CachedDecoding):
                        step = stack.enter_context(
                            closing(graphs.GraphedStep(model.network, decoding, draw, is_large))
                        )
                    self._decode(batch, rows, decoding, step, draw)
        return replies

    def _batches(self, model: LanguageModel, replies: list[_Reply]) -> Iterator[tuple[list[_Reply], int]]:
        """Replies that will share a KV cache, longest first, and how many of them it holds at a time."""
        placement, mode = model.placement, model.forward_mode
        if mode.packed:
            budget = placement.cache_capacity(mode.cache_bytes)
            waiting = sorted(replies, key=lambda reply: (-reply.room, reply.request.tokens))
        else:
            budget = _PADDED_MICRO_BATCHES * placement.micro_batch_tokens
            waiting = sorted(replies, key=lambda reply: (-len(reply.request.tokens), reply.request.tokens))
        budget = min(budget, self._cache_limit)
        if self._keeps_histories and mode.packed:
            self._room_for_histories = min(placement.room_for_histories(mode.cache_bytes), self._cache_limit)
        new_tokens = max((reply.request.max_new_tokens for reply in replies), default=0)
        while waiting:
            longest = len(waiting[0].request.tokens)
            columns = waiting[0].room if mode.packed else longest + new_tokens
            rows = min(max(budget // columns, 1), len(waiting))
            if mode.packed:
                # Those that need less than half a row are better served by another cache, with more rows.
                count = max(rows, sum(2 * reply.room > columns for reply in waiting))
            else:
                # A model's own cache is padded to the longest prompt, and must fit in its context.
                room = model.tokenizer.context - longest
                too_long = (
                    i for i, reply in enumerate(waiting[:rows]) if reply.request.max_new_tokens > room
                )
                count = rows = next(too_long, rows)
            yield waiting[:count], rows
            waiting = waiting[count:]

    def _decode(
        self, waiting: list[_Reply], rows: int, decoding: Decoding, step: _Step, draw: graphs.Draw
    ) -> None:
        live: list[_Reply] = []
        while waiting or live:
            if count := _count_to_start(waiting, rows - len(live), rows):
                started, waiting = waiting[:count], waiting[count:]
                started.sort(key=lambda reply: reply.history is not None)
                hidden = _start(started, decoding)
                uniform = self._to_device([reply.uniform[0] for reply in started])
                self._record(started, [(hidden, *draw(hidden, uniform))])
                live += started
            else:
                self._record(live, self._advance(live, step))
            kept = _survivors([reply.finish_reason is None for reply in live])
            if len(kept) < len(live):
                if self._keeps_histories and isinstance(decoding, CachedDecoding):
                    self._keep_histories(live, decoding)
                decoding.keep(kept)
                live = [live[row] for row in kept]

    def _keep_histories(self, live: list[_Reply], decoding: CachedDecoding) -> None:
        """Of the replies that have just stopped. One that finds no room is read again in its next turn."""
        for row, reply in enumerate(live):
            if reply.finish_reason in (None, "length"):
                continue
            tokens = (*reply.request.tokens, *reply.tokens)
            if tokens not in self._histories and len(tokens) <= self._room_for_histories:
                self._room_for_histories -= len(tokens)
                # The last token was sampled but not read, so it is not in the cache.
                self._histories[tokens] = decoding.cache.history(row, len(tokens) - 1)

    def _advance(self, live: list[_Reply], step: _Step) -> list[graphs.Outputs]:
        """Take some steps, with no wait for the device between them."""
        count = min(self._sync_every, *(len(reply.uniform) - len(reply.tokens) for reply in live))
        first = np.array([len(reply.request.tokens) + len(reply.tokens) - 1 for reply in live])
        indices = self._to_device([[r.tokens[-1] for r in live], *(first + n for n in range(count))])
        uniform = self._to_device([r.uniform[len(r.tokens) : len(r.tokens) + count] for r in live])
        tokens, outputs = indices[0], []
        for n in range(count):
            span = range(first.min() + n, first.max() + n + 1)
            outputs.append(step(tokens, indices[n + 1], uniform[:, n], span))
            tokens = outputs[-1][1]
        return outputs

    def _record(self, replies: list[_Reply], outputs: list[graphs.Outputs]) -> None:
        """Read the outputs of consecutive steps back from the device, and add them to the replies."""
        hidden, tokens, logprobs = zip(*outputs, strict=True)
        if self._hidden is not None:
            rows, starts = self._to_device([(reply.index, len(reply.tokens)) for reply in replies]).unbind(1)
            for n, states in enumerate(hidden):
                self._hidden[rows, starts + n] = states
        # One transfer for both: float32 holds every token id exactly.
        read = torch.stack([torch.stack(tokens, 1).float(), torch.stack(logprobs, 1)]).cpu().numpy()
        if not np.isfinite(read).all():
            raise KleashError(
                "The policy's probabilities are not finite. Lower --lr, or use --dtype float32."
            )
        for reply, new, scores in zip(replies, read[0].astype(int).tolist(), read[1].tolist(), strict=True):
            reply.finish_reason = self._stop.extend(reply.request, reply.tokens, new)
            reply.logprobs += scores[: len(reply.tokens) - len(reply.logprobs)]

    def _to_device(self, values: Any) -> Tensor:
        return torch.from_numpy(np.array(values)).to(self.model.placement.device)


def _start(replies: list[_Reply], decoding: Decoding) -> Tensor:
    """Read the prompts. Replies that have a history must come last."""
    prompts = [reply.request.tokens for reply in replies]
    histories = [reply.history for reply in replies if reply.history]
    if not (histories and isinstance(decoding, CachedDecoding)):
        return decoding.add(prompts)
    for reply in replies:
        reply.history = None
    new, continued = prompts[: -len(histories)], prompts[-len(histories) :]
    return torch.cat([*([decoding.add(new)] if new else []), decoding.resume(continued, histories)])


def _room_for_hidden_states(model: LanguageModel, requests: Sequence[Request]) -> Tensor | None:
    """[requests, tokens, hidden_size], if they are worth keeping for the old policy's pass.

    In bf16 they are not: decoding rounds differently from a full forward pass, and that would count as KL.
    """
    shape = len(requests), max((request.max_new_tokens for request in requests), default=0), model.hidden_size
    if model.placement.is_float32 and 4 * np.prod(shape) <= KEPT_HIDDEN_BYTES:
        return torch.empty(shape, device=model.placement.device)
    return None


def _count_to_start(waiting: list[_Reply], free: int, rows: int) -> int:
    """How many waiting requests to start now. Those that share a prompt start together, to read it once."""
    if len(waiting) <= free:
        return len(waiting)
    if free < _FREE_SHARE_TO_REFILL * rows:
        return 0
    groups = [(reply.room, reply.request.tokens) for reply in waiting[: free + rows]]
    # Rows would stand idle for too long if they waited for a very large group.
    return free if 2 * groups.count(groups[free]) > rows else groups.index(groups[free])


def _survivors(goes_on: list[bool]) -> list[int]:
    """The rows that go on, ordered so that few move: the last ones fill the gaps."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
