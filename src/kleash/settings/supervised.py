"""What `sft`, `reward` and `dpo` have in common. The class's docstring is its heading in `--help`."""

from typing import Annotated

from pydantic import Field, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource
from kleash.settings.reading import Comparisons
from kleash.settings.shared import Spreading, Training


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Supervised(Comparisons, Spreading, Training):
    """Supervised training."""

    eval_data: DataSource | None = None
    """The data to evaluate on. By default a tenth of the prompts are held out."""
    epochs: PositiveInt = 1
    """The number of passes over the data."""
    batch_size: PositiveInt | None = None
    """The number of examples or pairs in each optimizer step. By default it is 16, rising to 128 for large
    datasets."""
    max_length: Annotated[int, Field(ge=8)] | None = None
    """The maximum sequence length, in tokens. A longer text loses the start of its prompt, then the end of
    its reply. By default it is the model's context length."""
