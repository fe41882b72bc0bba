"""Settings of `check`."""

from dataclasses import field
from typing import Annotated, Self

from pydantic import model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, Flag, ModelSource, PathSource
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Prompting


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class CheckSettings(Comparisons, Prompting):
    """Show how a data file is read, and which tokens would be trained on."""

    file: Annotated[DataSource, Flag("FILE", positional=True)] = field(kw_only=False)
    """The data: a file, a saved dataset's folder, or a dataset on the hub."""
    json: bool = False
    """Print the result as JSON."""
    export: Annotated[PathSource | None, Flag("FILE")] = None
    """Write the usable rows, as they were read, to this JSONL file in TRL's layouts."""
    policy: Annotated[ModelSource | None, Flag("MODEL")] = None
    """Show the tokens that this model would be trained on. Only its tokenizer and config are loaded."""
    trust_remote_code: bool = False
    """Allow a model to run the custom Python code that comes with it."""

    @model_validator(mode="after")
    def _has_a_model_to_describe(self) -> Self:
        about_it = (self.prompt_format != "auto", self.template_options, self.trust_remote_code)
        if self.policy is None and (any(about_it) or self.tokenizer is not None):
            raise ValueError(
                "--prompt-format, --template-options and the like describe a model. Pass --policy too."
            )
        return self
