"""One person's labelling session. The label file is the only state, and is read again for each request."""

import threading
from datetime import UTC, datetime
from typing import Any

from kleash.data.labels import Label, Pair
from kleash.errors import InputError
from kleash.labelling.blind import BlindPair, Choice
from kleash.labelling.store import LabelFile
from kleash.labelling.tally import tally


class Session:
    """Each public method returns what the browser tab should show next."""

    def __init__(self, file: LabelFile, name: str) -> None:
        self._file, self._name = file, name
        self._on_screen: dict[str, str] = {}
        """The id of the pair in each tab, so that two tabs get different ones."""
        self._lock = threading.Lock()

    def current(self, tab: str) -> dict[str, Any]:
        with self._lock:
            return self._view(tab)

    def answer(self, tab: str, token: str, choice: Choice) -> dict[str, Any]:
        with self._lock:
            blind = self._find(token)
            now = datetime.now(UTC).isoformat(timespec="microseconds")
            self._file.record([(blind.pair.id, Label(self._name, "person", blind.answer(choice), time=now))])
            return self._view(tab)

    def undo(self, tab: str, token: str | None) -> dict[str, Any]:
        """Take back the answer to that pair, or else this person's latest, and show the pair again."""
        with self._lock:
            id_ = self._latest(self._file.pairs()) if token is None else self._find(token).pair.id
            if id_ is not None:
                self._file.withdraw(id_, "person", self._name)
                self._on_screen[tab] = id_
            return self._view(tab)

    def _find(self, token: str) -> BlindPair:
        for pair in self._file.pairs():
            if (blind := BlindPair(pair, self._name)).token == token:
                return blind
        raise InputError("This page was opened for another file or another name. Reload it.")

    def _own(self, pair: Pair) -> Label | None:
        return pair.label_of("person", self._name)

    def _latest(self, pairs: list[Pair]) -> str | None:
        times = [(own.time, pair.id) for pair in pairs if (own := self._own(pair)) and own.time]
        return max(times)[1] if times else None

    def _view(self, tab: str) -> dict[str, Any]:
        pairs = self._file.pairs()
        left = [pair for pair in pairs if self._own(pair) is None]
        view = {
            "name": self._name,
            "file": self._file.path.name,
            "done": len(pairs) - len(left),
            "total": len(pairs),
            "can_undo": self._latest(pairs) is not None,
        }
        here = self._on_screen.pop(tab, None)
        if not left:
            return {**view, "summary": list(tally(pairs).lines())}
        elsewhere = set(self._on_screen.values())

        def priority(pair: Pair) -> tuple[bool, bool, bool, int]:
            """What nobody has labelled comes first, so that several people share the work."""
            return pair.id != here, pair.id in elsewhere, not pair.is_waiting, len(pair.opinions("person"))

        blind = BlindPair(min(left, key=priority), self._name)
        self._on_screen[tab] = blind.pair.id
        return {
            **view,
            "token": blind.token,
            **blind.shown(),
            "is_second_opinion": bool(blind.pair.opinions("person")),
        }
