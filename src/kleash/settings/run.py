"""Settings of `run`."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import TYPE_CHECKING, Annotated, Any, Self, TypeAlias

from pydantic import model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.audit import Outcomes
from kleash.settings.base import CONFIG, Flag, PathSource
from kleash.settings.recipe import read_recipe

if TYPE_CHECKING:
    RecipeSource: TypeAlias = PathSource | Mapping[str, Any]
else:
    RecipeSource = Annotated[Any, Flag("RECIPE.toml", positional=True)]


@dataclass(frozen=True, config=CONFIG)
class RunSettings:
    recipe: RecipeSource
    """Keys for model, prompts, out and rounds, and a table of settings for each stage: docs/recipes.md."""
    _: KW_ONLY
    out: PathSource | None = None
    """The run's folder, in place of the recipe's. The same command goes on from where it stopped."""
    fail_on: Outcomes = ()
    """Give exit code 3 on any of these verdicts: hacked, worse, improved, no-gain, unverified."""

    @model_validator(mode="after")
    def _is_a_recipe(self) -> Self:
        read_recipe(self.recipe, self.out)  # Here too, so that a typo is not kept waiting for torch.
        return self
