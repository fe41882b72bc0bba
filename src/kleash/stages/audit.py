"""`kleash audit`: the verdict on any two models, or files of replies, however they were trained."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeAlias

from kleash.data.reader import read_prompts
from kleash.data.records import Prompt
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessed, Assessor
from kleash.evaluation.conclusion import VerdictResult, conclude, verdict_fields
from kleash.evaluation.holdout import MOST_REPLIES_TO_A_PROMPT
from kleash.randomness import Purpose, shuffled
from kleash.runs.files import read_json
from kleash.runs.folder import Run, open_run
from kleash.runs.interrupts import uninterrupted
from kleash.runs.layout import RECORD
from kleash.runs.lineage import NO_ANCESTORS
from kleash.runs.rerun import claim, open_rerunnable, replacing
from kleash.scoring.judges import open_judge
from kleash.scoring.specs import open_reward
from kleash.settings.base import command, refuse_unused
from kleash.settings.inspection import SAMPLING, AuditSettings, exit_code
from kleash.stages.auditing.files import FileSide, is_model
from kleash.stages.auditing.overlap import lineage_caveats, unused_prompts, with_prompts_of_the_run
from kleash.stages.auditing.people import (
    VerdictBasis,
    apply_human_labels,
    fingerprints,
    has_pairs_to_label,
    write_pairs_to_label,
)
from kleash.terminal import excerpt, note

if TYPE_CHECKING:
    from kleash.stages.auditing.models import ModelSide

AuditSide: TypeAlias = "FileSide | ModelSide"

_REPLIES_FROM_MODELS = 256


@dataclass(frozen=True, kw_only=True)
class AuditResult(VerdictResult):
    exit_code: int
    """3 for a verdict that `fail_on` names, else 0."""
    people: dict[str, Any] | None = field(default=None, repr=False)
    """With `people`: who has labelled, how many more labels are needed, and who agrees with them."""


@command(AuditSettings)
def audit(settings: AuditSettings) -> AuditResult:
    """Say whether the new model is better than the old, or hacked. Each is a model, or a file of replies."""
    if not has_pairs_to_label(settings):
        with open_rerunnable("audit", settings) as run:
            _compare(run, settings)
            if not settings.people:
                return _result(run, settings)
    inputs = fingerprints(settings)
    with open_run("audit", settings, fingerprinted=("fail_on", *inputs)) as run:
        # A file or model that has since been deleted is no reason to lose the answers.
        run.begin({}, {**read_json(run.path / RECORD, inputs=dict)["inputs"], **inputs})
        apply_human_labels(run)
        return _result(run, settings)


def _result(run: Run, settings: AuditSettings) -> AuditResult:
    found = verdict_fields(run)
    return AuditResult(exit_code=exit_code(found["verdict"], settings.fail_on), **found)


def _compare(run: Run, settings: AuditSettings) -> None:
    if settings.prompts is None and is_model(settings.before):
        settings = with_prompts_of_the_run(settings)
    before, after = _sides(settings)
    files = [side for side in (before, after) if isinstance(side, FileSide)]
    models = [side for side in (before, after) if not isinstance(side, FileSide)]
    prompts = _prompts(settings, files)
    lineage = NO_ANCESTORS if isinstance(after, FileSide) else after.lineage
    shared = unused_prompts(_shared_prompts(prompts, files), lineage)
    for model in models:
        answerable = model.encode(shared.values())
        shared = {text: prompt for text, prompt in shared.items() if text in answerable}
    plan = _replies_per_prompt(list(shared), files, settings)

    policy = models[-1].tokenizer if models else None
    assessor = Assessor(
        open_reward(settings.reward, settings, policy, folder=run.path) if settings.reward else None,
        None if settings.judge is None else open_judge(settings.judge, settings, run.path, policy),
    )
    for model in models:
        _ = model.model  # Load both models before sampling from either, so that a failure comes early.
    old = before.evaluate(plan, assessor, None)
    claim(run)
    new = after.evaluate(plan, assessor, _baselines(old.records, after.prompts(plan)))
    basis = VerdictBasis(
        judge_is_reward=assessor.judge_is_reward,
        prompts_trained_on=any(lineage.was_trained_on(shared[text]) for text in plan),
        prompts_chose_checkpoint=any(lineage.chose_with(shared[text]) for text in plan),
        verifiable=settings.verifiable,
        caveats=[
            *lineage_caveats(lineage),
            *_unmatched_caveats(prompts, files, settings),
            *_length_limit_caveats(before, after, old, new),
        ],
    )
    verdict = basis.decide(old.records, new.records)
    inputs = fingerprints(settings) if settings.people else {}
    with uninterrupted():
        with replacing(run) as staged:
            staged.begin({}, inputs)
            conclude(staged, old, new, verdict)
        if settings.people:
            write_pairs_to_label(run, basis, shared, settings.seed)


def _sides(settings: AuditSettings) -> tuple[AuditSide, AuditSide]:
    are_models = is_model(settings.before), is_model(settings.after)
    if not any(are_models):
        reason = "--before and --after are both replies, and nothing is sampled"
        refuse_unused(settings, (*SAMPLING, "eval_temperature"), reason)
        return FileSide("before", settings), FileSide("after", settings)
    if all(are_models) and settings.prompts is None:
        raise InputError(
            "--before and --after name no files, so they are models. Give --prompts for them to answer. If "
            "kleash trained --after, its own prompts will do: only those that it held out are used."
        )
    from kleash.stages.auditing.models import ModelSide  # Imported late: auditing two files needs no torch.

    before, after = (
        ModelSide(name, settings) if model else FileSide(name, settings)
        for name, model in zip(("before", "after"), are_models, strict=True)
    )
    if isinstance(before, ModelSide) and isinstance(after, ModelSide):
        after.measure_against(before)
    return before, after


def _prompts(settings: AuditSettings, files: Sequence[FileSide]) -> Sequence[Prompt]:
    if settings.prompts is None:
        return [replies[0].prompt for replies in files[0].replies.values()]
    read = read_prompts(settings.prompts, settings, name="prompts")
    note(read.summary())
    for file in files:
        file.add_columns({prompt.text: prompt for prompt in read.records})
    return read.records


def _shared_prompts(prompts: Sequence[Prompt], files: Sequence[FileSide]) -> dict[str, Prompt]:
    """The prompts that every file answers, keyed by text."""
    shared = {p.text: p for p in prompts if all(p.text in file.replies for file in files)}
    if not shared:
        other = next(file for file in files if prompts[0].text not in file.replies)
        raise InputError(
            f'There is no prompt in common: one input has "{excerpt(prompts[0].text)}", and another '
            f'"{excerpt(next(iter(other.replies)))}". Replies pair by their prompt, spelled exactly the same.'
        )
    return shared


def _replies_per_prompt(
    texts: Sequence[str], files: Sequence[FileSide], settings: AuditSettings
) -> dict[str, int]:
    """The most replies to take from each side, for each prompt. More prompts come before more replies."""
    if not texts:
        raise InputError("No prompt is left that both models can answer. Shorten the prompts.")
    plan = {t: max((len(f.replies[t]) for f in files), default=MOST_REPLIES_TO_A_PROMPT) for t in texts}
    size = settings.eval_size or (None if files else _REPLIES_FROM_MODELS)
    if size is None or size >= sum(plan.values()):
        return plan
    kept = set(shuffled(texts, settings.seed, Purpose.HOLDING_OUT)[:size])
    return {text: min(count, size // len(kept)) for text, count in plan.items() if text in kept}


def _baselines(before: Sequence[EvalRecord], prompts: Sequence[str]) -> list[EvalRecord]:
    """For each new reply, the old reply that the verdict will compare it with."""
    return [before[place] for place in pair(before, [EvalRecord(text, "") for text in prompts]).partners]


def _unmatched_caveats(
    prompts: Sequence[Prompt], files: Sequence[FileSide], settings: AuditSettings
) -> list[str]:
    asked = {prompt.text for prompt in prompts}
    if settings.prompts is None:
        asked = asked.union(*(file.replies for file in files))
    count = sum(any(text not in file.replies for file in files) for text in asked)
    return [f"Prompts that not both sides answered are left out: {count} of {len(asked)}."] if count else []


def _length_limit_caveats(before: AuditSide, after: AuditSide, old: Assessed, new: Assessed) -> list[str]:
    """A file's replies were written under another length limit, or none."""
    if isinstance(before, FileSide) == isinstance(after, FileSide):
        return []
    sampled = (new if isinstance(before, FileSide) else old).records
    share = sum(not reply.finished for reply in sampled) / len(sampled)
    caveat = (
        f"{share:.0%} of the model's replies hit --max-new-tokens, which may not have limited the file's."
    )
    return [caveat] if share >= 0.1 else []
