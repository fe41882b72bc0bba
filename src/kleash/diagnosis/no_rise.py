"""Why the reward of a `ppo` run did not rise, going by the run's own figures, and what to change."""

import math
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean, mode, pstdev

from scipy import stats

from kleash.data.records import LIMIT_FLAGS
from kleash.diagnosis.judging import VerdictFigures
from kleash.diagnosis.records import EvalRecord, History, TrainingRecord
from kleash.diagnosis.statistics import FEWEST_PROMPTS, ONE_SIDED, number

SMALL_KL = 0.5
"""In nats per reply. A policy this close to the reference can gain at most about one standard deviation."""

# A KL this small bounds the gain to under half a standard deviation, which few evaluations can show.
_TINY_KL = 0.125
# A policy that is this far from the reference has had room enough to learn something.
_LARGE_KL = 6.0
# A run of the default size trains on this many replies.
_ENOUGH_REPLIES = 640
# A reward is sparse if this share of the replies get one value, or this share of the groups are all equal.
_SPARSE_REPLIES, _SPARSE_GROUPS = 0.8, 2 / 3
_MOSTLY_CUT = 0.5
_LONGER, _HIGHER_LR = 4, 3

_NEW_RUN = "Use a new --out."


@dataclass(frozen=True)
class NoRise:
    """A run whose reward did not rise. Each cause is a property, empty unless the figures show it."""

    history: History
    training: TrainingRecord
    figures: VerdictFigures
    before: Sequence[EvalRecord]
    after: Sequence[EvalRecord]

    @property
    def advice(self) -> str:
        """More steps would cure none of the first causes, so they are advised only if those are absent."""
        if causes := " ".join(filter(None, [self._cut_by_the_cap, self._sparse_reward, self.tight_leash])):
            return f"{causes} {_NEW_RUN}"
        return self._rose_only_in_training or self._too_few_steps or self._moved_for_nothing

    @property
    def _kl(self) -> float:
        return self.figures.kl.mean if self.figures.kl else 0.0

    @property
    def _scored(self) -> list[tuple[float, bool]]:
        """Each held-out reply's reward, and whether it was cut."""
        replies = (*self.before, *self.after)
        return [(reply.reward, reply.finished is False) for reply in replies if reply.reward is not None]

    @property
    def _cut_by_the_cap(self) -> str:
        """A base model's replies nearly always reach the cap. That counts only if it costs them reward."""
        cut, whole = ([reward for reward, is_cut in self._scored if is_cut is side] for side in (True, False))
        if not cut or (share := len(cut) / len(self._scored)) < _MOSTLY_CUT:
            return ""
        # If many replies finish and earn no more, then finishing is not what the others lack.
        earn_nothing = max(cut) <= min(cut + whole) and (len(whole) < len(cut) / 4 or max(whole) > max(cut))
        earn_less = (
            len(whole) > 1 and stats.mannwhitneyu(cut, whole, alternative="less").pvalue < ONE_SIDED / 5
        )
        if not (earn_nothing or earn_less):
            return ""
        cap = max(reply.length or 0 for reply in (*self.before, *self.after))
        cost = "they all got the lowest reward" if earn_nothing else "they scored below those that finished"
        if limits := [reply.limit for reply in (*self.before, *self.after) if reply.limit]:
            return f"{share:.0%} of the episodes were cut off, and {cost}. Raise {LIMIT_FLAGS[mode(limits)]}."
        return (
            f"{share:.0%} of the replies were cut at the cap of {cap} tokens, and {cost}. "
            f"Raise --max-new-tokens to about {_LONGER * cap}."
        )

    @property
    def _sparse_reward(self) -> str:
        if not (rewards := [reward for reward, _ in self._scored]):
            return ""
        ((usual, count),) = Counter(rewards).most_common(1)
        share, equal = count / len(rewards), self.training.values("equal_groups")
        whole = [reward for reward, is_cut in self._scored if not is_cut]
        if self._cut_by_the_cap and whole and whole.count(usual) < _SPARSE_REPLIES * len(whole):
            return ""  # It is the cap that makes the rewards equal.
        alike = f"{share:.0%} of the replies got the same reward, {usual:g}"
        if share >= _SPARSE_REPLIES and usual == max(rewards) > min(rewards):
            return f"The reward has little room to rise: {alike}, its highest. Give harder --prompts."
        cure = "Give partial credit in --reward, or easier --prompts"
        if share == 1:
            return f"The reward is too sparse to learn from: {alike}. Check that it works. {cure}."
        batch = f"--batch-size {_LONGER * self.training.batch_size}"
        if equal and fmean(equal) >= _SPARSE_GROUPS:
            return (
                f"The reward is sparse: in {fmean(equal):.0%} of the groups all rewards were equal, which "
                f"teaches nothing. {cure}, or sample more with --samples-per-prompt "
                f"{_LONGER * self.training.group_size} {batch}."
            )
        if share >= _SPARSE_REPLIES:
            return f"The reward is sparse: {alike}. {cure}, or sample more with {batch}."
        return ""

    @property
    def tight_leash(self) -> str:
        def holds(limit: float) -> bool:
            return limit <= _TINY_KL or (limit <= SMALL_KL and self._kl >= limit / 2)

        lead = f"The leash is too tight: KL ended at {number(self._kl)} nats per reply"
        target, max_kl = self.history.target_kl, self.training.ended_by_max_kl
        if max_kl is not None and max_kl < _LARGE_KL:
            return f"{lead}, where --max-kl {max_kl:g} ended the run. Raise it."
        if self._kl >= 2 * SMALL_KL:  # Whatever the leash aimed at, it did not hold the policy back.
            return ""
        if target is not None and holds(target):
            return f"{lead}. Raise --target-kl from {target:g} to about {_LARGE_KL:g}."
        betas, rewards = self.training.values("beta"), [reward for reward, _ in self._scored]
        # A reward that never varies gives no scale to compare beta with.
        if not betas or not rewards or not min(betas) or not (spread := pstdev(rewards)):
            return ""
        # For a Gaussian reward of standard deviation s, the optimal policy has a KL of s^2 / (2 beta^2).
        std = spread / self.training.reward_scale
        if holds(std**2 / (2 * min(betas) ** 2)):
            return f"{lead}. Lower --beta from {betas[0]:g} to about {0.1 * std:.1g}."
        return ""

    @property
    def _training_gain(self) -> float:
        """The rise of the rollouts' reward over the run, along a fitted line. 0 unless it is significant."""
        rewards = self.training.values("reward")
        if len(rewards) < FEWEST_PROMPTS or min(rewards) == max(rewards):
            return 0.0
        line = stats.linregress(range(len(rewards)), rewards, alternative="greater")
        return float(line.slope * (len(rewards) - 1)) if line.pvalue < ONE_SIDED else 0.0

    @property
    def _rose_only_in_training(self) -> str:
        if not (gain := self._training_gain) or self.figures.reward is None:
            return ""
        lead, high = f"In training the reward rose by {number(gain)}", self.figures.reward.difference.high
        if high is not None and gain > 2 * high and self._kl >= SMALL_KL:
            return (
                f"{lead}, but that did not carry over to the held-out prompts. "
                f"Train on more varied --prompts. {_NEW_RUN}"
            )
        return (
            f"{lead}, which {self.figures.prompts} held-out prompts cannot tell from luck. "
            f"It needs more steps: {self._extend}."
        )

    @property
    def _too_few_steps(self) -> str:
        steps = len(self.training.metrics)
        replies = steps * self.training.batch_size
        is_short, higher = replies < _ENOUGH_REPLIES, self._lr_times(_HIGHER_LR)
        moved = f"KL reached only {number(self._kl)} nats per reply, less than the leash allows"
        if is_short and self._kl < _LARGE_KL:
            return (
                f"The run had too few steps: it trained on {replies} replies, and {moved}. To go on, "
                f"{self._extend}. Or learn faster with {higher}, in a new --out."
            )
        if self._kl < SMALL_KL:
            # KL grows with the square of the distance moved.
            factor = min(max(math.sqrt(SMALL_KL / max(self._kl, 1e-9)), _HIGHER_LR), 100)
            return (
                f"The learning rate is too low: after {steps} steps, {moved}. "
                f"Try {self._lr_times(factor)} in a new --out, or {self._extend}."
            )
        return ""

    def _lr_times(self, factor: float) -> str:
        return f"--lr {factor * self.training.lr:.1g}" if self.training.lr else "an --lr above 0"

    @property
    def _extend(self) -> str:
        steps = max(_LONGER * self.training.steps, math.ceil(_ENOUGH_REPLIES / self.training.batch_size))
        return f"run the same command with --steps {steps}, which extends this run"

    @property
    def _moved_for_nothing(self) -> str:
        return (
            f"The policy moved {number(self._kl)} nats per reply and gained nothing, so the updates were "
            "mostly noise. Check that --reward depends on the reply, then try "
            f"--lr {self.training.lr / _HIGHER_LR:.2g} or a larger --batch-size. {_NEW_RUN}"
        )
