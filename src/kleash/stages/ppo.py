"""`kleash ppo`: check the inputs, and set up the loop that trains, resumes or extends a run."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from kleash.data.records import Prompt
from kleash.devices.launch import distributed
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.changes import (
    check_scorers,
    judge_has_changed,
    require_same_judgements,
    scorer_fingerprints,
)
from kleash.evaluation.conclusion import TuningResult, verdict_fields
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, split_prompts
from kleash.evaluation.late_judge import add_judge, adds_judge, awaits_new_verdict
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval
from kleash.models.lineage import lineage_of
from kleash.models.loader import Policies, PolicyLoader
from kleash.objectives.kl_controller import IntegralController, PIDController
from kleash.rl.critic import Critic
from kleash.rl.own_advantage import check_advantage
from kleash.rl.reward_normalizer import calibration_sample, fit_reward_normalizer
from kleash.rl.state import RLState
from kleash.rl.step import PPOTrainer
from kleash.rollouts.environment import Environment, open_environment
from kleash.rollouts.samplers import Samplers, require_sampler, training_samplers
from kleash.runs.extension import StepPlan, is_extended, plan_steps, record_plan
from kleash.runs.folder import Rules, Run, open_run
from kleash.runs.lineage import Ancestry
from kleash.scoring.judges import open_judge
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.settings.base import changed_from_default, command
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_data import PPOData
from kleash.stages.ppo_defaults import adapted_defaults, resolve_target_kl
from kleash.stages.ppo_ending import finish, judge_again
from kleash.stages.ppo_loop import EndedBy, PPOLoop, PreviousParameters
from kleash.terminal import note, warn
from kleash.tokenization.prompts import encode_prompts
from kleash.tokenization.sequences import Example
from kleash.training.checkpoints import Checkpoints
from kleash.training.optimizer import Optimizer, ParamGroup, resolve_lr
from kleash.training.trackers import read_metrics

_BY_CONTENT = ("policy", "reference", "tokenizer", "prompts", "eval_prompts", "sft_data", "reward", "judge")
_CODE = ("tools", "environment")


@dataclass(frozen=True, kw_only=True)
class PPOResult(TuningResult):
    ended_by: EndedBy


@command(PPOSettings)
@distributed
def ppo(settings: PPOSettings) -> PPOResult:
    """Tune a language model against a reward, on a KL leash to a frozen reference."""
    checked_later = (*_BY_CONTENT, *_CODE, "rubric", "judge_rubric", "steps", "judge_format")
    with open_run("ppo", settings, checked_later) as run:
        plan, is_judge_new = _allowed_changes(run, settings)
        trains = run.result is None or is_extended(run, plan)
        if trains:
            require_sampler(settings.sampler)
        data = PPOData.read(settings)
        loader = PolicyLoader.find(
            settings.policy,
            settings,
            reference=settings.reference,
            train_on=[*data.prompts, *data.demonstrations],
            conventions=run.conventions,
        )
        tokenizer = loader.tokenizer
        environment = open_environment(settings, tokenizer)
        tasks: Sequence[Sequence[Prompt]] = [data.prompts, data.eval_prompts]
        if environment:
            tasks = environment.tasks.from_rows(*tasks, skip_bad_rows=settings.skip_bad_rows)
        limited = tokenizer.with_context(environment.max_tokens) if environment else tokenizer
        train, given = (
            encode_prompts(group, limited, settings.max_new_tokens, settings.skip_bad_rows) if group else []
            for group in tasks
        )
        sft_data = data.encode_demonstrations(tokenizer)
        reward = open_reward(
            settings.reward, settings, tokenizer, environment.scorers if environment else (), run.path
        )
        judge = None if settings.judge is None else open_judge(settings.judge, settings, run.path, tokenizer)
        assessor = Assessor(reward, judge, settings.steps, settings.verifiable)
        assessor.check_rubrics(data.prompts, data.eval_prompts)
        assessor.warn_if_judge_is_reward()
        policies = loader.load_trainable(
            settings, settings.temperature, with_critic=settings.critic == "separate"
        )

        lr = resolve_lr(settings.lr, 2e-5, 5e-4, policies.lora_rank, policies.policy.hidden_size)
        ancestry = Ancestry.of(run, lineage_of(loader.spec))
        run.begin(
            {**_resolved(settings, policies, lr), **scorer_fingerprints(assessor)},
            {**policies.fingerprints, **data.fingerprints, "reward": reward.weights_fingerprint},
        )
        ancestry.record(run)
        check_scorers(run, assessor, is_judge_new)
        check_advantage(run, settings.advantage)
        _check_environment(run, settings, environment)
        if not (trains or is_judge_new or awaits_new_verdict(run)):
            note(f"{run.path} is finished already.")
            return PPOResult(metrics=read_metrics(run), **verdict_fields(run))

        ancestry = ancestry.with_training_on(one.prompt for one in data.demonstrations)
        split = split_prompts(train, given, run.resolved["eval_size"], settings.seed, ancestry)
        if settings.eval_temperature == 0:
            split = split.without_repeats()
        if judge is not None and is_judge_new:
            add_judge(run, judge, split, tokenizer)
        elif run.result is not None and judge_has_changed(run, assessor):
            # A refusal must come before the run is reopened.
            require_same_judgements(run, assessor, split.guard, tokenizer)
        if awaits_new_verdict(run):
            judge_again(run, settings, assessor, split)
        if trains:
            policies.keep_start(run)
            with training_samplers(settings, policies, [*train, *given], run.path, environment) as samplers:
                loop = _resumed_loop(
                    settings, run, plan, split, policies, samplers, reward, assessor, sft_data
                )
                split.lineage.write(run.path)
                finish(loop, loop.train(), policies, data, split.lineage)
        return PPOResult(metrics=read_metrics(run), **verdict_fields(run))


def _allowed_changes(run: Run, settings: PPOSettings) -> tuple[StepPlan, bool]:
    """A run that has begun may get more steps, and a judge if it has none."""
    plan, is_judge_new = plan_steps(run, settings.steps), adds_judge(run)
    if run.has_progress and not is_judge_new:
        run.require_unchanged(["judge_format"], changed_from_default(settings))
    if is_judge_new or awaits_new_verdict(run) or is_extended(run, plan):
        run.lock()
    return plan, is_judge_new


def _check_environment(run: Run, settings: PPOSettings, environment: Environment | None) -> None:
    """As with a reward function, the same code may have any name, and under one name it may be fixed."""
    fingerprint = environment and environment.fingerprint
    if not run.has_progress:
        if fingerprint:
            run.resolve(environment_fingerprint=fingerprint)
    elif run.resolved.get("environment_fingerprint") != fingerprint:
        run.require_unchanged(_CODE, changed_from_default(settings))
        warn(
            f"A tool or the environment has changed since {run.path} began. Earlier steps used the old code."
        )


def _resolved(settings: PPOSettings, policies: Policies, lr: float) -> dict[str, object]:
    return {
        "lr": lr,
        **policies.resolved,
        "beta": settings.start_beta,
        "target_kl": settings.effective_target_kl,
        "minibatches": settings.minibatch_count,
        "samples_per_prompt": settings.group_size,
        "eval_every": _eval_schedule(settings).every,
        "eval_size": settings.eval_size or _eval_schedule(settings).default_size(settings.batch_size),
    }


def _eval_schedule(settings: PPOSettings) -> EvalSchedule:
    return EvalSchedule.for_run(settings.steps, settings.batch_size, settings.eval_every)


def _eval_schedules(settings: PPOSettings, plan: StepPlan, first_interval: int | None) -> list[EvalSchedule]:
    """The first keeps the run's interval. An extension has that of a run of the new length."""
    first, *later = (
        replace(EvalSchedule.for_run(part[-1], settings.batch_size, settings.eval_every), after=part[0] - 1)
        for part in plan.segments
    )
    every = first_interval or settings.eval_every or EvalSchedule.usual_interval(plan.first)
    return [replace(first, every=every), *later]


