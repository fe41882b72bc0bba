"""When a run is evaluated, and on how many replies."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean

from kleash.diagnosis.history import Look
from kleash.settings.ppo import PPOSettings

_SPARE_LOOKS = 8
_REPLIES_TO_AFFORD_SPARES = 1600


@dataclass(frozen=True)
class Schedule:
    steps: int
    every: int
    spare: int = 0
    """Further looks, for when the policy moves a long way between two regular ones."""

    @classmethod
    def of(cls, settings: PPOSettings) -> "Schedule":
        steps = settings.steps
        if settings.eval_every is not None:
            return cls(steps, settings.eval_every)
        can_afford = steps * settings.batch_size >= _REPLIES_TO_AFFORD_SPARES
        return cls(steps, min(max(steps // 5, 1), max(steps // 10, 10)), _SPARE_LOOKS * can_afford)

    @property
    def most_looks(self) -> int:
        return 1 + math.ceil(self.steps / self.every) + self.spare

    def is_due(self, step: int, kl: float, looks: Sequence[Look]) -> bool:
        """`kl` is that of the latest rollout."""
        if looks and looks[-1].step == step:
            return False
        if self._is_regular(step):
            return True
        if sum(not self._is_regular(look.step) for look in looks) >= self.spare:
            return False
        # True quality rises and falls with the root of KL, not with steps, so a peak can pass in a few.
        last = math.sqrt(mean_kl(looks[-1]))
        return math.sqrt(kl) - last >= max(0.1, 0.1 * last)

    def _is_regular(self, step: int) -> bool:
        return step % self.every == 0 or step == self.steps


def mean_kl(look: Look) -> float:
    return fmean(reply.kl or 0.0 for reply in look.replies)


def eval_size(settings: PPOSettings) -> int:
    """An evaluated reply costs about half of a trained one, so this keeps evaluation to a fifth of a run."""
    trained = settings.steps * settings.batch_size
    affordable = int(0.45 * trained) // (Schedule.of(settings).most_looks + 4)
    return settings.eval_size or min(max(affordable, min(32, max(trained // 4, 8))), 512)
