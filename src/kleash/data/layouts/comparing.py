"""Recognising the layouts that compare replies. Each function gives a layout if the preview fits it."""

from collections.abc import Callable
from itertools import product
from typing import Any, TypeAlias

from kleash.data.columns import listed, plain, series
from kleash.data.layouts import lists, pairs, winners
from kleash.data.layouts.cells import Cells, Layout, as_boolean, as_number, decoded
from kleash.data.layouts.implicit import is_transcript, split_texts
from kleash.data.layouts.preview import Preview, Roles, is_list, is_list_of_texts, is_reply
from kleash.errors import InputError

# The layout's description, the columns that hold its labels, and how they give the first reply's chance.
Labels: TypeAlias = tuple[str, Roles, Callable[[Cells], float | None]]

_UNLABELLED: Labels = ("two replies with no winner", {}, lambda cells: None)
_ONE_HOT = {
    "wins_a": ("winnermodela", "winnera"),
    "wins_b": ("winnermodelb", "winnerb"),
    "ties": ("winnertie", "winnermodeltie"),
}
# Columns are a pair if their names differ only in these words, as good_answer and bad_answer do.
_OPPOSITES = {
    "chosen": ("rejected", "reject"),
    "accepted": ("rejected",),
    "preferred": ("rejected", "dispreferred", "nonpreferred", "unpreferred", "lesspreferred"),
    "winner": ("loser",),
    "winning": ("losing",),
    "win": ("lose", "loss"),
    "w": ("l",),
    "better": ("worse",),
    "best": ("worst",),
    "good": ("bad",),
    "positive": ("negative",),
    "pos": ("neg",),
}
_REPLY_WORDS = ("", "y", "response", "reply", "answer", "output", "completion", "text", "summary", "messages")
_BOOKKEEPING = ("id", "annotator", "createdat", "updatedat", "modela", "modelb")
# Unrelated replies often start with the same short word.
_SHORTEST_IMPLICIT_PROMPT = 8


def _chosen_wins(cells: Cells) -> float:
    return 1.0 if (stated := winners.probability_column(cells)) is None else stated


def chosen_and_rejected(preview: Preview) -> Layout | None:
    sides: Roles = {role: preview.find(role) for role in ("chosen", "rejected")}
    return _preferred_first(preview, sides) if all(sides.values()) else None


def opposite_names(preview: Preview) -> Layout | None:
    """Pairs under names that could also mean something else, so they must hold text."""
    for (better, opposites), word, shape in product(_OPPOSITES.items(), _REPLY_WORDS, ("{0}{1}", "{1}{0}")):
        for worse in opposites:
            sides: Roles = {"chosen": shape.format(better, word), "rejected": shape.format(worse, word)}
            if all(preview.mostly(name, _is_text) for name in sides.values()):
                return _preferred_first(preview, sides)
    return None


def _is_text(value: Any) -> bool:
    return as_boolean(value) is None and is_reply(value)


def _preferred_first(preview: Preview, sides: Roles) -> Layout:
    roles = {**sides, "probability": preview.find("probability"), "margin": preview.find("margin")}
    description = (
        "hh-rlhf transcripts" if preview.mostly(sides["chosen"], is_transcript) else "chosen and rejected"
    )
    parse = pairs.pair_parser(("chosen", "rejected"), pairs.read_sides, _chosen_wins)
    return preview.layout("pairs", description, roles, parse)


def reply_and_rejected(preview: Preview) -> Layout | None:
    """ms-swift's pairs: an ordinary reply or conversation, with the rejected reply beside it."""
    rejected = preview.find("rejected")
    # A column called just "rejected" may be a reviewer's decision on the reply.
    if (rejected == "rejected" and "rejected" not in preview.mapped) or not preview.mostly(
        rejected, is_reply
    ):
        return None
    roles: Roles = {"chosen": preview.find("completion") if preview.has_prompt else None}
    if not roles["chosen"]:
        roles = {"chosen": preview.find("messages"), "messages": None}
    if not roles["chosen"]:
        return None
    roles |= {"rejected": rejected, "margin": preview.find("margin")}
    parse = pairs.pair_parser(("chosen", "rejected"), pairs.read_sides, _chosen_wins)
    return preview.layout("pairs", "replies, each with a rejected one", roles, parse)


def two_replies(preview: Preview, with_labels: bool = True) -> Layout | None:
    sides = preview.sides()
    if not all(sides.values()):
        return None
    found = (read(preview) for read in (_one_hot, _winner, _probability, _scores) if with_labels)
    given = {role for role in ("winner", "probability", "score_a") if preview.mapped.get(role)}
    description, labels, first_wins = next(
        (one for one in found if one and given <= one[1].keys()), _UNLABELLED
    )
    read_sides = pairs.read_turn_lists if preview.lists_turns() else pairs.read_sides
    parse = pairs.pair_parser(("reply_a", "reply_b"), read_sides, first_wins)
    return preview.layout("pairs", description, {**sides, **labels, "margin": preview.find("margin")}, parse)


