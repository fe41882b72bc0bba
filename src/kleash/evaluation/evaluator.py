"""Sample replies to held-out prompts, and record all that the verdict needs to know of them."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kleash.data.records import Reply
from kleash.diagnosis.records import EvalRecord
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.models.language_model import LanguageModel
from kleash.randomness import Purpose
from kleash.rollouts.local_sampler import Sampler
from kleash.rollouts.token_stats import compute_token_stats
from kleash.rollouts.trajectory import Sample
from kleash.tokenization.prompts import EncodedPrompt

# Samples carry their hidden states, so they are measured and let go a batch at a time.
_REPLIES_AT_ONCE = 256


@dataclass(frozen=True)
class Evaluator:
    reference: LanguageModel | None
    """What KL is measured against. None if it has another vocabulary."""
    assessor: Assessor
    stop: Sequence[str]
    seed: int

    def observe(
        self,
        model: LanguageModel,
        prompts: Sequence[EncodedPrompt],
        purpose: Purpose,
        before: Sequence[EvalRecord] | None = None,
        steps_done: int = 0,
    ) -> Assessed:
        """`before` holds the reference's replies to these prompts, for a judge to compare with.

        Every evaluation for one purpose uses the same random numbers, so that what differs is the model.
        """
        replies: list[Reply] = []
        records: list[EvalRecord] = []
        for first in range(0, len(prompts), _REPLIES_AT_ONCE):
            batch = prompts[first : first + _REPLIES_AT_ONCE]
            samples = Sampler(model, self.stop).sample(batch, (self.seed, purpose), first)
            replies += [sample.reply for sample in samples]
            records += self._measure(model, samples, by_token=purpose is Purpose.FINAL and before is not None)
        return self.assessor.assess(replies, records, before, steps_done)

    def _measure(self, model: LanguageModel, samples: Sequence[Sample], by_token: bool) -> list[EvalRecord]:
        plain = [EvalRecord(s.source.prompt.text, s.text, s.finished, len(s.tokens)) for s in samples]
        if self.reference is None:
            return plain
        if model is self.reference:
            return [
                replace(record, kl=0.0, reference_logprob=sample.logprobs.mean().item())
                for record, sample in zip(plain, samples, strict=True)
            ]
        drift = compute_token_stats(samples, model, self.reference)
        kl, logprobs = drift.kl.sum(1).tolist(), drift.reference_logprobs.sum(1).tolist()
        records = []
        for row, (sample, log_ratios) in enumerate(zip(samples, drift.log_ratio.tolist(), strict=True)):
            known: dict[str, Any] = {"kl": kl[row], "reference_logprob": logprobs[row] / len(sample.tokens)}
            if by_token:
                source = sample.source
                known["tokens"] = model.encoder.pieces(
                    source.prompt, source.tokens, sample.tokens, sample.text
                )
                known["log_ratios"] = tuple(round(value, 3) for value in log_ratios[: len(sample.tokens)])
            records.append(replace(plain[row], **known))
        return records
