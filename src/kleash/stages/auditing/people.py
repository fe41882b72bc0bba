"""People as the judge of an audit: blind pairs out, and their answers back into the verdict."""

import os
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np

from kleash.data.labels import RANDOM, Pair
from kleash.data.records import Prompt
from kleash.diagnosis.judging import judge_wins
from kleash.diagnosis.pairing import Pairing, pair
from kleash.diagnosis.people import SMALLEST_LEAD, People, labels_to_settle, measure_people
from kleash.diagnosis.records import EvalRecord, read_final
from kleash.diagnosis.statistics import FEWEST_PROMPTS, Values, with_interval
from kleash.diagnosis.verdict import Verdict, decide
from kleash.errors import InputError
from kleash.labelling.store import LabelFile, pair_id
from kleash.randomness import Purpose, shuffled
from kleash.reporting.reports import write_report
from kleash.runs.files import file_digest, read_json, read_jsonl, write_json, write_jsonl
from kleash.runs.folder import Run, digest
from kleash.runs.layout import SAMPLES, VERDICT, exported_model
from kleash.runs.rerun import replacing
from kleash.settings.inspection import AuditSettings
from kleash.terminal import note

PAIRS = "pairs.jsonl"
_BASIS = "basis.json"
_WEIGHTS_AND_DATA = (".safetensors", ".bin", ".arrow")


@dataclass(frozen=True, kw_only=True)
class VerdictBasis:
    """What a verdict needs besides the replies."""

    judge_is_reward: bool
    prompts_trained_on: bool
    prompts_chose_checkpoint: bool
    caveats: list[str]
    verifiable: bool = False

    def decide(
        self, before: Sequence[EvalRecord], after: Sequence[EvalRecord], predicted_wins: Values | None = None
    ) -> Verdict:
        flags = asdict(self)
        del flags["caveats"]
        verdict = decide(before, after, **flags, predicted_wins=predicted_wins)
        return replace(verdict, caveats=(*verdict.caveats, *self.caveats))


def has_pairs_to_label(settings: AuditSettings) -> bool:
    folder = Path(settings.out).expanduser()
    asked = (folder / PAIRS).is_file() and (folder / _BASIS).is_file()
    if asked and not settings.people:
        raise InputError(
            f"{folder} holds pairs for people to label, which a new audit would leave behind. "
            "Pass --people to use their answers, or choose another --out."
        )
    return asked


def fingerprints(settings: AuditSettings) -> dict[str, str]:
    """So that old answers are not taken for a verdict on a file or a model that has since changed."""
    found = {name: _fingerprint(getattr(settings, name)) for name in ("before", "after", "prompts")}
    return {name: value for name, value in found.items() if value}


def _fingerprint(source: Any) -> str | None:
    """None for what is known only by its name: a hub's model, or an object in memory."""
    if isinstance(source, list):
        return digest(source)
    if not isinstance(source, str | os.PathLike) or not os.path.exists(path := Path(source).expanduser()):  # noqa: PTH110
        return None
    files = [path]
    if path.is_dir():
        files = sorted(one for one in exported_model(path).iterdir() if one.suffix in _WEIGHTS_AND_DATA)
    return digest(map(file_digest, files))


def _paired_replies(pairing: Pairing) -> Iterator[tuple[str, EvalRecord, EvalRecord]]:
    """For each new reply: the pair's id, the old reply that it is compared with, and the new reply."""
    for place, (partner, new) in enumerate(zip(pairing.partners, pairing.after.replies, strict=True)):
        old = pairing.before.replies[partner]
        yield pair_id(place, new.prompt, old.completion, new.completion), old, new


def write_pairs_to_label(run: Run, basis: VerdictBasis, prompts: Mapping[str, Prompt], seed: int) -> None:
    """Write the pairs shuffled, with each prompt once before any twice, so any prefix is a fair sample."""
    seen: Counter[str] = Counter()
    numbered = []
    for id_, old, new in shuffled(
        list(_paired_replies(pair(*read_final(run.read(SAMPLES))))), seed, Purpose.DATA_ORDER
    ):
        sides = [("before", old.completion), ("after", new.completion)]
        (source_a, a), (source_b, b) = sides if int(id_[-1], 16) % 2 else sides[::-1]
        seen[new.prompt] += 1
        prompt = replace(prompts[new.prompt], columns={})
        numbered.append((seen[new.prompt], Pair(id_, prompt, a, b, source_a, source_b, RANDOM)))
    write_json(run.path / _BASIS, asdict(basis))
    LabelFile(run.path / PAIRS).add(one for _, one in sorted(numbered, key=lambda entry: entry[0]))


def _votes(found: Pair | None) -> dict[str, float]:
    if found is None:
        return {}
    return {by: a if found.source_a == "after" else 1 - a for by, a in found.opinions("person").items()}


