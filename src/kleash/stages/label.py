"""`kleash label`: people compare pairs, on a local page or in tools of their own."""

import getpass
from contextlib import closing, suppress
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

from kleash.errors import InputError
from kleash.labelling.answers import import_answers
from kleash.labelling.conversion import copy_pairs, open_in_place
from kleash.labelling.export import check_export, export
from kleash.labelling.server import LOOPBACK, open_server
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile
from kleash.labelling.tally import tally
from kleash.runs.files import as_plain
from kleash.runs.output import checked_output
from kleash.settings.base import command
from kleash.settings.inference import LabelSettings
from kleash.terminal import note, printable


@dataclass(frozen=True, kw_only=True)
class LabelResult:
    file: Path
    """Where the labels are. It goes straight into `reward`, `dpo` and `check`."""
    labels: dict[str, Any]
    """How many `pairs` there are and are `waiting`, the `labellers`, and their `agreement`."""
    _text: str = field(repr=False)

    def __str__(self) -> str:
        return printable(self._text)


@command(LabelSettings)
def label(settings: LabelSettings) -> LabelResult:
    """Serve a page for labelling pairs, until Ctrl-C. Or send the pairs out, or take answers in."""
    sheet = None if settings.export is None else Path(settings.export).expanduser()
    if sheet is not None:
        check_export(sheet)
    file = _open(settings)
    pairs = file.pairs()
    preface = ""
    if sheet is not None:
        preface = export(pairs, sheet)
    elif settings.answers is not None:
        preface = import_answers(file, settings.answers, settings.name, settings)
    else:
        _serve(file, settings.name or _login_name(), settings.port)
    labels = tally(file.required_pairs())
    lines = [preface, f"Labels: {file.path}", *(f"  {name:<10} {text}" for name, text in labels.lines())]
    return LabelResult(file=file.path, labels=as_plain(asdict(labels)), _text="\n".join(filter(None, lines)))


def _open(settings: LabelSettings) -> LabelFile:
    if settings.out is not None:
        file = LabelFile(checked_output(settings.out, settings.file))
        copy_pairs(settings.file, settings, file)
        return file
    return open_in_place(settings.file, settings, to_write=settings.export is None)


def _login_name() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):
        raise InputError("Each label says who gave it, and you have no login name. Pass --name.") from None


def _serve(file: LabelFile, name: str, port: int | None) -> None:
    session = Session(file, name)
    with closing(session), open_server(session, port) as server, suppress(KeyboardInterrupt):
        print(f"http://{LOOPBACK}:{server.port}/", flush=True)
        note(f"Open that page to label {file.path} as {name}. Each answer is saved at once; Ctrl-C ends.")
        server.serve_forever()
