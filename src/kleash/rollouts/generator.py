"""The one place where prompts become trajectories."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor

from kleash.data.records import EpisodeRecord, Reply
from kleash.devices.placement import KEPT_HIDDEN_BYTES
from kleash.models.language_model import LanguageModel
from kleash.rollouts.environment import Environment
from kleash.rollouts.episode import Episode, Transcript
from kleash.rollouts.local_sampler import LocalSampler
from kleash.rollouts.trajectory import BackgroundSampler, Completion, Rollout, Sampler, Trajectory
from kleash.tokenization.prompts import EncodedPrompt
from kleash.world import world


class RolloutGenerator:
    def __init__(
        self,
        policy: LanguageModel,
        stop: Sequence[str] = (),
        sampler: Sampler | None = None,
        temperature: float | None = None,
        environment: Environment | None = None,
    ) -> None:
        """`temperature`, which may be 0, replaces the policy's own. Training must not use it."""
        self.policy = policy
        self.is_greedy = temperature == 0
        self._stop, self._temperature, self._environment = stop, temperature, environment
        self._sampler = sampler or LocalSampler(policy, stop, temperature)
        self.is_local = not isinstance(self._sampler, BackgroundSampler)
        """Whether a trajectory's log-probabilities are the policy's own, at its own temperature."""

    def for_model(self, model: LanguageModel) -> "RolloutGenerator":
        """The same settings for another model, which is sampled locally."""
        return RolloutGenerator(model, self._stop, None, self._temperature, self._environment)

    def sample(
        self,
        prompts: Sequence[EncodedPrompt],
        seed: Sequence[int],
        *,
        first_index: int = 0,
        group_size: int = 1,
        policy_step: int = 0,
    ) -> Rollout:
        """One episode for each prompt. With no environment, that is one reply."""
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
        context = self._environment.max_tokens if self._environment else None
        episodes = [Episode(prompts[index], (*seed, first_index + index), context) for index in local]
        self._sampler.sync_weights(policy_step)
        with ExitStack() as stack:
            if self._environment:
                for episode in episodes:
                    stack.callback(episode.lane.close)
                stack.enter_context(self._sampler.keeping_histories())
            self._in_environment(Environment.start, episodes)
            first_turns, open_episodes = self._submit(episodes), stack.pop_all()

        def rollout() -> Rollout:
            with open_episodes:
                hidden_states = self._play(episodes, first_turns)
                self._in_environment(Environment.finish, episodes)
            transcripts = world().all_gather_concat(lambda: [episode.transcript for episode in episodes])
            instances = {index: episode.instance for index, episode in zip(local, episodes, strict=True)}
            trajectories = [
                self._trajectory(prompt, transcripts[index], instances.get(index))
                for index, prompt in enumerate(prompts)
            ]
            return Rollout(trajectories, local, hidden_states)

        return rollout

    def _play(self, episodes: list[Episode], turns: Callable[[], list[Completion]]) -> list[Tensor] | None:
        """Play the episodes to their ends, and return the hidden states that their tokens were sampled from.

        All take a turn together, then all are answered. So a batch never depends on how long a tool took.
        """
        live, hidden = episodes, _HiddenStates()

        def take_turns() -> None:
            for episode, completion in zip(live, turns(), strict=True):
                episode.add_turn(completion, self.policy.tokenizer, self._stop)

        while True:
            world().all_gather(take_turns)
            hidden.add(live, self._sampler.take_hidden_states())
            self._in_environment(Environment.answer, live)
            live = [episode for episode in live if episode.unread is not None]
            # A process whose episodes are over stays in the loop, since sampling may need every process.
            if not world().all_reduce_max(len(live)):
                return hidden.of(episodes)
            turns = self._submit(live)

    def _submit(self, episodes: Sequence[Episode]) -> Callable[[], list[Completion]]:
        sampler, requests = self._sampler, [episode.request() for episode in episodes]
        if isinstance(sampler, BackgroundSampler):
            return sampler.submit(requests)
        return partial(sampler.generate, requests)

    def _in_environment(
        self, method: Callable[[Environment, Sequence[Episode]], None], episodes: Sequence[Episode]
    ) -> None:
        """If the user's code fails on one process, all of them raise its error."""
        if environment := self._environment:
            world().all_gather(lambda: method(environment, episodes))

    def _trajectory(self, asked: EncodedPrompt, transcript: Transcript, instance: object) -> Trajectory:
        turns, finished = tuple(transcript.turns), transcript.limit is None
        after_prompt = tuple(t for given, turn in turns for t in given + turn.tokens)[len(turns[0][0]) :]
        if self._environment is None:
            return Trajectory(turns, Reply(asked.prompt, transcript.texts[0], False, after_prompt, finished))
        record = EpisodeRecord(
            tuple(transcript.texts),
            transcript.observation,
            transcript.tool_calls,
            transcript.tool_errors,
            transcript.limit,
            transcript.reward,
            transcript.rank,
            instance,
        )
        prompt = asked.prompt.followed_by(transcript.observation)
        return Trajectory(
            turns, Reply(prompt, tuple(transcript.messages), False, after_prompt, finished, record)
        )


class _HiddenStates:
    """Gathers the sampler's hidden states over the turns, unless a turn has none or they grow too large."""

    def __init__(self) -> None:
        self._turns: dict[Episode, list[Tensor]] | None = {}
        self._bytes = 0

    def add(self, episodes: Sequence[Episode], states: list[Tensor] | None) -> None:
        # They are views of one tensor, all of which they keep in memory.
        self._bytes += states[0].untyped_storage().nbytes() if states else 0
        if self._turns is None or states is None or self._bytes > KEPT_HIDDEN_BYTES:
            self._turns = None
            return
        for episode, turn in zip(episodes, states, strict=True):
            self._turns.setdefault(episode, []).append(turn)

    def of(self, episodes: Sequence[Episode]) -> list[Tensor] | None:
        if self._turns is None:
            return None
        each = [self._turns[episode] for episode in episodes]
        return [turns[0] if len(turns) == 1 else torch.cat(turns) for turns in each]
