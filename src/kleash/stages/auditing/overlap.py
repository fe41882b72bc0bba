"""Audit a model that kleash trained on the prompts that its runs held out."""

import os
from dataclasses import replace
from pathlib import Path

from kleash.data.records import Prompt
from kleash.data.sources.location import parse_location
from kleash.evaluation.holdout import are_enough_for_a_verdict
from kleash.runs.files import read_json
from kleash.runs.layout import RECORD, run_around
from kleash.runs.lineage import Lineage
from kleash.settings.inspection import AuditSettings
from kleash.terminal import note, warn


def unused_prompts(prompts: dict[str, Prompt], lineage: Lineage) -> dict[str, Prompt]:
    """Without those that the new model's runs have used, unless too few would be left."""
    fresh = {
        text: prompt
        for text, prompt in prompts.items()
        if not (lineage.was_trained_on(prompt) or lineage.chose_with(prompt))
    }
    if len(fresh) == len(prompts):
        return prompts
    count = len(prompts) - len(fresh)
    used = f"The run of --after, or one before it, has used {count} of these {len(prompts)} prompts"
    if are_enough_for_a_verdict(fresh, prompts):
        note(f"{used}. They are left out.")
        return fresh
    warn(f'{used}. Give other prompts, or the verdict cannot be "improved".')
    return prompts


def lineage_caveats(lineage: Lineage) -> list[str]:
    """The prompts are the user's own choice, and audit is the only way left to verify such a model."""
    if lineage.is_complete:
        return []
    return [
        "--after comes from a run whose prompts are not on record. "
        "The verdict holds only if that run did not train on these prompts."
    ]


def with_prompts_of_the_run(settings: AuditSettings) -> AuditSettings:
    """If --after is from a ppo run whose file of prompts is still there, that file becomes --prompts."""
    if not isinstance(settings.after, str | os.PathLike):
        return settings
    if (run := run_around(Path(settings.after).expanduser())) is None:
        return settings
    stored = read_json(run / RECORD, settings=dict)["settings"]
    source = stored.get("eval_prompts") or stored.get("prompts")
    if not isinstance(source, str) or not os.path.exists(parse_location(source).path):  # noqa: PTH110
        return settings
    note(f"There is no --prompts, so the prompts are those that {run} held out from {source}.")
    reading = {
        name: getattr(settings, name) or stored[name] for name in ("columns", "encoding", "skip_bad_rows")
    }
    return replace(settings, prompts=source, **reading)
