"""Periodic evaluation, the guard and the verdict, for the run of a live trainer."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import TrainerControl

from kleash.data.dumps import Dumped, groups_of
from kleash.data.records import Prompt
from kleash.devices.placement import Placement
from kleash.diagnosis.records import History
from kleash.evaluation.changes import scorer_fingerprints
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import split_held_out
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval, forecast_kl
from kleash.models.language_model import LanguageModel
from kleash.models.lineage import lineage_of
from kleash.models.loader import PolicyLoader, require_same_vocabulary
from kleash.models.mirror import Mirror, trained_weights
from kleash.models.networks import unwrapped
from kleash.models.spec import chat_tokenizer, context_length
from kleash.reporting.reports import write_report
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.files import write_jsonl
from kleash.runs.folder import Run, digest, require_ours
from kleash.runs.layout import METRICS, MODEL, SAMPLES
from kleash.runs.lineage import Lineage, prompt_hash
from kleash.runs.locks import shared_lock
from kleash.runs.rollout_log import RolloutLog, read_rollouts
from kleash.scoring.trainer_rewards import trainer_reward, trainer_weights
from kleash.settings.base import recorded
from kleash.settings.ppo import DEFAULT_ROLLOUTS_MB
from kleash.settings.watch import WatchSettings
from kleash.stages.watching import output, trainers
from kleash.stages.watching.kept import KeptWeights
from kleash.stages.watching.rollouts import rollout_rows, sampled
from kleash.terminal import note, warn
from kleash.world import run_on_rank0

_LOGGED = {"reward": "reward", "judge": "judge", "win": "win_rate", "kl": "kl", "length": "length"}

_TRAINED_ON = "held_out_but_trained_on"

_UNCHECKED = "The trainer's data could not be read, so the verdict holds only if it lacks these prompts."


class Watcher:
    """Every process runs it. Between evaluations it holds nothing on the device."""

    def __init__(self, trainer: Any, settings: WatchSettings) -> None:
        self._trainer = trainer
        self._settings = settings = trainers.with_trainers_settings(trainer, settings)
        self._temperature, path = settings.temperature or 1.0, Path(settings.out).expanduser().absolute()
        output.require_apart(path, Path(trainer.args.output_dir))
        run_on_rank0(lambda: require_ours(path, "watch"))
        self._spec = trainers.describe_policy(trainer, settings)
        self._tokenizer = chat_tokenizer(self._spec, settings)
        self._other_reference = self._load_reference()
        self._prompts = trainers.held_out_prompts(trainer, settings, self._tokenizer)
        own = None
        if getattr(trainer, "reward_funcs", None) and not settings.reward:
            own = trainer_reward(trainer, settings.reward_weights, self._tokenizer, self._prompts[0].prompt)
        self._assessor = output.open_assessor(settings, path, self._tokenizer, own)
        self._assessor.check_rubrics([one.prompt for one in self._prompts])
        if self._assessor.reward is None:
            note("There is no reward, so the guard cannot stop this run, and a regression is called worse.")
        self._data = run_on_rank0(
            lambda: trainers.read_training_data(trainer, self._prompts, self._tokenizer)
        )
        rewards = settings.reward or tuple(getattr(trainer, "reward_funcs", None) or ())
        self.run = Run(path, "watch", recorded(replace(settings, reward=rewards)))
        self.run.is_reopened = True
        self._kept, self._lock = KeptWeights(path), shared_lock(path)
        self._as_given: dict[str, torch.Tensor] = {}
        # By the time training begins, a resume has replaced these with its checkpoint's.
        run_on_rank0(self._remember_start)
        self.stops = self._has_folder = False
        self.rolled_back_model: Path | None = None

    def begin(self) -> None:
        """Start a run, or go back to where the trainer's checkpoint was saved."""
        trainer, settings, run = self._trainer, self._settings, self.run
        step, steps = trainer.state.global_step, max(trainer.state.max_steps, trainer.state.global_step, 1)
        self.stops = self._has_folder = False
        self.rolled_back_model = None
        self._lock = shared_lock(run.path)
        self._spec = replace(self._spec, base=unwrapped(trainer.model, self._spec.flag))
        batch_size = trainers.replies_per_step(trainer)
        schedule = EvalSchedule.for_run(steps, batch_size, settings.eval_every)
        self._take_folder(step, steps, settings.eval_size or schedule.default_size(batch_size))
        resolved, self._every = run.resolved, schedule.every
        if resolved["steps"] != steps:
            schedule = replace(schedule, after=step)
        self._policy, self._start = (
            Mirror.of(self._spec, self._tokenizer, Placement.choose(settings), self._temperature)
            for _ in range(2)
        )
        known = {"steps": steps, "eval_every": schedule.every, "failure": None, **self._policy.resolved}
        run.amend(run.settings, known)

        ancestors = lineage_of(self._spec)
        split = split_held_out(
            self._prompts, self._data.overlap, resolved["eval_size"], settings.seed, ancestors
        )
        self._split, reference = split, self._other_reference or self._start.model
        self._evaluation = PeriodicEval(
            run,
            Evaluator(reference, replace(self._assessor, steps=steps), settings.seed),
            self._generator(self._policy.model),
            self._generator(reference),
            split,
            [schedule],
            starts_off_reference=self._starts_off_reference(),
        )
        self._evaluation.choose_only_among(self._kept.steps)
        self._resumable = self._evaluation.decision.finalists
        self._rollouts = RolloutLog(run, DEFAULT_ROLLOUTS_MB)
        self._last_batch = trainers.latest_rollouts(trainer)
        self._rollouts.rewind(step)
        self._groups = run_on_rank0(lambda: max((row["group"] for row in read_rollouts(run.path)), default=0))
        self._unseen = {one.prompt.key: one for one in self._prompts}
        seen = set(resolved.get(_TRAINED_ON, ()))
        self._note_training_on(one.prompt for one in self._prompts if prompt_hash(one.prompt) in seen)
        self._last_step: int | None = None
        if not self._evaluation.evaluations:
            self._evaluate(0)
        self._heed_guard()

    def after_step(self) -> None:
        step = self._trainer.state.global_step
        if self.stops:
            return
        self._log_rollouts(step)
        if self._evaluation.is_due(step, forecast_kl(step, self._evaluation.evaluations)):
            self._evaluate(step)

    def after_trainers_evaluation(self) -> None:
        """Its replies to `eval_dataset` take the place of the training batch."""
        self._last_batch = trainers.latest_rollouts(self._trainer)

    def after_trainers_checkpoint(self) -> None:
        """A resume from here needs today's finalists, even if later steps displace them."""
        self._resumable = self._evaluation.decision.finalists

    def after_last_step(self) -> None:
        """Another callback may have ended the run between two evaluations."""
        if self._last_step is not None:
            return
        self._last_step = step = self._trainer.state.global_step
        if not self.stops and self._evaluation.evaluations[-1].step < step:
            self._evaluate(step)
        if not self.stops and self._trainer.args.load_best_model_at_end:
            self._kept.save(step, trained_weights(self._spec.base))

    def finish(self) -> output.WatchResult:
        """Export the step that `ppo` would, and judge it on prompts that played no part in choosing it."""
        self.after_last_step()
        run, evaluation, steps = self.run, self._evaluation, self._trainer.state.global_step
        exported = evaluation.decision.best_step if self.stops else steps
        history = History(
            evaluations=tuple(evaluation.evaluations),
            start=evaluation.start,
            exported_step=exported,
            stopped=self.stops,
            watched="trainer",
            caveats=() if self._data.was_read or self._groups else (_UNCHECKED,),
        )
        preface = f"The trainer's own model still has the weights of step {steps}." * self.stops
        self._write_metrics()
        with self._showing(exported, is_live=not self.stops and exported not in self._kept.steps):
            run_on_rank0(lambda: self._policy.export(run.path))
            lineage = self._split.lineage | Lineage(trained_on=self._data.hashes)
            (lineage.picked() if self.stops else lineage).write_into_exports(run.path)
            # The trainer no longer has those weights, so they stay even if the verdict fails.
            self.rolled_back_model = run.path / MODEL if self.stops else None
            ended_by = "guard" if self.stops else "steps"
            evaluation.give_verdict(history, preface, None, steps=steps, ended_by=ended_by)
        self._kept.keep_only({0, *self._resumable})
        return output.finished_result(run, self._settings.fail_on, run.path / MODEL)

    def record_failure(self, failure: str) -> None:
        if not self._has_folder:  # What it holds is an earlier run's.
            return
        output.withdraw_verdict(self.run, keep_export=self.rolled_back_model is not None)
        self.run.resolve(failure=failure)
        write_report(self.run.path)

    def release(self) -> None:
        if self._lock is not None:
            self._lock.release(force=True)

    def _load_reference(self) -> LanguageModel | None:
        settings = self._settings
        if settings.reference is None:
            return None
        loader = PolicyLoader.find(settings.reference, settings, "--reference")
        require_same_vocabulary(loader.spec, self._spec)
        self._tokenizer = self._tokenizer.with_context(context_length(loader.spec.config))
        return replace(loader, tokenizer=self._tokenizer).load_frozen(self._temperature)[0]

    def _remember_start(self) -> None:
        weights = trained_weights(self._spec.base)
        self._as_given = {name: weight.to("cpu", copy=True) for name, weight in weights.items()}

    def _take_folder(self, step: int, steps: int, eval_size: int) -> None:
        run, other, reward = self.run, self._other_reference, self._assessor.reward
        scorers = scorer_fingerprints(self._assessor)
        basis = output.basis_of(
            run,
            self._assessor,
            prompts=digest((one.prompt.key, one.tokens, one.max_new_tokens) for one in self._prompts),
            training_data=sorted(self._data.overlap),
            reference=other and other.fingerprint(),
            source="trainer",
            # As in `ppo`, a function may be fixed between a crash and the resume.
            reward=[scorer.name for scorer in reward.scorers] if reward else None,
            judge=self._assessor.judge is not None,
            reward_weights=self._settings.reward_weights
            or (reward and not self._settings.reward and trainer_weights(self._trainer)),
        )
        changed = output.changed_since(run, basis)
        if step and changed == [] and 0 in self._kept.steps:
            if run.resolved.get("reward_fingerprints") != scorers.get("reward_fingerprints"):
                warn(f"The reward has changed since {run.path} began. Earlier evaluations used the old one.")
            if run_on_rank0((run.path / MODEL).exists):
                place = output.set_aside(run, output.CONCLUSION)
                note(f"The run goes on, so its model and verdict so far were moved to {place}.")
            output.keep_rows(run, SAMPLES, lambda row: row["split"] != "final" and row["step"] <= step)
            self._kept.keep_only(range(step + 1))
        else:
            self._make_room(step, changed)
            resolved = {
                "trainer": type(self._trainer).__name__,
                "policy": self._spec.name,
                "steps": steps,
                "eval_size": eval_size,
                "max_new_tokens": max(one.max_new_tokens for one in self._prompts),
            }
            run.begin(resolved | scorers, basis)
            self._kept.save(
                0, self._as_given if step and self._as_given else trained_weights(self._spec.base)
            )
        self._as_given, self._has_folder = {}, True

    def _starts_off_reference(self) -> bool:
        if self._other_reference is None:
            return False
        with self._showing(0):
            return self._other_reference.fingerprint() != self._start.model.fingerprint()

    def _make_room(self, step: int, changed: list[str] | None) -> None:
        """An earlier run may have kept the only copy of its best weights, so nothing of it is deleted."""
        run = self.run
        if step:
            why = f"{output.listed_flags(changed)} changed" if changed else "it was not watched until now"
            warn(
                f"The trainer resumes at step {step}, but {why}. Evaluation starts again, from its model as "
                "it was when watch was called."
            )
        if changed is not None and any(row["step"] for row in run.read(SAMPLES)):
            note(f"The earlier run in {run.path} was moved to {output.set_aside(run)}.")
        output.clear(run)

    def _generator(self, model: LanguageModel) -> RolloutGenerator:
        return RolloutGenerator(model, self._settings.stop, temperature=self._settings.eval_temperature)

    @contextmanager
    def _showing(self, step: int, is_live: bool = False) -> Iterator[None]:
        """Give the mirrors their weights. Afterwards they share the trainer's, which takes no memory."""
        live = trained_weights(self._spec.base)
        try:
            if self._other_reference is None or not step:
                self._start.show(self._kept.load(0))
            self._policy.show(live if is_live else self._kept.load(step) if step else self._start.parameters)
            yield
        finally:
            self._policy.show(live)
            self._start.show(live)
            if self._policy.model.placement.device.type == "cuda":
                torch.cuda.empty_cache()  # A vLLM beside the trainer has an allocator of its own.

    def _evaluate(self, step: int) -> None:
        evaluation, was_alarmed = self._evaluation, self._evaluation.decision.stop
        with self._showing(step, is_live=step > 0):
            evaluation.evaluate(step)
        if self._settings.guard == "stop":
            if step in evaluation.decision.finalists and step:
                self._kept.save(step, trained_weights(self._spec.base))
            self._kept.keep_only({0, *evaluation.decision.finalists, *self._resumable})
        self._heed_guard()
        self._log_to_trackers(step)
        # Drawing takes seconds, so the extra evaluations wait for the next regular one.
        is_news = step % self._every == 0 or evaluation.decision.stop != was_alarmed
        if is_news and not self.stops and step < self._trainer.state.max_steps:
            self._write_metrics()
            run_on_rank0(lambda: write_report(self.run.path))

    def _heed_guard(self) -> None:
        decision, step = self._evaluation.decision, self._evaluation.evaluations[-1].step
        self.stops = decision.stop and self._settings.guard == "stop"
        self.run.resolve(alarm=f"At step {step}, {decision.reason}." if decision.stop else None)

    def _log_to_trackers(self, step: int) -> None:
        """Not through `trainer.log`, with which TRL would also flush its own metrics and write a dump."""
        trainer, evaluation = self._trainer, self._evaluation
        if step != trainer.state.global_step:
            return
        means = evaluation.evaluations[-1].means(*_LOGGED)
        logs = {f"kleash/{_LOGGED[name]}": mean for name, mean in means.items()}
        logs["kleash/alarm"] = float(evaluation.decision.stop)
        trainer.state.log_history.append({**logs, "step": step})
        trainer.callback_handler.on_log(trainer.args, trainer.state, TrainerControl(), logs)

    def _write_metrics(self) -> None:
        rows = output.metrics_rows(self._trainer.state.log_history)
        run_on_rank0(lambda: write_jsonl(self.run.path / METRICS, rows))

    def _log_rollouts(self, step: int) -> None:
        batch: list[Dumped] = trainers.latest_rollouts(self._trainer)
        if batch == self._last_batch:  # One batch may serve several steps.
            return
        self._last_batch, groups = batch, groups_of(batch)
        self._note_training_on(group[0].reply.prompt for group in groups)
        kept = sampled(groups)
        self._rollouts.append(rollout_rows(kept, trainer_weights(self._trainer), step, self._groups))
        self._groups += len(kept)

    def _note_training_on(self, prompts: Iterable[Prompt]) -> None:
        """A stream's prompts are known only as they come. The verdict doubts those in `Split.train`."""
        if not self._data.was_read and (keys := {one.key for one in prompts} & self._unseen.keys()):
            if not self._split.train:
                warn('The trainer has trained on held-out prompts, so the verdict may not be "improved".')
            self._split.train.extend(map(self._unseen.pop, keys))
            self.run.resolve(**{_TRAINED_ON: sorted(prompt_hash(one.prompt) for one in self._split.train)})
