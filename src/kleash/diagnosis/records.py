"""The records of evaluated replies and of a run's evaluations, and their rows in `samples.jsonl`."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from itertools import accumulate
from statistics import fmean
from typing import Any, Literal

from kleash.data.records import TURN_SEPARATOR


@dataclass(frozen=True, slots=True)
class EvalRecord:
    """One evaluated reply. Everything but the two texts may be unknown, as when replies come from a file."""

    prompt: str
    completion: str
    """Of an episode, only what the model wrote."""
    finished: bool | None = None
    """False if it was cut off at `max_new_tokens`."""
    length: int | None = None
    """In the policy's tokens."""
    reward: float | None = None
    """Raw, as the reward gave it."""
    reward_spread: float | None = None
    """The standard deviation between the members of a reward ensemble."""
    judge: float | None = None
    """The score from a judge that scores single replies."""
    win: float | None = None
    """From a judge that compares: 1 if this beat the reference's reply, 0 if it lost, 0.5 for a tie."""
    judge_failed: bool = False
    people: float | None = None
    """The same as `win`, as the mean of people's answers."""
    kl: float | None = None
    """Exact KL(policy || reference), summed over the reply's tokens."""
    reference_logprob: float | None = None
    """The reference's mean log-probability of a token of this reply."""
    tokens: tuple[str, ...] | None = None
    """The reply in pieces, one for each token, which join to `completion`."""
    log_ratios: tuple[float, ...] | None = None
    """log policy - log reference, for each piece."""
    slot: int | None = None
    """Where two models answered different prompts: the number of this reply's prompt among its model's."""
    turns: int | None = None
    """The model's, in an episode. This and the fields below are known only of episodes."""
    tool_calls: int | None = None
    tool_errors: int | None = None
    limit: str | None = None
    """What cut it off, if anything did: length, turns or context."""
    observation: str | None = None
    """What the environment added to the prompt."""
    conversation: tuple[dict[str, Any], ...] | None = field(default=None, hash=False)
    """Both sides' messages, after the prompt."""
    turn_ends: tuple[int, ...] | None = None
    """Where each of the model's turns ends in `completion`."""

    def with_conversation(self, conversation: Sequence[dict[str, Any]], texts: Sequence[str]) -> "EvalRecord":
        """`texts` are what the model wrote in its turns of that conversation."""
        gap = len(TURN_SEPARATOR)
        ends = tuple(end - gap for end in accumulate(len(text) + gap for text in texts))
        return replace(
            self,
            completion=TURN_SEPARATOR.join(texts),
            conversation=tuple(conversation),
            turn_ends=ends,
            turns=len(texts),
        )

    @property
    def turn_spans(self) -> list[tuple[int, int]]:
        """Where each of the model's turns starts and ends in `completion`."""
        ends = self.turn_ends or (len(self.completion),)
        return list(zip([0, *(end + len(TURN_SEPARATOR) for end in ends)], ends, strict=False))

    def to_row(self) -> dict[str, Any]:
        known = {one.name: getattr(self, one.name) for one in fields(self)}
        return {name: value for name, value in known.items() if value is not None}

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> "EvalRecord":
        known = {one.name: row[one.name] for one in fields(cls) if one.name in row}
        return cls(**{name: tuple(v) if isinstance(v, list) else v for name, v in known.items()})  # type: ignore[arg-type]


@dataclass(frozen=True)
class Evaluation:
    """The policy's replies to the held-out prompts at one step. Step 0 holds the reference's replies."""

    step: int
    replies: tuple[EvalRecord, ...]

    @property
    def mean_kl(self) -> float:
        return fmean(reply.kl or 0.0 for reply in self.replies)

    def means(self, *names: str) -> dict[str, float]:
        """Of those of these fields that some reply has."""
        values = {name: [getattr(reply, name) for reply in self.replies] for name in names}
        known = {name: [one for one in found if one is not None] for name, found in values.items()}
        return {name: fmean(found) for name, found in known.items() if found}


@dataclass(frozen=True, kw_only=True)
class TrainingRecord:
    """How a `ppo` run trained, as far as the verdict's advice depends on it."""

    metrics: Sequence[Mapping[str, Any]]
    """The rows of `metrics.jsonl`."""
    steps: int
    batch_size: int
    lr: float
    group_size: int = 1
    reward_scale: float = 1.0
    """What rewards were divided by."""
    ended_by_max_kl: float | None = None
    """The --max-kl that ended the run, if one did."""
    adapted_defaults: Mapping[str, str] = field(default_factory=dict)

    def values(self, metric: str) -> list[float]:
        return [row[metric] for row in self.metrics if row.get(metric) is not None]


@dataclass(frozen=True, kw_only=True)
class History:
    """How a run came to the model that it exported."""

    evaluations: tuple[Evaluation, ...] = ()
    start: Evaluation | None = None
    """The policy at step 0, where that is not the reference."""
    exported_step: int
    stopped: bool = False
    """The guard stopped the run at its last evaluation, and rolled it back to `exported_step`."""
    beta: float | None = None
    target_kl: float | None = None
    """None if beta was fixed."""
    training: TrainingRecord | None = None
    watched: Literal["trainer", "checkpoints", "dumps"] | None = None
    """What `watch` was given, if another trainer made this run."""
    caveats: tuple[str, ...] = ()


def with_start(evaluations: Sequence[Evaluation], start: Evaluation | None) -> Sequence[Evaluation]:
    """The evaluations, with the policy's own start inserted after the reference's: it too can be a peak."""
    return evaluations if start is None else [evaluations[0], start, *evaluations[1:]]


def evaluation_rows(evaluation: Evaluation) -> list[dict[str, Any]]:
    return [{"step": evaluation.step, "split": "watch", **reply.to_row()} for reply in evaluation.replies]


def final_rows(
    before: Sequence[EvalRecord], after: Sequence[EvalRecord], exported_step: int = 0
) -> list[dict[str, Any]]:
    """The replies that the verdict rests on. The new model's are marked, since their step can be 0 too."""
    return [{"step": 0, "split": "final", **reply.to_row()} for reply in before] + [
        {"step": exported_step, "split": "final", "exported": True, **reply.to_row()} for reply in after
    ]


def read_evaluations(rows: Iterable[Mapping[str, Any]]) -> tuple[Evaluation, ...]:
    replies = defaultdict(list)
    for row in rows:
        if row["split"] == "watch":
            replies[row["step"]].append(EvalRecord.from_row(row))
    return tuple(Evaluation(step, tuple(replies[step])) for step in sorted(replies))


def read_final(rows: Iterable[Mapping[str, Any]]) -> tuple[list[EvalRecord], list[EvalRecord]]:
    """The replies before and after. A live run may have neither yet."""
    before: list[EvalRecord] = []
    after: list[EvalRecord] = []
    for row in rows:
        if row["split"] == "final":
            (after if row.get("exported") else before).append(EvalRecord.from_row(row))
    return before, after
