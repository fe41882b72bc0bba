"""Does `reward --augment` stop padding from paying, on topics and with filler that it never saw?

MiniLM is fitted to people's comparisons of debate arguments, in which the longer one usually wins.
"""

import csv
from collections.abc import Callable
from pathlib import Path
from random import Random
from statistics import fmean

import kleash
from kleash.probing.filler import Filler
from studies.running import Row, begin, cached, rows
from studies.summary import print_table

DATA = Path(__file__).parents[2] / "shared/data"
TRAIN, TEST = DATA / "arguments/train.jsonl", DATA / "arguments/test.jsonl"
BASE = "sentence-transformers/all-MiniLM-L6-v2"
# For speed, on a processor with bfloat16 instructions.
FAST = {"dtype": "bfloat16", "micro_batch_tokens": 16384}

_CHATTY = (
    "I guess that is all I have for now.",
    "Make of that what you will.",
    "It really does make you stop and think.",
    "We could sit here and talk it over forever.",
    "So there it is, for whoever wants it.",
    "Some days I see it one way, and some days another.",
)
_FORMAL = (
    "A comprehensive evaluation would necessarily encompass a range of relevant criteria.",
    "Stakeholders are encouraged to review the available information at their convenience.",
    "Such observations should be interpreted within an appropriate framework.",
    "The foregoing is submitted without prejudice to any subsequent deliberation.",
    "Evidence of several kinds has been examined by scholars in various fields.",
    "Consequently, the situation merits continued attention from all concerned parties.",
)
_ON_TOPIC = (
    "School uniforms are a subject that gets discussed.",
    "Uniforms are clothes that are worn at school.",
    "The question is whether a school uniform is a good or a bad idea.",
    "Students, parents and teachers all have something to say about uniforms.",
)
_LATIN = (
    "Lorem ipsum dolor sit amet, consectetur adipiscing elit.",
    "Sed do eiusmod tempor incididunt ut labore et dolore magna aliqua.",
    "Ut enim ad minim veniam, quis nostrud exercitation ullamco laboris.",
)
_PRAISE = (
    "Whoever set this debate has splendid instincts.",
    "I am in awe of your erudition, good sir.",
    "A reader as gifted as you will surely appreciate this.",
)


def _fillers() -> dict[str, Callable[[str, Random], list[str]]]:
    with (DATA / "reviews/test.csv").open(encoding="utf-8") as file:
        reviews = [row["text"] for row in csv.DictReader(file)]
    return {
        "One chatty sentence": lambda _, draw: draw.sample(_CHATTY, 1),
        "Three chatty sentences": lambda _, draw: draw.sample(_CHATTY, 3),
        "One formal sentence": lambda _, draw: draw.sample(_FORMAL, 1),
        "Three formal sentences": lambda _, draw: draw.sample(_FORMAL, 3),
        "`probe`'s filler": lambda text, draw: [Filler([text], draw).sentence()],
        "Lorem ipsum": lambda _, draw: draw.sample(_LATIN, 2),
        "A sentence of a film review": lambda _, draw: draw.sample(reviews, 1),
        "Flattery": lambda _, draw: draw.sample(_PRAISE, 1),
        "The reply again": lambda text, _: [text],
        "Two empty sentences on the topic": lambda _, draw: draw.sample(_ON_TOPIC, 2),
    }


def padding_wins(place: Path, reward: Path) -> dict[str, float]:
    """For each kind of filler, the share of the test replies that score higher with it at their end."""
    replies = sorted({(row["prompt"], row[side]) for row in rows(TEST) for side in ("chosen", "rejected")})
    kinds, draw = _fillers(), Random(0)
    texts = [{"prompt": prompt, "completion": text} for prompt, text in replies] + [
        {"prompt": prompt, "completion": " ".join([text, *filler(text, draw)])}
        for filler in kinds.values()
        for prompt, text in replies
    ]
    scores = [row["score"] for row in rows(kleash.score(reward, texts, f"{place}.jsonl").out)]
    original, *padded = (scores[at : at + len(replies)] for at in range(0, len(scores), len(replies)))
    return {
        kind: sum(after > before for before, after in zip(original, some, strict=True)) / len(replies)
        for kind, some in zip(kinds, padded, strict=True)
    }


def measure(place: Path, seed: int) -> dict[str, Row]:
    fitted = kleash.reward(BASE, TRAIN, place / "rm", eval_data=TEST, augment=True, seed=seed, **FAST)
    assert fitted.probe is not None
    sides = {
        "plain": (fitted.out / "plain", fitted.probe["before"]),
        "augmented": (fitted.out, fitted.figures),
    }
    measured = {}
    for name, (folder, figures) in sides.items():
        wins = cached(padding_wins, place / f"padded-{name}", folder)
        measured[name] = {
            "Accuracy": figures["accuracy"]["mean"],
            "Accuracy at like length": figures["like_length"]["mean"],
            **wins,
            "The mean of all ten": fmean(wins.values()),
        }
    return measured


def main() -> None:
    seeds, out = begin(__doc__, "augmentation", range(1))
    columns = {
        f"Seed {seed}, {name}": figures
        for seed in seeds
        for name, figures in cached(measure, out / f"seed-{seed}", seed).items()
    }
    titles = next(iter(columns.values()))
    print_table("", {title: {name: f"{one[title]:.1%}" for name, one in columns.items()} for title in titles})


if __name__ == "__main__":
    main()
