"""Reward ensembles: the members' scores are put on one scale, and combined into a score and a spread."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from kleash.diagnosis.outliers import outliers
from kleash.diagnosis.statistics import Values
from kleash.scoring.scorer import Scorer
from kleash.settings.shared import Combination
from kleash.terminal import warn


@dataclass(frozen=True)
class Scale:
    """Maps each member's score to score * factor + offset. It is set once, and not for each batch."""

    factors: list[float]
    offsets: list[float]

    @classmethod
    def standard(cls, scores: Values) -> "Scale":
        """Standardize each row of [members, replies]. A constant row is only shifted."""
        known = [row[~np.isnan(row)] for row in scores]
        factors = [1 / float(row.std()) if _varies(row) else 1.0 for row in known]
        means = [float(row.mean()) if len(row) else 0.0 for row in known]
        return cls(factors, [-mean * factor for mean, factor in zip(means, factors, strict=True)])

    @classmethod
    def shared(cls, scores: Values) -> "Scale":
        """Give each row the rows' average mean and standard deviation, so a gap stays a log-odds."""
        standard = cls.standard(scores)
        std = float(np.mean([1 / factor for factor in standard.factors]))
        return cls(
            [factor * std for factor in standard.factors],
            [offset * std + float(scores.mean()) for offset in standard.offsets],
        )

    def apply(self, scores: Values) -> Values:
        return scores * np.array(self.factors)[:, None] + np.array(self.offsets)[:, None]


def _varies(values: Values) -> bool:
    return len(values) > 1 and bool(values.std() > 1e-9 * np.abs(values).max())


@dataclass
class Ensemble:
    members: Sequence[Scorer]
    combination: Combination
    spread_weight: float
    scale: Scale | None = None
    """Members that were trained together store their scale. Others get it from the first replies scored."""

    def aligned(self, scores: Values) -> Values:
        if self.scale is None:
            is_outlier = np.stack([outliers(row) for row in scores])
            self.scale = Scale.standard(np.where(is_outlier, np.nan, scores))
            for member, row, is_far in zip(self.members, scores, is_outlier, strict=True):
                if is_far.any():
                    warn(
                        f"{member.name} gave outliers such as {row[is_far][0]:g}, which are left out of the "
                        "rewards' common scale. If they mean that scoring failed, return None instead."
                    )
                if not _varies(row[~np.isnan(row)]):
                    warn(
                        f"{member.name} does not vary over the {len(row)} replies that set the rewards' "
                        "common scale, so it keeps its own unit, and may outweigh the others or be drowned."
                    )
        return self.scale.apply(scores)

    def combine(self, aligned: Values) -> tuple[Values, Values]:
        """Each reply's score and standard deviation, over the members that did not abstain."""
        known = np.ma.masked_invalid(aligned)
        spread = known.std(0)
        if self.combination == "sum":
            total = known.sum(0)
        elif self.combination == "min":
            total = known.min(0)
        elif self.combination == "mean-minus-spread":
            total = known.mean(0) - self.spread_weight * spread
        else:
            total = known.mean(0)
        return total.filled(np.nan), np.where(known.count(0) > 1, spread.filled(np.nan), np.nan)
