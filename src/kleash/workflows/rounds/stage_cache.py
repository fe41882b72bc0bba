"""Which settings and inputs each stage was run with, so that it runs again only when one of them changes."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kleash.data.reader import Read
from kleash.data.records import Comparison, Prompt, Reply, as_fingerprinted
from kleash.errors import KleashError, brief
from kleash.runs.files import as_plain, read_json, to_json, write_json
from kleash.runs.folder import FREE_TO_CHANGE, digest
from kleash.runs.layout import RESULT
from kleash.settings.base import changed_from_default, recorded
from kleash.terminal import note
from kleash.workflows.rounds.fingerprints import Fingerprinted

STAGES_FILE = "stages.json"
REPLACED = "replaced"
# A file of pairs can grow, and keep its labels.
_MAY_GROW = "pairs"


def stage_key(settings: Any, values: Mapping[str, Any]) -> dict[str, Any]:
    """The settings and inputs that decide a stage's result.

    Defaults are left out, so that a setting added in a later version does not invalidate finished work.
    """
    inputs = {key: value.fingerprint for key, value in values.items() if isinstance(value, Fingerprinted)}
    inputs |= {key: content_of(value) for key, value in values.items() if isinstance(value, Read)}
    decisive = set(changed_from_default(settings)) - {*FREE_TO_CHANGE, *inputs}
    chosen = {key: value for key, value in recorded(settings).items() if key in decisive}
    return as_plain({"settings": dict(sorted(chosen.items())), "inputs": dict(sorted(inputs.items()))})


def content_of(read: Read[Any]) -> str:
    return digest(map(_content, read.records))


def _content(record: Prompt | Reply | Comparison) -> list[Any]:
    if isinstance(record, Prompt):
        return [as_fingerprinted(record.content), record.tools, record.columns]
    prompt = [as_fingerprinted(record.prompt.content), record.prompt.tools]
    if isinstance(record, Reply):
        return [*prompt, as_fingerprinted(record.completion), record.whole_conversation]
    sides = map(as_fingerprinted, (record.chosen, record.rejected))
    return [*prompt, *sides, record.probability, record.margin]


class StageCache:
    """Nothing is deleted. A stale stage is archived under its key, and restored if that key comes back."""

    def __init__(self, out: Path) -> None:
        self._out = out
        self.memo: dict[str, Any] = {}
        """Results that are slow to compute, keyed by a fingerprint of their inputs."""
        self._stages: dict[str, Any] = {}
        self._saved = ""
        self.load()

    def load(self) -> None:
        if (self._out / STAGES_FILE).is_file():
            stored = read_json(self._out / STAGES_FILE, stages=dict, remembered=dict)
            self._stages = stored["stages"]
            self.memo.update(stored["remembered"])
            self._saved = to_json(stored)

    def save(self) -> None:
        content = {"stages": self._stages, "remembered": self.memo}
        if to_json(content) != self._saved:
            write_json(self._out / STAGES_FILE, content)
            self._saved = to_json(content)

    def is_done(self, name: str, now: Mapping[str, Any]) -> bool:
        return self._stages.get(name) == now and (self._out / name / RESULT).is_file()

    def enter(self, name: str, now: Mapping[str, Any]) -> None:
        """Make the stage's folder hold only work with the key `now`. It is safe to kill at any point."""
        folder, before = self._out / name, self._stages.get(name)
        if before != now and folder.exists():
            if before is not None and _has_only_grown(before, now):
                (folder / RESULT).unlink(missing_ok=True)
            else:
                archived = self._archive_path(name, before)
                while archived.exists():
                    archived = archived.with_name(f"{archived.name}+")
                _move(folder, archived)
                reason = "; ".join(_changes(before, now)) if before else f"{STAGES_FILE} does not know it"
                note(f"{name} is stale: {reason}. It is kept as {archived}.")
        self._stages[name] = now
        self.save()
        if not folder.exists() and self._archive_path(name, now).exists():
            _move(self._archive_path(name, now), folder)
            note(f"{name} was made from these inputs before, and is back from {REPLACED}.")

    def replaced(self, name: str) -> list[Path]:
        """The stage's earlier versions."""
        return sorted((self._out / REPLACED).glob(f"{name}-*"))

    def _archive_path(self, name: str, stage_key: Mapping[str, Any] | None) -> Path:
        return self._out / REPLACED / f"{name}-{digest([stage_key])[:8]}"


def _move(folder: Path, to: Path) -> None:
    try:
        to.parent.mkdir(parents=True, exist_ok=True)
        folder.rename(to)
    except OSError as error:
        raise KleashError(
            f"{folder} could not be moved to {to} ({brief(error)}). Close what is using it, and run again."
        ) from error


def _has_only_grown(before: Mapping[str, Any], now: Mapping[str, Any]) -> bool:
    old, new = (one["settings"].get(_MAY_GROW, 0) for one in (before, now))
    return new > old and now == {**before, "settings": {**before["settings"], _MAY_GROW: new}}


def _changes(before: Mapping[str, Any], now: Mapping[str, Any]) -> list[str]:
    def differing(part: str) -> list[str]:
        return [key for key in {**before[part], **now[part]} if before[part].get(key) != now[part].get(key)]

    def shown(one: Mapping[str, Any], key: str) -> str:
        return to_json(one["settings"][key]) if key in one["settings"] else "the default"

    settings = [
        f"{key} was {shown(before, key)} and is now {shown(now, key)}" for key in differing("settings")
    ]
    return settings + [f"{key} has changed" for key in differing("inputs")]
