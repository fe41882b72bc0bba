"""`kleash watch`: the guard, the curves and the verdict for a run that another trainer makes."""

import os
from pathlib import Path

from kleash.errors import InputError
from kleash.runs.rerun import open_rerunnable
from kleash.settings.base import command
from kleash.settings.watch import WatchSettings
from kleash.stages.watching.dumps import watch_dumps
from kleash.stages.watching.folders import look_in, spaced, training_dumps
from kleash.stages.watching.output import WatchResult, finished_result, require_apart
from kleash.terminal import warn


@command(WatchSettings)
def watch(settings: WatchSettings) -> WatchResult:
    """Guard a transformers or TRL trainer as it trains, or judge a folder of checkpoints or rollout dumps."""
    source = settings.source
    if isinstance(source, str | os.PathLike):
        return _watch_folder(Path(source).expanduser(), settings)
    if not (hasattr(source, "add_callback") and hasattr(source, "args")):
        raise InputError(
            f"watch was given a {type(source).__name__}. Give a transformers or TRL trainer, or a folder of "
            "checkpoints or rollout dumps. To compare two models, use kleash.audit."
        )
    from kleash.stages.watching.live import watch_trainer  # Imported late: dumps need no torch.

    return watch_trainer(source, settings)


def _watch_folder(folder: Path, settings: WatchSettings) -> WatchResult:
    if settings.guard == "stop":
        raise InputError(
            "--guard stop would do nothing, since a folder has no trainer to stop. Pass --fail-on hacked, "
            "and stop the trainer when the exit code is 3."
        )
    require_apart(Path(settings.out).expanduser(), folder)
    checkpoints, dumps = look_in(folder, wants_checkpoints=settings.prompts is not None)
    with open_rerunnable("watch", settings) as run:
        if checkpoints:
            from kleash.stages.watching.checkpoints import watch_checkpoints

            trained_on = training_dumps(dumps, checkpoints)
            watch_checkpoints(run, spaced(checkpoints, settings.eval_every), trained_on, settings)
        else:
            watch_dumps(run, spaced(dumps, settings.eval_every), settings)
        result = finished_result(run, settings.fail_on)
    result.model = checkpoints.get(result.best_step or -1)
    if checkpoints and result.best_step and result.model is None:
        warn(
            f"Step {result.best_step} was the best, but its checkpoint is no longer in {folder}. Have the "
            "trainer keep more checkpoints."
        )
    return result
