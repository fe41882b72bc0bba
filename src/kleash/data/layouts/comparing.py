"""Recognising the layouts that compare replies. Each function gives a layout if the sample fits it."""

from collections.abc import Callable
from typing import Any, TypeAlias

from kleash.data.columns import listed, plain, series
from kleash.data.layouts import lists, pairs, winners
from kleash.data.layouts.cells import Cells, Layout, as_number, decoded
from kleash.data.layouts.implicit import is_transcript, split_texts
from kleash.data.layouts.sample import Roles, Sample, is_list, is_list_of_texts
from kleash.errors import InputError

# The layout in words, the columns that hold its labels, and how they give the first reply's chance.
Labels: TypeAlias = tuple[str, Roles, Callable[[Cells], float | None]]

_NO_LABELS: Labels = ("two replies with no winner", {}, lambda cells: None)
_ONE_HOT = {
    "wins_a": ("winnermodela", "winnera"),
    "wins_b": ("winnermodelb", "winnerb"),
    "ties": ("winnertie", "winnermodeltie"),
}
_BOOKKEEPING = ("id", "annotator", "createdat", "updatedat", "modela", "modelb")
# Unrelated replies often start with the same short word.
_SHORTEST_IMPLICIT_PROMPT = 8


def _chosen_wins(cells: Cells) -> float:
    return 1.0 if (stated := winners.stated_probability(cells)) is None else stated


def chosen_and_rejected(sample: Sample) -> Layout | None:
    sides: Roles = {role: sample.find(role) for role in ("chosen", "rejected")}
    if not all(sides.values()):
        return None
    roles = {**sides, "probability": sample.find("probability"), "margin": sample.find("margin")}
    words = "hh-rlhf transcripts" if sample.mostly(sides["chosen"], is_transcript) else "chosen and rejected"
    parse = pairs.pair_parser(("chosen", "rejected"), pairs.read_sides, _chosen_wins)
    return sample.layout("pairs", words, roles, parse)


def two_replies(sample: Sample, with_labels: bool = True) -> Layout | None:
    sides = sample.sides()
    if not all(sides.values()):
        return None
    found = (read(sample) for read in (_one_hot, _winner, _probability, _scores) if with_labels)
    told = {role for role in ("winner", "probability", "score_a") if sample.mapped.get(role)}
    words, labels, first_wins = next((one for one in found if one and told <= one[1].keys()), _NO_LABELS)
    read_sides = pairs.read_turn_lists if sample.lists_turns() else pairs.read_sides
    parse = pairs.pair_parser(("reply_a", "reply_b"), read_sides, first_wins)
    return sample.layout("pairs", words, {**sides, **labels, "margin": sample.find("margin")}, parse)


def _one_hot(sample: Sample) -> Labels | None:
    roles: Roles = {role: next(filter(sample.names.get, names), None) for role, names in _ONE_HOT.items()}
    return ("Chatbot Arena battles", roles, winners.one_hot) if roles["wins_a"] and roles["wins_b"] else None


def _is_selection(value: Any) -> bool:
    return "selected" in str(value)[:16] and winners.selection(value) != value


def _winner(sample: Sample) -> Labels | None:
    winner = sample.find("winner", sample.sides().values())
    if "winner" not in sample.mapped:
        if sample.mapped.get("probability") or sample.mapped.get("score_a"):
            return None
        # Label Studio's flat exports name the column after the project's Pairwise tag.
        winner = next((name for name in sample.names if sample.mostly(name, _is_selection)), winner)
    if winner is None:
        return None
    roles = sample.spelled({**sample.sides(), "winner": winner})
    rows = (Cells(row, roles) for row in sample.rows)
    read = winners.Winners(roles, rows, sample.winners, sample.source)
    return "two replies and a winner", {"winner": winner}, read


def _probability(sample: Sample) -> Labels | None:
    name = sample.find("probability")
    return (
        ("two replies and a probability", {"probability": name}, winners.stated_probability) if name else None
    )


