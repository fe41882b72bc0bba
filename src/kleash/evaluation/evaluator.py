"""Sample replies to held-out prompts, and record all that the guard and the verdict need to know of them."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import torch

from kleash.data.records import TURN_SEPARATOR, Reply
from kleash.diagnosis.records import EvalRecord
from kleash.evaluation.assessment import Assessed, Assessor, as_record
from kleash.models.language_model import LanguageModel
from kleash.randomness import Purpose
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.token_stats import compute_token_stats
from kleash.rollouts.trajectory import Rollout, Trajectory
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import EncodedPrompt

# A rollout holds hidden states, so long evaluations are sampled and measured in batches.
_BATCH_SIZE = 256


@dataclass(frozen=True)
class Evaluator:
    reference: LanguageModel | None
    """What KL is measured against. None if it has another vocabulary."""
    assessor: Assessor
    seed: int

    def evaluate(
        self,
        rollouts: RolloutGenerator,
        prompts: Sequence[EncodedPrompt],
        purpose: Purpose,
        before: Sequence[EvalRecord] | None = None,
        step: int = 0,
    ) -> Assessed:
        """`before` holds the reference's replies to these prompts, for a judge to compare with.

        Every evaluation for one purpose uses the same random numbers, so that only the model differs.
        """
        replies: list[Reply] = []
        records: list[EvalRecord] = []
        by_token = purpose is Purpose.FINAL and before is not None
        for first in range(0, len(prompts), _BATCH_SIZE):
            batch = prompts[first : first + _BATCH_SIZE]
            rollout = rollouts.sample(batch, (self.seed, purpose), first_index=first, policy_step=step)
            replies += rollout.replies
            records += self._records(rollouts, batch, rollout, by_token)
        return self.assessor.assess(replies, records, before, step)

    def _records(
        self, rollouts: RolloutGenerator, prompts: Sequence[EncodedPrompt], rollout: Rollout, by_token: bool
    ) -> Iterator[EvalRecord]:
        model, stats = rollouts.policy, None
        if self.reference is not None and (model is not self.reference or not rollouts.is_local):
            stats = compute_token_stats(rollout, model, self.reference)
            kl, logprobs = stats.kl.sum(1).tolist(), stats.ref_logprobs.sum(1).tolist()
            log_ratios = stats.reference_log_ratio.tolist()
        for row, (prompt, trajectory) in enumerate(zip(prompts, rollout.trajectories, strict=True)):
            tokens = trajectory.tokens
            record = as_record(prompt.prompt, trajectory.reply, len(tokens))
            if stats is None and model is self.reference:
                record = replace(
                    record, kl=0.0, reference_logprob=torch.tensor(trajectory.logprobs).mean().item()
                )
            elif stats is not None:
                record = replace(record, kl=kl[row], reference_logprob=logprobs[row] / len(tokens))
                if by_token:
                    texts = _token_texts(model.tokenizer, prompt, trajectory)
                    rounded = tuple(round(value, 3) for value in log_ratios[row][: len(tokens)])
                    record = replace(record, tokens=texts, log_ratios=rounded)
            yield record


def _token_texts(tokenizer: ChatTokenizer, prompt: EncodedPrompt, trajectory: Trajectory) -> tuple[str, ...]:
    """The reply's text, cut into one piece for each token that the policy wrote."""
    reply, pieces = trajectory.reply, list[str]()
    for (read, turn), text in zip(
        trajectory.turns, reply.episode.texts if reply.episode else [reply.text], strict=True
    ):
        continues_text = prompt.continues_text and (not pieces or prompt.is_raw)
        if pieces:
            pieces[-1] += TURN_SEPARATOR
        pieces += tokenizer.token_texts(read, turn.tokens, continues_text, text)
    return tuple(pieces)
