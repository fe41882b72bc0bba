"""SFT's objective: the likelihood of the assistant's tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from torch import Tensor, nn

from kleash.data.records import Reply
from kleash.devices.placement import Placement
from kleash.models.language_model import LanguageModel
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.sequences import Example, Tokens, truncate
from kleash.tokenization.templates import UnusableRow


def encode_demonstration(reply: Reply, encoder: ChatTokenizer, limit: int) -> tuple[list[Example], set[str]]:
    examples = encoder.examples(reply)
    if not examples:
        raise UnusableRow(reply.prompt, "there is no assistant turn to learn from", "Add one.")
    shortened = [truncate([example], limit) for example in examples]
    return [example for (example,), _ in shortened], {what for _, cuts in shortened for what in cuts}


@dataclass(frozen=True)
class SFTLoss:
    policy: LanguageModel

    @property
    def placement(self) -> Placement:
        return self.policy.placement

    @property
    def networks(self) -> Sequence[nn.Module]:
        return [self.policy.network]

    def sequences(self, item: Sequence[Example]) -> Sequence[Tokens]:
        return [example.tokens for example in item]

    def terms(self, item: Sequence[Example]) -> int:
        return sum(len(example.trained) for example in item)

    def sums(self, items: Sequence[Sequence[Example]]) -> Mapping[str, Tensor]:
        return {"loss": -self.policy.logprobs([example for item in items for example in item]).sum()}
