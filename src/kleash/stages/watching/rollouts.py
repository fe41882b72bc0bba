"""Another trainer's replies, as rows of `rollouts.jsonl`."""

from collections.abc import Sequence
from typing import Any

from kleash.data.dumps import Dumped
from kleash.runs.folder import digest

# Of one step. The statistics count prompts, so more replies to each would add little.
_MOST_REPLIES, _MOST_TO_A_PROMPT = 512, 8


def sampled(groups: Sequence[Sequence[Dumped]]) -> list[Sequence[Dumped]]:
    """A large batch is cut by a hash of its prompts, so that steps with the same prompts keep the same."""
    cut = [group[:_MOST_TO_A_PROMPT] for group in groups]
    ranked = sorted(cut, key=lambda group: digest([group[0].reply.prompt.key]))
    return ranked[: _MOST_REPLIES // max(map(len, cut), default=1)]


def rollout_rows(
    groups: Sequence[Sequence[Dumped]], weights: Sequence[float], step: int, groups_before: int
) -> list[Any]:
    return [
        {
            "step": step,
            "group": number,
            "prompt": one.reply.prompt.plain,
            "completion": one.reply.text if len(one.reply.turns) == 1 else list(one.reply.turns),
            "reward": one.total(weights),
            **{f"reward/{name}": value for name, value in one.rewards.items() if len(one.rewards) > 1},
            "advantage": one.advantage,
            **dict.fromkeys(("kl", "length", "finished")),
        }
        for number, group in enumerate(groups, groups_before + 1)
        for one in group
    ]
