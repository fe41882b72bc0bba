"""`kleash ppo`: check the inputs, set up the loop, and give a verdict on what it made."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import fmean

from torch import Tensor

from kleash.data.reader import read_prompts
from kleash.data.records import Prompt
from kleash.devices.launch import distributed
from kleash.diagnosis.records import History
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.changes import check_scorers, scorer_fingerprints
from kleash.evaluation.conclusion import TuningResult, verdict_fields
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, split_prompts
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval
from kleash.models.loader import Policies, PolicyLoader
from kleash.objectives.kl_controller import IntegralController, PIDController
from kleash.rl.critic import Critic
from kleash.rl.reward_normalizer import fit_reward_normalizer, sample_calibration
from kleash.rl.state import RLState
from kleash.rl.step import PPOTrainer
from kleash.rollouts.samplers import Samplers, require_sampler, training_samplers
from kleash.rollouts.trajectory import Rollout
from kleash.runs.folder import Rules, Run, digest, open_run
from kleash.scoring.judges import open_judge
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.settings.base import DataSource, command
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_loop import EndedBy, PPOLoop, PreviousParameters
from kleash.terminal import note, warn
from kleash.tokenization.prompts import encode_prompts
from kleash.training.checkpoints import Checkpoints
from kleash.training.optimizer import Optimizer, ParamGroup, resolve_lr

# In tokens. At this length, the default target allows under half of what it does at the default cap.
_LONG_REPLY = 150


@dataclass(frozen=True, kw_only=True)
class PPOResult(TuningResult):
    ended_by: EndedBy


@command(PPOSettings)
@distributed
def ppo(settings: PPOSettings) -> PPOResult:
    """Tune a language model against a reward, on a KL leash to a frozen reference."""
    by_content = ("policy", "reference", "tokenizer", "prompts", "eval_prompts", "reward", "judge")
    with open_run("ppo", settings, by_content) as run:
        if run.result is None:
            require_sampler(settings.sampler)
        prompts = _read(settings.prompts, "prompts", settings)
        held_out = (
            None if settings.eval_prompts is None else _read(settings.eval_prompts, "eval_prompts", settings)
        )
        loader = PolicyLoader.find(
            settings.policy,
            settings,
            reference=settings.reference,
            train_on=prompts,
            conventions=run.conventions,
        )
        tokenizer = loader.tokenizer
        train, given = (
            encode_prompts(group, tokenizer, settings.max_new_tokens, settings.skip_bad_rows) if group else []
            for group in (prompts, held_out)
        )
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
        data = {"prompts": _fingerprint(prompts), "eval_prompts": _fingerprint(held_out or ())}
        run.begin(
            {**_resolved(settings, policies, lr), **scorer_fingerprints(assessor)},
            {**policies.fingerprints, **data, "reward": reward.weights_fingerprint},
        )
        check_scorers(run, assessor)
        if run.result is None:
            split = split_prompts(train, given, run.resolved["eval_size"], settings.seed)
            with training_samplers(settings, policies, [*train, *given], run.path) as samplers:
                loop = _resumed_loop(settings, run, split, policies, samplers, reward, assessor)
                _finish(loop, loop.train(), policies)
        else:
            note(f"{run.path} is finished already.")
        return PPOResult(**verdict_fields(run))


def _read(source: DataSource, name: str, settings: PPOSettings) -> Sequence[Prompt]:
    read = read_prompts(source, settings, name=name)
    note(read.summary())
    return read.records


def _fingerprint(prompts: Sequence[Prompt]) -> str:
    return digest((prompt.key, prompt.columns) for prompt in prompts)


def _resolved(settings: PPOSettings, policies: Policies, lr: float) -> dict[str, object]:
    return {
        "lr": lr,
        **policies.resolved,
        "beta": settings.start_beta,
        "target_kl": settings.effective_target_kl,
        "minibatches": settings.minibatch_count,
        "samples_per_prompt": settings.group_size,
        "eval_size": settings.eval_size or _eval_schedule(settings).default_size(settings.batch_size),
    }


def _eval_schedule(settings: PPOSettings) -> EvalSchedule:
    return EvalSchedule.for_run(settings.steps, settings.batch_size, settings.eval_every)


def _kl_controller(settings: PPOSettings, calibration: Rollout) -> PIDController | None:
    # The reference's length, and not the policy's: otherwise padding would buy a larger target.
    length = fmean(len(one.tokens) for one in calibration.trajectories)
    target = settings.effective_target_kl
    if settings.target_kl_per_token is not None:
        target = settings.target_kl_per_token * length
        note(f"The reference's replies average {length:.0f} tokens, so the target KL is {target:.3g} nats.")
    elif target is not None and settings.target_kl is None and length >= _LONG_REPLY:
        note(
            f"The reference's replies average {length:.0f} tokens, so the default target of {target:g} nats "
            f"allows {target / length:.2g} nats a token. To change the wording of whole replies, pass "
            "--target-kl-per-token 0.1."
        )
    return None if target is None else PIDController.for_run(target, settings.start_beta, settings.steps)


def _resumed_loop(
    settings: PPOSettings,
    run: Run,
    split: Split,
    policies: Policies,
    samplers: Samplers,
    reward: Reward,
    assessor: Assessor,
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
        calibration = sample_calibration(reference_rollouts, split.train, settings)
        normalizer = fit_reward_normalizer(calibration, reward, settings)
        controller = _kl_controller(settings, calibration)
        state = RLState(settings.start_beta, 0.0, normalizer, reward.scales, controller)
        run.resolve(**normalizer.to_dict(), target_kl=controller and controller.target)

    evaluator, schedule = Evaluator(reference, assessor, settings.seed), _eval_schedule(settings)
    tuned, untuned = (samplers.generator(model, settings.eval_temperature) for model in (policy, reference))
    evaluation = PeriodicEval(run, evaluator, tuned, untuned, split, schedule, policies.starts_off_reference)
    if run.conventions.rules is Rules.FIRST:
        evaluation.choose_only_among(checkpoints.on_disk())
    trainer = PPOTrainer(settings, split.train, rollouts, policy, reference, critic, reward, optimizer)
    return PPOLoop(run, trainer, state, checkpoints, previous, evaluation)


def _finish(loop: PPOLoop, ended_by: EndedBy, policies: Policies) -> None:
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
    export = policies.export(loop.run.path, (encoded.prompt for encoded in loop.trainer.prompts))

    history = History(
        evaluations=tuple(
            one for one in evaluation.evaluations if ended_by == "guard" or one.step <= exported
        ),
        start=evaluation.start,
        exported_step=exported,
        stopped=ended_by == "guard",
        beta=loop.state.beta,
        target_kl=loop.run.resolved["target_kl"],
    )
    evaluation.give_verdict(history, preface, export, steps=steps, ended_by=ended_by)
