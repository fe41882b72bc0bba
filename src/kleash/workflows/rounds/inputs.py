"""Everything that a recipe names, opened and checked before any work."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kleash.data.reader import Read, read_comparisons, read_prompts, read_replies
from kleash.data.records import Comparison, Prompt, Reply
from kleash.devices.placement import Placement
from kleash.errors import InputError
from kleash.models.classifier import refuse_encoder_decoder
from kleash.models.finding import find_model
from kleash.models.language_model import require_decoder
from kleash.models.loader import PolicyLoader
from kleash.models.spec import context_length
from kleash.runs.folder import digest
from kleash.scoring.rubrics import Rubric
from kleash.settings.base import RUBRIC, flag_name
from kleash.settings.flags import metavars
from kleash.settings.recipe import Recipe, is_word, within
from kleash.settings.recipe_keys import STAGES
from kleash.supervised.datasets import length_limit
from kleash.terminal import note, warn
from kleash.tokenization.prompts import encode_prompts
from kleash.tokenization.templates import read_template
from kleash.workflows.rounds.fingerprints import Fingerprinted, Fingerprints
from kleash.workflows.rounds.prompts import PromptSplit, as_read, keys_of, split_prompts


@dataclass(frozen=True)
class ComparisonFile:
    source: Any
    read: Read[Comparison]
    """Without the rows whose prompts are held out for the verdict."""


@dataclass(frozen=True)
class Inputs:
    model: Fingerprinted
    tables: Mapping[str, Mapping[str, Any]]
    """Each stage's settings, with its data as a `Read`, and its models and judge as `Fingerprinted`."""
    prompts: PromptSplit
    comparisons: list[ComparisonFile]
    verdict_prompts_in_sft: int


def open_inputs(recipe: Recipe, fingerprints: Fingerprints) -> Inputs:
    plan = recipe.plan
    if str(recipe.folder) not in sys.path:
        sys.path.append(str(recipe.folder))  # For a judge given as module:name.
    with within(recipe.name):
        _require_outside(recipe, {"model": plan.model, "prompts": plan.prompts})
        listed = read_prompts(plan.prompts, plan, name="prompts")
        source = find_model(plan.model, "--model", plan.trust_remote_code)
        require_decoder(source)
    tables = {}
    for stage in recipe.tables:
        with within(recipe.place(stage)):
            _require_outside(recipe, recipe.tables[stage])
            tables[stage] = _opened(recipe, stage, fingerprints)

    files = {stage: tables[stage].pop("data") for stage in recipe.with_comparisons}
    supervised = tables.get("sft", {}).get("data"), tables.get("ppo", {}).get("sft_data")
    demonstrated = {reply.prompt.key for read in filter(None, supervised) for reply in read.records}
    compared = {pair.prompt.key for read in files.values() for pair in read.records}
    with within(recipe.name):
        given = tables["audit"].pop("prompts", None), tables.get("ppo", {}).pop("eval_prompts", None)
        prompts = split_prompts(listed, *given, recipe.tuner == "ppo", demonstrated | compared, plan.seed)
    for stage in recipe.tables:
        with within(recipe.place(stage)):
            _require_lengths_fit(recipe, stage, prompts)
    kept_out = keys_of(prompts.verdict.records)
    comparisons: list[ComparisonFile] = []
    for stage, read in files.items():
        with within(recipe.place(stage)):
            file = ComparisonFile(recipe.tables[stage]["data"], _without(read, kept_out))
        # [reward] and [dpo] may name the same data, which then counts once.
        if all(file.read.records != other.read.records for other in comparisons):
            comparisons.append(file)
    _warn_of_gaps(recipe)
    model = fingerprints.model(plan.model, source)
    return Inputs(model, tables, prompts, comparisons, len(kept_out & demonstrated))


