"""Settings of `label`."""

from dataclasses import field
from typing import Annotated, Self

from pydantic import Field, StringConstraints, model_validator
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, Flag, PathSource, refuse_unused
from kleash.settings.reading import Comparisons


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class LabelSettings(Comparisons):
    file: Annotated[DataSource, Flag("FILE", positional=True)] = field(kw_only=False)
    """The pairs to label: a file from collect or audit, or your own JSONL with prompt, reply_a and
    reply_b."""
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """The labeller's name. On the web page it defaults to your login name."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """The port of the web page; 0 takes any free port. By default it is 8737, or a free port if that is
    busy."""
    out: Annotated[PathSource | None, Flag("FILE")] = None
    """Copy the pairs to this JSONL file and store the labels there, leaving FILE unchanged."""
    export: Annotated[PathSource | None, Flag("FILE")] = None
    """Instead of serving the page, write blinded pairs to a .xlsx or .csv sheet, or to a .json file for Label
    Studio."""
    answers: DataSource | None = None
    """Instead of serving the page, import the answers from a filled-in sheet or from a Label Studio
    export."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.out is None:
            refuse_unused(self, ["winners"], "existing winners are read only when copying to an --out")
        if self.export is not None:
            refuse_unused(self, ["port", "name"], "--export only writes the pairs out")
            if self.answers is not None:
                raise ValueError("Give --export or --answers, not both.")
        if self.answers is not None:
            refuse_unused(self, ["port"], "--answers serves no page")
        return self
