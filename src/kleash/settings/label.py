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
    """The pairs: from collect or audit, or your own JSONL with prompt, reply_a and reply_b."""
    name: Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)] | None = None
    """Who is labelling. On the page it is your login name by default."""
    port: Annotated[int, Field(ge=0, le=65535)] | None = None
    """Where the page is served; 0 is any free port. By default 8737, or a free one if that is busy."""
    out: Annotated[PathSource | None, Flag("FILE")] = None
    """Keep the pairs and their labels in this JSONL file, and leave FILE as it is."""
    export: Annotated[PathSource | None, Flag("FILE")] = None
    """Serve no page, and write the pairs blind to a .xlsx or .csv sheet, or to .json for Label Studio."""
    answers: DataSource | None = None
    """Serve no page, and take in the answers from a filled sheet or from Label Studio's export."""

    @model_validator(mode="after")
    def _does_one_thing(self) -> Self:
        if self.out is None:
            refuse_unused(self, ["winners"], "a file that has winners is only copied from, to an --out")
        if self.export is not None:
            refuse_unused(self, ["port", "name"], "--export only writes the pairs out")
            if self.answers is not None:
                raise ValueError("Give --export or --answers, not both.")
        if self.answers is not None:
            refuse_unused(self, ["port"], "--answers serves no page")
        return self
