"""A recipe: from TOML or a dict to each stage's settings, checked by that command's own declaration."""

import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any

from kleash.errors import InputError, suggest
from kleash.settings.base import refuse_unused, validated
from kleash.settings.flags import read_toml
from kleash.settings.other_names import suggest_setting
from kleash.settings.recipe_keys import FILLED, GUESSES, STAGES, WORDS, Plan
from kleash.settings.recipe_paths import absolute, anchored
from kleash.settings.shared import Calling, Sampling, Scoring

_STAND_IN = "filled in by the chain"
_ABOUT_A_FILE = ("columns", "winners")
# The first form is a command for the user to run, whose flags stay flags.
_FLAG = re.compile(r"kleash [a-z]+(?: --[a-z-]+)+|(?<![\w/-])--([a-z][a-z-]*)")


def _names(declaration: type) -> list[str]:
    return [field.name for field in fields(declaration)]


_OWN = (*Plan.__annotations__, "columns")
COMBINING = tuple(name for name in _names(Scoring) if name not in _names(Calling))


@contextmanager
def within(place: str) -> Iterator[None]:
    """Say where in the recipe an error is, and spell its flags as keys."""
    try:
        yield
    except InputError as error:
        keys = _FLAG.sub(lambda flag: flag[1].replace("-", "_") if flag[1] else flag[0], str(error))
        raise InputError(f"{place}: {keys}") from error


@dataclass(frozen=True)
class Recipe:
    name: str
    folder: Path
    plan: Plan
    tables: Mapping[str, Mapping[str, Any]]
    """For each stage that will run, its own settings over those that it inherits."""

    @property
    def tuner(self) -> str:
        return "ppo" if "ppo" in self.tables else "dpo"

    @property
    def people_label(self) -> bool:
        return "collect" in self.tables and self.tables["collect"].get("judge") is None

    @property
    def people_judge(self) -> bool:
        return self.settings("audit").people

    @property
    def with_comparisons(self) -> list[str]:
        return [stage for stage in ("reward", "dpo") if self.tables.get(stage, {}).get("data") is not None]

    def place(self, stage: str) -> str:
        return f"{self.name}, [{stage}]"

    def pairs(self, round_: int) -> int:
        """How many to collect before that round's training."""
        if "collect" not in self.tables:
            return 0
        if round_ == 1 and (self.plan.first_pairs is not None or self.with_comparisons):
            return self.plan.first_pairs or 0
        return self.settings("collect").pairs

    @property
    def final_pairs(self) -> int:
        if self.plan.final_pairs is not None:
            return self.plan.final_pairs
        return 0 if self.people_label or "reward" not in self.tables else self.pairs(2)

    def settings(self, stage: str) -> Any:
        """With stand-ins for what the chain has yet to make."""
        filled = ["out", "policy", "prompts", "before", "after", "base"]
        filled += ["data"] * (stage != "sft")
        filled += ["reward"] * ("reward" in self.tables and (stage == "collect" or self.tuner == "ppo"))
        stand_ins = {name: _STAND_IN for name in filled if name in _names(STAGES[stage])}
        with within(self.place(stage)):
            return validated(STAGES[stage], **{**stand_ins, **self.tables[stage]})


def read_recipe(source: Any, out: str | os.PathLike[str] | None = None) -> Recipe:
    """Everything that can be checked without opening a model or a data file."""
    if isinstance(source, str | os.PathLike):
        path = Path(absolute(source, Path.cwd()))
        name, folder, content = path.name, path.parent.resolve(), read_toml(path, "The recipe")
    elif isinstance(source, Mapping):
        name, folder, content = "The recipe", Path.cwd(), dict(source)
    else:
        raise InputError(f"The recipe is of type {type(source).__name__}. Give a TOML file's path or a dict.")

    with within(name):
        given = {stage: content.pop(stage) for stage in STAGES if stage in content}
        top = anchored(_top_keys(content), Plan, folder)
        if out is not None:
            top["out"] = absolute(out, Path.cwd())
        elif isinstance(top.get("out"), str | os.PathLike):
            top["out"] = absolute(top["out"], folder)
        plan = validated(Plan, **top)
        if ("ppo" in given) == ("dpo" in given):
            raise InputError("it needs either a [ppo] table or a [dpo] table. An empty one has the defaults.")
    given = {"audit": {}, **({"reward": {}} if "ppo" in given else {}), **given}
    tables: dict[str, dict[str, Any]] = {}
    # The tuning table comes first, since others inherit from it.
    for stage in sorted(given, key=lambda stage: stage not in ("ppo", "dpo")):
        with within(f"{name}, [{stage}]"):
            own = _table_keys(stage, given[stage])
        words = {key: value for key, value in own.items() if is_word(stage, key, value)}
        tables[stage] = {
            **_inherited(stage, own, top, tables),
            **anchored(own, STAGES[stage], folder),
            **words,
        }
    recipe = Recipe(name, folder, plan, tables)
    for stage in tables:
        recipe.settings(stage)
    with within(name):
        _check_the_chain(recipe)
    return recipe


