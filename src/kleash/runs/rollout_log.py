"""`rollouts.jsonl`: the replies that a run trained on, thinned to fit a limit on its size."""

from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, TypedDict, cast

from kleash.runs.files import append_jsonl, intact_rows, write_jsonl
from kleash.runs.folder import Run
from kleash.terminal import note, warn
from kleash.world import rank0_only

ROLLOUTS = "rollouts.jsonl"

KEPT_EVERY = "rollout_groups_kept_every"
"""Its key among a run's resolved values, which have it once the file has been thinned."""


class RolloutRecord(TypedDict):
    """One training reply. It also has `reward/NAME` for each reward, and the columns of `log_extra`."""

    step: int
    group: int
    """Replies that were sampled together for one prompt share it. It counts from 1 through the whole run."""
    prompt: str | list[dict[str, Any]]
    completion: str | list[dict[str, Any]]
    """Of an episode, all its messages. The row then has `turns`, `tool_calls`, `tool_errors` and `limit`."""
    reward: float | None
    """Before normalization and penalties. None if every reward abstained."""
    advantage: float
    """Under GAE, the mean over the reply's tokens."""
    kl: float
    """The exact KL from the reference, summed over the reply's tokens."""
    length: int
    finished: bool


_KINDS: dict[str, Any] = {
    **dict.fromkeys(("step", "group"), int),
    # Another trainer's rollouts, which `watch` keeps, may lack all but their texts.
    **dict.fromkeys(("reward", "advantage", "kl"), int | float | None),
    "length": int | None,
    **dict.fromkeys(("prompt", "completion"), str | list),
    "finished": bool | None,
}


def read_rollouts(folder: Path) -> list[RolloutRecord]:
    """The rows that are whole. Nothing depends on this log, so damage to it must not stop a run or report."""
    if not (path := folder / ROLLOUTS).is_file():
        return []
    content = path.read_bytes()
    rows = [cast(RolloutRecord, row) for row in intact_rows(content) if _is_record(row)]
    if damaged := content.count(b"\n") - len(rows):
        warn(f"{path} is damaged. {damaged} of its lines cannot be read, and are left out.")
    return rows


def _is_record(row: Mapping[str, Any]) -> bool:
    if not all(name in row and isinstance(row[name], kind) for name, kind in _KINDS.items()):
        return False
    turns = [turn for name in ("prompt", "completion") if isinstance(row[name], list) for turn in row[name]]
    return all(isinstance(turn, dict) and {"role", "content"} <= turn.keys() for turn in turns)


class RolloutLog:
    """Keeps every group at first. Whenever the file outgrows its limit, it drops every other group.

    So the groups stay evenly spread over the run, and which are kept does not depend on how many steps are
    planned: a run that is resumed or extended ends with the same file as one that was not.
    """

    def __init__(self, run: Run, megabytes: float) -> None:
        self._run, self._path, self._megabytes = run, run.path / ROLLOUTS, megabytes
        self._every: int = run.resolved.get(KEPT_EVERY, 1)

    @rank0_only
    def rewind(self, step: int) -> None:
        """Drop what was logged after this step. Thinning rewrites the file, so an offset would not do."""
        if self._path.exists():
            rows = read_rollouts(self._run.path)
            write_jsonl(self._path, self._kept(row for row in rows if row["step"] <= step))
            self._thin()

    @rank0_only
    def append(self, rows: Iterable[RolloutRecord]) -> None:
        if self._megabytes and (kept := self._kept(rows)):
            append_jsonl(self._path, kept)
            self._thin()

    def _kept(self, rows: Iterable[RolloutRecord]) -> list[RolloutRecord]:
        return [row for row in rows if row["group"] % self._every == 0]

    def _thin(self) -> None:
        before = self._every
        while self._path.stat().st_size > self._megabytes * 1e6:
            self._every *= 2
            # Recorded first, so that a resume completes a thinning that a kill cut short.
            self._run.resolve(**{KEPT_EVERY: self._every})
            write_jsonl(self._path, self._kept(read_rollouts(self._run.path)))
        if self._every > before:
            note(f"To fit in {self._megabytes:g} MB, {ROLLOUTS} now keeps 1 group in {self._every}.")
