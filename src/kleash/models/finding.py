"""Find the model that a user names, in any of the forms that a command takes."""

import os
from dataclasses import replace
from pathlib import Path
from typing import Any

from kleash.models.checkpoint import StoredRun, checkpoint_of, is_checkpoint
from kleash.models.spec import ModelSpec, describe_model, usable_tokenizer
from kleash.runs.folder import Rules
from kleash.runs.layout import run_around


def find_model(
    model: Any, flag: str, trust_remote_code: bool, tokenizer: Any = None, rules: Rules = Rules.CURRENT
) -> ModelSpec:
    """A checkpoint comes as a loaded model, so that nothing later can take its run's start for it."""
    if isinstance(model, tuple):
        model, tokenizer = model
    if not isinstance(model, str | os.PathLike) or not is_checkpoint(path := Path(model).expanduser()):
        spec = describe_model(model, flag, trust_remote_code, tokenizer, rules)
        for adapter in map(Path, spec.adapters):
            if folder := run_around(adapter):
                StoredRun.open(folder).check_adapter(spec)
        return spec
    run, step = checkpoint_of(path, flag)
    spec = run.checkpoint(step, flag, trust_remote_code)
    spec.base.name_or_path = spec.config.name_or_path = ""  # It is no longer the model of that name.
    if tokenizer is not None:
        spec = replace(spec, tokenizer=usable_tokenizer(tokenizer, flag, trust_remote_code))
    return replace(spec, name=str(run.kept[step]), rules=rules)
