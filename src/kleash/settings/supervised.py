"""What `sft`, `reward` and `dpo` have in common."""

from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Spreading, Training


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Supervised(Comparisons, Spreading, Training):
    eval_data: DataSource | None = None
    """Data to evaluate on. By default a tenth of the prompts are held out."""
    epochs: PositiveInt = 1
    """Passes over the data."""
    batch_size: PositiveInt | None = None
    """Examples or pairs in each optimizer step. By default 16, rising to 128 for large data."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """Longer texts lose the prompt's start, then the reply's end. By default the model's context."""
