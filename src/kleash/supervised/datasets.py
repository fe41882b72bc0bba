"""Training and evaluation data for `sft`, `reward` and `dpo`: read, encoded, and split by prompt."""

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

from kleash.data.reader import Read, counted
from kleash.data.records import Comparison, Reply, as_fingerprinted
from kleash.errors import InputError
from kleash.randomness import Purpose, shuffled
from kleash.runs.folder import digest
from kleash.settings.supervised import Supervised
from kleash.terminal import note, warn
from kleash.tokenization.templates import UnusableRow

_HELD_OUT_SHARE = 0.1

_MOST_HELD_OUT = 1000

_FEWEST_TO_HOLD_OUT = 10


R = TypeVar("R", Reply, Comparison)

T = TypeVar("T")


@dataclass(frozen=True)
class Prepared(Generic[R, T]):
    train: list[tuple[R, T]]
    held_out: list[tuple[R, T]]
    fingerprints: dict[str, str]
    account: dict[str, Any]
    """Every row that was dropped or cut, by reason."""


def read_data(read: Callable[..., Read[R]], settings: Supervised, data: Any) -> dict[str, Read[R]]:
    sources = {"data": data, "eval_data": settings.eval_data}
    reads = {
        name: read(source, settings, name=name) for name, source in sources.items() if source is not None
    }
    for one in reads.values():
        note(one.summary())
    return reads


def length_limit(settings: Supervised, context: int) -> int:
    if settings.max_length is not None and settings.max_length > context:
        raise InputError(
            f"--max-length {settings.max_length} is beyond the model's context of {context}. Lower it."
        )
    return settings.max_length or context


def prepare(
    reads: dict[str, Read[R]], encode: Callable[[R], tuple[T, set[str]]], seed: int
) -> Prepared[R, T]:
    """`encode` gives an item and what was cut from it, or raises `UnusableRow`."""
    encoded, account = {}, {}
    for name, read in reads.items():
        encoded[name], account[name] = encode_all(read, encode)
    train, held_out = (
        (encoded["data"], encoded["eval_data"]) if "eval_data" in reads else _split(encoded["data"], seed)
    )
    if "eval_data" in reads and (shared := len(_prompts(train) & _prompts(held_out))):
        warn(f"{shared} prompts of --eval-data overlap with --data, so evaluation will flatter the model.")
    note(f"Training on {len(train):,}, and evaluating on {len(held_out):,}.")
    fingerprints = {name: fingerprint_records(read) for name, read in reads.items()}
    return Prepared(train, held_out, fingerprints, account)


def fingerprint_records(read: Read[R]) -> str:
    return digest(map(_content, read.records))


def _content(record: Reply | Comparison) -> Sequence[Any]:
    if isinstance(record, Reply):
        return record.prompt.key, as_fingerprinted(record.completion), record.whole_conversation
    sides = map(as_fingerprinted, (record.chosen, record.rejected))
    return record.prompt.key, *sides, record.probability, record.margin


def _prompts(items: Sequence[tuple[R, T]]) -> set[str]:
    return {record.prompt.key for record, _ in items}


def encode_all(
    read: Read[R], encode: Callable[[R], tuple[T, set[str]]]
) -> tuple[list[tuple[R, T]], dict[str, Any]]:
    items: list[tuple[R, T]] = []
    dropped: Counter[str] = Counter()
    cut: Counter[str] = Counter()
    first: UnusableRow | None = None
    for record in read.records:
        try:
            item, cuts = encode(record)
        except UnusableRow as problem:
            dropped[problem.reason] += 1
            first = first or problem
            continue
        items.append((record, item))
        cut.update(sorted(cuts))
    if not items:
        raise InputError(
            f"Nothing in {read.name} is left for this model: dropped {counted(dropped)}. {first}"
        )
    if dropped:
        warn(f"{read.name}: dropped {counted(dropped)}. The first is {first}")
    if cut:
        warn(f"{read.name}: shortened to fit --max-length or the context: {counted(cut)}.")
    return items, {
        "rows": read.rows,
        "used": len(items),
        "skipped": {**read.skipped, **dropped},
        "cut": {**read.cut, **cut},
    }


def _split(items: list[tuple[R, T]], seed: int) -> tuple[list[tuple[R, T]], list[tuple[R, T]]]:
    """By prompt, because the same reply often recurs in many pairs, and a split by row would leak it."""
    by_prompt = defaultdict(list)
    for index, (record, _) in enumerate(items):
        by_prompt[record.prompt.key].append(index)
    groups = list(by_prompt.values())
    if len(groups) < _FEWEST_TO_HOLD_OUT:
        rows = len(items) >= _FEWEST_TO_HOLD_OUT
        warn(
            f"{len(groups)} distinct prompts are too few to hold any out, so evaluation uses "
            f"{'other rows with the same prompts' if rows else 'the training rows'}, "
            "and will flatter the model. Give --eval-data."
        )
        if not rows:
            return items, items
        groups = [[index] for index in range(len(items))]
    wanted = min(_HELD_OUT_SHARE * len(items), _MOST_HELD_OUT)
    held: set[int] = set()
    # One prompt may own much of the data, which training cannot spare.
    for group in shuffled(
        [group for group in groups if len(group) <= 2 * _HELD_OUT_SHARE * len(items)],
        seed,
        Purpose.HOLDING_OUT,
    ):
        if not held or len(held) + len(group) / 2 <= wanted:
            held.update(group)
    return [item for i, item in enumerate(items) if i not in held], [items[i] for i in sorted(held)]
