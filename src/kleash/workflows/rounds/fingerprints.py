"""Fingerprints of models and judges by their content, without loading any weights."""

import functools
import inspect
import os
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from transformers.utils import cached_file

from kleash.errors import InputError
from kleash.models.finding import find_model
from kleash.models.heads import own_class, value_head
from kleash.models.implicit_reward import stored_floor
from kleash.models.places import split_revision
from kleash.models.spec import ModelSpec
from kleash.models.weights import fingerprint
from kleash.runs.files import file_digest
from kleash.runs.folder import digest
from kleash.runs.layout import LINEAGE, MODEL
from kleash.scoring.classifiers import label_column
from kleash.scoring.formats import Formatting
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.importing import load_function
from kleash.scoring.judges import judge_name, open_judge
from kleash.scoring.members import MANIFEST, MEMBERS
from kleash.scoring.specs import find_scorer
from kleash.settings.base import is_chat_model
from kleash.settings.shared import Judging

# Smaller files are read every time, since two edits can fall in one tick of a file system's clock.
_MIN_BYTES_TO_MEMOIZE = 20_000_000


@dataclass(frozen=True)
class Fingerprinted:
    """A model or judge as the recipe gives it, with a fingerprint of its content."""

    value: Any
    fingerprint: str
    name: str = ""
    """For a judge, the name under which a label file records it."""


class Fingerprints:
    def __init__(self, memo: dict[str, Any]) -> None:
        self._memo = memo

    def exported(self, run: Path) -> Fingerprinted:
        """What a stage exported."""
        manifest = run / MEMBERS / MANIFEST
        return Fingerprinted(
            run, digest([self._folder(run / MODEL), manifest.is_file() and self._file(manifest)])
        )

    def model(self, value: Any, source: ModelSpec) -> Fingerprinted:
        if not isinstance(source.base, str):
            parts = [fingerprint(source.base), sorted(source.tokenizer.get_vocab().items())]
            return Fingerprinted(value, digest([*parts, source.tokenizer.chat_template]))
        return Fingerprinted(value, digest(map(self._place, (source.base, *source.adapters))))

    def judge(self, spec: Any, settings: Judging) -> Fingerprinted:
        """This also finds what is wrong with the SPEC, short of calling it."""
        if is_chat_model(spec):
            judge = open_judge(spec, settings, None)
            return Fingerprinted(spec, digest([judge.fingerprint]), judge.name)
        found = find_scorer(spec, settings, Formatting("--judge"))
        if isinstance(found, tuple):
            source = find_model(found[0], "--judge", settings.trust_remote_code)
            column = None
            # These may bring a head whose labels the config does not know.
            if not (source.adapters or own_class(source) or value_head(source) or stored_floor(source)):
                kinds = source.config.architectures or []
                if kinds and not any(kind.endswith("Classification") for kind in kinds):
                    raise InputError(f"--judge {source.name} is a {kinds[0]}. Give a sequence classifier.")
                column = label_column(source.config, found[1], f"--judge {source.name}")
            label = found[1] if column is None else column
            name = source.title + (f":{found[1]}" if found[1] else "")
            return Fingerprinted(spec, digest([self.model(spec, source).fingerprint, label]), name)
        if not isinstance(found, FunctionScorer):
            return Fingerprinted(spec, digest([found.version]), found.name)
        if callable(spec):
            code = digest([found.name, found.version, _bound_values(spec)])
            # Stored stages know a callable by its code. What it holds counts once that has changed.
            first_seen = self._memo.setdefault(f"judge {code}", found.fingerprint)
            content = code if first_seen == found.fingerprint else found.fingerprint
            return Fingerprinted(spec, content, judge_name(spec, found))
        # The whole file, since a function's helpers and constants are part of what it does.
        place, _, name = os.fspath(spec).rpartition(":")
        file = self._code(place, load_function(place, name, "--judge"))
        return Fingerprinted(spec, digest([name, file]), judge_name(spec, found))

    def _code(self, place: str, function: Callable[..., Any]) -> str | None:
        if place.endswith(".py"):
            return self._file(Path(place))
        with suppress(TypeError):
            return self._file(Path(inspect.getfile(function)))
        return place

    def _place(self, place: str) -> str:
        if Path(place).is_dir():
            return self._folder(Path(place))
        # A hub's files are cached in a folder named after their revision.
        name, revision = split_revision(place)
        for file in ("config.json", "adapter_config.json"):
            with suppress(OSError):
                cached = cached_file(name, file, revision=revision, local_files_only=True)
                return f"{name}@{Path(cached).parent.name}"
        return place

    def _folder(self, folder: Path) -> str:
        files = sorted(path for path in folder.glob("[!.]*") if path.is_file() and path.suffix != ".md")
        return digest((path.name, self._file(path)) for path in files if path.name != LINEAGE)

    def _file(self, path: Path) -> str:
        status = path.stat() if path.is_file() else None
        if status is None or status.st_size < _MIN_BYTES_TO_MEMOIZE:
            return file_digest(path)
        key = digest(["file", str(path), status.st_size, status.st_mtime_ns, status.st_ino])
        if key not in self._memo:
            self._memo[key] = file_digest(path)
        return self._memo[key]


def _bound_values(function: Any) -> list[Any]:
    """A partial's plain arguments. Other objects have no representation that is stable across runs."""
    if not isinstance(function, functools.partial):
        return []
    bound = [*enumerate(function.args), *sorted(function.keywords.items())]
    return [(key, value) for key, value in bound if isinstance(value, str | int | float | None)]
