"""Which pairs each person has on screen, so that people who label one file at once get different pairs.

Each person has a server of their own, so this is kept in a hidden file beside the label file. It is only a
hint: without it, two people may judge the same pair, and both answers count.
"""

import json
import shutil
import time
from collections.abc import Mapping

from pydantic import TypeAdapter

from kleash.data.labels import identity
from kleash.labelling.store import LabelFile
from kleash.runs.files import atomic

_SECONDS_HELD = 600
_Claim = tuple[float, dict[str, str | None]]
"""When a person was last active, and the id of the pair in each of their tabs."""
_CLAIMS = TypeAdapter(dict[str, _Claim])


class Claims:
    """The caller holds the label file's lock from reading the claims until it has made its own."""

    def __init__(self, file: LabelFile, name: str) -> None:
        self._labels = file.path.resolve()
        self._path = self._labels.with_name(f".{self._labels.name}.claims")
        _, self._person = identity("person", name)

    def held_by_others(self) -> set[str]:
        recent = (tabs for when, tabs in self._others().values() if time.time() - when < _SECONDS_HELD)
        return {id_ for tabs in recent for id_ in tabs.values() if id_ is not None}

    def is_another_person_s(self, tab: str) -> bool:
        return any(tab in tabs for _, tabs in self._others().values())

    def hold(self, on_screen: Mapping[str, str | None]) -> None:
        claims = {**self._others(), self._person: (time.time(), dict(on_screen))}
        with atomic(self._path) as partial:
            partial.write_text(json.dumps(claims), encoding="utf-8")
            shutil.copymode(self._labels, partial)

    def _others(self) -> dict[str, _Claim]:
        try:
            claims = _CLAIMS.validate_json(self._path.read_bytes())
        except (OSError, ValueError):
            return {}
        return {person: claim for person, claim in claims.items() if person != self._person}
