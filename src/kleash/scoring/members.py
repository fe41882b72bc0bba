"""An ensemble's folder: `model/` holds the averaged parameters, and `members/` the separate members."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.errors import InputError, brief
from kleash.runs.files import read_json
from kleash.runs.layout import MEMBERS, MODEL
from kleash.scoring.ensemble import Scale

MANIFEST = "ensemble.json"
START = "start"
"""Under LoRA, the folder of the base model that every member's adapter applies to."""


@dataclass(frozen=True)
class Members:
    folder: Path
    scale: Scale
    fingerprint: str
    """The fingerprint of the averaged parameters."""

    @property
    def folders(self) -> Sequence[Path]:
        return [self.folder / str(number) for number in range(1, len(self.scale.factors) + 1)]


def members_of(spec: Any) -> Members | None:
    """None unless the SPEC is the folder of a `reward` run with several members."""
    if not isinstance(spec, str | os.PathLike):
        return None
    path = Path(spec).expanduser() / MEMBERS / MANIFEST
    if not os.path.isfile(path):  # noqa: PTH113 (Path.is_file raises on a name that is too long.)
        return None
    manifest = read_json(path)
    try:
        factors, offsets = ([float(value) for value in manifest[name]] for name in ("factors", "offsets"))
        if len(factors) != len(offsets) or len(factors) < 2:
            raise ValueError("it needs a factor and an offset for each of two or more members")
        return Members(path.parent, Scale(factors, offsets), str(manifest["fingerprint"]))
    except (KeyError, TypeError, ValueError) as error:
        raise InputError(
            f"{path} is damaged ({brief(error)}). Restore it, or fit the reward again."
        ) from None


def ensemble_containing(place: Any) -> Members | None:
    """The ensemble whose average, member or start this model folder is."""
    if not isinstance(place, str):
        return None
    path = Path(place)
    if path.name == MODEL:
        return members_of(path.parent)
    return members_of(path.parent.parent) if path.parent.name == MEMBERS else None