def _resumed_loop(
    settings: PPOSettings,
    run: Run,
    plan: StepPlan,
    split: Split,
    policies: Policies,
    samplers: Samplers,
    reward: Reward,
    assessor: Assessor,
    sft_data: Sequence[Sequence[Example]],
) -> PPOLoop:
    policy, reference, lr = policies.policy, policies.reference, run.resolved["lr"]
    parameters = policies.trainable.parameters
    previous = PreviousParameters({} if settings.max_kl is None else parameters)
    groups = [ParamGroup(parameters.values(), lr)]
    parts: dict[str, Mapping[str, Tensor]] = {"policy": parameters, "previous": previous.tensors}
    critic = None
    if settings.advantage == "gae":
        body = policies.critic_body
        critic = Critic(policy, policies.start.with_network(body.network) if body else None)
        groups.append(ParamGroup(critic.head.parameters(), critic.head_lr))
        parts["value_head"] = dict(critic.head.named_parameters())
        if body is not None:
            groups.append(ParamGroup(body.parameters.values(), lr))
            parts["critic"] = body.parameters
    optimizer = Optimizer(groups, settings)
    tensors = {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}
    checkpoints = Checkpoints(run, tensors, optimizer, settings, settings.steps)

    rollouts, reference_rollouts = map(samplers.generator, (policy, reference))
    if (state := checkpoints.resume(RLState.from_dict)) is not None:
        reward.use_scales(state.member_scales)
        record_plan(run, plan)
        if state.kl_controller is None and (target := settings.effective_target_kl) is not None:
            # A checkpoint that names no controller is of a run that began with this one.
            state.kl_controller = IntegralController.for_run(target, settings.start_beta, plan.first)
    else:
        replies, rewards = calibration_sample(reference_rollouts, split.train, reward, settings)
        normalizer = fit_reward_normalizer(replies, rewards, settings)
        target = resolve_target_kl(settings, replies)
        std = normalizer(rewards, replies).std(correction=0).item()
        controller = PIDController.for_run(target, settings.start_beta, plan.first, std) if target else None
        state = RLState(settings.start_beta, 0.0, normalizer, reward.scales, controller)
        adapted = adapted_defaults(settings, run.resolved | normalizer.to_dict(), split.train)
        run.resolve(**normalizer.to_dict(), target_kl=target, adapted_defaults=adapted)
        for setting, reason in adapted.items():
            note(f"Adapted default {setting}: {reason}.")

    evaluator = Evaluator(reference, assessor, settings.seed)
    tuned, untuned = (samplers.generator(model, settings.eval_temperature) for model in (policy, reference))
    schedules = _eval_schedules(settings, plan, run.resolved.get("eval_every"))
    evaluation = PeriodicEval(run, evaluator, tuned, untuned, split, schedules, policies.starts_off_reference)
    evaluation.choose_only_among(run.saved_steps)
    corrects_values = run.conventions.rules is not Rules.FIRST
    trainer = PPOTrainer(
        settings,
        split.train,
        rollouts,
        policy,
        reference,
        critic,
        reward,
        optimizer,
        plan,
        sft_data,
        corrects_values,
    )
    return PPOLoop(run, trainer, state, checkpoints, previous, evaluation)
