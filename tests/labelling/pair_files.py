"""Label files for tests, in which reply A says "good" and reply B says "bad"."""

from kleash.data.labels import RANDOM, Label, Pair
from kleash.data.records import Prompt
from kleash.labelling.store import LabelFile


def make_pair(number, *labels, **changes):
    fields = {
        "id": f"pair-{number}",
        "prompt": Prompt(f"the film {number}"),
        "reply_a": " was good",
        "reply_b": " was bad",
        "source_a": "secret-policy",
        "source_b": "secret-rival",
        "selected": RANDOM,
        "labels": labels,
    }
    return Pair(**{**fields, **changes})


def make_file(folder, pairs):
    file = LabelFile(folder / "pairs.jsonl")
    file.add(map(make_pair, range(pairs)) if isinstance(pairs, int) else pairs)
    return file


def person(name, answer):
    return Label(name, "person", answer)


def answers(file):
    return [{label.by: label.answer for label in pair.labels} for pair in file.pairs()]
