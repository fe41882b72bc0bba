"""People as the judge: their agreement with the reward and the judge, and how many more labels are needed."""

import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations
from typing import TypeAlias

import numpy as np
from scipy import stats

from kleash.data.labels import same_side
from kleash.diagnosis.judging import judge_wins, wins_by_score
from kleash.diagnosis.pairing import Pairing
from kleash.diagnosis.statistics import (
    FEWEST_PROMPTS,
    ONE_SIDED,
    Estimate,
    Values,
    as_values,
    estimate_share,
    with_interval,
)

POWER = 0.8

# No number of labels shows that a win rate is exactly even, so smaller leads are not chased.
SMALLEST_LEAD = 0.05

_BETWEEN = {
    "reward": "between people and the reward",
    "judge": "between people and the automatic judge",
    "people": "among people",
}


Votes: TypeAlias = Sequence[Mapping[str, float]]
"""For each new reply, by each person's name: 1 if it won, 0 if it lost, and a half for a tie."""


@dataclass(frozen=True, kw_only=True)
class People:
    labellers: dict[str, int]
    """How many pairs each has compared."""
    pairs: int
    labelled: int
    are_the_judge: bool
    """If not, the verdict is still the automatic judge's, or has no judge."""
    agreement: dict[str, Estimate | None]
    """Of the `reward` and the automatic `judge` with people, and of `people` with each other."""
    more_labels: int | None = None
    """About how many more, each on a new prompt, would settle a verdict that is unclear."""

    def lines(self) -> Iterator[tuple[str, str]]:
        names = ", ".join(f"{name} ({count})" for name, count in self.labellers.items())
        yield "people", f"{names or 'nobody yet'}; {self.labelled} of {self.pairs} pairs labelled"
        for key, share in self.agreement.items():
            if share:
                yield "agreement", f"{with_interval(share, share=True)} {_BETWEEN[key]}"


def measure_people(pairing: Pairing, votes: Votes) -> People:
    def by_prompt(shares: Iterator[float | None]) -> Estimate | None:
        return estimate_share(pairing.after.by_prompt(as_values(shares)))

    def with_people(wins: Values) -> Estimate | None:
        return by_prompt(
            None if np.isnan(win) else same_side((win, vote) for vote in given.values())
            for win, given in zip(wins.tolist(), votes, strict=True)
        )

    automatic = judge_wins(pairing)
    prompts = len(
        {prompt_id for prompt_id, given in zip(pairing.after.prompt_ids, votes, strict=True) if given}
    )
    return People(
        labellers=dict(Counter(name for given in votes for name in given).most_common()),
        pairs=len(votes),
        labelled=sum(map(bool, votes)),
        # A label or two can show nothing, and must not wipe out what an automatic judge has found.
        are_the_judge=prompts >= (1 if np.isnan(automatic).all() else FEWEST_PROMPTS),
        agreement={
            "reward": with_people(wins_by_score(pairing, *pairing.values(lambda reply: reply.reward))),
            "judge": with_people(automatic),
            "people": by_prompt(same_side(combinations(given.values(), 2)) for given in votes),
        },
    )


def labels_to_settle(wins: Values) -> tuple[int, float]:
    """A power analysis: how many more prompts would confirm the lead seen so far, and that lead.

    n = ((z_0.975 + z_POWER) * std / lead)^2. One win and one loss are added to the labelled prompts' `wins`
    first, so that a few labels that happen to agree do not promise too much.
    """
    wins = wins[~np.isnan(wins)]
    padded = np.append(wins, [0.0, 1.0])
    lead = max(abs(float(padded.mean()) - 0.5), SMALLEST_LEAD)
    needed = ((stats.norm.isf(ONE_SIDED) + stats.norm.ppf(POWER)) * padded.std() / lead) ** 2
    return max(math.ceil(needed) - len(wins), FEWEST_PROMPTS - len(wins), 0), lead