def _one_hot(preview: Preview) -> Labels | None:
    roles: Roles = {role: next(filter(preview.names.get, names), None) for role, names in _ONE_HOT.items()}
    return ("Chatbot Arena battles", roles, winners.one_hot) if roles["wins_a"] and roles["wins_b"] else None


def _is_selection(value: Any) -> bool:
    return "selected" in str(value)[:16] and winners.selection(value) != value


def _winner(preview: Preview) -> Labels | None:
    winner = preview.find("winner", preview.sides().values())
    if "winner" not in preview.mapped:
        if preview.mapped.get("probability") or preview.mapped.get("score_a"):
            return None
        # Label Studio's flat exports name the column after the project's Pairwise tag.
        winner = next((name for name in preview.names if preview.mostly(name, _is_selection)), winner)
    if winner is None:
        return None
    roles = preview.column_names({**preview.sides(), "winner": winner})
    rows = (Cells(row, roles) for row in preview.rows)
    read = winners.Winners(roles, rows, preview.winners, preview.source)
    return "two replies and a winner", {"winner": winner}, read


def _probability(preview: Preview) -> Labels | None:
    name = preview.find("probability")
    return (
        ("two replies and a probability", {"probability": name}, winners.probability_column) if name else None
    )


def _scores(preview: Preview) -> Labels | None:
    found = list(series(preview.names, "score").values())
    roles: Roles = {role: preview.find(role) for role in ("score_a", "score_b")}
    if len(found) == 2 and "score_a" not in preview.mapped:
        roles = {"score_a": found[0], "score_b": found[1]}
    return ("two replies and their scores", roles, winners.higher_score) if all(roles.values()) else None


def reply_columns(preview: Preview) -> Layout | None:
    """reply_1, reply_2, reply_3 and so on, each with a rank or a score."""
    texts = series(preview.names, "reply")
    for kind in ("rank", "score") if len(texts) > 2 else ("rank",):
        scores = series(preview.names, kind)
        if texts and scores.keys() == texts.keys() and preview.has_prompt:
            roles: Roles = {f"reply {label}": name for label, name in texts.items()}
            roles |= {f"worth {label}": name for label, name in scores.items()}
            parse = lists.column_parser(list(texts), is_rank=kind == "rank")
            return preview.layout("pairs", f"replies with a {kind} each", roles, parse)
    return None


def _is_better_and_worse(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and is_list_of_texts(value)


def best_first(preview: Preview) -> Layout | None:
    name = preview.find_matching("ranked", is_list)
    # LLaMA-Factory's early preference files give "output" as [better, worse].
    if (
        not name
        and preview.prompt_roles["prompt"] == "instruction"
        and preview.mostly("output", _is_better_and_worse)
    ):
        name = "output"
    if not name or not preview.has_prompt:
        return None
    return preview.layout(
        "pairs", "replies, best first", {"ranked": name}, lists.list_parser(lists.best_first)
    )


def scored_list(preview: Preview) -> Layout | None:
    name = preview.find_matching("replies", is_list)
    if not name or not preview.has_prompt:
        return None
    given = [role for role in ("scores", "ranks", "order") if preview.mapped.get(role)]
    for role in given or ("scores", "ranks", "order"):
        if beside := preview.find_matching(role, is_list):
            parse = lists.list_parser(lists.ordered_scores if role == "order" else lists.listed_scores)
            description = "scored replies" if role == "scores" else "ranked replies"
            return preview.layout("pairs", description, {"replies": name, role: beside}, parse)
    if ranking := next((one for one in ("ranking", "rankings") if preview.mostly(one, is_list)), None):
        parse = lists.list_parser(lists.ranking_scores)
        return preview.layout("pairs", "ranked replies", {"replies": name, "ranks": ranking}, parse)
    if preview.mostly(name, lambda value: is_list(value) and any(map(lists.score_key, decoded(value)))):
        return preview.layout(
            "pairs", "scored replies", {"replies": name}, lists.list_parser(lists.inline_scores)
        )
    return None


def check_prompt_is_implicit(preview: Preview, layout: Layout) -> None:
    """Pairs with no known prompt column may have one under another name, which must not be lost."""
    if preview.has_prompt or "prompt" in preview.mapped:
        return
    used = {*map(plain, layout.roles.values()), *_BOOKKEEPING}
    others = [
        spelled
        for name, spelled in preview.names.items()
        if name not in used and preview.mostly(name, lambda v: isinstance(v, str) and as_number(v) is None)
    ]
    roles = ("chosen", "rejected") if "chosen" in layout.roles else ("reply_a", "reply_b")
    sides = [[Cells(row, layout.roles).get(role) for role in roles] for row in preview.rows]
    if others and sum(_share_nothing(*pair) for pair in sides) > len(sides) / 2:
        raise InputError(
            f"{preview.source} has no column for the prompt, and its replies do not begin with one. If it is "
            f"one of {listed(others)}, pass --columns prompt=NAME. If there is none, pass --columns prompt=."
        )


def _share_nothing(first: Any, second: Any) -> bool:
    if not (isinstance(first, str) and isinstance(second, str)) or is_transcript(first) or is_list(first):
        return False
    return len(split_texts(first, second)[0]) < _SHORTEST_IMPLICIT_PROMPT