def is_word(stage: str, key: str, value: Any) -> bool:
    return isinstance(value, str) and value == WORDS.get((stage, key))


def _spelled(table: Mapping[Any, Any]) -> dict[str, Any]:
    """Keys may have hyphens, as flags do. In a dict, None leaves a key out."""
    keys = [str(key).replace("-", "_") for key in table]
    if twice := [key for key in keys if keys.count(key) > 1]:
        raise InputError(f'"{twice[0]}" is there twice, with - and with _. Keep one.')
    return {key: value for key, value in zip(keys, table.values(), strict=True) if value is not None}


def _top_keys(content: Mapping[str, Any]) -> dict[str, Any]:
    values = _spelled(content)
    known = [name for name in _names(Plan) if name != "tokenizer"]
    for key, value in values.items():
        if key in known:
            continue
        if isinstance(value, Mapping):
            raise InputError(f"there is no table [{key}].{suggest(key, STAGES)}")
        homes = [
            f"[{s}]" for s, declared in STAGES.items() if key in _names(declared) and key not in FILLED[s]
        ]
        if homes:
            raise InputError(f'"{key}" is a setting of a stage. Put it under {" or ".join(homes)}.')
        raise InputError(f'unknown key "{key}".{suggest_setting(key, known)}')
    return values


def _table_keys(stage: str, table: Any) -> dict[str, Any]:
    if not isinstance(table, Mapping):
        raise InputError(f"{stage} must be one table, which holds the settings of `kleash {stage}`.")
    values = _spelled(table)
    known = [name for name in _names(STAGES[stage]) if name not in FILLED[stage]]
    for key in values:
        if key in FILLED[stage]:
            raise InputError(f'"{key}" cannot be set here, as {FILLED[stage][key]}.')
        if key not in known and key in _OWN:
            raise InputError(f'"{key}" is a key of the whole recipe. Move it above the first table.')
        if key not in known:
            raise InputError(f'unknown key "{key}".{suggest_setting(key, known)}')
        if isinstance(word := values[key], str) and (cure := GUESSES.get((stage, key), {}).get(word)):
            raise InputError(f'{key} = "{word}" names no model. {cure}. A folder of that name is "./{word}".')
    return values


def _inherited(
    stage: str, own: Mapping[str, Any], top: Mapping[str, Any], tables: Mapping[str, Mapping[str, Any]]
) -> dict[str, Any]:
    """Pairs and the verdict are sampled and scored as in training, unless their own tables say otherwise."""
    offered = {key: value for key, value in top.items() if key not in _OWN}
    if stage in ("collect", "audit"):
        judging = ["judge", "judge_format", "judge_rubric"] * (stage == "audit" and "judge" not in own)
        alike = [*_names(Sampling), *COMBINING, *judging, "eval_temperature"]
        tuning = tables.get("ppo", tables.get("dpo", {}))
        offered |= {key: value for key, value in tuning.items() if key in alike and key != "tokenizer"}
    return {key: value for key, value in offered.items() if key in _names(STAGES[stage])}


def _check_the_chain(recipe: Recipe) -> None:
    plan, tables = recipe.plan, recipe.tables
    if "collect" not in tables:
        refuse_unused(plan, ("first_pairs", "final_pairs"), "there is no [collect] table")
        if plan.rounds > 1:
            raise InputError(
                "each round after the first needs fresh pairs. Add a [collect] table with pairs."
            )
    if not recipe.people_label and not recipe.people_judge:
        refuse_unused(plan, ["enough_labels"], "people have nothing to label")
    if "reward" not in tables:
        refuse_unused(plan, ["final_pairs"], "there is no reward model to measure")
    if not recipe.with_comparisons and not recipe.pairs(1):
        home = "reward" if recipe.tuner == "ppo" else "dpo"
        raise InputError(
            f"round 1 has no comparisons. Give a file as data under [{home}], or have [collect] make some."
        )
    for stage in tables:
        settings = recipe.settings(stage)
        reads = any(
            tables[stage].get(key) is not None for key in ("data", "eval_data", "eval_prompts", "prompts")
        )
        if not reads:
            refuse_unused(settings, _ABOUT_A_FILE, f"[{stage}] names no file to read")
        combine = getattr(settings, "combine", None)
        if combine not in (None, "sum") and recipe.settings("reward").members == 1:
            raise InputError(f'combine = "{combine}" needs an ensemble. Set members under [reward].')
