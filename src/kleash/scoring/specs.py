"""Open the SPECs of --reward and --judge as scorers, and combine a reward's scorers into one `Reward`."""

import os
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from kleash.errors import InputError
from kleash.runs.layout import GRADER_ANSWERS
from kleash.scoring.ensemble import Ensemble
from kleash.scoring.formats import Formatting
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.grader import RubricGrader
from kleash.scoring.importing import is_importable, load_function
from kleash.scoring.members import Members, members_of
from kleash.scoring.reward import Reward
from kleash.scoring.rubrics import Rubric
from kleash.scoring.scorer import Scorer
from kleash.scoring.servers import ServerScorer
from kleash.settings.base import is_chat_model, refuse_unused
from kleash.settings.shared import Calling, Combination, Scoring
from kleash.tokenization.chat import ChatTokenizer
from kleash.world import use_world

DEFAULT_COMBINATION: Combination = "mean"


def open_reward(
    specs: Any,
    settings: Scoring,
    policy: ChatTokenizer | None = None,
    environments: Sequence[Scorer] = (),
    folder: Path | None = None,
) -> Reward:
    """`specs` is the validated --reward setting, and `policy` the tokenizer of the model that is scored.

    Each environment's own reward is added with weight 1. A chat model's answers are kept in `folder`.
    """
    if environments:
        if not specs:
            refuse_unused(settings, ["reward_weights"], "there is no --reward")
            return Reward(environments, [1.0] * len(environments))
        return open_reward(specs, settings, policy, folder=folder).plus(environments)
    formatting = Formatting("--reward", settings.reward_format, policy)
    if any(map(is_chat_model, specs)):
        rubric, cache = Rubric(settings.rubric, "--rubric"), folder / GRADER_ANSWERS if folder else None
        specs = [
            RubricGrader(spec, rubric, settings.server_timeout, cache) if is_chat_model(spec) else spec
            for spec in specs
        ]
    reward = _open_terms(specs, settings, formatting)
    formatting.require_used(any(scorer.uses_format for scorer in reward.scorers))
    return reward


def _open_terms(specs: Any, settings: Scoring, formatting: Formatting) -> Reward:
    if not specs:
        has_environment = getattr(settings, "environment", None) is not None
        raise InputError("--reward is required." + " The --environment has no get_reward." * has_environment)
    weights = settings.reward_weights or [1.0] * len(specs)
    if len(weights) != len(specs):
        raise InputError(f"--reward-weights has {len(weights)} for {len(specs)} rewards. Give one for each.")
    stored = [members_of(spec) for spec in specs]
    if settings.combine not in (None, "sum") and not any(stored):
        return Reward([_combine_separate_rewards(specs, settings.combine, settings, formatting)], [1.0])
    terms = [
        open_scorer(spec, settings, formatting)
        if members is None or settings.combine == "average-weights"
        else _ensemble(members, settings, formatting)
        for spec, members in zip(specs, stored, strict=True)
    ]
    return Reward(terms, weights)


def _ensemble(members: Members, settings: Scoring, formatting: Formatting) -> Ensemble:
    from kleash.scoring.classifiers import open_members

    combination = settings.combine or DEFAULT_COMBINATION
    return Ensemble(
        open_members(members, settings, formatting), combination, settings.spread_weight, members.scale
    )


def _combine_separate_rewards(
    specs: Any, combination: Combination, settings: Scoring, formatting: Formatting
) -> Scorer | Ensemble:
    """Separate rewards, as the members of an ensemble."""
    if len(specs) == 1:
        raise InputError(
            f"--combine {combination} needs several rewards, or the folder of a run of "
            "`kleash reward --members N`. Give those, or leave it out."
        )
    refuse_unused(settings, ["reward_weights"], f"--combine {combination} treats the rewards alike")
    scorers = (open_scorer(spec, settings, formatting) for spec in specs)
    if combination != "average-weights":
        return Ensemble(list(scorers), combination, settings.spread_weight)
    from kleash.scoring.classifiers import averaged_scorer

    with use_world():  # Averaging needs unsharded parameters.
        return averaged_scorer(list(scorers))


def open_scorer(spec: Any, settings: Calling, formatting: Formatting) -> Scorer:
    found = find_scorer(spec, settings, formatting)
    if not isinstance(found, tuple):
        return found
    # Imported late, so that reward functions and servers work without torch.
    from kleash.scoring.classifiers import open_classifier

    return open_classifier(*found, settings, formatting)


def find_scorer(spec: Any, settings: Calling, formatting: Formatting) -> Scorer | tuple[Any, str | None]:
    """Resolve a SPEC to a function or server scorer, or to a classifier and its label, not yet loaded."""
    flag, label = formatting.flag, None
    if isinstance(spec, RubricGrader):
        return spec
    if isinstance(spec, str | os.PathLike):
        spec = os.fspath(spec)
        if spec.startswith(("http://", "https://")):
            return ServerScorer(spec, settings.server_timeout, formatting)
        if spec.endswith(".py"):
            raise InputError(f"{flag} {spec} names no function. Give it as {spec}:function.")
        place, _, name = spec.rpartition(":")
        if place and not Path(spec).exists():
            if _holds_functions(place):
                return FunctionScorer(load_function(place, name, flag), formatting)
            if (
                "." in place
                and all(part.isidentifier() for part in place.split("."))
                and not Path(place).exists()
            ):
                raise InputError(
                    f"{flag}: there is no module {place}. Install it, or give path/to/file.py:{name}."
                )
            spec, label = place, name
    elif callable(spec) and not hasattr(getattr(spec, "module", spec), "config"):
        return FunctionScorer(spec, formatting)
    return spec, label


def named_classifier(spec: str) -> str | None:
    """The model that a SPEC names, if it names one. Unlike `find_scorer`, it runs none of the user's code."""
    place = spec.rpartition(":")[0]
    if spec.startswith(("http://", "https://", "llm:")):
        return None
    if not place or Path(spec).exists():
        return spec
    return None if _holds_functions(place) else place


def _holds_functions(place: str) -> bool:
    return place.endswith(".py") or (
        not _is_model_folder(place) and "/" not in place and is_importable(place)
    )


def _is_model_folder(place: str) -> bool:
    return any(Path(place, name).exists() for name in ("config.json", "adapter_config.json", "run.json"))
