"""Settings of `export`."""

import re
from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pydantic import NonNegativeInt, field_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag, PathSource
from kleash.settings.shared import dtype_name


@dataclass(frozen=True, config=CONFIG)
class ExportSettings:
    run: Annotated[PathSource, Flag("RUN", positional=True)]
    """The folder of a training run or a recipe, or of one of a run's checkpoints."""
    out: PathSource
    """A new or empty folder for the model. An earlier export there is replaced, if it is unchanged."""
    _: KW_ONLY
    step: NonNegativeInt | None = None
    """The step to export, whose checkpoint the run must have kept. By default it is the run's own model."""
    dtype: Literal["float32", "bfloat16"] | None = None
    """The precision of the weights. By default it is the run's --export-dtype."""
    push: Annotated[str | None, Flag("REPO")] = None
    """Also upload the folder to this repository on the Hugging Face Hub. A new repository is private."""
    trust_remote_code: bool = False
    """Allow a model to run the custom Python code that comes with it."""

    @field_validator("dtype", mode="before")
    @classmethod
    def _spelled_out(cls, dtype: Any) -> str | None:
        return None if dtype is None else dtype_name(dtype)

    @field_validator("push")
    @classmethod
    def _is_a_repository(cls, name: str | None) -> str | None:
        if name is not None and not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", name):
            raise ValueError("give a repository's name, such as your-name/your-model")
        return name
