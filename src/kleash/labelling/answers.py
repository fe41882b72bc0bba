"""Answers that come back from a spreadsheet or from Label Studio. They are matched by id, never by text."""

from collections import Counter
from collections.abc import Iterator, Mapping
from typing import Any

from kleash.data.columns import plain
from kleash.data.labels import Kind, Label
from kleash.data.layouts.cells import decoded, is_blank, shown
from kleash.data.layouts.nested import label_studio_answers
from kleash.data.layouts.winners import WORDS, selection
from kleash.data.limits import BadRow
from kleash.data.reader import counted
from kleash.data.sources.opening import open_source
from kleash.errors import InputError
from kleash.labelling.blind import BlindPair, Choice
from kleash.labelling.export import TOKEN
from kleash.labelling.store import LabelFile
from kleash.settings.base import DataSource
from kleash.settings.reading import Reading

_CHOICE_BY_WIN_PROBABILITY: dict[float | None, Choice] = {1.0: "left", 0.0: "right", 0.5: "tie", None: "skip"}
_CHOICES: dict[str, Choice] = {
    **{word: _CHOICE_BY_WIN_PROBABILITY[chance] for word, chance in WORDS.items()},
    **dict.fromkeys(["bothbad", "tiebothbad", "equallybad", "neither"], "both-bad"),
    **dict.fromkeys(["l", "1"], "left"),
    **dict.fromkeys(["r", "2"], "right"),
}


def _choice(value: Any) -> Choice:
    # A minus sign or a decimal point must not be dropped from a number.
    word = plain(value) if str(value).strip()[:1].isalpha() else str(value).strip().removesuffix(".0")
    if word not in _CHOICES:
        raise BadRow(
            "unknown winner", f'"winner" is {shown(value)}; expected left, right, tie, both bad or skip'
        )
    return _CHOICES[word]


def _annotator(who: Any) -> str | None:
    if isinstance(who, Mapping):
        who = who.get("email") or who.get("id")
    return None if is_blank(who) else f"Label Studio user {who}" if str(who).isdigit() else str(who).strip()


def _answers(raw: Any) -> Iterator[tuple[str, str | None, Choice]]:
    """The token, the name if any, and the choice, of each answer in a row."""
    if isinstance(raw, BadRow):
        raise raw
    row = {plain(name): value for name, value in raw.items()} if isinstance(raw, Mapping) else {}
    if isinstance(task := decoded(row.get("data")), Mapping):
        token = task.get(TOKEN)
        given = [
            (_annotator(who), answer) for who, answer in label_studio_answers(decoded(row.get("annotations")))
        ]
    else:
        token = row.get(TOKEN)
        name = _annotator(row.get("annotator")) if is_blank(row.get("name")) else str(row["name"]).strip()
        given = [(name, row.get("winner"))]
    for name, answer in given:
        if not is_blank(answer := selection(answer)):
            if is_blank(token):
                raise BadRow("no id", f'it has an answer but no "{TOKEN}", which --export writes')
            yield str(token).strip().lower(), name, _choice(answer)


def import_answers(file: LabelFile, source: DataSource, name: str | None, reading: Reading) -> str:
    """Record all of them or none, and say what changed."""
    origin, opened = open_source(source, reading, "answers")
    known = {blind.token: blind for blind in map(BlindPair, file.pairs())}
    labels: dict[tuple[str, tuple[Kind, str]], Label] = {}
    bad: Counter[str] = Counter()
    for number, raw in opened.rows():
        try:
            for token, who, choice in _answers(raw):
                if token not in known:
                    raise BadRow("unknown id", f"{file.path.name} has no pair {shown(token)}")
                if not (by := who or name):
                    raise InputError(f"{origin}, row {number} does not say who answered. Pass --name.")
                label = Label(by, "person", known[token].answer(choice))
                if labels.setdefault((token, label.labeller), label).answer != label.answer:
                    raise BadRow("two answers", f"{by} has given this pair another answer above")
        except BadRow as problem:
            if not reading.skip_bad_rows:
                raise InputError(
                    f"{origin}, row {number}: {problem.detail}. Nothing was imported. "
                    "Fix the row, or pass --skip-bad-rows."
                ) from None
            bad[problem.reason] += 1
    skipped = f" Skipped {counted(bad)}." if bad else ""
    if not labels:
        raise InputError(
            f'{origin} holds no answers.{skipped} Fill in the "winner" column of a sheet from --export and '
            "save it, or give Label Studio's export."
        )
    new, changed = [], []
    for (token, _), label in labels.items():
        pair = known[token].pair
        if (earlier := pair.label_of("person", label.by)) is None:
            new.append((pair.id, label))
        elif earlier.answer != label.answer:
            changed.append((pair.id, label))
    file.record([*new, *changed])
    same = len(labels) - len(new) - len(changed)
    return (
        f"Answers in {origin}: {len(new):,} new, {len(changed):,} changed, {same:,} there already.{skipped}"
    )
