"""Settings of `demo` and `run`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import PositiveInt, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag, PathSource
from kleash.settings.inspection import Outcomes
from kleash.settings.recipe import read_recipe
from kleash.settings.shared import Seeded


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class DemoSettings(Seeded):
    out: PathSource = Path("runs/demo")
    """The folder for the two runs and their report."""
    steps: PositiveInt = 30
    """The number of PPO steps in each run."""
    device: str = "auto"
    """Where models run: cpu, cuda, cuda:N or mps."""


if TYPE_CHECKING:
    RecipeSource: TypeAlias = PathSource | Mapping[str, Any]
else:
    RecipeSource = Annotated[Any, Flag("RECIPE.toml", positional=True)]


@dataclass(frozen=True, config=CONFIG)
class RunSettings:
    recipe: RecipeSource
    """A TOML file with the keys model, prompts, out and rounds, and a table of settings for each stage. See
    docs/recipes.md."""
    _: KW_ONLY
    out: PathSource | None = None
    """The run's folder, which overrides the recipe's. Running the same command again resumes an unfinished
    run."""
    fail_on: Outcomes = ()
    """Exit with code 3 if the verdict is one of those given: hacked, worse, improved, no-gain or
    unverified."""

    @model_validator(mode="after")
    def _is_a_recipe(self) -> Self:
        read_recipe(self.recipe, self.out)  # Early, to report a typo before torch's slow import.
        return self
