"""What a recipe may say: its own keys, and which of each command's settings the chain keeps for itself."""

from dataclasses import fields

from pydantic import NonNegativeInt, PositiveInt
from pydantic.dataclasses import dataclass

from kleash.settings.base import CONFIG, DataSource, ModelSource, PathSource
from kleash.settings.inference import CollectSettings
from kleash.settings.inspection import AuditSettings
from kleash.settings.ppo import PPOSettings
from kleash.settings.reading import Reading
from kleash.settings.shared import Acting, Calling, Sampling, Seeded
from kleash.settings.supervised import DPOSettings, RewardSettings, SFTSettings


@dataclass(frozen=True, kw_only=True, config=CONFIG)
class Plan(Reading, Calling, Sampling, Seeded):
    """The keys above the tables. The inherited ones reach every stage that takes them."""

    model: ModelSource
    """The model that the chain starts from."""
    prompts: DataSource
    """The prompts for training and for collecting pairs. Some are held out."""
    out: PathSource
    rounds: PositiveInt = 1
    first_pairs: NonNegativeInt | None = None
    """How many pairs to collect in round 1. By default as many as in later rounds, or none if a file of
    comparisons is given."""
    final_pairs: NonNegativeInt | None = None
    """How many random pairs to collect from the last policy, to evaluate the reward models on. By default
    none if people label."""
    enough_labels: PositiveInt | None = None
    """Continue once people have labelled this many of a file's pairs. By default every pair must be answered
    or skipped."""


STAGES: dict[str, type] = {
    "sft": SFTSettings,
    "collect": CollectSettings,
    "reward": RewardSettings,
    "ppo": PPOSettings,
    "dpo": DPOSettings,
    "audit": AuditSettings,
}

# Words that stand for a model which the chain has yet to make.
PREVIOUS = "previous"
START = "start"
WORDS = {("ppo", "reference"): PREVIOUS, ("dpo", "reference"): PREVIOUS, ("collect", "against"): START}
_TO_PEOPLE = ("people", "human", "humans")
_TO_START = dict.fromkeys((START, "sft"), "Leave it out, and it is the SFT model")
GUESSES: dict[tuple[str, str], dict[str, str]] = {
    ("collect", "judge"): dict.fromkeys(_TO_PEOPLE, "Leave it out, and people label"),
    ("audit", "judge"): dict.fromkeys(_TO_PEOPLE, "Write people = true"),
    ("collect", "against"): {"sft": f'Write "{START}"', PREVIOUS: f'The only word is "{START}"'},
    ("ppo", "reference"): _TO_START,
    ("dpo", "reference"): _TO_START,
    ("reward", "base"): _TO_START,
}
"""Words that would otherwise be looked up as a hub's models, and what to write instead."""

_OUT = {"out": "every stage has its folder inside the recipe's own out"}
_POLICY = {"policy": "each stage takes the newest policy, and the first is the model above the tables"}
_PROMPTS = {"prompts": "they are given once, above the tables, so that the verdict's can be kept out"}
_REWARD = {
    "reward": "it is the newest reward model, which [reward] describes",
    "reward_weights": "there is one reward, the newest reward model",
    "rubric": "the reward is the newest reward model. A judge takes judge_rubric",
}
_LEARNED = {"verifiable": "the reward is a learned model, and no ground truth"}
_MERGED = {"train_adapter": "each round starts from a merged model"}
_ONE_TURN = dict.fromkeys(
    (field.name for field in fields(Acting)), "a recipe collects and audits single replies. Use kleash ppo"
)
_READ_ONCE = dict.fromkeys(
    ("columns", "encoding"),
    "this stage reads no file. Say how the prompts are read above the tables",
)
FILLED: dict[str, dict[str, str]] = {
    "sft": _OUT | _POLICY,
    "collect": _OUT | _POLICY | _PROMPTS | _REWARD | _READ_ONCE | {"reference": "it is the starting policy"},
    "reward": _OUT,
    "ppo": _OUT | _POLICY | _PROMPTS | _REWARD | _LEARNED | _MERGED | _ONE_TURN,
    "dpo": _OUT | _POLICY | _MERGED,
    "audit": _OUT
    | _REWARD
    | _LEARNED
    | dict.fromkeys(("before", "after"), "the verdict compares the last policy with the starting one")
    | {"fail_on": "the exit code is the whole run's. Pass it to kleash run as a flag"},
}
"""For each table, the settings that it may not have, and why."""
