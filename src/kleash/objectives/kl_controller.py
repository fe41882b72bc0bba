"""Adaptive KL controllers, which adjust beta after each step to bring the KL to a target."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Self

import numpy as np

# As multiples of the starting beta. A target that cannot be reached must not push beta too far to come back.
_BETA_RANGE = (1e-2, 1e3)
# At twice this gain, the KL of a policy that learns fast oscillates around the target and never settles.
_PROPORTIONAL_GAIN = 1.5
# The weight of the newest step in the trend. One batch's KL is noisy.
_SMOOTHING = 0.5
# Because of Adam's momentum, the policy keeps moving for about this many steps after beta has changed.
_LOOKAHEAD = 3.0
# To stop a moving policy takes a higher beta than to hold it still.
_BRAKING = 2.0
# A few replies can have many times the usual KL. For the forecast, none counts as more than this quantile.
_WINSORIZED_AT = 0.75


def _clip(value: float, low: float, high: float) -> float:
    return min(max(value, low), high)


@dataclass
class PIDController:
    """log beta += 1.5 * (change in forecast) + gain * (forecast - 1), for a forecast of sqrt(KL / target).

    The square root of KL is a distance: it grows about linearly with the steps, so it can be forecast from
    its trend. The first term damps its movement, and on the first approach to the target `approach_gain`
    takes the place of the 1.5. The second finds the beta at which KL stays at the target, so it alone counts
    outlying replies in full.
    """

    target: float
    start_beta: float
    gain: float
    approach_gain: float
    distance: float | None = None
    """The last sqrt(KL / target), with the replies' KLs winsorized."""
    trend: float = 0.0
    """A moving average of its change in one step."""
    furthest: float = 0.0
    """The highest forecast so far, up to 1."""

    @classmethod
    def for_run(cls, target: float, start_beta: float, steps: int, score_std: float) -> Self:
        """The approach raises beta to about what the target needs, so that the policy slows down in time.

        For Gaussian scores, the optimal policy has KL = std^2 / (2 beta^2). A short run must correct that
        estimate in few steps, and a long one can afford a steadier beta.
        """
        needed = _BRAKING * score_std / math.sqrt(2 * target)
        return cls(target, start_beta, _clip(12 / steps, 0.05, 0.8), math.log(max(needed / start_beta, 1)))

    def next_beta(self, beta: float, kl: float, reply_kls: Sequence[float]) -> float:
        winsorized = float(np.minimum(reply_kls, np.quantile(reply_kls, _WINSORIZED_AT)).mean())
        distance, full_distance = (math.sqrt(_clip(one / self.target, 0, 4)) for one in (winsorized, kl))
        if self.distance is None:
            self.distance, self.furthest = distance, min(distance, 1.0)
        last_forecast = self.distance + _LOOKAHEAD * self.trend
        self.trend += _SMOOTHING * (distance - self.distance - self.trend)
        self.distance, forecast = distance, distance + _LOOKAHEAD * self.trend
        approach = max(min(forecast, 1.0) - self.furthest, 0.0)
        self.furthest += approach
        log_factor = (
            self.approach_gain * approach
            + _PROPORTIONAL_GAIN * (forecast - last_forecast - approach)
            # Early in a run KL is low whatever beta is, so the pull downward is limited.
            + self.gain * max(full_distance + _LOOKAHEAD * self.trend - 1, -0.35)
        )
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

    def next_beta(self, beta: float, kl: float, reply_kls: Sequence[float]) -> float:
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
