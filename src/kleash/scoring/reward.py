"""The reward: a weighted sum of scorers and ensembles. Every score that they return is validated."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from numbers import Real
from typing import Any

import numpy as np

from kleash.data.records import Reply
from kleash.diagnosis.statistics import Values
from kleash.errors import InputError
from kleash.runs.folder import digest
from kleash.scoring.ensemble import Ensemble, Scale
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.grader import RubricGrader
from kleash.scoring.rubrics import Rubric
from kleash.scoring.scorer import Phase, Scorer, ScoringContext, ScoringError, describe_reply
from kleash.scoring.servers import ServerScorer
from kleash.terminal import warn
from kleash.world import use_world, world


@dataclass(frozen=True)
class Scores:
    """NaN stands for an abstention."""

    total: Values
    parts: dict[str, Values]
    metrics: dict[str, float]
    extras: dict[str, list[Any]]
    spread: Values | None = None
    """The standard deviation between an ensemble's members."""
    member_deviations: Values | None = None
    """[members, replies]: how far each member is from the members' mean."""


def nanmean_or_none(values: Values) -> float | None:
    known = values[~np.isnan(values)]
    return float(known.mean()) if len(known) else None


def none_if_nan(value: float) -> float | None:
    return None if math.isnan(value) else float(value)


class Reward:
    def __init__(
        self, terms: Sequence[Scorer | Ensemble], weights: Sequence[float], nan_abstains: bool = False
    ) -> None:
        self._nan_abstains = nan_abstains
        self._terms = terms
        self._ensembles = [term for term in terms if isinstance(term, Ensemble)]
        self.scorers = [scorer for term in terms for scorer in _scorers(term)]
        self._weights = np.array(weights)
        names = [scorer.name for scorer in self.scorers]
        self._names = [name if names.count(name) == 1 else f"{name}#{i}" for i, name in enumerate(names, 1)]
        self._has_succeeded = False
        self._warned_of: set[str] = set()

    def plus(self, scorers: Sequence[Scorer]) -> "Reward":
        return Reward([*self._terms, *scorers], [*self._weights, *[1.0] * len(scorers)], self._nan_abstains)

    @property
    def weights_fingerprint(self) -> str:
        return digest(scorer.version for scorer in self.scorers if not scorer.may_change_on_resume)

    @property
    def rubric(self) -> Rubric | None:
        """Every chat model among the scorers grades by the same one."""
        return next((one.rubric for one in self.scorers if isinstance(one, RubricGrader)), None)

    @property
    def needs_scale(self) -> bool:
        """If so, the next replies that are scored set the scale on which separate rewards combine."""
        return any(ensemble.scale is None for ensemble in self._ensembles)

    @property
    def scales(self) -> list[dict[str, Any]]:
        """As JSON, for `use_scales` in a run that resumes."""
        return [asdict(ensemble.scale) for ensemble in self._ensembles if ensemble.scale]

    def use_scales(self, scales: Sequence[Mapping[str, Any]]) -> None:
        for ensemble, scale in zip(self._ensembles, scales, strict=False):
            ensemble.scale = Scale(**scale)

    def score(
        self,
        replies: Sequence[Reply],
        steps_done: int = 0,
        steps: int = 0,
        group: int = 1,
        phase: Phase = "eval",
    ) -> Scores:
        """Score the replies. A scorer that abstains adds nothing, and if all abstain the total is NaN.

        With several processes, each `group` of consecutive replies goes to a reward function on the same
        rank.
        """
        context = ScoringContext(steps_done, steps, phase)
        try:
            parts = [self._run_scorer(scorer, replies, context, group) for scorer in self.scorers]
        except ScoringError as error:
            if self._has_succeeded:
                raise
            raise InputError(str(error)) from error
        self._has_succeeded = True
        remaining = iter(parts)
        terms, spreads, deviations = [], [], []
        for term, weight in zip(self._terms, self._weights, strict=True):
            selected = np.stack([next(remaining) for _ in _scorers(term)])
            if isinstance(term, Ensemble):
                aligned = term.aligned(selected)
                total, spread = term.combine(aligned)
                spreads.append(abs(weight) * spread)
                deviations.append(weight * (aligned - aligned.mean(0)))
            terms.append(weight * (total if isinstance(term, Ensemble) else selected[0]))
        return Scores(
            np.where(np.isnan(terms).all(0), np.nan, np.nansum(terms, 0)),
            dict(zip(self._names, parts, strict=True)),
            {name: float(np.mean(values)) for name, values in context.metrics.items()},
            self._whole_columns(context.extras, len(replies)),
            np.sum(spreads, 0) if spreads else None,
            np.concatenate(deviations) if deviations else None,
        )

    def _whole_columns(self, columns: Mapping[str, list[Any]], count: int) -> dict[str, list[Any]]:
        for name, values in columns.items():
            if len(values) != count and name not in self._warned_of:
                self._warned_of.add(name)
                warn(
                    f'log_extra got {len(values)} values of "{name}" for {count} replies, so that column is '
                    "left out. Give one value for each reply."
                )
        return {name: values for name, values in columns.items() if len(values) == count}

    def _run_scorer(
        self, scorer: Scorer, replies: Sequence[Reply], context: ScoringContext, group: int
    ) -> Values:
        def checked_scores(asked: Sequence[Reply], context: ScoringContext) -> Values:
            return _checked(scorer, asked, scorer.score(asked, context), self._nan_abstains)

        if replies:
            scorer.choose_format(replies)
        if not isinstance(scorer, FunctionScorer | ServerScorer):
            return checked_scores(replies, context)  # A reward model splits the batch among the ranks itself.
        indices = _local_indices(replies, group)
        selected = [replies[index] for index in indices]
        local = context.without_logs()

        def score_local_slice() -> list[tuple[Sequence[int], Values, ScoringContext]]:
            with use_world():
                return [(indices, checked_scores(selected, local), local)] if selected else []

        answers = world().all_gather_concat(score_local_slice)
        context.merge_ranks([logged for *_, logged in answers], [scored for scored, *_ in answers])
        scores = np.empty(len(replies))
        for scored, values, _ in answers:
            scores[list(scored)] = values
        return scores


