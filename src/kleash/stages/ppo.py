"""`kleash ppo`: check the inputs, set up the loop, and give a verdict on what it made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace

from torch import Tensor

from kleash.devices.launch import distributed
from kleash.diagnosis.records import History, TrainingRecord
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.changes import check_scorers, scorer_fingerprints
from kleash.evaluation.conclusion import TuningResult, verdict_fields
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, split_prompts
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval
from kleash.models.loader import Policies, PolicyLoader
from kleash.objectives.kl_controller import IntegralController, PIDController
from kleash.rl.critic import Critic
from kleash.rl.own_advantage import check_advantage
from kleash.rl.reward_normalizer import calibration_sample, fit_reward_normalizer
from kleash.rl.state import RLState
from kleash.rl.step import PPOTrainer
from kleash.rollouts.samplers import Samplers, require_sampler, training_samplers
from kleash.runs.folder import METRICS, Rules, Run, open_run
from kleash.scoring.judges import open_judge
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.settings.base import command
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_data import PPOData
from kleash.stages.ppo_defaults import adapted_defaults, resolve_target_kl
from kleash.stages.ppo_loop import EndedBy, PPOLoop, PreviousParameters
from kleash.terminal import note, warn
from kleash.tokenization.prompts import encode_prompts
from kleash.tokenization.sequences import Example
from kleash.training.checkpoints import Checkpoints
from kleash.training.optimizer import Optimizer, ParamGroup, resolve_lr
from kleash.training.trackers import read_metrics


@dataclass(frozen=True, kw_only=True)
class PPOResult(TuningResult):
    ended_by: EndedBy


@command(PPOSettings)
@distributed
def ppo(settings: PPOSettings) -> PPOResult:
    """Tune a language model against a reward, on a KL leash to a frozen reference."""
    by_content = (
        "policy",
        "reference",
        "tokenizer",
        "prompts",
        "eval_prompts",
        "sft_data",
        "reward",
        "judge",
    )
    with open_run("ppo", settings, by_content) as run:
        if run.result is None:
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
        train, given = (
            encode_prompts(group, tokenizer, settings.max_new_tokens, settings.skip_bad_rows) if group else []
            for group in (data.prompts, data.eval_prompts)
        )
        sft_data = data.encode_demonstrations(tokenizer)
        reward = open_reward(settings.reward, settings, tokenizer)
        judge = None if settings.judge is None else open_judge(settings.judge, settings, run.path, tokenizer)
        assessor = Assessor(reward, judge, settings.steps, settings.verifiable)
        if assessor.judge_is_reward and not settings.verifiable:
            warn(
                'The judge is also a reward, so it is not independent, and the verdict cannot be "improved".'
            )
        policies = loader.load_trainable(
            settings, settings.temperature, with_critic=settings.critic == "separate"
        )

        lr = resolve_lr(settings.lr, 2e-5, 5e-4, policies.lora_rank, policies.policy.hidden_size)
        run.begin(
            {**_resolved(settings, policies, lr), **scorer_fingerprints(assessor)},
            {**policies.fingerprints, **data.fingerprints, "reward": reward.weights_fingerprint},
        )
        check_scorers(run, assessor)
        check_advantage(run, settings.advantage)
        if run.result is None:
            split = split_prompts(train, given, run.resolved["eval_size"], settings.seed)
            policies.keep_start(run)
            with training_samplers(settings, policies, [*train, *given], run.path) as samplers:
                loop = _resumed_loop(settings, run, split, policies, samplers, reward, assessor, sft_data)
                _finish(loop, loop.train(), policies, data)
        else:
            note(f"{run.path} is finished already.")
        return PPOResult(metrics=read_metrics(run), **verdict_fields(run))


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


def _resumed_loop(
    settings: PPOSettings,
    run: Run,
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
        if state.kl_controller is None and (target := settings.effective_target_kl) is not None:
            # A checkpoint that names no controller is of a run that began with this one.
            state.kl_controller = IntegralController.for_run(target, settings.start_beta, settings.steps)
    else:
        replies, rewards = calibration_sample(reference_rollouts, split.train, reward, settings)
        normalizer = fit_reward_normalizer(replies, rewards, settings)
        target = resolve_target_kl(settings, replies)
        controller = PIDController.for_run(target, settings.start_beta, settings.steps) if target else None
        state = RLState(settings.start_beta, 0.0, normalizer, reward.scales, controller)
        adapted = adapted_defaults(settings, run.resolved | normalizer.to_dict(), split.train)
        run.resolve(**normalizer.to_dict(), target_kl=target, adapted_defaults=adapted)
        for setting, reason in adapted.items():
            note(f"Adapted default {setting}: {reason}.")

    evaluator = Evaluator(reference, assessor, settings.seed)
    every = (
        run.resolved.get("eval_every") or settings.eval_every or EvalSchedule.usual_interval(settings.steps)
    )
    schedule = replace(_eval_schedule(settings), every=every)
    tuned, untuned = (samplers.generator(model, settings.eval_temperature) for model in (policy, reference))
    evaluation = PeriodicEval(run, evaluator, tuned, untuned, split, schedule, policies.starts_off_reference)
    if run.conventions.rules is Rules.FIRST:
        evaluation.choose_only_among(checkpoints.on_disk())
    trainer = PPOTrainer(
        settings, split.train, rollouts, policy, reference, critic, reward, optimizer, sft_data
    )
    return PPOLoop(run, trainer, state, checkpoints, previous, evaluation)


def _finish(loop: PPOLoop, ended_by: EndedBy, policies: Policies, data: PPOData) -> None:
    """Export the right step's policy, and judge it on prompts that played no part in choosing that step."""
    settings, evaluation = loop.trainer.settings, loop.evaluation
    steps = exported = loop.checkpoints.step
    preface = ""
    if ended_by == "guard":
        exported = evaluation.decision.best_step
        if exported == 0:
            policies.trainable.reset_to_base(policies.start.network)
        else:
            loop.checkpoints.load_weights(exported)
    elif ended_by == "max-kl":
        exported = steps - 1
        loop.previous.restore()
        preface = f"Step {steps} went past --max-kl {settings.max_kl:g}, so step {exported} was exported."
    elif ended_by == "callback":
        preface = f"A callback ended the run after step {steps} of {settings.steps}."
    trained_on = [one.prompt for one in loop.trainer.prompts] + [one.prompt for one in data.demonstrations]
    export = policies.export(loop.run.path, trained_on)

    history = History(
        evaluations=tuple(
            one for one in evaluation.evaluations if ended_by == "guard" or one.step <= exported
        ),
        start=evaluation.start,
        exported_step=exported,
        stopped=ended_by == "guard",
        beta=loop.state.beta,
        target_kl=loop.run.resolved["target_kl"],
        training=_training_record(loop.run, settings, ended_by),
    )
    evaluation.give_verdict(history, preface, export, steps=steps, ended_by=ended_by)


def _training_record(run: Run, settings: PPOSettings, ended_by: EndedBy) -> TrainingRecord:
    resolved = run.resolved
    return TrainingRecord(
        metrics=run.read(METRICS),
        steps=settings.steps,
        batch_size=settings.batch_size,
        lr=resolved["lr"],
        group_size=settings.group_size,
        reward_scale=resolved.get("reward_deviation", 1.0),
        ended_by_max_kl=settings.max_kl if ended_by == "max-kl" else None,
        adapted_defaults=resolved.get("adapted_defaults", {}),
    )
