"""A sampled reply, and how processes let each other know of theirs."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from kleash.data.records import Reply
from kleash.tokenization.prompts import EncodedPrompt
from kleash.tokenization.sequences import Example, Tokens
from kleash.world import world

FinishReason = Literal["stop token", "stop text", "length"]


@dataclass(frozen=True)
class Sample:
    source: EncodedPrompt
    tokens: Tokens
    """Everything that was drawn, the stop token or stop text included."""
    text: str
    ending: FinishReason
    logprobs: Tensor
    """[tokens]: what each token was drawn with."""
    hidden: Tensor | None
    """[tokens, width]: the states they were drawn from, which saves the old policy a pass of its own.

    None if another process drew them.
    """

    @property
    def finished(self) -> bool:
        return self.ending != "length"

    @property
    def example(self) -> Example:
        return Example.of(self.source.tokens, self.tokens)

    @property
    def reply(self) -> Reply:
        return Reply(self.source.prompt, self.text, token_ids=self.tokens)


def per_token(
    samples: Sequence[Sample], measure: Callable[[list[Sample], list[Tensor]], list[Tensor]]
) -> Tensor:
    """[replies, tokens, ...], with 0 after each reply's end.

    Each process measures the samples that it drew, given with their states, and returns [tokens, ...] pieces.
    """
    own = [sample for sample in samples if sample.hidden is not None]
    states = [sample.hidden for sample in samples if sample.hidden is not None]
    pieces = world().all_gather_concat(lambda: [piece.cpu() for piece in measure(own, states)])
    by_reply = torch.cat(pieces).split([len(sample.tokens) for sample in samples])
    return pad_sequence(list(by_reply), batch_first=True).to(samples[0].logprobs.device)


def pooled(
    prompts: Sequence[EncodedPrompt],
    share: range,
    draw_share: Callable[[], list[Sample]],
    device: torch.device,
) -> list[Sample]:
    """A sample for every prompt, of which this process draws its share."""
    if world().size == 1:
        return draw_share()
    own: list[Sample] = []

    def draw_and_describe() -> list[tuple[Tokens, str, FinishReason, list[float]]]:
        own.extend(draw_share())
        return [(sample.tokens, sample.text, sample.ending, sample.logprobs.tolist()) for sample in own]

    described = world().all_gather_concat(draw_and_describe)
    samples = [
        Sample(prompt, tokens, text, ending, torch.tensor(logprobs, device=device), None)
        for prompt, (tokens, text, ending, logprobs) in zip(prompts, described, strict=True)
    ]
    samples[share.start : share.stop] = own
    return samples
