"""The decoding loop."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from kleash.errors import KleashError
from kleash.models.language_model import LanguageModel
from kleash.rollouts.trajectory import FinishReason, Sample, pooled
from kleash.tokenization.prompts import EncodedPrompt
from kleash.world import world

# Reading tokens back makes the host wait for an accelerator, so there it is done once in this many.
_TOKENS_UNSEEN = 8


def draw(log_distribution: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, by inverting the cumulative distribution: far cheaper than `multinomial`."""
    cumulative = log_distribution.exp().cumsum(-1)
    # 1 - u lies in (0, 1], so the search cannot land on a token of probability 0.
    target = (1 - uniform[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target)[:, 0].clamp(max=cumulative.shape[1] - 1)


class Sampler:
    def __init__(self, model: LanguageModel, stop: Sequence[str] = ()) -> None:
        self.model = model
        self._stop = stop
        # A stop text may be a special token, which would never show in a reply's text.
        added = model.encoder.tokenizer.get_added_vocab()
        self._stop_ids = {*model.encoder.stop_ids, *(added[text] for text in stop if text in added)}
        # A token holds at least one byte, and one more token keeps a leading space from being lost.
        self._tail = max((len(text.encode()) + 1 for text in stop), default=0)
        self._stretch = 1 if model.placement.device.type == "cpu" else _TOKENS_UNSEEN

    @torch.no_grad()
    def sample(
        self, prompts: Sequence[EncodedPrompt], key: Sequence[int], first: int = 0, group: int = 1
    ) -> list[Sample]:
        """One reply to each prompt. The processes share the work, in whole groups of prompts.

        A reply's random numbers come from `key` and its own index, counted from `first`. So it does not
        depend on its neighbours, and a resumed run has no random state to restore.
        """
        share = world().local_slice(len(prompts), group)
        own, first = [prompts[row] for row in share], first + share.start

        def draw_share() -> list[Sample]:
            with self.model.ready(), self.model.sampling() as model:
                return model.placement.retrying(lambda: self._sample(model, own, key, first))

        return pooled(prompts, share, draw_share, self.model.placement.device)

    def _sample(
        self, model: LanguageModel, prompts: Sequence[EncodedPrompt], key: Sequence[int], first: int
    ) -> list[Sample]:
        samples: dict[int, Sample] = {}
        for rows in self._batches(prompts, model.placement.cached_tokens):
            batch = [prompts[row] for row in rows]
            cap = max(prompt.cap for prompt in batch)
            uniform = np.stack(
                [np.random.default_rng([*key, first + row]).random(cap, np.float32) for row in rows]
            )
            drawn = self._decode(model, batch, torch.from_numpy(uniform).to(model.placement.device))
            samples.update(zip(rows, drawn, strict=True))
        return [samples[row] for row in range(len(prompts))]

    def _batches(self, prompts: Sequence[EncodedPrompt], budget: int) -> Iterator[list[int]]:
        """Rows of like length, as many as the cache may hold."""
        rows = sorted(range(len(prompts)), key=lambda row: (-len(prompts[row].tokens), prompts[row].tokens))
        cap = max((prompt.cap for prompt in prompts), default=0)
        while rows:
            count = max(budget // (len(prompts[rows[0]].tokens) + cap), 1)
            if not self.model.forward_mode.packed:
                # A model's own cache is a rectangle, which must fit in its context.
                room = self.model.encoder.context - len(prompts[rows[0]].tokens)
                count = next(
                    (index for index, row in enumerate(rows[:count]) if prompts[row].cap > room), count
                )
            yield rows[:count]
            rows = rows[count:]

    def _decode(
        self, model: LanguageModel, prompts: Sequence[EncodedPrompt], uniform: Tensor
    ) -> list[Sample]:
        decoding = model.backbone.decode([prompt.tokens for prompt in prompts], uniform.shape[1])
        hidden = decoding.hidden.new_empty(*uniform.shape, decoding.hidden.shape[1])
        logprobs, drawn = torch.zeros_like(uniform), torch.zeros_like(uniform, dtype=torch.long)
        replies: list[list[int]] = [[] for _ in prompts]
        endings: dict[int, FinishReason] = {}
        live, start = list(range(len(prompts))), 0
        while True:
            rows = drawn.new_tensor(live)
            end = min(start + self._stretch, *(prompts[row].cap for row in live))
            for position in range(start, end):
                hidden[rows, position] = decoding.hidden
                tokens, logprobs[rows, position] = _next_tokens(
                    model, decoding.hidden, uniform[rows, position]
                )
                drawn[rows, position] = tokens
                if position + 1 < end:
                    decoding.advance(range(len(live)), tokens)
            for row, new in zip(live, drawn[rows, start:end].tolist(), strict=True):
                if ending := self._extend(prompts[row], replies[row], new):
                    endings[row] = ending
            kept = _survivors([row not in endings for row in live])
            if not kept:
                break
            live, start = [live[index] for index in kept], end
            decoding.advance(kept, tokens[kept])
        if not logprobs.isfinite().all():
            raise KleashError(
                "The policy's probabilities are not finite. Lower --lr, or use --dtype float32."
            )
        return [
            Sample(
                prompt,
                tuple(reply),
                self._text(prompt, reply, endings[row]),
                endings[row],
                logprobs[row, : len(reply)],
                hidden[row, : len(reply)],
            )
            for row, (prompt, reply) in enumerate(zip(prompts, replies, strict=True))
        ]

    def _extend(self, prompt: EncodedPrompt, reply: list[int], tokens: list[int]) -> FinishReason | None:
        """Tokens that were drawn after the reply's end are dropped."""
        for token in tokens:
            reply.append(token)
            if ending := self._ending(prompt, reply):
                return ending
        return None

    def _ending(self, prompt: EncodedPrompt, reply: list[int]) -> FinishReason | None:
        if reply[-1] in self._stop_ids:
            return "stop token"
        if self._stop and self._reached_stop_text(prompt, reply):
            return "stop text"
        return "length" if len(reply) >= prompt.cap else None

    def _reached_stop_text(self, prompt: EncodedPrompt, reply: list[int]) -> bool:
        tail = self.model.encoder.text(prompt.prompt, prompt.tokens, reply[-self._tail :])
        return any(text in tail for text in self._stop)

    def _text(self, prompt: EncodedPrompt, reply: list[int], ending: FinishReason) -> str:
        text = self.model.encoder.text(
            prompt.prompt, prompt.tokens, reply[:-1] if ending == "stop token" else reply
        )
        return text[: min((text.index(stop) for stop in self._stop if stop in text), default=len(text))]


def _next_tokens(model: LanguageModel, hidden: Tensor, uniform: Tensor) -> tuple[Tensor, Tensor]:
    tokens, logprobs = [], []
    for rows in model.head.chunks(len(hidden)):
        distribution = model.head.log_distribution(hidden[rows])
        tokens.append(draw(distribution, uniform[rows]))
        logprobs.append(distribution.gather(1, tokens[-1][:, None])[:, 0])
    return torch.cat(tokens), torch.cat(logprobs)


def _survivors(goes_on: list[bool]) -> list[int]:
    """The rows that go on, ordered so that few move: the last ones fill the gaps."""
    count = sum(goes_on)
    spare = (row for row in range(count, len(goes_on)) if goes_on[row])
    return [row if goes_on[row] else next(spare) for row in range(count)]
