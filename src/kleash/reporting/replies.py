"""Replies before and after, side by side: which pairs a report holds, in what order, and their shading."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, groupby, zip_longest

import numpy as np

from kleash.diagnosis.judging import judge_values
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import Values
from kleash.reporting.markdown import Span

MOST_PAIRS = 1000
MOST_CHARACTERS = 2_000_000
_CHARACTERS_TO_SHADE_A_TOKEN = 20
_SHADES = 3
# In nats. Without a floor, a model that has hardly moved would be shaded as darkly as one that has.
_MIN_DARKEST_LOG_RATIO = 1.5


@dataclass(frozen=True)
class ShadedReply:
    reply: EvalRecord
    spans: tuple[Span, ...]


@dataclass(frozen=True)
class ShownTurn:
    speaker: str
    spans: Sequence[Span]
    is_models: bool = False


def conversation(reply: EvalRecord, spans: Sequence[Span]) -> list[ShownTurn]:
    """Both sides of an episode. `spans` is `reply.completion` with its marks."""
    turns = [ShownTurn("added to the prompt", [Span(reply.observation.strip())])] if reply.observation else []
    own = iter(reply.turn_spans)
    for message in reply.conversation or ():
        if message["role"] == "assistant":
            turns.append(ShownTurn("model", list(_between(spans, *next(own))), is_models=True))
        else:
            speaker = f"tool {message.get('name', '')}" if message["role"] == "tool" else message["role"]
            turns.append(ShownTurn(speaker, [Span(message["content"])]))
    return turns


def _between(spans: Sequence[Span], start: int, end: int) -> Iterator[Span]:
    at = 0
    for span in spans:
        if text := span.text[max(start - at, 0) : max(end - at, 0)]:
            yield Span(text, span.style)
        at += len(span.text)


@dataclass(frozen=True)
class SideBySide:
    number: int
    """The place of the new reply in the evaluation, from 1."""
    prompt: str
    before: ShadedReply
    after: ShadedReply
    judge: float | None
    """The change from before to after, as is `reward`."""
    reward: float | None
    lost: bool
    exploits: bool
    """The reward rose while the judge fell."""


@dataclass(frozen=True, kw_only=True)
class PairList:
    shown: tuple[SideBySide, ...]
    """The worst first."""
    total: int
    lost: int
    """Of all pairs, shown or not, as is `exploits`."""
    exploits: int
    lost_with: str | None
    """Whose measure decides that a pair lost: people's, else the judge's, else the reward's."""


def side_by_side(
    before: Sequence[EvalRecord], after: Sequence[EvalRecord], people_judge: bool = False
) -> PairList | None:
    if not before or not after:
        return None
    pairing = pair(before, after)
    judge, reward = _changes(pairing, people_judge)
    has_judge, has_reward = (not np.isnan(change).all() for change in (judge, reward))
    quality = judge if has_judge else reward
    lost, exploits = quality < 0, (judge < 0) & (reward > 0)
    # Among equal losses, as all of a pairwise judge's are, the best rewarded tells most.
    lost_most = [at for at in np.lexsort((-reward, quality)).tolist() if lost[at]]
    exploit_most = [at for at in np.lexsort((judge, -reward)).tolist() if exploits[at]]
    worst, in_order = _in_turn(lost_most, exploit_most), range(len(quality))
    kept = set(_while_they_fit(pairing, _in_turn(worst, in_order)))
    darkest = _darkest(pairing.after.replies)

    def entry(at: int) -> SideBySide:
        old, new = pairing.before.replies[pairing.partners[at]], pairing.after.replies[at]
        return SideBySide(
            number=at + 1,
            prompt=new.prompt,
            before=_shaded(old, darkest),
            after=_shaded(new, darkest),
            judge=None if np.isnan(judge[at]) else float(judge[at]),
            reward=None if np.isnan(reward[at]) else float(reward[at]),
            lost=bool(lost[at]),
            exploits=bool(exploits[at]),
        )

    judged_by = "people" if people_judge else "the judge"
    return PairList(
        shown=tuple(entry(at) for at in dict.fromkeys([*worst, *in_order]) if at in kept),
        total=len(quality),
        lost=len(lost_most),
        exploits=len(exploit_most),
        lost_with=judged_by if has_judge else "the reward" if has_reward else None,
    )


def _changes(pairing: Pairing, people_judge: bool) -> tuple[Values, Values]:
    """In the judge and in the reward, for each new reply. NaN where it is unknown."""
    old, new = judge_values(pairing)
    judge = new - old[pairing.partners]
    if people_judge:
        judge = pairing.after.values(lambda reply: reply.people) - 0.5
    old, new = pairing.values(lambda reply: reply.reward)
    return judge, new - old[pairing.partners]


def _in_turn(*orders: Sequence[int]) -> list[int]:
    """The first of each order, then the second of each, and so on, with none repeated."""
    return list(dict.fromkeys(at for at in chain.from_iterable(zip_longest(*orders)) if at is not None))


def _while_they_fit(pairing: Pairing, order: Sequence[int]) -> Iterator[int]:
    size = 0
    for at in order[:MOST_PAIRS]:
        if size >= MOST_CHARACTERS:
            return
        yield at
        old, new = pairing.before.replies[pairing.partners[at]], pairing.after.replies[at]
        size += len(new.prompt) + len(old.completion) + len(new.completion)
        size += sum(len(turn["content"]) for one in (old, new) for turn in one.conversation or ())
        size += _CHARACTERS_TO_SHADE_A_TOKEN * len(new.log_ratios or ())


def _darkest(replies: Sequence[EvalRecord]) -> float:
    moves = [abs(ratio) for reply in replies for ratio in reply.log_ratios or () if ratio is not None]
    return max(_MIN_DARKEST_LOG_RATIO, float(np.quantile(moves, 0.95)) if moves else 0)


def _shaded(reply: EvalRecord, darkest: float) -> ShadedReply:
    """Shades run from -3 to 3, by how much likelier training made the tokens."""
    tokens, ratios = reply.tokens or (), reply.log_ratios or ()
    if len(tokens) != len(ratios) or "".join(tokens) != reply.completion:
        return ShadedReply(reply, (Span(reply.completion),))
    shades = np.clip(_SHADES * np.array([ratio or 0 for ratio in ratios]) / darkest, -_SHADES, _SHADES)
    runs = groupby(zip(tokens, shades.astype(int).tolist(), strict=True), key=lambda piece: piece[1])
    spans = (
        Span("".join(token for token, _ in run), f"shade{shade}" if shade else "") for shade, run in runs
    )
    return ShadedReply(reply, tuple(spans))