def apply_human_labels(run: Run) -> None:
    """Rewrite the verdict and the report from the replies that were kept and the labels so far."""
    rows = run.read(SAMPLES)
    before, after = read_final(rows)
    if not before or not after:
        raise InputError(
            f"{run.path / SAMPLES} has lost the replies that {PAIRS} is about. Restore it. "
            f"The answers are safe in {PAIRS}."
        )
    basis = VerdictBasis(**read_json(run.path / _BASIS, caveats=list))
    in_file = {one.id: one for one in LabelFile(run.path / PAIRS).pairs()}
    asked = [in_file.get(id_) for id_, _, _ in _paired_replies(pair(before, after))]
    votes = [_votes(one) for one in asked]
    wins = [fmean(given.values()) if given else None for given in votes]
    people = measure_people(pair(before, after), votes)
    if people.labelled:
        note(
            f"Using the replies that were kept in {run.path}, and people's labels of {people.labelled} pairs."
        )

    verdict = automatic = basis.decide(before, after)
    unjudged = [replace(reply, judge=None, win=None, judge_failed=False) for reply in (*before, *after)]
    old = unjudged[: len(before)]
    new = [replace(reply, win=win) for reply, win in zip(unjudged[len(before) :], wins, strict=True)]
    if people.are_the_judge:
        verdict = replace(basis, judge_is_reward=False).decide(old, new, judge_wins(pair(before, after)))
    verdict = _with_people(verdict, automatic, people, pair(old, new), shlex.quote(str(run.path / PAIRS)))
    verdict = replace(verdict, caveats=(*verdict.caveats, *_left_out([one for one in asked if one])))

    is_labelling = any(one and all(label.kind != "person" for label in one.labels) for one in asked)
    for row, win in zip(rows[len(before) :], wins, strict=True):
        row["people"] = win
    with replacing(run) as staged:
        write_jsonl(staged.path / SAMPLES, rows)
        write_json(staged.path / VERDICT, verdict.to_dict())
        write_report(staged.path)
        staged.finish({"summary": verdict.summary(blind=is_labelling), "people": verdict.to_dict()["people"]})


def _with_people(
    verdict: Verdict, automatic: Verdict, people: People, pairing: Pairing, file: str
) -> Verdict:
    """Add people's labels to a verdict.

    The wins in `pairing` are people's answers, and `automatic` is the verdict without them.
    """
    how = f"kleash label {file}, then run this command again"
    has_automatic = automatic.figures.judge is not None
    if not people.are_the_judge:
        needed = f"{FEWEST_PROMPTS} prompts" if has_automatic else "a pair"
        whose = "is the automatic judge's" if has_automatic else "has no judge"
        return replace(
            verdict,
            people=people,
            advice=f"Label the pairs with {how}. Read the report later: it shows which reply is which.",
            caveats=(f"This verdict {whose} until people have labelled {needed}.", *verdict.caveats),
        )
    names, caveats = ", ".join(people.labellers), verdict.caveats
    if has_automatic and (rate := automatic.figures.win_rate):
        caveats += (
            f'With the automatic judge in place of people it is "{automatic.verdict}", with a win rate of '
            f"{with_interval(rate, share=True)}.",
        )
    credit = f" People were the judge: {names}."
    if verdict.figures.combined_win_rate:
        credit += " The automatic judge, corrected by their labels, stands in on the other prompts."
    verdict = replace(
        verdict,
        people=people,
        sentence=verdict.sentence + credit,
        blind_sentence=verdict.blind_sentence + credit,
        caveats=caveats,
    )
    if verdict.verdict != "no-gain":
        return verdict
    more, advice = _advice_on_more_labels(
        pairing.after.by_prompt(pairing.after.values(lambda reply: reply.win)), how
    )
    return replace(verdict, people=replace(people, more_labels=more), advice=advice)


def _advice_on_more_labels(wins: Values, how: str) -> tuple[int, str]:
    more, lead = labels_to_settle(wins)
    if more == 0:
        return (
            0,
            f"These labels would probably have shown a lead of {100 * lead:.0f} points. Keep the old model.",
        )
    doubt = (
        "if the win rate holds" if lead > SMALLEST_LEAD else f"if one side leads by {100 * lead:.0f} points"
    )
    need = f"About {more:,} more label{'s' * (more > 1)}, each on a new prompt, would settle it {doubt}."
    left = int(np.isnan(wins).sum())
    if left >= more:
        return more, f"{need} Go on with {how}."
    rest = f"Only {left:,} prompts here have no label" if left else "Every prompt here has a label"
    where = "in a new --out, or by a recipe's [audit] table"
    return more, f"{need} {rest}, so audit {len(wins) - left + more:,} prompts or more {where}."


def has_new_labels(folder: Path) -> bool:
    """Whether this is an audit by people whose answers differ from those behind its verdict."""
    if not all((folder / name).is_file() for name in (PAIRS, _BASIS, VERDICT)):
        return False
    in_file = {one.id: one for one in LabelFile(folder / PAIRS).pairs()}
    replies = list(_paired_replies(pair(*read_final(read_jsonl(folder / SAMPLES)))))
    votes = [_votes(in_file.get(id_)) for id_, _, _ in replies]
    counted = (read_json(folder / VERDICT).get("people") or {}).get("labellers", {})
    wins = [fmean(given.values()) if given else None for given in votes]
    labellers = Counter(name for given in votes for name in given)
    return labellers != counted or wins != [new.people for _, _, new in replies]


def _left_out(asked: Sequence[Pair]) -> Iterator[str]:
    if count := sum(len(one.opinions("model")) for one in asked):
        yield f"Labels in {PAIRS} that a model gave are left out: {count}."
    unjudged = (one for one in asked if not one.opinions("person"))
    if count := sum(any(label.kind == "person" for label in one.labels) for one in unjudged):
        yield f"Pairs that people skipped are left out: {count}."
