"""Adaptive KL controllers, which adjust beta after each step to bring the KL to a target."""

import math
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any, Self

# As multiples of the starting beta. A target that cannot be reached must not push beta too far to come back.
_BETA_RANGE = (1e-2, 1e3)
_PROPORTIONAL_GAIN = 3.0
# The weight of the newest rollout in the moving averages. One batch's KL is noisy.
_SMOOTHING = 0.5
# Because of Adam's momentum, the policy keeps moving for about this many steps after beta has changed.
_LOOKAHEAD = 2.0


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@dataclass
class PIDController:
    """log beta += 3 * (error - last error) + gain * error, where error = forecast sqrt(KL / target) - 1.

    The first term raises beta while KL is still approaching the target, so that the policy slows down in
    time. The second finds the beta at which KL stays there. The square root of KL is a distance: it grows
    about linearly with the steps, so it can be forecast from its trend.
    """

    target: float
    start_beta: float
    gain: float
    distance: float | None = None
    """A moving average of sqrt(KL / target)."""
    trend: float = 0.0
    """A moving average of its change in one step."""

    @classmethod
    def for_run(cls, target: float, start_beta: float, steps: int) -> Self:
        """A short run must find its beta in few steps, and a long one can afford a steadier beta."""
        return cls(target, start_beta, _clip(20 / steps, 0.05, 0.8))

    def next_beta(self, beta: float, kl: float) -> float:
        measured = min(math.sqrt(max(kl, 0.0) / self.target), 2.0)
        distance = measured if self.distance is None else self.distance
        last_error = distance + _LOOKAHEAD * self.trend - 1
        change = _SMOOTHING * (measured - distance)
        self.distance = distance + change
        self.trend += _SMOOTHING * (change - self.trend)
        error = self.distance + _LOOKAHEAD * self.trend - 1
        # Early in a run KL is low whatever beta is, so the pull downward is limited.
        log_factor = _PROPORTIONAL_GAIN * (error - last_error) + self.gain * max(error, -0.35)
        return _bounded(beta * math.exp(log_factor), self.start_beta)


@dataclass
class IntegralController:
    """log beta += gain * clip(log(KL / target)), after Ziegler et al. (2019).

    It raises beta only once KL is past the target, so it overshoots. Runs that began with it keep it.
    """

    target: float
    start_beta: float
    gain: float

    @classmethod
    def for_run(cls, target: float, start_beta: float, steps: int) -> Self:
        return cls(target, start_beta, _clip(10 / steps, 0.02, 0.3))

    def next_beta(self, beta: float, kl: float) -> float:
        error = _clip(math.log(max(kl, 1e-9) / self.target), -0.25, 1.0)
        return _bounded(beta * math.exp(self.gain * error), self.start_beta)


KLController = PIDController | IntegralController
_KINDS: dict[str, type[KLController]] = {"pid": PIDController, "integral": IntegralController}


def _bounded(beta: float, start: float) -> float:
    return _clip(beta, start * _BETA_RANGE[0], start * _BETA_RANGE[1])


def controller_to_dict(controller: KLController) -> dict[str, Any]:
    """The keys are part of the checkpoint format."""
    kind = next(name for name, kind in _KINDS.items() if isinstance(controller, kind))
    return {"kind": kind, **asdict(controller)}


def controller_from_dict(stored: Mapping[str, Any]) -> KLController:
    return _KINDS[stored["kind"]](**{key: value for key, value in stored.items() if key != "kind"})
