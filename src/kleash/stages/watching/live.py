"""The callback through which `watch` follows a trainer. If the watcher fails, training goes on."""

import os
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import partial
from typing import Any

from transformers import TrainerCallback

from kleash.errors import KleashError, brief
from kleash.settings.watch import WatchSettings
from kleash.stages.watching.isolation import isolated, trainers_world
from kleash.stages.watching.output import WatchResult
from kleash.stages.watching.watcher import Watcher
from kleash.terminal import note, warn
from kleash.world import use_world


def watch_trainer(trainer: Any, settings: WatchSettings) -> WatchResult:
    """Bad input is refused now, before any training."""
    callback = WatchCallback(trainer, settings)
    # A notebook's cell may be run twice.
    for earlier in [one for one in trainer.callback_handler.callbacks if isinstance(one, WatchCallback)]:
        trainer.remove_callback(earlier)
    trainer.add_callback(callback)
    return callback.result


class WatchCallback(TrainerCallback):  # type: ignore[misc]
    def __init__(self, trainer: Any, settings: WatchSettings) -> None:
        self._processes = trainers_world()
        self._isolated = partial(isolated, self._processes, trainer.args.device)
        with self._isolated():
            self._watcher = Watcher(trainer, settings)
        self.result = WatchResult(out=self._watcher.run.path)
        self._is_active = False

    def on_train_begin(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._is_active = True
        self._become(WatchResult(out=self.result.out))
        self._attempt(self._watcher.begin, state, control)

    def on_step_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempt(self._watcher.after_step, state, control)

    def on_evaluate(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempt(self._watcher.after_trainers_evaluation, state, control)

    def on_save(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempt(self._watcher.after_trainers_checkpoint, state, control)

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        # The trainer's summary comes before its trackers close, and before it loads its own best model.
        if "train_runtime" in (logs or ()):
            self._attempt(self._watcher.after_last_step, state, control)

    def on_train_end(self, args: Any, state: Any, control: Any, **_: Any) -> None:
        self._attempt(lambda: self._become(self._watcher.finish()), state, control)
        self._is_active = False
        with use_world(self._processes):
            self._watcher.release()
            note(str(self.result))

    def _attempt(self, work: Callable[[], None], state: Any, control: Any) -> None:
        if not self._is_active:
            return
        try:
            with self._isolated():
                work()
        except Exception as error:  # A reward, a judge, the disk or the device can fail in any way.
            self._is_active = False
            self._give_up(error, state.global_step)
        else:
            control.should_training_stop |= self._watcher.stops

    def _give_up(self, error: Exception, step: int) -> None:
        cause = str(error) if isinstance(error, KleashError) else f"{brief(error)}."
        failure = f"Watching failed at step {step}, so this run is not guarded and has no verdict. {cause}"
        if model := self._watcher.rolled_back_model:
            failure = (
                f"The guard stopped this run at step {step} and exported its best step, but judging that "
                f"failed, so there is no verdict. {cause}"
            )
        self._become(WatchResult(out=self.result.out, model=model, exit_code=1, _summary=failure))
        if not self._processes.is_rank0:
            return
        if os.environ.get("KLEASH_TRACEBACK", "0") not in ("", "0"):
            traceback.print_exception(error)
        warn(failure if model else f"{failure}\nTraining goes on.")
        with suppress(Exception):  # The failure may be that nothing can be written.
            self._watcher.record_failure(failure)

    def _become(self, result: WatchResult) -> None:
        """The caller holds the result from before training."""
        for field in fields(result):
            setattr(self.result, field.name, getattr(result, field.name))
