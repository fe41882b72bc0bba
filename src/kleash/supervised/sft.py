"""SFT's objective: the likelihood of the assistant's tokens."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from kleash.data.records import Reply
from kleash.models.language_model import LanguageModel
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Example, Tokens, truncate
from kleash.tokenization.templates import UnusableRow


def encode_demonstration(
    reply: Reply, tokenizer: ChatTokenizer, limit: int
) -> tuple[list[Example], set[str]]:
    examples = tokenizer.examples(reply)
    if not examples:
        raise UnusableRow(reply.prompt, "there is no assistant turn to learn from", "Add one.")
    shortened = [truncate([example], limit) for example in examples]
    return [example for (example,), _ in shortened], {what for _, cuts in shortened for what in cuts}


class SFTLosses(NamedTuple):
    loss: Tensor


@dataclass(frozen=True)
class SFTLoss:
    policy: LanguageModel

    @property
    def models(self) -> Sequence[LanguageModel]:
        return [self.policy]

    def sequences(self, item: Sequence[Example]) -> Sequence[Tokens]:
        return [example.tokens for example in item]

    def loss_denominator(self, item: Sequence[Example]) -> int:
        return sum(len(example.trained) for example in item)

    def losses(self, items: Sequence[Sequence[Example]]) -> SFTLosses:
        return SFTLosses(-self.policy.logprobs([example for item in items for example in item]).sum())
