"""The LM head: hidden states to log-probabilities. The sampler, the reference and the update all use it."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from kleash.devices.matmul import product
from kleash.devices.placement import Placement
from kleash.objectives.kl import entropy

# Logits are computed in chunks. All but the last few are recomputed in the backward pass, to save memory.
_CHUNKS_KEPT = 4


# What a model's config may apply to the logits, in the order in which it is applied.
_ADJUSTMENTS: dict[str, Callable[[Tensor, float], Tensor]] = {
    "logit_scale": lambda logits, scale: logits * scale,
    "logits_scaling": lambda logits, divisor: logits / divisor,
    "final_logit_softcapping": lambda logits, cap: cap * torch.tanh(logits / cap),
}


def _adjustments(network: Any) -> dict[str, float]:
    config = network.config.get_text_config()
    return {name: value for name in _ADJUSTMENTS if (value := getattr(config, name, None))}


def output_shape(network: Any) -> torch.Size:
    """[vocabulary, hidden_size]. peft's wrapper for trained tokens would build a whole matrix to show one."""
    layer = network.get_output_embeddings()
    return getattr(layer, "original_module", layer).weight.shape


def fast_logits(network: Any, hidden: Tensor) -> Tensor:
    """The output layer, then the scaling or capping that the model's config names."""
    logits = network.get_output_embeddings()(hidden).float()
    for name, value in _adjustments(network).items():
        logits = _ADJUSTMENTS[name](logits, value)
    return logits


def model_logits(network: Any, hidden: Tensor) -> Tensor:
    """The logits as the model's own forward computes them: run it on one token, and substitute `hidden`."""
    token = torch.zeros(1, 1, dtype=torch.long, device=hidden.device)
    with network.get_output_embeddings().register_forward_pre_hook(lambda *_: hidden[None]):
        return network(input_ids=token, use_cache=False).logits[0].float()


class LMHead:
    def __init__(
        self, network: Any, placement: Placement, vocabulary: int, temperature: float, fast: bool
    ) -> None:
        self._network = network
        self._placement = placement
        self._vocabulary = vocabulary
        self._temperature = temperature
        self._logits = fast_logits if fast else model_logits
        self._is_linear = fast and not _adjustments(network)

    def log_distribution(self, hidden: Tensor) -> Tensor:
        """[tokens, hidden_size] to [tokens, vocabulary] in float32. Call it on `chunks`."""
        with self._placement.autocast():
            # Output layers are often padded beyond the tokenizer, with ids that have no text.
            logits = self._logits(self._network, hidden)[:, : self._vocabulary]
        return (logits if self._temperature == 1 else logits / self._temperature).log_softmax(-1)

    def chunks(self, tokens: int) -> Sequence[slice]:
        size = max(self._placement.logits // self._vocabulary, 1)
        # Counted from the end, so that the last chunks, which `logprobs` computes only once, are full.
        return [slice(max(end - size, 0), end) for end in reversed(range(tokens, 0, -size))]

    def logprobs(self, hidden: Tensor, targets: Tensor, with_entropy: bool = False) -> tuple[Tensor, Tensor]:
        """Each target's log-probability, and its distribution's entropy (0 unless asked for). [tokens]."""
        is_frozen = not any(w.requires_grad for w in self._network.get_output_embeddings().parameters())
        if hidden.requires_grad and self._is_linear and is_frozen and not with_entropy:
            picked, gradients = self._logprobs_and_gradients(hidden, targets)
            # The second term equals 0. It only passes the precomputed gradient back to `hidden`.
            return picked + ((hidden - hidden.detach()) * gradients).sum(-1), torch.zeros_like(picked)

        def compute_chunk(rows: slice, hidden: Tensor) -> tuple[Tensor, Tensor]:
            distribution = self.log_distribution(hidden[rows])
            picked = distribution.gather(1, targets[rows, None])[:, 0]
            return picked, entropy(distribution) if with_entropy else torch.zeros_like(picked)

        chunks = self.chunks(len(targets))
        recomputed = max(len(chunks) - _CHUNKS_KEPT, 0) if torch.is_grad_enabled() else 0
        parts = [checkpoint(compute_chunk, rows, hidden, use_reentrant=False) for rows in chunks[:recomputed]]
        picks, entropies = zip(
            *parts, *(compute_chunk(rows, hidden) for rows in chunks[recomputed:]), strict=True
        )
        return torch.cat(picks), torch.cat(entropies)

    @torch.no_grad()
    def _logprobs_and_gradients(self, hidden: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
        """The log-probabilities and their gradients, computed together so that no logits need be stored.

        d log p(target) / d hidden = (onehot - p) W / temperature.
        """
        weight = self._network.get_output_embeddings().weight[: self._vocabulary]
        picked, gradients = [], []
        for rows in self.chunks(len(targets)):
            distribution, wanted = self.log_distribution(hidden[rows]), targets[rows, None]
            picked.append(distribution.gather(1, wanted))
            with self._placement.autocast():
                residuals = distribution.exp_().scatter_(1, wanted, picked[-1].expm1())
                gradients.append(product(residuals, weight.t()))
        return torch.cat(picked)[:, 0], torch.cat(gradients).float() / -self._temperature