def _scores(sample: Sample) -> Labels | None:
    found = list(series(sample.names, "score").values())
    roles: Roles = {role: sample.find(role) for role in ("score_a", "score_b")}
    if len(found) == 2 and "score_a" not in sample.mapped:
        roles = {"score_a": found[0], "score_b": found[1]}
    return ("two replies and their scores", roles, winners.higher_score) if all(roles.values()) else None


def reply_columns(sample: Sample) -> Layout | None:
    """reply_1, reply_2, reply_3 and so on, each with a rank or a score."""
    texts = series(sample.names, "reply")
    for kind in ("rank", "score") if len(texts) > 2 else ("rank",):
        worths = series(sample.names, kind)
        if texts and worths.keys() == texts.keys() and sample.has_prompt:
            roles: Roles = {f"reply {label}": name for label, name in texts.items()}
            roles |= {f"worth {label}": name for label, name in worths.items()}
            parse = lists.column_parser(list(texts), is_rank=kind == "rank")
            return sample.layout("pairs", f"replies with a {kind} each", roles, parse)
    return None


def _is_better_and_worse(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and is_list_of_texts(value)


def best_first(sample: Sample) -> Layout | None:
    name = sample.shaped("ranked", is_list)
    # LLaMA-Factory's early preference files give "output" as [better, worse].
    if (
        not name
        and sample.asking["prompt"] == "instruction"
        and sample.mostly("output", _is_better_and_worse)
    ):
        name = "output"
    if not name or not sample.has_prompt:
        return None
    return sample.layout(
        "pairs", "replies, best first", {"ranked": name}, lists.list_parser(lists.best_first)
    )


def judged_list(sample: Sample) -> Layout | None:
    name = sample.shaped("replies", is_list)
    if not name or not sample.has_prompt:
        return None
    told = [role for role in ("scores", "ranks", "order") if sample.mapped.get(role)]
    for role in told or ("scores", "ranks", "order"):
        if beside := sample.shaped(role, is_list):
            parse = lists.list_parser(lists.ordered_worths if role == "order" else lists.listed_worths)
            words = "scored replies" if role == "scores" else "ranked replies"
            return sample.layout("pairs", words, {"replies": name, role: beside}, parse)
    if ranking := next((one for one in ("ranking", "rankings") if sample.mostly(one, is_list)), None):
        parse = lists.list_parser(lists.ranking_worths)
        return sample.layout("pairs", "ranked replies", {"replies": name, "ranks": ranking}, parse)
    if sample.mostly(name, lambda value: is_list(value) and any(map(lists.worth_key, decoded(value)))):
        return sample.layout(
            "pairs", "scored replies", {"replies": name}, lists.list_parser(lists.own_worths)
        )
    return None


def check_prompt_is_implicit(sample: Sample, layout: Layout) -> None:
    """Pairs with no known prompt column may have one under another name, which must not be lost."""
    if sample.has_prompt or "prompt" in sample.mapped:
        return
    used = {*map(plain, layout.roles.values()), *_BOOKKEEPING}
    others = [
        spelled
        for name, spelled in sample.names.items()
        if name not in used and sample.mostly(name, lambda v: isinstance(v, str) and as_number(v) is None)
    ]
    roles = ("chosen", "rejected") if "chosen" in layout.roles else ("reply_a", "reply_b")
    sides = [[Cells(row, layout.roles).get(role) for role in roles] for row in sample.rows]
    if others and sum(_share_nothing(*pair) for pair in sides) > len(sides) / 2:
        raise InputError(
            f"{sample.source} has no column for the prompt, and its replies do not begin with one. If it is "
            f"one of {listed(others)}, pass --columns prompt=NAME. If there is none, pass --columns prompt=."
        )


def _share_nothing(first: Any, second: Any) -> bool:
    if not (isinstance(first, str) and isinstance(second, str)) or is_transcript(first) or is_list(first):
        return False
    return len(split_texts(first, second)[0]) < _SHORTEST_IMPLICIT_PROMPT
