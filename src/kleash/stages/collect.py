"""`kleash collect`: fresh pairs from a policy, picked for what they would teach, and labelled by a judge."""

import math
import shlex
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from kleash.data.labels import RANDOM, Pair
from kleash.data.reader import read_prompts
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.ranking import measure_ranking
from kleash.labelling.store import LabelFile, pair_id
from kleash.runs.files import as_plain
from kleash.runs.folder import digest
from kleash.runs.interrupts import interruptible
from kleash.runs.output import checked_output
from kleash.scoring.reward import Reward, none_if_nan
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.inference import CollectSettings
from kleash.stages.collecting.choice import Candidates, choose
from kleash.stages.collecting.labels import JUDGED_BY, JudgeLabeller
from kleash.stages.collecting.samplers import PairSamplers
from kleash.terminal import note, printable, progress, warn

# After this many prompts in a row have given no new pair, the policy has no more to give.
_MAX_FRUITLESS_DRAWS = 256


@dataclass(frozen=True, kw_only=True)
class CollectResult:
    """A summary of the file as it now stands, whoever labelled it."""

    out: Path
    pairs: int
    random: int
    """Pairs that no reward picked."""
    labelled: int
    failed: int
    """Judgements that failed this time. They are no ties, and are asked again next time."""
    judge: str | None
    """The name under which the judge's labels are recorded."""
    accuracy: dict[str, float] | None
    """The reward's accuracy on the labelled random pairs, with its interval."""

    def __str__(self) -> str:
        picked = f": {self.pairs - self.random:,} picked by the reward, and {self.random:,} at random"
        count = f"{self.pairs:,} pair{'s' * (self.pairs != 1)}"
        lines = [f"{self.out} holds {count}{picked if self.random < self.pairs else ''}."]
        if self.labelled or self.judge:
            whose = f" What {self.judge} judged is recorded as model-labelled." if self.judge else ""
            lines.append(f"Labelled: {self.labelled:,}.{whose}")
        if self.failed:
            lines.append(f"The judge failed on {self.failed:,}. The same command asks it again.")
        if one := self.accuracy:
            lines.append(
                f"On {one['pairs']:,} random pairs the reward's accuracy is {one['mean']:.3f} "
                f"(95% interval {one['low']:.3f} to {one['high']:.3f})."
            )
        if self.labelled < self.pairs and not self.judge:
            lines.append(f"Next: kleash label {shlex.quote(str(self.out))}")
        return printable("\n".join(lines))


@command(CollectSettings)
def collect(settings: CollectSettings) -> CollectResult:
    """Sample pairs of replies to compare. A reward picks those that it has most to learn from."""
    file = LabelFile(checked_output(settings.out, settings.prompts))
    earlier = file.pairs()
    read = read_prompts(settings.prompts, settings, name="prompts")
    note(read.summary())
    samplers = PairSamplers(settings, read.records)
    reward = open_reward(settings.reward, settings, samplers.tokenizer) if settings.reward else None
    labeller = None if settings.judge is None else JudgeLabeller(settings, file, samplers.tokenizer)
    assessor = Assessor(reward, labeller.judge if labeller else None)
    assessor.check_rubrics(read.records)
    if assessor.judge_is_reward:
        warn("The judge is also the reward, so its labels can teach that reward nothing.")
    made_with = samplers.load()
    if reward is not None:
        made_with["reward"] = digest(scorer.version for scorer in reward.scorers)
    _require_same_origin(file.path, earlier, made_with)

    with interruptible(), progress("pair", max(settings.pairs, len(earlier)), len(earlier)) as bar:
        if labeller:
            labeller.label(earlier)
        origin = {"made_with": made_with, **({JUDGED_BY: labeller.judge.fingerprint} if labeller else {})}
        for batch in _new_pairs(settings, samplers, reward, earlier, origin):
            file.add(batch)  # Before the judge is asked, so that its failure loses none.
            if labeller:
                labeller.label(batch)
            bar.advance(len(batch), sample=str(batch[-1].reply_a))
    if labeller:
        labeller.remove_answer_cache()
    pairs = file.pairs()
    if len(pairs) < settings.pairs:
        problem = (
            f"{_MAX_FRUITLESS_DRAWS} prompts in a row got identical or empty replies, or only old pairs, "
            f"so there are {len(pairs)} pairs and not {settings.pairs}. "
            "Raise --temperature, or give more prompts or another model as --against."
        )
        if not pairs:
            raise InputError(problem)
        warn(problem)
    return CollectResult(
        out=file.path,
        pairs=len(pairs),
        random=sum(pair.selected == RANDOM for pair in pairs),
        labelled=sum(bool(pair.comparisons()) for pair in pairs),
        failed=labeller.failed if labeller else 0,
        judge=labeller.judge.name if labeller else None,
        accuracy=_accuracy([pair for pair in pairs if pair.selected == RANDOM]),
    )


