"""Open the SPECs of --reward and --judge as scorers, and combine a reward's scorers into one `Reward`."""

import os
from collections.abc import Callable
from pathlib import Path
from typing import Any

from kleash.data.records import Prompt
from kleash.errors import InputError
from kleash.scoring.ensemble import Ensemble
from kleash.scoring.functions import FunctionScorer, is_importable, load_function
from kleash.scoring.members import Members, members_of
from kleash.scoring.reward import Reward
from kleash.scoring.scorer import Scorer
from kleash.scoring.servers import ServerScorer
from kleash.settings.base import refuse_unused
from kleash.settings.shared import Calling, Combination, Scoring
from kleash.tokenization.templates import transcript
from kleash.world import use_world

ChatText = Callable[[Prompt], str]
DEFAULT_COMBINATION: Combination = "mean"


def open_reward(specs: Any, settings: Scoring, chat_text: ChatText = transcript) -> Reward:
    """`specs` is the validated --reward setting. `chat_text` renders a chat for a server."""
    if not specs:
        raise InputError("--reward is required.")
    weights = settings.reward_weights or [1.0] * len(specs)
    if len(weights) != len(specs):
        raise InputError(f"--reward-weights has {len(weights)} for {len(specs)} rewards. Give one for each.")
    stored = [members_of(spec) for spec in specs]
    if settings.combine not in (None, "sum") and not any(stored):
        return Reward([_combine_separate_rewards(specs, settings.combine, settings, chat_text)], [1.0])
    terms = [
        open_scorer(spec, "--reward", settings, chat_text)
        if members is None or settings.combine == "average-weights"
        else _ensemble(members, settings)
        for spec, members in zip(specs, stored, strict=True)
    ]
    return Reward(terms, weights)


def _ensemble(members: Members, settings: Scoring) -> Ensemble:
    from kleash.scoring.classifiers import open_members

    combination = settings.combine or DEFAULT_COMBINATION
    return Ensemble(open_members(members, settings), combination, settings.spread_weight, members.scale)


def _combine_separate_rewards(
    specs: Any, combination: Combination, settings: Scoring, chat_text: ChatText
) -> Scorer | Ensemble:
    """Separate rewards, as the members of an ensemble."""
    if len(specs) == 1:
        raise InputError(
            f"--combine {combination} needs several rewards, or the folder of a run of "
            "`kleash reward --members N`. Give those, or leave it out."
        )
    refuse_unused(settings, ["reward_weights"], f"--combine {combination} treats the rewards alike")
    scorers = (open_scorer(spec, "--reward", settings, chat_text) for spec in specs)
    if combination != "average-weights":
        return Ensemble(list(scorers), combination, settings.spread_weight)
    from kleash.scoring.classifiers import averaged_scorer

    with use_world():  # Averaging needs unsharded parameters.
        return averaged_scorer(list(scorers))


def open_scorer(spec: Any, flag: str, settings: Calling, chat_text: ChatText) -> Scorer:
    found = find_scorer(spec, flag, settings, chat_text)
    if not isinstance(found, tuple):
        return found
    # Imported late, so that reward functions and servers work without torch.
    from kleash.scoring.classifiers import open_classifier

    return open_classifier(*found, flag, settings)


def find_scorer(
    spec: Any, flag: str, settings: Calling, chat_text: ChatText
) -> Scorer | tuple[Any, str | None]:
    """Resolve a SPEC to a function or server scorer, or to a classifier and its label, not yet loaded."""
    label = None
    if isinstance(spec, str | os.PathLike):
        spec = os.fspath(spec)
        if spec.startswith(("http://", "https://")):
            return ServerScorer(spec, settings.server_timeout, chat_text)
        if spec.startswith("llm:"):
            raise InputError(f"{flag}: an llm: judge compares replies and gives no score. Use it as --judge.")
        if spec.endswith(".py"):
            raise InputError(f"{flag} {spec} names no function. Give it as {spec}:function.")
        place, _, name = spec.rpartition(":")
        if place and not Path(spec).exists():
            if place.endswith(".py") or (
                not _is_model_folder(place) and "/" not in place and is_importable(place)
            ):
                return FunctionScorer(load_function(place, name, flag))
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
        return FunctionScorer(spec)
    return spec, label


def _is_model_folder(place: str) -> bool:
    return any(Path(place, name).exists() for name in ("config.json", "adapter_config.json", "run.json"))
