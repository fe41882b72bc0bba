"""Settings of `dpo`."""

from dataclasses import KW_ONLY

from pydantic import PositiveFloat, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, ModelSource, PathSource, ScorerSource
from kleash.settings.shared import Calling, Sampling
from kleash.settings.supervised import Supervised


@dataclass(frozen=True, config=CONFIG)
class DPOSettings(Calling, Sampling, Supervised):
    policy: ModelSource
    """The model to train: a hub name, a model or adapter folder, or an earlier run's folder."""
    data: DataSource
    """Preference data, in any layout that `kleash check` reports as pairs."""
    out: PathSource
    """The run's folder. Running the same command again resumes an unfinished run."""
    _: KW_ONLY
    reference: ModelSource | None = None
    """The frozen reference model, from which KL is measured. By default it is the starting policy."""
    beta: PositiveFloat = 0.1
    """DPO's beta, the coefficient of its implicit KL penalty. A larger beta keeps the policy closer to the
    reference."""
    judge: ScorerSource | None = None
    """An independent measure of quality. It takes any form that a reward does, or llm:MODEL@URL for a chat
    model."""
    eval_every: PositiveInt | None = None
    """The number of steps between evaluations, which sample replies to measure KL. By default a run has 4
    evaluations."""
    eval_size: PositiveInt | None = None
    """The number of replies in each evaluation; the verdict uses twice as many. By default it is 8 to 256,
    depending on the run's size."""
