"""The reference's log-probabilities of DPO's pairs."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.runs.files import atomic
from kleash.runs.folder import CHECKPOINTS, Run
from kleash.supervised.preferences import LikelihoodPair, reply_logprobs
from kleash.terminal import progress
from kleash.training.micro_batches import make_passes
from kleash.world import rank0_only, run_on_rank0, world

_PAIRS_AT_ONCE = 128


def with_reference_logprobs(
    pairs: list[LikelihoodPair], reference: LanguageModel, run: Run
) -> list[LikelihoodPair]:
    """One pass for the whole run, kept beside the checkpoints for a resume."""
    path = run.path / CHECKPOINTS / "reference-logprobs.npy"
    logprobs = run_on_rank0(lambda: np.load(path) if run.has_progress and path.exists() else None)
    if logprobs is None:
        logprobs = np.empty((len(pairs), 2), dtype=np.float32)
        with progress("reference log-probabilities", len(pairs)) as bar:
            for start in range(0, len(pairs), count := _PAIRS_AT_ONCE * world().size):
                batch = pairs[start : start + count]
                logprobs[start : start + count] = _logprobs(batch, reference)
                bar.advance(len(batch))
        _store(logprobs, path)
    return [
        replace(pair, reference_logprobs=(a, b))
        for pair, (a, b) in zip(pairs, logprobs.tolist(), strict=True)
    ]


def _logprobs(pairs: list[LikelihoodPair], model: LanguageModel) -> NDArray[np.float64]:
    def measure(group: list[int]) -> dict[str, Tensor]:
        return {"pairs": torch.tensor(group), "logprobs": reply_logprobs(model, [pairs[i] for i in group])}

    sequences = [[example.tokens for example in (*pair.chosen, *pair.rejected)] for pair in pairs]
    figures = make_passes(sequences, measure, [model.network], model.placement)
    return np.concatenate(figures["logprobs"])[np.argsort(np.concatenate(figures["pairs"]))]


@rank0_only
def _store(logprobs: NDArray[np.float32], path: Path) -> None:
    with atomic(path) as partial, partial.open("wb") as file:
        np.save(file, logprobs)
