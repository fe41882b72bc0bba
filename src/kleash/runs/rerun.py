"""Commands that compute their result again in a finished folder, and keep the earlier one if they fail."""

import shutil
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from copy import copy
from typing import Any

from kleash.runs.files import PARTIAL, writing
from kleash.runs.folder import Run, open_run
from kleash.runs.interrupts import uninterrupted
from kleash.runs.layout import RECORD, RESULT


def open_rerunnable(command: str, settings: Any) -> AbstractContextManager[Run]:
    """Like `open_run`, but a finished run is reopened: a reward's code or a server may have changed unseen.

    The earlier files stay until the caller replaces them, so it calls `begin` only when it has its result.
    """
    return open_run(command, settings, reopen=True)


def claim(run: Run) -> None:
    """Mark a new folder as this command's before anything else is kept there, such as a judge's answers."""
    if not (run.path / RECORD).exists():
        run.begin({}, {})


@contextmanager
def replacing(run: Run) -> Iterator[Run]:
    """Yield the run in a temporary folder, whose files replace the run's own once all are written."""
    claim(run)
    staged, partial = copy(run), run.path / f".next{PARTIAL}"
    staged.path = partial / run.path.resolve().name  # A report is titled after its folder.
    with uninterrupted(), writing(run.path):
        shutil.rmtree(partial, ignore_errors=True)
        try:
            staged.path.mkdir(parents=True)
            shutil.copyfile(run.path / RECORD, staged.path / RECORD)
            yield staged
            (run.path / RESULT).unlink(missing_ok=True)
            for file in sorted(staged.path.iterdir(), key=lambda file: file.name == RESULT):
                file.replace(run.path / file.name)
        finally:
            shutil.rmtree(partial, ignore_errors=True)
