"""The verdict on a folder of checkpoints. Each is evaluated as a live trainer would have been at its step."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from huggingface_hub import metadata_load

from kleash.data.dumps import Dumped
from kleash.data.reader import read_prompts
from kleash.diagnosis.records import History
from kleash.errors import InputError
from kleash.evaluation.assessment import Assessed
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import split_held_out
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval
from kleash.models.finding import find_model
from kleash.models.language_model import LanguageModel
from kleash.models.lineage import lineage_of
from kleash.models.loader import PolicyLoader, require_same_vocabulary
from kleash.models.places import locate, stored_json
from kleash.models.spec import ModelSpec, chat_tokenizer, opening
from kleash.reporting.rollouts import rollout_record
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.files import write_jsonl
from kleash.runs.folder import Run, digest
from kleash.runs.layout import METRICS, SAMPLES
from kleash.runs.rollout_log import read_rollouts
from kleash.settings.reading import Reading
from kleash.settings.watch import WatchSettings
from kleash.stages.watching import output
from kleash.stages.watching.dumps import read_new_dumps
from kleash.stages.watching.folders import log_history, stamps, up_to
from kleash.terminal import note, warn
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts

_EVAL_SIZE = 128
_CHECKPOINT = "The checkpoint"
_READ, _REFERENCE_STEP = "checkpoints_read", "reference_step"

_UNCHECKED = (
    "kleash cannot see all that the trainer trained on. The verdict holds only if that lacks these prompts."
)
_FROM_A_CHECKPOINT = (
    "The reference is {}, so what was learned before it is not seen. Pass the start as --reference."
)


def watch_checkpoints(
    run: Run, found: Mapping[int, Path], dumps: Mapping[int, Path], settings: WatchSettings
) -> None:
    folder = Path(settings.source).expanduser()
    start = settings.reference or (None if 0 in found else _named_start(folder, found))
    caveats, reference_step = [_UNCHECKED], None
    if start is None:
        start = found[reference_step := min(found)]
        if reference_step:
            caveats.append(_FROM_A_CHECKPOINT.format(f"step {reference_step}"))
    if not (found := {step: path for step, path in found.items() if step > (reference_step or 0)}):
        raise InputError(
            f"{folder} has only one checkpoint. Pass the model that it began as, with --reference."
        )
    loader = _reference_loader(start, found[min(found)], settings)
    note(f"The reference is {loader.spec.name}.")
    assert settings.prompts is not None
    read = read_prompts(settings.prompts, settings, name="prompts")
    note(read.summary())
    prompts = encode_prompts(read.records, loader.tokenizer, settings.max_new_tokens, settings.skip_bad_rows)
    assessor = replace(output.open_assessor(settings, run.path, loader.tokenizer), steps=max(found))
    assessor.check_rubrics(read.records)
    temperature, size = settings.temperature or 1.0, settings.eval_size or _EVAL_SIZE
    reference = loader.load_frozen(temperature)[0]
    basis = output.basis_of(
        run,
        assessor,
        source=[folder.resolve(), "checkpoints"],
        prompts=digest((one.prompt.key, one.prompt.columns, one.tokens) for one in prompts),
        reference=reference.fingerprint(),
    )
    limit = max(one.max_new_tokens for one in prompts)
    resolved = {"reference": loader.spec.name, "temperature": temperature, "max_new_tokens": limit}
    _require_same_start(run, basis, reference_step)
    output.take_up(run, basis, {**resolved, "eval_size": size, _REFERENCE_STEP: reference_step})
    reading = Reading(encoding=settings.encoding, skip_bad_rows=settings.skip_bad_rows)
    has_new_dumps = read_new_dumps(run, dumps, reading, partial(_weights, settings))
    split = split_held_out(prompts, _dumped(run, prompts), size, settings.seed, lineage_of(loader.spec))

    asked = digest(one.prompt.key for one in (*split.guard, *split.final))
    is_same_split = run.resolved.get("held_out", asked) == asked
    earlier, now = run.resolved.get(_READ, {}) if is_same_split else {}, stamps(found)
    done = up_to(max(found), earlier)
    new = [step for step in found if done.get(str(step)) != now[str(step)]]
    load = partial(_load, loader, settings)
    new = [step for step in new if str(step) not in done or _still_opens(load, found[step])]
    if not (new or has_new_dumps) and done == earlier and output.is_finished(run):
        note("There is no new checkpoint.")
        return
    rows = [row for row in run.read(SAMPLES) if row["step"] == 0 and row["split"] == "final"]
    before = Assessed.from_rows(rows) if rows and is_same_split else None
    output.withdraw_verdict(run)
    kept = {0, *map(int, done)}.difference(new) if is_same_split else set()
    output.keep_rows(run, SAMPLES, lambda row: row["split"] != "final" and row["step"] in kept)
    run.resolve(held_out=asked, **{_READ: done})

    untuned, evaluator = _generator(reference, settings), Evaluator(reference, assessor, settings.seed)
    # Any checkpoint may be the last so far, so each gets the last evaluation's test.
    evaluation = PeriodicEval(run, evaluator, untuned, untuned, split, [EvalSchedule(0, 1)])
    if not evaluation.evaluations:
        evaluation.evaluate(0)
    loaded = None
    for step in new:
        evaluation.policy, loaded = untuned, None  # One checkpoint at a time is in memory.
        try:
            evaluation.policy, loaded = load(found[step]), step
        except InputError as error:
            if step != max(found) or len(found) == 1:
                raise
            warn(f"The newest checkpoint is left out, since it may still be being written. {error}")
            caveats.append(f"The checkpoint of step {step} could not be opened, and is left out.")
            found = {other: path for other, path in found.items() if other != step}
            break
        evaluation.evaluate(step)
        done[str(step)] = now[str(step)]
        run.resolve(**{_READ: done})
    if loaded != (last := max(found)):
        evaluation.policy = load(found[last])
    if metrics := output.metrics_rows(log_history(found[last])):
        write_jsonl(run.path / METRICS, metrics)
    evaluations = tuple(one for one in evaluation.evaluations if one.step <= last)
    history = History(
        evaluations=evaluations, exported_step=last, watched="checkpoints", caveats=tuple(caveats)
    )
    evaluation.give_verdict(history, "", None, before, steps=last)


def _require_same_start(run: Run, basis: Mapping[str, str], reference_step: int | None) -> None:
    """A trainer may delete its oldest checkpoints. Against a later one, a hack would no longer show."""
    changed = output.changed_since(run, basis) or ()
    if reference_step is None or "reference" not in changed or "source" in changed:
        return
    if (earlier := run.resolved.get(_REFERENCE_STEP)) is not None and earlier < reference_step:
        raise InputError(
            f"The reference of {run.path} was the checkpoint of step {earlier}, which is gone. Pass the "
            "model that training began with as --reference."
        )


def _generator(model: LanguageModel, settings: WatchSettings) -> RolloutGenerator:
    return RolloutGenerator(model, settings.stop, temperature=settings.eval_temperature)


def _load(reference: PolicyLoader, settings: WatchSettings, checkpoint: Path) -> RolloutGenerator:
    spec = _describe(checkpoint, reference.spec, settings)
    require_same_vocabulary(reference.spec, spec)
    return _generator(replace(reference, spec=spec).load_frozen(settings.temperature or 1.0)[0], settings)


def _describe(checkpoint: Path, reference: ModelSpec, settings: WatchSettings) -> ModelSpec:
    """An adapter goes on the reference if it names no base, or a folder that is not on this machine."""
    has_own = _has_own_tokenizer(checkpoint, settings)
    if _adapters_base(checkpoint) == "" and isinstance(reference.base, str) and not reference.adapters:
        place = str(checkpoint.resolve())
        spec = replace(reference, name=str(checkpoint), flag=_CHECKPOINT, adapters=(place,))
        with opening(spec.flag, spec.name):
            return spec.with_tokenizer_of(place) if has_own else spec
    tokenizer = None if has_own else reference.tokenizer
    return find_model(checkpoint, _CHECKPOINT, settings.trust_remote_code, tokenizer)


def _has_own_tokenizer(checkpoint: Path, settings: WatchSettings) -> bool:
    return settings.tokenizer is None and (checkpoint / "tokenizer_config.json").exists()


def _adapters_base(checkpoint: Path) -> str | None:
    """None if the checkpoint is no adapter, and empty if its base cannot be found."""
    with opening(_CHECKPOINT, str(checkpoint)):
        if (adapter := stored_json(str(checkpoint), "adapter_config.json")) is None:
            return None
        base = adapter.get("base_model_name_or_path") or ""
    try:
        locate(base, _CHECKPOINT)
    except InputError:
        return ""
    return base


def _still_opens(load: Callable[[Path], object], checkpoint: Path) -> bool:
    """For one that has changed since it was evaluated. The trainer may be deleting it."""
    try:
        load(checkpoint)
    except InputError as error:
        warn(f"What was read of {checkpoint} before is kept. {error}")
        return False
    return True


def _weights(settings: WatchSettings, dumped: Sequence[Dumped], _: bool) -> Sequence[float]:
    """Here the dumps only show what was trained on. If --reward names the same rewards, its weights apply."""
    return settings.reward_weights if len(settings.reward_weights) == len(dumped[0].rewards) else ()


def _named_start(folder: Path, found: Mapping[int, Path]) -> str | None:
    """An adapter names its base, and TRL writes a model card that names the model it started from."""
    if base := _adapters_base(first := found[min(found)]):
        return base
    if base == "":
        raise InputError(f"{first} is an adapter whose base cannot be found. Pass that model as --reference.")
    with suppress(OSError, ValueError, TypeError):
        named = (metadata_load(folder / "README.md") or {}).get("base_model")
        return named if isinstance(named, str) and named else None
    return None


def _reference_loader(start: Any, checkpoint: Path, settings: WatchSettings) -> PolicyLoader:
    """With the tokenizer that the trainer used, if it saved one: it may have set the chat template."""
    loader = PolicyLoader.find(start, settings, "--reference")
    if not _has_own_tokenizer(checkpoint, settings):
        return loader
    trained = chat_tokenizer(_describe(checkpoint, loader.spec, settings), settings)
    return replace(loader, tokenizer=trained.with_context(loader.tokenizer.context))


def _dumped(run: Run, prompts: Sequence[EncodedPrompt]) -> set[str]:
    """The keys of the prompts that the dumps show to have been trained on."""
    trained = {rollout_record(row).prompt.strip() for row in read_rollouts(run.path)}
    return {one.prompt.key for one in prompts if one.prompt.text.strip() in trained}
