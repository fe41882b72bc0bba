"""Who or what gave the labels, and whether the same source judged the result."""

import os
from collections.abc import Sequence
from typing import Any

from kleash.data.labels import Pair
from kleash.labelling.store import LabelFile, labellers
from kleash.runs.files import read_json
from kleash.runs.layout import VERDICT
from kleash.settings.base import is_chat_model
from kleash.workflows.rounds.chain import AUDIT, Chain
from kleash.workflows.rounds.inputs import ComparisonFile

_FINAL = "Final pairs, to measure only"
_BLIND_SPOTS = "So a gain shows that the policy learned that taste, and nothing about its blind spots."
_UNKNOWN = "Whether the same source labelled the file is not recorded."


def label_sources(chain: Chain) -> list[dict[str, Any]]:
    """One entry for each labeller of each file. `kind` is person, model or unknown."""
    sources: list[dict[str, Any]] = []
    for file in chain.inputs.comparisons:
        unknown = {"where": file.read.name, "kind": "unknown", "by": None, "labels": len(file.read.records)}
        sources += _counted(file.read.name, _labelled_pairs(file)) or [unknown]
    for round_ in chain.rounds:
        if round_.collected is not None:
            sources += _counted(f"Round {round_.number}", round_.collected.pairs)
            sources += _counted(f"Round {round_.number}, before a change", round_.collected.carried)
    if chain.final is not None:
        sources += _counted(_FINAL, chain.final.pairs)
    return sources


def _labelled_pairs(file: ComparisonFile) -> Sequence[Pair]:
    if not isinstance(file.source, str | os.PathLike) or not LabelFile(file.source).is_label_file():
        return ()
    used = {pair.prompt.key for pair in file.read.records}
    return [pair for pair in LabelFile(file.source).pairs() if pair.prompt.key in used]


def _counted(where: str, pairs: Sequence[Pair]) -> list[dict[str, Any]]:
    counts = sorted(labellers(pairs).items())
    return [{"where": where, "kind": kind, "by": by, "labels": count} for (kind, by), count in counts]


def describe_labels(sources: Sequence[dict[str, Any]]) -> str:
    def named(kind: str, field: str) -> str:
        return ", ".join(dict.fromkeys(source[field] for source in sources if source["kind"] == kind))

    parts = [
        template.format(names)
        for template, names in (
            ("given by people ({})", named("person", "by")),
            ("model-labelled, by {}", named("model", "by")),
            ("from {}, which does not say who gave them", named("unknown", "where")),
        )
        if names
    ]
    if not parts:
        return "There are no labels yet."
    return (
        f"The labels are {parts[0]}." if len(parts) == 1 else f"Some labels are {'; some are '.join(parts)}."
    )


def describe_judge(chain: Chain, sources: Sequence[dict[str, Any]]) -> tuple[bool | None, str]:
    """Whether the verdict's judge also gave labels (None if that cannot be told), and that in words."""
    if chain.recipe.people_judge and not chain.is_finished:
        return None, "People will judge the result."
    people = read_json(chain.out / AUDIT / VERDICT).get("people") if chain.is_finished else None
    trained_on = [one for one in sources if one["where"] != _FINAL]
    if people and people["are_the_judge"]:
        return _describe_people(list(people["labellers"]), trained_on)
    judge, labeller = (chain.inputs.tables.get(stage, {}).get("judge") for stage in ("audit", "collect"))
    if judge is None:
        return False, "Nothing judges the result. Give a judge under [audit]."
    files = {file.read.name for file in chain.inputs.comparisons}
    from_files = [one for one in sources if one["where"] in files and one["kind"] != "person"]
    collects = any(map(chain.recipe.pairs, range(1, chain.recipe.plan.rounds + 1)))
    is_in_a_file = any(one["by"] and _are_alike(one["by"], judge.name) for one in from_files)
    # One chat model is one source, whichever rubrics it is given.
    is_same = labeller and (
        labeller.fingerprint == judge.fingerprint
        or (is_chat_model(judge.name) and labeller.name == judge.name)
    )
    if is_in_a_file or (collects and is_same):
        return True, f"The same source, {judge.name}, judges the result. {_BLIND_SPOTS}"
    if any(one["kind"] == "unknown" for one in from_files):
        return None, f"{judge.name} judges the result. {_UNKNOWN}"
    return False, f"Another source, {judge.name}, judges the result."


def _are_alike(one: str, other: str) -> bool:
    """A file knows its labeller by name alone, and `taste.py:score` is `score` when given as a callable."""
    return one == other or one.endswith(f":{other}") or other.endswith(f":{one}")


def _describe_people(judges: Sequence[str], sources: Sequence[dict[str, Any]]) -> tuple[bool | None, str]:
    said = f"People ({', '.join(judges)}) judge the result."
    labelled = {one["by"] for one in sources if one["kind"] == "person"}
    if both := [name for name in judges if name in labelled]:
        return True, f"{said} {', '.join(both)} also gave labels for training. {_BLIND_SPOTS}"
    if any(one["kind"] == "unknown" for one in sources):
        return None, f"{said} {_UNKNOWN}"
    return False, f"{said} They gave no labels for training."
