"""Draw each row's next token from the policy, given a uniform random number for it."""

import torch
from torch import Tensor

from kleash.models.language_model import LanguageModel


def draw_tokens(
    model: LanguageModel, temperature: float, hidden: Tensor, uniform: Tensor
) -> tuple[Tensor, Tensor]:
    """Tokens drawn at `temperature`, and their log-probabilities at the model's own. [rows]."""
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


def sample_tokens(log_distribution: Tensor, uniform: Tensor) -> Tensor:
    """One token for each row, by inverting the cumulative distribution: far cheaper than `multinomial`."""
    cumulative = log_distribution.exp().cumsum_(-1)
    # 1 - u lies in (0, 1], so the search cannot land on a token of probability 0.
    target = (1 - uniform[:, None]) * cumulative[:, -1:]
    return torch.searchsorted(cumulative, target)[:, 0].clamp(max=cumulative.shape[1] - 1)
