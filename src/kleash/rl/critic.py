"""The critic: from the state before each token, the reward still to come."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kleash.models.language_model import LanguageModel
from kleash.rollouts.trajectory import Sample, per_token
from kleash.tokenization.sequences import Example


class Critic:
    """A linear head, zero at first, on the policy's states or on those of a `body` of its own."""

    def __init__(self, policy: LanguageModel, body: LanguageModel | None) -> None:
        self._body = body
        self.head = nn.utils.skip_init(nn.Linear, policy.hidden_size, 1, device=policy.placement.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        # The head's inputs are about 1 in size, so a step at this rate moves a value by 0.2 at most.
        self.head_lr = 0.2 / policy.hidden_size

    @property
    def modules(self) -> list[nn.Module]:
        return [self.head] if self._body is None else [self.head, self._body.network]

    def values(self, examples: Sequence[Example], policy_hidden: Tensor) -> Tensor:
        """[tokens] for one micro-batch."""
        return self._read(policy_hidden if self._body is None else self._body.hidden(examples))

    @torch.no_grad()
    def values_when_sampled(self, samples: Sequence[Sample]) -> Tensor:
        """[replies, tokens], with 0 after each reply's end."""
        body = self._body

        def measure(own: list[Sample], states: list[Tensor]) -> list[Tensor]:
            if body is not None:
                with body.ready():
                    states = body.for_each([sample.example for sample in own], body.hidden)
            return [self._read(torch.cat(states))] if own else []

        return per_token(samples, measure)

    def _read(self, hidden: Tensor) -> Tensor:
        # Models differ a hundredfold in the size of their states.
        return self.head(nn.functional.rms_norm(hidden.float(), hidden.shape[-1:]))[:, 0]
