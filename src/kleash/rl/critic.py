"""The critic, or value function: from the hidden state before each token, the reward still to come."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from kleash.models.language_model import LanguageModel
from kleash.tokenization.sequences import Example


class Critic:
    """A linear value head that starts at zero, on the hidden states of `own_model`.

    Without a model of its own it reads the policy's, and the value loss then trains the policy's layers too.
    """

    def __init__(self, policy: LanguageModel, own_model: LanguageModel | None) -> None:
        self._model = own_model
        self.head = nn.utils.skip_init(nn.Linear, policy.hidden_size, 1, device=policy.placement.device)
        nn.init.zeros_(self.head.weight)
        nn.init.zeros_(self.head.bias)
        # The head's inputs have an RMS of 1, so an Adam step at this learning rate moves a value 0.2 at most.
        self.head_lr = 0.2 / policy.hidden_size

    @property
    def modules(self) -> list[nn.Module]:
        return [self.head] if self._model is None else [self.head, self._model.network]

    def values(self, examples: Sequence[Example], policy_hidden: Tensor) -> Tensor:
        """[tokens] for one micro-batch of the update, with gradients."""
        return self._value_head(policy_hidden if self._model is None else self._model.hidden(examples))

    def old_values(self, examples: Sequence[Example], policy_hidden: Sequence[Tensor]) -> Tensor:
        """[tokens] for this process's part of a rollout, before the update."""
        hidden = policy_hidden
        if self._model is not None:
            with self._model.unsharded_head():
                hidden = self._model.for_each(examples, self._model.hidden)
        return self._value_head(torch.cat(list(hidden))) if examples else torch.empty(0)

    def _value_head(self, hidden: Tensor) -> Tensor:
        # Normalized, because models differ a hundredfold in the size of their hidden states.
        return self.head(nn.functional.rms_norm(hidden.float(), hidden.shape[-1:]))[:, 0]
