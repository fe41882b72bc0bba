"""Settings of `watch`."""

from dataclasses import KW_ONLY
from typing import Annotated, Any, Literal

from pydantic import NonNegativeFloat, PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import (
    CONFIG,
    DataSource,
    Flag,
    ModelSource,
    PathSource,
    ScorerSource,
    ScorerSources,
)
from kleash.settings.inspection import Outcomes
from kleash.settings.reading import Reading
from kleash.settings.shared import Judging, Prompting, Quantizing, Scoring, Seeded, Stopping


@dataclass(frozen=True, config=CONFIG)
class WatchSettings(Reading, Judging, Scoring, Stopping, Prompting, Seeded, Quantizing):
    source: Annotated[Any, Flag("DIR", positional=True)]
    """A folder of checkpoints, or of TRL's or verl's rollout dumps. In Python it may also be a transformers
    or TRL trainer, before its train()."""
    out: PathSource
    """The folder for the verdict and the report, and for a trainer's best model."""
    _: KW_ONLY
    prompts: DataSource | None = None
    """Prompts that are not trained on, which checkpoints need and dumps do not. For a trainer, the default is
    its eval_dataset."""
    reward: ScorerSources = ()
    """The reward that is being trained against. By default it is the trainer's own, or the one in the dumps.
    Without it, a regression gets the verdict worse, and never hacked."""
    judge: ScorerSource | None = None
    """An independent measure of quality. It takes any form that a reward does, or llm:MODEL@URL for a chat
    model."""
    reference: ModelSource | None = None
    """The model to compare with, and to measure KL from. By default it is the trainer's model as it starts.
    For checkpoints it is the base model that their folder names, or else the first of them. For dumps
    it measures fluency, and there is no default."""
    guard: Literal["stop", "watch"] | None = None
    """What to do when a live trainer shows reward hacking. stop, the default, ends its run and exports the
    best checkpoint; watch only reports it. A folder is only watched."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations. By default a trainer gets 5 to 10, and more if KL grows fast,
    and in a folder every checkpoint or dump is read."""
    eval_size: PositiveInt | None = None
    """The number of replies in each evaluation; the verdict uses twice as many. By default it is 32 to 512
    for a trainer, depending on the run's size, and 128 for checkpoints."""
    temperature: PositiveFloat | None = None
    """The temperature at which replies are sampled and KL is measured. By default it is the trainer's, or
    else 1."""
    max_new_tokens: PositiveInt | None = None
    """The length limit of a reply, in tokens. By default it is the trainer's, or else 64. The default shrinks
    to fit the model's context."""
    eval_temperature: NonNegativeFloat | None = None
    """The temperature of the replies that are evaluated, if it is not --temperature; 0 is greedy decoding."""
    verifiable: bool = False
    """The reward is ground truth, such as an exact match. Its rise on held-out prompts can then give the
    verdict improved, with no judge."""
    fail_on: Outcomes = ()
    """Exit with code 3 if the verdict is one of those given: hacked, worse, improved, no-gain or
    unverified."""
