"""One person's labelling session. The label file is read again for each request."""

import threading
from collections.abc import Sequence
from datetime import UTC, datetime
from typing import Any

from kleash.data.labels import Label, Pair
from kleash.errors import InputError
from kleash.labelling.blind import BlindPair, Choice, Turns
from kleash.labelling.claims import Claims
from kleash.labelling.store import LabelFile
from kleash.labelling.tally import tally
from kleash.reporting.markdown import marked, render

SHARED_ONE_IN = 5
"""One in this many of a person's pairs is one that someone else has judged, to measure agreement."""
_RELOAD = "This page was opened for another file or another name. Reload it."


class Session:
    """Each method that takes a tab returns what the browser tab should show next."""

    def __init__(self, file: LabelFile, name: str) -> None:
        self._file, self._name = file, name
        self._on_screen: dict[str, str | None] = {}
        """The id of the pair in each tab, so that two tabs get different ones."""
        self._claims = Claims(file, name)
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
            if token is not None:
                id_: str | None = self._find(token).pair.id
            elif tab not in self._on_screen and self._claims.is_another_person_s(tab):
                raise InputError(_RELOAD)
            else:
                latest = self._latest(self._file.required_pairs())
                id_ = latest.id if latest else None
            if id_ is not None:
                self._file.withdraw(id_, "person", self._name)
                self._on_screen[tab] = id_
            return self._view(tab)

    def close(self) -> None:
        """Leave the pairs that are on screen to other people."""
        with self._lock:
            if self._on_screen and self._file.path.exists():
                with self._file.locked():
                    self._claims.hold(dict.fromkeys(self._on_screen))

    def _find(self, token: str) -> BlindPair:
        for pair in self._file.required_pairs():
            if (blind := BlindPair(pair, self._name)).token == token:
                return blind
        raise InputError(_RELOAD)

    def _own(self, pair: Pair) -> Label | None:
        return pair.label_of("person", self._name)

    def _latest(self, pairs: Sequence[Pair]) -> Pair | None:
        timed = [(own.time, pair) for pair in pairs if (own := self._own(pair)) and own.time]
        return max(timed, key=lambda entry: entry[0])[1] if timed else None

    def _view(self, tab: str) -> dict[str, Any]:
        self._file.required_pairs()  # First, or the lock would create a moved file's folder again.
        with self._file.locked():
            pairs = self._file.required_pairs()
            chosen = self._choose(pairs, tab)
            self._on_screen[tab] = chosen.id if chosen else None
            self._claims.hold(self._on_screen)
        latest = self._latest(pairs)
        view = {
            "name": self._name,
            "file": self._file.path.name,
            "done": sum(self._own(pair) is not None for pair in pairs),
            "total": len(pairs),
            "can_undo": latest is not None,
            "undo_token": BlindPair(latest, self._name).token if latest else None,
        }
        if chosen is None:
            return {**view, "summary": list(tally(pairs).lines())}
        blind = BlindPair(chosen, self._name)
        return {
            **view,
            "token": blind.token,
            **{part: _with_html(turns) for part, turns in blind.shown().items()},
            "is_second_opinion": bool(chosen.opinions("person")),
        }

    def _choose(self, pairs: Sequence[Pair], tab: str) -> Pair | None:
        """What nobody has labelled or has on screen comes first, unless a shared pair is due."""
        here = self._on_screen.get(tab)
        elsewhere = {*self._on_screen.values(), *self._claims.held_by_others()}
        answered = [pair for pair in pairs if self._own(pair)]
        shared = sum(len(pair.opinions("person")) > 1 for pair in answered)
        is_due = shared < (len(answered) + 1) // SHARED_ONE_IN

        def priority(pair: Pair) -> tuple[bool, bool, bool, bool, int]:
            opinions = len(pair.opinions("person"))
            return (
                pair.id != here,
                pair.id in elsewhere,
                is_due and not opinions,
                not pair.is_waiting,
                opinions,
            )

        return min((pair for pair in pairs if not self._own(pair)), key=priority, default=None)


def _with_html(turns: Turns) -> list[dict[str, str | None]]:
    def rendered(text: str) -> dict[str, str | None]:
        shown = render(marked(text))
        source = f'<p class="aligned">{shown.raw}</p>' if shown.has_markdown else None
        return {"html": shown.formatted or source, "lang": shown.lang}

    return [{**turn, **rendered(turn["text"])} for turn in turns]
