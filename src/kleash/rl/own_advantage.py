"""An advantage function of the user's own, in the place of RLOO's or GRPO's."""

from numbers import Real
from typing import Any, cast

import torch
from torch import Tensor

from kleash.errors import InputError, brief
from kleash.runs.folder import Run
from kleash.scoring.versions import function_fingerprint
from kleash.settings.ppo import AdvantageFunction
from kleash.terminal import warn
from kleash.world import rank0_only

_LARGEST = torch.finfo(torch.float32).max


def check_advantage(run: Run, advantage: str | AdvantageFunction) -> None:
    """A run's settings hold only the function's name. Like a reward, it may be fixed under that name."""
    if not callable(advantage):
        return
    stored, now = run.resolved.get("advantage_fingerprint"), function_fingerprint(advantage)
    if stored is None:
        run.resolve(advantage_fingerprint=now)
    elif stored != now:
        warn(
            f"The advantage function has changed since {run.path} began. "
            "The steps already taken used the old one."
        )


def own_advantages(function: AdvantageFunction, returns: Tensor) -> Tensor:
    """[prompts, samples] to the same, with one call for each prompt."""
    return returns.new_tensor(_for_each_group(function, returns.cpu().double()))


@rank0_only  # The ranks must agree, even on a function that draws random numbers.
def _for_each_group(function: AdvantageFunction, returns: Tensor) -> list[list[float]]:
    name = getattr(function, "__name__", type(function).__name__)
    advantages = []
    for group in returns.numpy():
        advice = (
            f"It was given the NumPy array {group.round(3).tolist()}, and must return one finite number for "
            "each. Fix it, and call ppo again."
        )
        try:
            answer = function(group.copy())
        except Exception as error:
            raise InputError(f"The advantage function {name} raised {brief(error)}. {advice}") from error
        values = _plain(answer)
        is_numbers = isinstance(values, list) and all(
            isinstance(value, Real) and -_LARGEST <= cast(float, value) <= _LARGEST for value in values
        )
        if not is_numbers or len(values) != len(group):
            raise InputError(f"The advantage function {name} returned {repr(answer)[:200]}. {advice}")
        advantages.append([float(value) for value in values])
    return advantages


def _plain(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_plain(item) for item in value]
    return value.tolist() if hasattr(value, "tolist") else value
