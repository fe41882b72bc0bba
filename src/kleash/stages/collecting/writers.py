"""Replies for `collect` to make pairs of, with what a reward and the reference think of each."""

from collections.abc import Iterator, Sequence
from itertools import count

import numpy as np

from kleash.data.records import Prompt, Reply
from kleash.devices.placement import Placement
from kleash.diagnosis.statistics import Values
from kleash.models.language_model import LanguageModel, load_language_model
from kleash.models.spec import ModelSpec, encoder_of, find_model, fit_to_reference
from kleash.models.weights import fingerprint
from kleash.randomness import Purpose, cycle_shuffled
from kleash.rollouts.local_sampler import Sampler
from kleash.rollouts.token_stats import compute_token_stats
from kleash.rollouts.trajectory import Sample
from kleash.runs.folder import digest
from kleash.scoring.reward import Reward
from kleash.settings.base import changed_from_default
from kleash.settings.collect import CollectSettings
from kleash.stages.collecting.choice import Candidates
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts

_REPLIES_AT_ONCE = 256
_REPLIES_FOR_A_SCALE = 64
# Files resume by a digest of those that are not at their default, so that one can be added later.
_SHAPE_THE_PAIRS = (
    *("seed", "prompt_format", "template_options", "max_new_tokens", "temperature", "stop"),
    *("candidates", "random_share", "reward_weights", "combine", "spread_weight"),
)


class Writers:
    """The policy and its rival. Finding them is quick, so that bad input shows before weights load."""

    def __init__(self, settings: CollectSettings, prompts: Sequence[Prompt]) -> None:
        self._settings = settings
        self._sources = [self._find(name) for name in ("policy", "against") if self._is_given(name)]
        self._encoders = [encoder_of(source, settings) for source in self._sources]
        self.encoder = self._encoders[0]
        self.names = self._sources[0].name, self._sources[-1].name
        self._reference_source = self._find("reference") if self._is_given("reference") else None
        if self._reference_source is not None:
            fit_to_reference(self.encoder, self._reference_source)
        self._prompts = self._answerable(prompts)
        self._models: list[LanguageModel] = []
        self._reference: LanguageModel | None = None

    def _is_given(self, name: str) -> bool:
        return getattr(self._settings, name) is not None

    def _find(self, name: str) -> ModelSpec:
        settings = self._settings
        return find_model(
            getattr(settings, name), f"--{name}", settings.trust_remote_code, settings.tokenizer
        )

    def _answerable(self, prompts: Sequence[Prompt]) -> list[list[EncodedPrompt]]:
        """Each prompt that both can answer, as each encodes it."""
        settings, by_writer = self._settings, []
        for encoder in self._encoders:
            encoded = encode_prompts(prompts, encoder, settings.max_new_tokens, settings.skip_bad_rows)
            by_writer.append({id(one.prompt): one for one in encoded})
            prompts = [one.prompt for one in encoded]
        return [[own[id(prompt)] for own in by_writer] for prompt in prompts]

    def load(self) -> dict[str, str]:
        """Read the weights, and give a fingerprint of all that decides the pairs but the reward."""
        settings, placement = self._settings, Placement.choose(self._settings)
        self._models = [
            load_language_model(source, encoder, placement, settings.temperature)
            for source, encoder in zip(self._sources, self._encoders, strict=True)
        ]
        models = dict(zip(("policy", "against"), self._models, strict=False))
        if self._reference_source is not None:
            self._reference = models["reference"] = load_language_model(
                self._reference_source, self.encoder, placement, settings.temperature
            )
        chosen = sorted(set(changed_from_default(settings)).intersection(_SHAPE_THE_PAIRS))
        return {
            **{name: fingerprint(model.network) for name, model in models.items()},
            "prompts": digest((own.prompt.key, own.prompt.columns) for own, *_ in self._prompts),
            "settings": digest((name, getattr(settings, name)) for name in chosen),
        }

    def draws(self, first: int, wanted: int, reward: Reward | None) -> Iterator[list[tuple[int, Candidates]]]:
        """Numbered candidates without end, a batch at a time. Each depends on its number alone."""
        settings = self._settings
        if reward is not None and reward.needs_scale:
            # On replies of their own, so that a resumed command has the same scale.
            samples = self._sample(0, 0, _REPLIES_FOR_A_SCALE, 1, Purpose.CALIBRATION)
            reward.score([sample.reply for sample in samples])
        each = settings.candidates if reward is not None and settings.random_share < 1 else 2
        size = min(_REPLIES_AT_ONCE // each, max(wanted, 8))
        for start in count(first, size):
            yield list(enumerate(self._candidates(start, size, each, reward), start))

    def _sample(self, writer: int, start: int, size: int, each: int, purpose: Purpose) -> list[Sample]:
        seed = self._settings.seed
        rows = [
            both[writer] for both in cycle_shuffled(self._prompts, seed, start, size) for _ in range(each)
        ]
        sampler = Sampler(self._models[writer], self._settings.stop)
        return sampler.sample(rows, (seed, purpose, writer), start * each)

    def _candidates(self, start: int, size: int, each: int, reward: Reward | None) -> Iterator[Candidates]:
        rivals = each // 2 if len(self._models) > 1 else 0
        own = self._sample(0, start, size, each - rivals, Purpose.COLLECTING)
        theirs = self._sample(1, start, size, rivals, Purpose.COLLECTING) if rivals else []
        replies: list[Reply] = [sample.reply for sample in (*own, *theirs)]
        scores = None if reward is None else reward.score(replies)
        distances: Values | None = None
        if self._reference is not None:
            log_ratios = compute_token_stats(own, self._models[0], self._reference).log_ratio.sum(1).tolist()
            # The rival's replies count as near: it is the policy whose scores are in doubt.
            distances = np.array([*log_ratios, *[0.0] * len(theirs)])
        places = np.arange(len(replies))
        for row in np.hstack(
            [places[: len(own)].reshape(size, -1), places[len(own) :].reshape(size, rivals)]
        ):
            yield Candidates(
                [replies[place] for place in row],
                each - rivals if rivals else None,
                None if scores is None else scores.total[row],
                None
                if scores is None or scores.member_deviations is None
                else scores.member_deviations[:, row],
                None if distances is None else distances[row],
            )
