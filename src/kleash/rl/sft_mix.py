"""A supervised loss beside PPO's, against forgetting: the pretraining mix of Ouyang et al. (2022)."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Self

from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.randomness import cycle_shuffled
from kleash.settings.ppo import PPOSettings
from kleash.supervised.sft import SFTLoss
from kleash.tokenization.sequences import Example, Tokens


@dataclass(frozen=True)
class SFTMix:
    """One step's demonstrations: one for each row of the rollout, or none without --sft-data.

    A demonstration follows its row into a minibatch, a process and a micro-batch. So both losses share one
    backward pass, and all processes run the same passes, as sharding requires.
    """

    objective: SFTLoss
    demonstrations: Sequence[Sequence[Example]]

    @classmethod
    def for_step(
        cls, policy: LanguageModel, data: Sequence[Sequence[Example]], settings: PPOSettings, step: int
    ) -> Self:
        count = settings.batch_size if data else 0
        # The temperature is for sampling: this loss is on the model's own probabilities, as in `sft`.
        objective = SFTLoss(replace(policy, temperature=1.0) if data else policy)
        return cls(objective, cycle_shuffled(data, settings.seed, (step - 1) * count, count))

    def sequences(self, row: int) -> Sequence[Tokens]:
        return self.objective.sequences(self.demonstrations[row]) if self.demonstrations else ()

    def tokens(self, rows: Sequence[int]) -> int:
        """How many tokens these rows' demonstrations train."""
        if not self.demonstrations:
            return 0
        return sum(self.objective.loss_denominator(self.demonstrations[row]) for row in rows)

    def loss(self, rows: Sequence[int]) -> Tensor:
        """The negative log-likelihood of these rows' demonstrations, summed over their tokens."""
        return self.objective.losses([self.demonstrations[row] for row in rows]).loss
