"""Replies for `collect` to make pairs of, with what a reward and the reference think of each."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from kleash.data.records import Prompt
from kleash.diagnosis.statistics import Values
from kleash.models.language_model import LanguageModel
from kleash.models.loader import PolicyLoader
from kleash.randomness import Purpose, cycle_shuffled
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.token_stats import compute_token_stats
from kleash.rollouts.trajectory import Rollout
from kleash.runs.folder import digest
from kleash.scoring.reward import Reward
from kleash.settings.base import changed_from_default
from kleash.settings.inference import CollectSettings
from kleash.stages.collecting.choice import Candidates
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts

_REPLIES_AT_ONCE = 256
_REPLIES_FOR_A_SCALE = 64
# Files resume by a digest of those that are not at their default, so that one can be added later.
_SHAPE_THE_PAIRS = (
    *("seed", "prompt_format", "template_options", "max_new_tokens", "temperature", "stop", "quantize"),
    *(
        "candidates",
        "random_share",
        "reward_weights",
        "combine",
        "spread_weight",
        "reward_format",
        "system_prompt",
    ),
)


class PairSamplers:
    """The policy, and the model of --against. Bad input shows before their weights load."""

    def __init__(self, settings: CollectSettings, prompts: Sequence[Prompt]) -> None:
        self._settings = settings
        self._loaders = [PolicyLoader.find(settings.policy, settings, reference=settings.reference)]
        if settings.against is not None:
            self._loaders.append(PolicyLoader.find(settings.against, settings, "--against"))
        self.tokenizer = self._loaders[0].tokenizer
        self.names = self._loaders[0].spec.name, self._loaders[-1].spec.name
        self._prompts = self._answerable(prompts)
        self._models: list[LanguageModel] = []
        self._reference: LanguageModel | None = None

    def _answerable(self, prompts: Sequence[Prompt]) -> list[list[EncodedPrompt]]:
        """Each prompt that both can answer, as each encodes it."""
        settings, by_model = self._settings, []
        for loader in self._loaders:
            encoded = encode_prompts(
                prompts, loader.tokenizer, settings.max_new_tokens, settings.skip_bad_rows
            )
            by_model.append({id(one.prompt): one for one in encoded})
            prompts = [one.prompt for one in encoded]
        return [[own[id(prompt)] for own in by_model] for prompt in prompts]

    def load(self) -> dict[str, str]:
        """Read the weights, and give a fingerprint of all that decides the pairs but the reward."""
        settings = self._settings
        (policy, *reference), *others = (loader.load_frozen(settings.temperature) for loader in self._loaders)
        self._models, self._reference = [policy, *(model for (model,) in others)], next(iter(reference), None)
        models = dict(zip(("policy", "against"), self._models, strict=False))
        if self._reference is not None:
            models["reference"] = self._reference
        chosen = sorted(set(changed_from_default(settings)).intersection(_SHAPE_THE_PAIRS))
        return {
            **{name: model.fingerprint() for name, model in models.items()},
            "prompts": digest((own.prompt.key, own.prompt.columns) for own, *_ in self._prompts),
            "settings": digest((name, getattr(settings, name)) for name in chosen),
        }

    def draws(self, first: int, wanted: int, reward: Reward | None) -> Iterator[list[tuple[int, Candidates]]]:
        """Numbered candidates without end, a batch at a time. Each depends on its number alone."""
        settings = self._settings
        if reward is not None and reward.needs_scale:
            # On replies of their own, so that a resumed command has the same scale.
            reward.score(
                self._sample(0, 0, _REPLIES_FOR_A_SCALE, 1, Purpose.CALIBRATION).replies, phase="calibration"
            )
        each = settings.candidates if reward is not None and settings.random_share < 1 else 2
        size = min(_REPLIES_AT_ONCE // each, max(wanted, 8))
        for start in count(first, size):
            yield list(enumerate(self._candidates(start, size, each, reward), start))

    def _sample(self, which: int, start: int, size: int, each: int, purpose: Purpose) -> Rollout:
        seed = self._settings.seed
        rows = [both[which] for both in cycle_shuffled(self._prompts, seed, start, size) for _ in range(each)]
        rollouts = RolloutGenerator(self._models[which], self._settings.stop)
        return rollouts.sample(rows, (seed, purpose, which), first_index=start * each)

    def _candidates(self, start: int, size: int, each: int, reward: Reward | None) -> Iterator[Candidates]:
        baselines = each // 2 if len(self._models) > 1 else 0
        rollout = self._sample(0, start, size, each - baselines, Purpose.COLLECTING)
        own = rollout.replies
        theirs = self._sample(1, start, size, baselines, Purpose.COLLECTING).replies if baselines else []
        replies = [*own, *theirs]
        scores = None if reward is None else reward.score(replies)
        distances: Values | None = None
        if self._reference is not None:
            log_ratios = (
                compute_token_stats(rollout, self._models[0], self._reference)
                .reference_log_ratio.sum(1)
                .tolist()
            )
            # The other model's replies count as near: it is the policy whose scores are in doubt.
            distances = np.array([*log_ratios, *[0.0] * len(theirs)])
        places = np.arange(len(replies))
        for row in np.hstack(
            [places[: len(own)].reshape(size, -1), places[len(own) :].reshape(size, baselines)]
        ):
            yield Candidates(
                [replies[place] for place in row],
                each - baselines if baselines else None,
                None if scores is None else scores.total[row],
                None
                if scores is None or scores.member_deviations is None
                else scores.member_deviations[:, row],
                None if distances is None else distances[row],
            )