def _warn_of_gaps(recipe: Recipe) -> None:
    """What is allowed, but would be a poor surprise at the end of a long run."""
    collect, rounds = recipe.tables.get("collect"), recipe.plan.rounds
    if collect is not None and not recipe.pairs(rounds) and not recipe.final_pairs:
        warn("[collect] has nothing to do in one round from a file. Raise rounds, or set first_pairs.")
    elif rounds == 1 and (idle := [key for key in ("candidates", "random_share") if key in (collect or ())]):
        warn(f"[collect] {idle[0]} does nothing in one round: a reward model picks pairs from round 2 on.")
    if recipe.tables["audit"].get("judge") is None and not recipe.people_judge:
        warn('Nothing will judge the result, so it cannot be "improved". Give [audit] a judge or people.')


def _require_outside(recipe: Recipe, values: Mapping[str, Any]) -> None:
    for key, value in values.items():
        if isinstance(value, str) and Path(value).is_relative_to(recipe.plan.out):
            raise InputError(
                f"{key} {value} is inside out, where the chain replaces what has gone stale. "
                "Copy it elsewhere, or choose another out."
            )


def _opened(recipe: Recipe, stage: str, fingerprints: Fingerprints) -> dict[str, Any]:
    settings, kinds = recipe.settings(stage), metavars(STAGES[stage])
    Placement.choose(settings)
    opened = dict(recipe.tables[stage])
    for key, value in recipe.tables[stage].items():
        if kinds[key] == "FILE":
            opened[key] = _reader(stage, key)(value, settings, name=key)
        elif kinds[key] == "SPEC":
            opened[key] = fingerprints.judge(value, settings)
        elif kinds[key] == RUBRIC:
            opened[key] = Fingerprinted(value, Rubric(value, flag_name(key)).fingerprint)
        elif kinds[key] == "JINJA":
            opened[key] = Fingerprinted(value, digest([read_template(value)]))
        elif kinds[key] == "MODEL" and not is_word(stage, key, value):
            source = find_model(value, f"--{key}", settings.trust_remote_code, settings.tokenizer)
            if key != "base":
                require_decoder(source)
            opened[key] = fingerprints.model(value, source)
    return opened


def _reader(stage: str, key: str) -> Callable[..., Read[Prompt] | Read[Reply] | Read[Comparison]]:
    if key.endswith("prompts"):
        return read_prompts
    return read_replies if stage == "sft" or key == "sft_data" else read_comparisons


def _require_lengths_fit(recipe: Recipe, stage: str, prompts: PromptSplit) -> None:
    """Check what a tokenizer and a config can show. The SFT model will have those of the recipe's model."""
    settings, table, model = recipe.settings(stage), recipe.tables[stage], recipe.plan.model
    if stage == "reward":
        base = find_model(table.get("base", model), "--base", settings.trust_remote_code, settings.tokenizer)
        refuse_encoder_decoder(base)
        length_limit(settings, context_length(base.config))
        return
    reference = None if is_word(stage, "reference", table.get("reference")) else table.get("reference")
    path = recipe.tables.get("sft", {}).get("chat_template")
    template = None if path is None else read_template(path)
    tokenizer = PolicyLoader.find(model, settings, reference=reference, chat_template=template).tokenizer
    if stage in ("sft", "dpo"):
        length_limit(settings, tokenizer.context)
    sampled = {
        "ppo": (prompts.train, prompts.watch),
        "collect": (prompts.train,),
        "audit": (prompts.verdict,),
    }
    for read in filter(None, sampled.get(stage, ())):
        encode_prompts(read.records, tokenizer, settings.max_new_tokens, settings.skip_bad_rows)


def _without(read: Read[Comparison], prompts: set[str]) -> Read[Comparison]:
    note(read.summary())
    kept = [pair for pair in read.records if pair.prompt.key not in prompts]
    if not kept:
        raise InputError(
            f"every pair of {read.name} is on a prompt that is kept for the verdict. "
            "Give other prompts under [audit]."
        )
    if left_out := len(read.records) - len(kept):
        warn(f"{left_out:,} pairs of {read.name} are on the verdict's prompts, and left out.")
    return as_read(kept, read.name, read.layout)
