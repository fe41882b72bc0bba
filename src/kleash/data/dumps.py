"""Other trainers' rollouts: TRL's `completions_STEP.parquet`, and verl's `STEP.jsonl`."""

import json
import math
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from numbers import Real
from pathlib import Path
from typing import Any

from kleash.data.columns import listed
from kleash.data.layouts.chats import as_chat
from kleash.data.limits import BadRow
from kleash.data.records import Prompt, Reply
from kleash.data.sources.opening import open_source
from kleash.errors import InputError
from kleash.settings.reading import Reading
from kleash.terminal import excerpt, warn

_NAME = re.compile(r"completions_(\d+)\.parquet|(\d+)\.jsonl")
_ROLES = {"prompt": ("prompt", "input"), "completion": ("completion", "output")}
_NOT_REWARDS = ("step", "advantage")


@dataclass(frozen=True, slots=True)
class Dumped:
    """A reply that a trainer sampled, with what it recorded."""

    reply: Reply
    rewards: Mapping[str, float | None]
    advantage: float | None

    def total(self, weights: Sequence[float]) -> float | None:
        """As TRL sums them: a reward that abstains adds nothing."""
        if not self.rewards:
            return None
        pairs = zip(weights or [1.0] * len(self.rewards), self.rewards.values(), strict=True)
        known = [weight * reward for weight, reward in pairs if reward is not None]
        return sum(known) if known else None


def find_dumps(folder: Path) -> dict[int, Path]:
    """By step, in order. TRL writes them in `completions/` under its output folder."""
    for place in (folder, folder / "completions"):
        names = ((_NAME.fullmatch(path.name), path) for path in place.glob("*") if path.is_file())
        if found := {int(name[1] or name[2]): path for name, path in names if name}:
            return dict(sorted(found.items()))
    return {}


def read_dump(path: Path, reading: Reading) -> list[Dumped]:
    if unknown := reading.columns.keys() - {*_ROLES, "reward"}:
        raise InputError(
            f"A dump has no {listed(unknown)}. --columns can name its prompt, completion or reward."
        )
    rows = list(open_source(path, reading, "dump")[1].rows())
    names = _reward_columns([row for _, row in rows if isinstance(row, Mapping)], reading.columns)
    dumped, skipped = [], 0
    for number, row in rows:
        try:
            dumped.append(_dumped(row, names, reading.columns, f"{path.name}, row {number}"))
        except BadRow as problem:
            if not reading.skip_bad_rows:
                cure = "Fix the row, or pass --skip-bad-rows."
                raise InputError(f"{path}, row {number}: {problem.detail}. {cure}") from None
            skipped += 1
    if skipped:
        warn(f"{path}: {skipped} of {len(rows)} rows cannot be read, and are skipped.")
    return dumped


def from_columns(
    prompts: Iterable[Any],
    completions: Iterable[Any],
    rewards: Mapping[str, Iterable[float]],
    advantages: Iterable[float],
) -> list[Dumped]:
    """A batch that a live TRL trainer holds, in the form that it would dump."""
    names = ("prompt", "completion", "advantage", *(f"reward/{name}" for name in rewards))
    rows = zip(prompts, completions, advantages, *rewards.values(), strict=True)
    return [_dumped(dict(zip(names, row, strict=True)), names[3:], {}, "") for row in rows]


def groups_of(dumped: Iterable[Dumped]) -> list[list[Dumped]]:
    """The replies to each prompt. verl reorders a batch, so they need not be adjacent."""
    groups: dict[str, list[Dumped]] = {}
    for one in dumped:
        groups.setdefault(one.reply.prompt.key, []).append(one)
    return list(groups.values())


def _reward_columns(rows: Sequence[Mapping[str, Any]], columns: Mapping[str, Any]) -> list[str]:
    """verl's total is `score`. TRL has a column for each reward, and no total."""
    if "reward" in columns:
        return [columns["reward"]]
    names = list(dict.fromkeys(name for row in rows for name in row))
    if "output" in names and "completion" not in names:
        return sorted({"score", "reward"}.intersection(names))[-1:]  # `score`, if it has both.

    def holding(kind: Any) -> list[str]:
        candidates = (name for name in names if name not in _NOT_REWARDS)
        return [name for name in candidates if all(isinstance(row.get(name), kind) for row in rows)]

    return holding(float | None) or holding(int | float | None)


def _dumped(row: Any, rewards: Sequence[str], columns: Mapping[str, Any], place: str) -> Dumped:
    if isinstance(row, BadRow):
        raise row
    if not isinstance(row, Mapping):
        raise BadRow("not a row", "it is not an object with a prompt and a completion")
    prompt, completion = (_column(row, role, columns) for role in _ROLES)
    others = {name: value for name, value in row.items() if name not in (prompt, completion)}
    if "gts" in others:
        others.setdefault("ground_truth", others["gts"])
    asked = Prompt(as_content(row[prompt], prompt), columns=others, place=place)
    scores = {name.removeprefix("reward/"): _number(row, name) for name in rewards}
    advantage = _number(row, "advantage") if "advantage" in row else None
    return Dumped(Reply(asked, as_content(row[completion], completion)), scores, advantage)


def _column(row: Mapping[str, Any], role: str, columns: Mapping[str, Any]) -> str:
    names = (columns[role],) if role in columns else _ROLES[role]
    for name in names:
        if name in row:
            return name
    raise _no_column(row, role, names)


def _no_column(row: Mapping[str, Any], role: str, names: Sequence[str]) -> BadRow:
    wanted, cure = " or ".join(f'"{name}"' for name in names), f"name yours with --columns {role}=NAME"
    return BadRow(f"no {role}", f"it has no column {wanted}, but only {listed(row)} ({cure})")


def as_content(value: Any, column: str) -> Any:
    """A text, or a chat. TRL stores messages that differ in their keys as JSON, one by one."""
    if isinstance(value, str):
        return value
    if not isinstance(value, list | tuple):
        raise BadRow(f"no {column}", f'"{column}" is {excerpt(repr(value))}, not a text or a chat')
    return as_chat(list(_turns(value)), column)


def _turns(turns: Iterable[Any]) -> Iterator[Any]:
    for turn in turns:
        parsed = turn
        with suppress(ValueError, TypeError):
            parsed = json.loads(turn)
        yield parsed


def _number(row: Mapping[str, Any], name: str) -> float | None:
    if name not in row:
        raise _no_column(row, "reward", [name])
    if (value := row[name]) is None:
        return None
    if not isinstance(value, Real):
        raise BadRow("not a number", f'"{name}" is {excerpt(repr(value))}, not a number')
    return float(value) if math.isfinite(value) else None
