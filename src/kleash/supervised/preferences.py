"""The objectives on comparisons: a reward model's, and DPO's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from kleash.data.records import Comparison
from kleash.devices.placement import Placement
from kleash.models.classifier import Classifier
from kleash.models.language_model import LanguageModel
from kleash.objectives.preferences import bradley_terry, dpo_loss, reward_loss
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.classifier import ClassifierTokenizer
from kleash.tokenization.sequences import Example, Tokens, truncate
from kleash.tokenization.templates import UnusableRow


@dataclass(frozen=True, slots=True)
class RewardPair:
    source: Comparison
    chosen: Tokens
    rejected: Tokens
    counterfactuals: tuple[tuple[int, Tokens], ...] = ()
    """Under --augment, edited replies. Each has the side that it must lose to: 0 is chosen, 1 rejected."""

    @property
    def sequences(self) -> list[Tokens]:
        return [self.chosen, self.rejected, *(tokens for _, tokens in self.counterfactuals)]


@dataclass(frozen=True, slots=True)
class DPOPair:
    source: Comparison
    chosen: tuple[Example, ...]
    rejected: tuple[Example, ...]
    reference_logprobs: tuple[float, float] = (0.0, 0.0)

    @property
    def sequences(self) -> list[Tokens]:
        return [example.tokens for example in (*self.chosen, *self.rejected)]


def _no_difference(pair: Comparison, was_cut: bool) -> UnusableRow:
    if was_cut:
        return UnusableRow(
            pair.prompt, "the replies are cut before their first difference", "Raise --max-length."
        )
    return UnusableRow(pair.prompt, "the replies have the same tokens", "Remove the row.")


def encode_for_scoring(pair: Comparison, tokenizer: ClassifierTokenizer) -> tuple[RewardPair, set[str]]:
    """Each reply is encoded alone, exactly as it will be when the model is a reward."""
    (chosen, chosen_cuts), (rejected, rejected_cuts) = map(tokenizer.encode, pair.replies)
    cuts = chosen_cuts | rejected_cuts
    if chosen == rejected or not (chosen and rejected):
        raise _no_difference(pair, bool(cuts))
    return RewardPair(pair, chosen, rejected), cuts


def encode_for_dpo(pair: Comparison, tokenizer: ChatTokenizer, limit: int) -> tuple[DPOPair, set[str]]:
    first, second = map(tokenizer.examples, pair.replies)
    if not (first and second):
        raise UnusableRow(pair.prompt, "a reply has no assistant turn", "Add one.")
    both, cuts = truncate([*first, *second], limit)
    chosen, rejected = (
        tuple(e for e in side if e.trained) for side in (both[: len(first)], both[len(first) :])
    )
    if [example.tokens for example in chosen] == [example.tokens for example in rejected] or not (
        chosen and rejected
    ):
        raise _no_difference(pair, bool(cuts))
    return DPOPair(pair, chosen, rejected), cuts


def _labels(pairs: Sequence[RewardPair | DPOPair], placement: Placement) -> tuple[Tensor, ...]:
    """Each pair's probability and margin."""
    rows = [(pair.source.probability, pair.source.margin) for pair in pairs]
    return torch.tensor(rows, dtype=torch.float32, device=placement.device).unbind(1)


def _agreement(difference: Tensor, probability: Tensor) -> Tensor:
    """1 where the model ranks a pair as its label does, 0 where it does not, and 0.5 if either has a tie."""
    return (1 + difference.sign() * (probability - 0.5).sign()) / 2


def _counterfactual_loss(items: Sequence[RewardPair], scores: Tensor, edited_scores: Tensor) -> Tensor:
    """Each edited reply loses to its original. Together, a pair's edits weigh as much as its own label."""
    originals = [2 * index + side for index, item in enumerate(items) for side, _ in item.counterfactuals]
    weights = [1 / len(item.counterfactuals) for item in items for _ in item.counterfactuals]
    difference = scores[originals] - edited_scores
    return (bradley_terry(difference, torch.ones_like(difference)) * scores.new_tensor(weights)).sum()


class RewardLosses(NamedTuple):
    loss: Tensor
    accuracy: Tensor
    margin: Tensor


@dataclass(frozen=True)
class BradleyTerryLoss:
    model: Classifier
    centring: float

    @property
    def models(self) -> Sequence[Classifier]:
        return [self.model]

    def sequences(self, item: RewardPair) -> Sequence[Tokens]:
        return item.sequences

    def loss_denominator(self, item: RewardPair) -> int:
        return 1

    def losses(self, items: Sequence[RewardPair]) -> RewardLosses:
        real = [tokens for item in items for tokens in (item.chosen, item.rejected)]
        edited = [tokens for item in items for _, tokens in item.counterfactuals]
        scores, edited_scores = self.model.logits(real + edited).view(-1).split([len(real), len(edited)])
        chosen, rejected = scores.view(-1, 2).unbind(1)
        probability, margin = _labels(items, self.model.placement)
        loss = reward_loss(chosen, rejected, probability, margin, self.centring).sum()
        if edited:
            loss = loss + _counterfactual_loss(items, scores, edited_scores)
        return RewardLosses(
            loss=loss,
            accuracy=_agreement(chosen - rejected, probability).sum(),
            margin=(chosen - rejected).sum(),
        )


def reply_logprobs(model: LanguageModel, pairs: Sequence[DPOPair]) -> Tensor:
    """[pairs, 2] for one micro-batch: the sum over each reply's tokens, its terminator included."""
    sides = [side for pair in pairs for side in (pair.chosen, pair.rejected)]
    logprobs = model.logprobs([example for side in sides for example in side])
    by_reply = logprobs.split([sum(len(example.trained) for example in side) for side in sides])
    return torch.stack([reply.sum() for reply in by_reply]).view(-1, 2)


class DPOLosses(NamedTuple):
    loss: Tensor
    accuracy: Tensor
    margin: Tensor
    chosen_logprob: Tensor
    rejected_logprob: Tensor
    chosen_log_ratio: Tensor


@dataclass(frozen=True)
class DPOLoss:
    policy: LanguageModel
    beta: float

    @property
    def models(self) -> Sequence[LanguageModel]:
        return [self.policy]

    def sequences(self, item: DPOPair) -> Sequence[Tokens]:
        return item.sequences

    def loss_denominator(self, item: DPOPair) -> int:
        return 1

    def losses(self, items: Sequence[DPOPair]) -> DPOLosses:
        logprobs = reply_logprobs(self.policy, items)
        log_ratios = logprobs - logprobs.new_tensor([item.reference_logprobs for item in items])
        chosen, rejected = log_ratios.unbind(1)
        probability, margin = _labels(items, self.policy.placement)
        return DPOLosses(
            loss=dpo_loss(chosen, rejected, probability, margin, self.beta).sum(),
            accuracy=_agreement(chosen - rejected, probability).sum(),
            margin=self.beta * (chosen - rejected).sum(),
            chosen_logprob=logprobs[:, 0].sum(),
            rejected_logprob=logprobs[:, 1].sum(),
            chosen_log_ratio=chosen.sum(),
        )
