"""The end of a ppo run: export the right step, and give the verdict on it."""

from kleash.diagnosis.records import History, TrainingRecord, read_evaluations
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.holdout import Split
from kleash.evaluation.periodic import read_start, revise_verdict
from kleash.models.loader import Policies
from kleash.runs.extension import describe_extension
from kleash.runs.folder import Run
from kleash.runs.layout import METRICS, SAMPLES, VERDICT
from kleash.runs.lineage import Lineage
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_data import PPOData
from kleash.stages.ppo_loop import EndedBy, PPOLoop
from kleash.training.checkpoints import last_state
from kleash.world import run_on_rank0


def finish(loop: PPOLoop, ended_by: EndedBy, policies: Policies, data: PPOData, lineage: Lineage) -> None:
    """Export the right step's policy, and judge it on prompts that played no part in choosing that step."""
    settings, evaluation = loop.trainer.settings, loop.evaluation
    steps = exported = loop.checkpoints.step
    if ended_by == "guard":
        exported = evaluation.decision.best_step
        if exported == 0:
            policies.trainable.reset_to_base(policies.start.network)
        else:
            loop.checkpoints.load_weights(exported)
    elif ended_by == "max-kl":
        exported = steps - 1
        loop.previous.restore()
    # After an extension, this is the verdict of the model that is about to be replaced.
    run_on_rank0(lambda: (loop.run.path / VERDICT).unlink(missing_ok=True))
    trained_on = [one.prompt for one in loop.trainer.prompts] + [one.prompt for one in data.demonstrations]
    export = policies.export(loop.run.path, trained_on)
    (lineage.picked() if ended_by == "guard" else lineage).write_into_exports(loop.run.path)

    history = _history(loop.run, settings, ended_by, exported, loop.state.beta)
    preface = _preface(loop.run, settings, ended_by, steps)
    evaluation.give_verdict(history, preface, export, steps=steps, ended_by=ended_by)


def judge_again(run: Run, settings: PPOSettings, assessor: Assessor, split: Split) -> None:
    """The verdict of a finished run that has been given a judge. Its model stays as it is."""
    result = run.result or {}
    # With its checkpoints gone, the last step's beta is the nearest to the one that the run ended with.
    ended_by, beta = result["ended_by"], (last_state(run) or (run.read(METRICS) or [{}])[-1]).get("beta")
    history = _history(run, settings, ended_by, result["exported_step"], beta)
    revise_verdict(run, history, assessor, split, _preface(run, settings, ended_by, result["steps"]))


def _history(
    run: Run, settings: PPOSettings, ended_by: EndedBy, exported: int, beta: float | None
) -> History:
    rows = run.read(SAMPLES)
    return History(
        evaluations=tuple(
            one for one in read_evaluations(rows) if ended_by == "guard" or one.step <= exported
        ),
        start=read_start(rows),
        exported_step=exported,
        stopped=ended_by == "guard",
        beta=beta,
        target_kl=run.resolved["target_kl"],
        training=_training_record(run, settings, ended_by),
    )


def _preface(run: Run, settings: PPOSettings, ended_by: EndedBy, steps: int) -> str:
    lines = [describe_extension(run)]
    if ended_by == "max-kl":
        lines.append(
            f"Step {steps} went past --max-kl {settings.max_kl:g}, so step {steps - 1} was exported."
        )
    elif ended_by == "callback":
        lines.append(f"A callback ended the run after step {steps} of {settings.steps}.")
    return "\n".join(filter(None, lines))


def _training_record(run: Run, settings: PPOSettings, ended_by: EndedBy) -> TrainingRecord:
    resolved = run.resolved
    return TrainingRecord(
        metrics=run.read(METRICS),
        steps=settings.steps,
        batch_size=settings.batch_size,
        lr=resolved["lr"],
        group_size=settings.group_size,
        reward_scale=resolved.get("reward_deviation", 1.0),
        ended_by_max_kl=settings.max_kl if ended_by == "max-kl" else None,
        adapted_defaults=resolved.get("adapted_defaults", {}),
    )
