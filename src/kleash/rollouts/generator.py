"""The one place where prompts become trajectories."""

from collections.abc import Callable, Sequence
from functools import partial

from kleash.data.records import Reply
from kleash.models.language_model import LanguageModel
from kleash.rollouts.local_sampler import LocalSampler
from kleash.rollouts.trajectory import BackgroundSampler, Completion, Request, Rollout, Sampler, Trajectory
from kleash.tokenization.prompts import EncodedPrompt
from kleash.world import world


class RolloutGenerator:
    def __init__(
        self,
        policy: LanguageModel,
        stop: Sequence[str] = (),
        sampler: Sampler | None = None,
        temperature: float | None = None,
    ) -> None:
        """`temperature`, which may be 0, replaces the policy's own. Training must not use it."""
        self.policy = policy
        self.is_greedy = temperature == 0
        self._stop, self._temperature = stop, temperature
        self._sampler = sampler or LocalSampler(policy, stop, temperature)
        self.is_local = not isinstance(self._sampler, BackgroundSampler)
        """Whether a trajectory's log-probabilities are the policy's own, at its own temperature."""

    def for_model(self, model: LanguageModel) -> "RolloutGenerator":
        """The same settings for another model, which is sampled locally."""
        return RolloutGenerator(model, self._stop, temperature=self._temperature)

    def sample(
        self,
        prompts: Sequence[EncodedPrompt],
        seed: Sequence[int],
        *,
        first_index: int = 0,
        group_size: int = 1,
        policy_step: int = 0,
    ) -> Rollout:
        """One reply to each prompt."""
        return self.begin(
            prompts, seed, first_index=first_index, group_size=group_size, policy_step=policy_step
        )()

    def begin(
        self,
        prompts: Sequence[EncodedPrompt],
        seed: Sequence[int],
        *,
        first_index: int = 0,
        group_size: int = 1,
        policy_step: int = 0,
    ) -> Callable[[], Rollout]:
        """Returns a function that gives the rollout. A `BackgroundSampler` starts on it at once.

        Each process samples a slice, in whole groups of `group_size`.

        A reply's random numbers come from `seed` and its own index, counted from `first_index`. So it does
        not depend on its batch, and a resumed run has no random state to restore.
        """
        local = world().local_slice(len(prompts), group_size)
        requests = [
            Request(prompt.tokens, prompt.max_new_tokens, (*seed, first_index + index), prompt.continues_text)
            for index, prompt in enumerate(prompts[local.start : local.stop], local.start)
        ]
        sampler = self._sampler
        sampler.sync_weights(policy_step)
        generate = (
            sampler.submit(requests)
            if isinstance(sampler, BackgroundSampler)
            else partial(sampler.generate, requests)
        )

        def rollout() -> Rollout:
            trajectories = list(map(self._trajectory, prompts, world().all_gather_concat(generate)))
            return Rollout(trajectories, local, sampler.take_hidden_states())

        return rollout

    def _trajectory(self, prompt: EncodedPrompt, completion: Completion) -> Trajectory:
        """The reply's text leaves out the stop token or stop text, which its tokens keep."""
        tokens = completion.tokens[:-1] if completion.finish_reason == "stop token" else completion.tokens
        text = self.policy.tokenizer.reply_text(prompt.tokens, tokens, prompt.continues_text)
        end = min((text.index(stop) for stop in self._stop if stop in text), default=len(text))
        text = self.policy.tokenizer.thinking_opener(prompt.tokens) + text[:end]
        finished = completion.finish_reason != "length"
        reply = Reply(prompt.prompt, text, token_ids=completion.tokens, finished=finished)
        return Trajectory(((prompt.tokens, completion),), reply)