def _require_same_origin(path: Path, pairs: Sequence[Pair], made_with: Mapping[str, str]) -> None:
    for pair in pairs:
        stored = pair.details.get("made_with")
        if not isinstance(stored, Mapping) or not isinstance(pair.details.get("draw"), int):
            raise InputError(f"--out {path} holds pairs that `kleash collect` did not make. Choose another.")
        if changed := sorted(
            name for name in {*stored, *made_with} if stored.get(name) != made_with.get(name)
        ):
            named = [
                "--seed or a flag for sampling or picking" if n == "settings" else f"--{n}" for n in changed
            ]
            raise InputError(
                f"--out {path} holds pairs that were made another way: {' and '.join(named)} has changed. "
                "To add pairs to it, go back to the flags that began it. To collect in the new way, pass "
                "another --out."
            )


def _new_pairs(
    settings: CollectSettings,
    samplers: PairSamplers,
    reward: Reward | None,
    earlier: Sequence[Pair],
    origin: Mapping[str, Any],
) -> Iterator[list[Pair]]:
    """Each pair depends only on earlier pairs and its draw's number, so resuming changes no result."""
    taken = {pair.id for pair in earlier}
    if len(taken) >= settings.pairs:
        return
    last = max((pair.details["draw"] for pair in earlier), default=-1)
    for draws in samplers.draws(last + 1, settings.pairs - len(taken), reward):
        batch = []
        for draw, candidates in draws:
            ids = _fresh_pairings(candidates, taken)
            if not ids or len(taken) == settings.pairs:
                continue
            (a, b), reason = choose(candidates, list(ids), _picked_index(len(taken), settings.random_share))
            details: dict[str, Any] = {"draw": draw, **origin}
            if candidates.scores is not None:
                details["scores"] = [none_if_nan(candidates.scores[place]) for place in (a, b)]
            first, second = candidates.replies[a], candidates.replies[b]
            details |= {"finished_a": first.finished, "finished_b": second.finished}
            batch.append(
                Pair(ids[a, b], first.prompt, first.text, second.text, *samplers.names, reason, (), details)
            )
            taken.add(ids[a, b])
            last = draw
        if batch:
            yield batch
        if len(taken) == settings.pairs or draws[-1][0] - last >= _MAX_FRUITLESS_DRAWS:
            return


def _fresh_pairings(candidates: Candidates, taken: set[str]) -> dict[tuple[int, int], str]:
    """With their ids. Training would skip identical or empty replies, and no pair is asked twice."""
    texts = [reply.text.strip() for reply in candidates.replies]
    key = candidates.replies[0].prompt.key
    usable = [(a, b) for a, b in candidates.pairings() if texts[a] and texts[b] and texts[a] != texts[b]]
    ids = {(a, b): pair_id(key, sorted((texts[a], texts[b]))) for a, b in usable}
    return {pairing: id_ for pairing, id_ in ids.items() if id_ not in taken}


def _picked_index(index: int, random_share: float) -> int | None:
    """How many picked pairs come before this one. None for the random ones, which are spaced evenly."""
    before, through = (math.ceil(round(count * random_share, 9)) for count in (index, index + 1))
    return None if through > before else index - before


def _are_two_numbers(scores: Any) -> bool:
    return isinstance(scores, list) and [type(score) in (int, float) for score in scores] == [True, True]


def _accuracy(pairs: Sequence[Pair]) -> dict[str, float] | None:
    votes = [
        (vote, scores if vote.chosen == pair.reply_a else scores[::-1])
        for pair in pairs
        if _are_two_numbers(scores := pair.details.get("scores", ()))
        for vote in pair.comparisons()
    ]
    if not votes:
        return None
    chosen, rejected = np.array([scores for _, scores in votes]).T
    return as_plain(measure_ranking([vote for vote, _ in votes], chosen, rejected)["accuracy"])
