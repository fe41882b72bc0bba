"""A larger --steps extends a ppo run: the lengths that a run has been given, and when it can be extended."""

import shutil
from dataclasses import dataclass
from itertools import pairwise

from kleash.errors import InputError
from kleash.runs.files import atomic, read_json
from kleash.runs.folder import Run
from kleash.runs.layout import EARLIER_VERDICTS, VERDICT
from kleash.runs.refusals import new_run_from, quoted
from kleash.terminal import note
from kleash.world import rank0_only


class CannotExtend(InputError):
    def __init__(self, message: str, steps: int = 0) -> None:
        super().__init__(message)
        self.steps = steps
        """The --steps with which the run finished."""


@dataclass(frozen=True)
class StepPlan:
    """Each --steps that a run has been given, in order. The steps up to each of them are one segment.

    A segment's schedules do not depend on later ones. So it makes no difference when a run was extended.
    """

    ends: tuple[int, ...]

    @property
    def first(self) -> int:
        return self.ends[0]

    @property
    def segments(self) -> list[range]:
        return [range(start + 1, end + 1) for start, end in pairwise((0, *self.ends))]

    def lr_position(self, step: int, warmup: int) -> tuple[int, int, int]:
        """The step within its segment, that segment's length, and its warmup: each has a whole LR schedule.

        Only the first warms up, since afterwards Adam has its moments.
        """
        segment = next(segment for segment in self.segments if step in segment)
        return step - segment.start + 1, len(segment), warmup if segment.start == 1 else 0


def _stored_plan(run: Run) -> StepPlan:
    return StepPlan((*run.resolved.get("earlier_steps", ()), run.stored_settings["steps"]))


@rank0_only
def plan_steps(run: Run, steps: int) -> StepPlan:
    """The plan that --steps asks for. Nothing is written, and a change that cannot be made is refused."""
    if not run.has_progress:
        return StepPlan((steps,))
    stored = _stored_plan(run)
    plan = StepPlan((*(end for end in stored.ends if end < steps), steps))
    if steps > stored.ends[-1]:
        _require_extendable(run)
    elif steps < stored.ends[-1]:
        # An extension can be taken back for as long as none of its steps has been saved.
        shared = max((end for end in stored.ends if end <= steps), default=0)
        if run.result is not None or run.saved_steps[-1] > shared:
            run.require_unchanged(["steps"])
    return plan


def is_extended(run: Run, plan: StepPlan) -> bool:
    """Whether this command gives a finished run more steps."""
    return run.result is not None and plan != _stored_plan(run)


def _require_extendable(run: Run) -> None:
    if (result := run.result) is None:
        return
    stored = run.stored_settings
    if result["ended_by"] == "guard":
        reason = f"the guard stopped it at step {result['steps']}, and more steps would be hacked too"
        change = ", with a better --reward, a higher --beta, a lower --target-kl or --guard watch"
    elif result["ended_by"] == "max-kl":
        reason = f"step {result['steps']} went past --max-kl {stored['max_kl']:g}"
        change = ", with a higher --max-kl"
    elif not run.saved_steps:
        reason, change = "its checkpoints, which held the optimizer's state, are gone", ""
    else:
        return
    raise CannotExtend(
        f"{run.path} cannot be extended: {reason}. To train on from its model{change}, start a new run: "
        f"pass {new_run_from(run.path, 'ppo', stored)}. "
        f"To use the run as it is, pass --steps {stored['steps']}.",
        stored["steps"],
    )


@rank0_only
def record_plan(run: Run, plan: StepPlan) -> None:
    """Commit to the plan, in one write. Call it once a checkpoint has loaded, and the run is unfinished."""
    stored = _stored_plan(run)
    if plan == stored:
        return
    resolved: dict[str, object] = {"earlier_steps": plan.ends[:-1]}
    if (run.path / VERDICT).exists():
        step = resolved["extended_from"] = read_json(run.path / VERDICT, exported_step=int)["exported_step"]
        with atomic(run.path / EARLIER_VERDICTS / f"step-{step:06d}.json") as copy:
            shutil.copyfile(run.path / VERDICT, copy)
    run.amend({"steps": plan.ends[-1]}, resolved)
    if plan.ends[-1] > stored.ends[-1]:
        note(f"Extending {run.path} from {stored.ends[-1]} to {plan.ends[-1]} steps.")


@rank0_only
def describe_extension(run: Run) -> str:
    """For the summary of a run that had finished once: what it gave then, and how to get that model."""
    step = run.resolved.get("extended_from")
    earlier = run.path / EARLIER_VERDICTS / f"step-{step or 0:06d}.json"
    if not run.resolved.get("earlier_steps") or not earlier.exists():
        return ""
    return (
        f"Extended from step {step}, whose verdict was {read_json(earlier, verdict=str)['verdict']}. "
        f"For that model: kleash export {quoted(run.path)} --step {step} --out DIR"
    )
