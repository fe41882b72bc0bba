"""The operations that a step cannot do without: no padding, and a shared prefix only once."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from itertools import pairwise, takewhile
from operator import eq

import torch
from transformers import AutoConfig, AutoModel
from transformers.pytorch_utils import Conv1D

from benchmarks.job import Job


@dataclass(frozen=True)
class Reading:
    """What one pass over a batch reads."""

    tokens: int
    attended: int
    """Pairs of a token and one that it attends to."""
    predicted: int
    """Tokens that need the output layer."""

    @classmethod
    def of(cls, sequences: Iterable[Sequence[int]], predicted: int) -> "Reading":
        tokens = attended = 0
        for previous, sequence in pairwise([(), *sorted(map(tuple, sequences))]):
            shared = sum(takewhile(bool, map(eq, previous, sequence)))
            new = range(shared + 1, len(sequence) + 1)
            tokens, attended = tokens + len(new), attended + sum(new)
        return cls(tokens, attended, predicted)


class Arithmetic:
    """FLOPs of matrix products, from the model's shape. A reward model has the policy's shape."""

    def __init__(self, model: str, job: Job) -> None:
        self._job = job
        config = AutoConfig.from_pretrained(model)
        with torch.device("meta"):
            body = AutoModel.from_config(config)
        shapes = [
            layer.weight.shape for layer in body.modules() if isinstance(layer, torch.nn.Linear | Conv1D)
        ]
        self._body = sum(rows * columns for rows, columns in shapes)
        self._adapters = job.lora_rank * sum(rows + columns for rows, columns in shapes)
        self._attention = 2 * config.num_hidden_layers * config.hidden_size
        self._head = config.vocab_size * config.hidden_size

    def ppo(self, reading: Reading, with_reward_model: bool) -> int:
        job, body_only = self._job, Reading(reading.tokens, reading.attended, 0)
        # Sampling and the reference. Adapters could be merged to sample, so they do not count here.
        total = 2 * self.forward(reading) + job.epochs * self.training(reading)
        if with_reward_model:
            total += self.forward(body_only)
        if job.task == "ppo" and job.critic == "separate":
            total += self.forward(body_only) + job.epochs * self.training(body_only)
        return total

    def forward(self, reading: Reading) -> int:
        return self._weights(reading) + 2 * self._attention * reading.attended

    def training(self, reading: Reading) -> int:
        """Forward and backward. A frozen matrix needs no gradient, which saves one pass in three."""
        frozen = self._weights(reading) if self._job.lora_rank else 0
        return 3 * (self.forward(reading) + 2 * self._adapters * reading.tokens) - frozen

    def _weights(self, reading: Reading) -> int:
        return 2 * (self._body * reading.tokens + self._head * reading.predicted)
