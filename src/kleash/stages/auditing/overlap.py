"""Which prompts a kleash run has already used."""

import os
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.data.records import Prompt
from kleash.runs.files import read_json, read_jsonl
from kleash.runs.folder import ADAPTER, MODEL, RESULT, SAMPLES, TRAINED_PROMPTS, digest


@dataclass(frozen=True)
class UsedPrompts:
    """Texts of prompts."""

    trained_on: frozenset[str] = frozenset()
    chose_checkpoint: frozenset[str] = frozenset()


def prompts_used_by(model: Any, given: Sequence[Prompt]) -> UsedPrompts:
    """Nothing is known unless `model` is a finished run, or the export in one."""
    if not isinstance(model, str | os.PathLike):
        return UsedPrompts()
    folder = Path(model).expanduser()
    folder = folder.parent if folder.name in (MODEL, ADAPTER) else folder
    if not (folder / RESULT).is_file() or not (folder / TRAINED_PROMPTS).is_file():
        return UsedPrompts()
    digests = set(read_json(folder / TRAINED_PROMPTS, digests=list)["digests"])
    was_chosen = read_json(folder / RESULT).get("ended_by") == "guard"
    watched = {
        row["prompt"] for row in read_jsonl(folder / SAMPLES) if was_chosen and row["split"] == "watch"
    }
    return UsedPrompts(frozenset(p.text for p in given if digest([p.key]) in digests), frozenset(watched))
