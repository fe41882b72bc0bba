"""The reference's log-probabilities of DPO's pairs."""

from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from kleash.models.language_model import LanguageModel
from kleash.runs.files import atomic
from kleash.runs.folder import Run
from kleash.runs.layout import CHECKPOINTS, damage_in
from kleash.supervised.preferences import DPOPair, reply_logprobs
from kleash.terminal import progress, warn
from kleash.training.micro_batches import forward_only
from kleash.world import rank0_only, world

_PAIRS_AT_ONCE = 128
_FILE = f"{CHECKPOINTS}/reference-logprobs.npy"


def with_reference_logprobs(pairs: list[DPOPair], reference: LanguageModel, run: Run) -> list[DPOPair]:
    """Computed once for the whole run, and stored beside the checkpoints for a resume."""
    logprobs = _stored(run)
    if logprobs is None:
        logprobs = np.empty((len(pairs), 2), dtype=np.float32)
        with progress("reference log-probabilities", len(pairs)) as bar:
            for start in range(0, len(pairs), count := _PAIRS_AT_ONCE * world().size):
                batch = pairs[start : start + count]
                logprobs[start : start + count] = _logprobs(batch, reference).numpy()
                bar.advance(len(batch))
        _store(logprobs, run)
    return [
        replace(pair, reference_logprobs=(a, b))
        for pair, (a, b) in zip(pairs, logprobs.tolist(), strict=True)
    ]


class _MicroBatch(NamedTuple):
    rows: Tensor
    logprobs: Tensor


def _logprobs(pairs: list[DPOPair], model: LanguageModel) -> Tensor:
    def compute(rows: list[int]) -> _MicroBatch:
        return _MicroBatch(torch.tensor(rows), reply_logprobs(model, [pairs[row] for row in rows]))

    parts = forward_only(
        range(len(pairs)), lambda row: pairs[row].sequences, compute, [model.network], model.placement
    )
    return torch.cat([part.logprobs for part in parts])[torch.cat([part.rows for part in parts]).argsort()]


@rank0_only
def _stored(run: Run) -> NDArray[np.float32] | None:
    if not run.has_progress:
        return None
    if not damage_in(run.path, [CHECKPOINTS]):
        with suppress(OSError, ValueError, EOFError):
            return np.load(run.path / _FILE)
    warn(f"{run.path / _FILE} is damaged or missing, so it is computed again.")
    return None


@rank0_only
def _store(logprobs: NDArray[np.float32], run: Run) -> None:
    with atomic(run.path / _FILE) as partial, partial.open("wb") as file:
        np.save(file, logprobs)
    run.keep_checksums([_FILE])