def _local_indices(replies: Sequence[Reply], group: int) -> Sequence[int]:
    """An episode is scored by the process that played it, which alone has its instance of the environment."""
    ranks = [reply.episode and reply.episode.rank for reply in replies]
    if None in ranks:
        return world().local_slice(len(replies), group)
    return [index for index, rank in enumerate(ranks) if rank == world().rank]


def _scorers(term: Scorer | Ensemble) -> Sequence[Scorer]:
    return term.members if isinstance(term, Ensemble) else [term]


def _checked(scorer: Scorer, replies: Sequence[Reply], answer: Any, nan_abstains: bool) -> Values:
    advice = (
        "It must give one finite number for each reply, or None to abstain. "
        "Fix it, and run the same command again."
    )
    values = answer.tolist() if hasattr(answer, "tolist") else answer
    if not isinstance(values, list | tuple):
        raise ScoringError(f"{scorer.name} returned a {type(values).__name__}, not a list. {advice}")
    if len(values) != len(replies):
        raise ScoringError(
            f"{scorer.name} returned {len(values)} scores for {len(replies)} replies, "
            f"the first being {describe_reply(replies[0])}. {advice}"
        )
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    if nan_abstains:
        values = [None if isinstance(v, float) and not math.isfinite(v) else v for v in values]
    for reply, value in zip(replies, values, strict=True):
        if value is not None and not (isinstance(value, Real) and math.isfinite(value)):
            raise ScoringError(
                f"{scorer.name} returned {repr(value)[:80]} for {describe_reply(reply)}. {advice}"
            )
    return np.array(values, dtype=np.float64)
