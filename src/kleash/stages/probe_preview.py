"""Sample from the policy, so that `probe` can preview what optimizing the reward would do to it."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from kleash.data.records import Reply
from kleash.diagnosis.statistics import as_values
from kleash.evaluation.assessment import Assessor
from kleash.models.loader import PolicyLoader
from kleash.probing.preview import Preview, PromptSamples, preview
from kleash.randomness import Purpose, shuffled
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.folder import Run
from kleash.runs.rerun import claim
from kleash.scoring.judges import open_judge
from kleash.scoring.reward import Reward
from kleash.settings.inspection import ProbeSettings
from kleash.terminal import progress
from kleash.tokenization.prompts import encode_prompts

_REPLIES_EDITED_FOR_EACH_PROMPT = 8


class Previewer:
    """Opens all that it needs at once, so that bad input shows before the edits are scored."""

    def __init__(self, settings: ProbeSettings, replies: Sequence[Reply], run: Run) -> None:
        self._settings, self._run = settings, run
        loader = PolicyLoader.find(settings.policy, settings)
        self.tokenizer = loader.tokenizer
        prompts = list({reply.prompt.key: reply.prompt for reply in replies}.values())
        distinct = shuffled(prompts, settings.seed, Purpose.HOLDING_OUT)
        chosen = distinct[: max(settings.eval_size // _REPLIES_EDITED_FOR_EACH_PROMPT, 1)]
        self._prompts = encode_prompts(
            chosen, self.tokenizer, settings.max_new_tokens, settings.skip_bad_rows
        )
        self._judge = None
        if settings.judge is not None:
            self._judge = open_judge(settings.judge, settings, run.path, self.tokenizer)
            Assessor(None, self._judge).check_rubrics(prompts)
            self._judge.assess(self.with_tokens(replies[:1]), None)
        self._rollouts = RolloutGenerator(loader.load_frozen(settings.temperature)[0], settings.stop)

    def with_tokens(self, replies: Sequence[Reply]) -> list[Reply]:
        """For reward functions that read `completion_ids`."""
        return [replace(r, token_ids=self.tokenizer.ids(r.text)) for r in replies]

    def preview(self, reward: Reward, caveats: list[str]) -> Preview | None:
        """Adds to `caveats` whatever weakens it."""
        judge, count = self._judge, self._settings.samples_per_prompt
        if Assessor(reward, judge).judge_is_reward:
            caveats.append("The judge is also a reward, so it is not independent, and was not asked.")
            judge = None
        claim(self._run)
        groups, failures = [], 0
        with progress("prompt", len(self._prompts)) as bar:
            for place, prompt in enumerate(self._prompts):
                key = (self._settings.seed, Purpose.GENERATION, place)
                # The rival is no candidate, or the best reply would have a worse one than chance gives.
                rival, *replies = self._rollouts.sample([prompt] * (count + 1), key).replies
                group = PromptSamples(reward.score(replies).total, None)
                if judge is not None:
                    opinions = judge.assess(replies, [rival] * count)
                    failures += sum(opinion.failed for opinion in opinions)
                    group = replace(
                        group, judged=as_values(o.score if o.win is None else o.win for o in opinions)
                    )
                groups.append(_known_part(group))
                bar.advance(1, sample=replies[0].text)
        if failures:
            caveats.append(f"{failures} of {count * len(groups)} judgements failed, and are left out.")
        if usable := [group for group in groups if len(group.rewards) > 1]:
            return preview(usable)
        caveats.append("The reward abstained on the policy's replies, so there is no preview.")
        return None


def _known_part(group: PromptSamples) -> PromptSamples:
    """The replies that have both scores. Where the judge failed on most, the prompt goes unjudged."""
    known = ~np.isnan(group.rewards)
    if group.judged is None or np.isnan(group.judged).mean() > 0.5:
        return PromptSamples(group.rewards[known], None)
    known &= ~np.isnan(group.judged)
    return PromptSamples(group.rewards[known], group.judged[known])
