"""Settings of `report`."""

from collections.abc import Sequence
from dataclasses import field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, TypeAlias

from pydantic import Field
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, Flag, OneOrMore, PathSource

if TYPE_CHECKING:
    Folders: TypeAlias = PathSource | Sequence[PathSource]
else:
    Folders = Annotated[tuple[Path, ...], Field(min_length=1), OneOrMore, Flag("DIR", positional=True)]


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class ReportSettings:
    """Rebuild a run's report, or compare runs."""

    runs: Folders = field(kw_only=False)
    """The folder of a run, in progress or finished. Several runs are also compared on one page."""
    out: Annotated[PathSource | None, Flag("PATH")] = None
    """Write only one page, to this .html file or folder. By default a comparison goes to comparison.html."""
