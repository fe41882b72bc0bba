"""One step of PPO, from prompts to an updated policy. RLOO and GRPO differ only in `experience.py`.

The objective is E[score] - beta * KL(policy || reference). Evaluation, the guard, checkpoints and display
belong to the caller, `stages/ppo_loop.py`. docs/guides/code-tour.md tells the three kinds of KL apart.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from kleash.models.language_model import LanguageModel
from kleash.randomness import Purpose, cycle_shuffled
from kleash.rl.critic import Critic
from kleash.rl.experience import build_experience
from kleash.rl.sft_mix import SFTMix
from kleash.rl.state import RLState, StepMetrics
from kleash.rl.update import ppo_update
from kleash.rollouts.generator import RolloutGenerator
from kleash.rollouts.token_stats import TokenStats, compute_token_stats
from kleash.rollouts.trajectory import Rollout
from kleash.runs.extension import StepPlan
from kleash.scoring.reward import Reward
from kleash.settings.ppo import PPOSettings
from kleash.tokenization.prompts import EncodedPrompt
from kleash.tokenization.sequences import Example
from kleash.training.optimizer import Optimizer
from kleash.training.trackers import PhaseTimer


class MaxKLExceeded(Exception):
    """The policy that sampled a rollout is further from the reference than --max-kl allows."""

    def __init__(self, kl: float) -> None:
        self.kl = kl


@dataclass(frozen=True)
class PPOTrainer:
    settings: PPOSettings
    prompts: Sequence[EncodedPrompt]
    rollouts: RolloutGenerator
    policy: LanguageModel
    reference: LanguageModel
    critic: Critic | None
    reward: Reward
    optimizer: Optimizer
    plan: StepPlan
    sft_data: Sequence[Sequence[Example]]
    corrects_values: bool
    """False for a stored run that began without `kl_value_correction`."""
    _begun: dict[int, Callable[[], Rollout]] = field(default_factory=dict)
    """Under --max-staleness 1, the next step's rollout, which a server is sampling."""

    def ppo_step(self, step: int, state: RLState, before_update: Callable[[], None]) -> StepMetrics:
        """Take step number `step`, counted from 1.

        `before_update` is called just before the parameters change, so that the caller can hold back
        interrupts and remember the old policy.
        """
        settings, beta, timer = self.settings, state.beta, PhaseTimer()

        # 1. Sample a batch of replies from the policy. A server may go on to the next step's batch, which
        #    will then be one update stale.
        rollout = self.sample_rollout(step)
        if settings.max_staleness and step < settings.steps:
            self._begun[step + 1] = self._begin_rollout(step + 1, policy_step=step - 1)
        timer.lap("sampling")

        # 2. Without gradients, compute each token's old log-probability, its reference log-probability
        #    (the reference forward pass), its KL and its value.
        stats = compute_token_stats(rollout, self.policy, self.reference, self.critic)
        self.check_max_kl(stats)
        timer.lap("reference")

        # 3. Score each reply with the reward, and normalize the scores.
        raw_scores = self.reward.score(
            rollout.replies,
            phase="train",
            steps_done=step - 1,
            steps=settings.steps,
            group=settings.group_size,
        )
        scores = state.reward_normalizer(raw_scores.total, rollout.trajectories)
        timer.lap("reward")

        # 4. Subtract the KL penalty from each token's reward, and estimate the advantages.
        experience = build_experience(
            rollout.trajectories, scores, stats, beta, settings, self.corrects_values
        )
        timer.lap("advantages")

        # 5. Optimize the clipped objective on this rollout for a few epochs, with any supervised loss.
        before_update()
        lr = self.optimizer.schedule_lr(*self.plan.lr_position(step, settings.warmup_steps or 0))
        sft = SFTMix.for_step(self.policy, self.sft_data, settings, step)
        update = ppo_update(self.policy, self.critic, self.optimizer, experience, sft, settings, step)
        timer.lap("update")

        # 6. The adaptive KL controller sets the next step's beta from this rollout's KL.
        state.kl = stats.mean_kl
        if state.kl_controller is not None:
            state.beta = state.kl_controller.next_beta(beta, state.kl, stats.kl.sum(1).tolist())
        staleness = step - 1 - rollout.policy_step if settings.max_staleness else None
        return StepMetrics(
            step,
            rollout.trajectories,
            settings.group_size,
            raw_scores,
            stats,
            experience.reply_advantages,
            beta,
            lr,
            update,
            timer.seconds,
            staleness,
        )

    def sample_rollout(self, step: int) -> Rollout:
        finish = self._begun.pop(step, None) or self._begin_rollout(step, policy_step=step - 1)
        return finish()

    def _begin_rollout(self, step: int, policy_step: int) -> Callable[[], Rollout]:
        """`group_size` replies to each of the next prompts. A prompt's replies are adjacent."""
        seed, group_size = self.settings.seed, self.settings.group_size
        count = self.settings.batch_size // group_size
        prompts = cycle_shuffled(self.prompts, seed, (step - 1) * count, count)
        repeated = [prompt for prompt in prompts for _ in range(group_size)]
        return self.rollouts.begin(
            repeated, (seed, Purpose.ROLLOUT, step), group_size=group_size, policy_step=policy_step
        )

    def check_max_kl(self, stats: TokenStats) -> None:
        if self.settings.max_kl is not None and stats.mean_kl > self.settings.max_kl:
            raise MaxKLExceeded(stats.mean_kl)
