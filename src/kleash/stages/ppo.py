"""`kleash ppo`: check the inputs, set up the loop, and give a verdict on what it made."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass

from torch import Tensor

from kleash.data.reader import read_prompts
from kleash.data.records import Prompt
from kleash.devices.launch import distributed
from kleash.diagnosis.records import History
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.conclusion import Tuning, judged
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, split_prompts
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval, eval_size, give_verdict
from kleash.models.policies import FoundPolicies, Policies
from kleash.randomness import Purpose, cycle_shuffled
from kleash.rl.critic import Critic
from kleash.rl.reward_normalizer import RewardNormalizer, calibrate
from kleash.rollouts.local_sampler import Sampler
from kleash.runs.folder import Run, digest, open_run
from kleash.scoring.judges import open_judge
from kleash.scoring.reward import Reward
from kleash.scoring.specs import open_reward
from kleash.settings.base import DataSource, command
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_loop import EndedBy, Loop, MaxKL
from kleash.terminal import note, warn
from kleash.tokenization.prompts import EncodedPrompt, encode_prompts
from kleash.training.checkpoints import Checkpoints
from kleash.training.optimizer import Optimizer, ParamGroup, resolve_lr


@dataclass(frozen=True, kw_only=True)
class PPOResult(Tuning):
    ended_by: EndedBy


@command(PPOSettings)
@distributed
def ppo(settings: PPOSettings) -> PPOResult:
    """Tune a language model against a reward, on a KL leash to a frozen reference."""
    with open_run("ppo", settings, ("policy", "reference", "tokenizer", "prompts", "eval_prompts")) as run:
        prompts = _read(settings.prompts, "prompts", settings)
        held_out = (
            None if settings.eval_prompts is None else _read(settings.eval_prompts, "eval_prompts", settings)
        )
        found = FoundPolicies(settings.policy, settings.reference, settings, settings)
        found.encoder.train_on(prompts)
        train, given = (
            encode_prompts(group, found.encoder, settings.max_new_tokens, settings.skip_bad_rows)
            if group
            else []
            for group in (prompts, held_out)
        )
        reward = open_reward(settings.reward, settings, found.encoder.prompt_text)
        judge = (
            None
            if settings.judge is None
            else open_judge(settings.judge, settings, run.path, found.encoder.prompt_text)
        )
        assessor = Assessor(reward, judge, settings.steps)
        if assessor.judge_is_reward:
            warn(
                'The judge is also a reward, so it is not independent, and the verdict cannot be "improved".'
            )
        policies = found.load(settings.temperature, with_critic=settings.critic == "separate")

        lr = resolve_lr(settings.lr, 2e-5, 5e-4, policies.lora_rank, policies.policy.hidden_size)
        data = {"prompts": _fingerprint(prompts), "eval_prompts": _fingerprint(held_out or ())}
        run.begin(
            _resolved(settings, policies, reward, lr),
            {**policies.fingerprints, **data, "reward": reward.weights_fingerprint},
        )
        if run.resolved["reward_versions"] != [scorer.version for scorer in reward.scorers]:
            warn(f"The reward has changed since {run.path} began. The steps already taken used the old one.")
        if run.result is None:
            split = split_prompts(train, given, run.resolved["eval_size"], settings.seed)
            evaluator = Evaluator(policies.reference, assessor, settings.stop, settings.seed)
            loop = _resumed_loop(settings, run, split, policies, reward, evaluator)
            _finish(loop, loop.train(), split, evaluator)
        else:
            note(f"{run.path} is finished already.")
        return PPOResult(**judged(run))


def _read(source: DataSource, name: str, settings: PPOSettings) -> Sequence[Prompt]:
    read = read_prompts(source, settings, name=name)
    note(read.summary())
    return read.records


def _fingerprint(prompts: Sequence[Prompt]) -> str:
    return digest((prompt.key, prompt.columns) for prompt in prompts)


def _resolved(settings: PPOSettings, policies: Policies, reward: Reward, lr: float) -> dict[str, object]:
    return {
        "lr": lr,
        **policies.resolved,
        "beta": settings.start_beta,
        "target_kl": settings.steered_kl,
        "minibatches": settings.minibatch_count,
        "samples_per_prompt": settings.group_size,
        "eval_size": eval_size(settings),
        "reward_versions": [scorer.version for scorer in reward.scorers],
    }


def _resumed_loop(
    settings: PPOSettings,
    run: Run,
    split: Split,
    policies: Policies,
    reward: Reward,
    evaluator: Evaluator,
) -> Loop:
    lr = run.resolved["lr"]
    max_kl = MaxKL(settings.max_kl, policies.tuned.weights)
    groups = [ParamGroup(policies.tuned.weights.values(), lr)]
    parts: dict[str, dict[str, Tensor]] = {
        "policy": dict(policies.tuned.weights),
        "previous": max_kl.previous,
    }
    critic = None
    if settings.advantage == "gae":
        body = policies.critic_body
        critic = Critic(policies.policy, policies.start.with_network(body.network) if body else None)
        groups.append(ParamGroup(critic.head.parameters(), critic.head_lr))
        parts["value_head"] = dict(critic.head.named_parameters())
        if body is not None:
            groups.append(ParamGroup(body.weights.values(), lr))
            parts["critic"] = dict(body.weights)
    optimizer = Optimizer(groups, settings.max_grad_norm)
    tensors = {f"{part}.{name}": tensor for part, named in parts.items() for name, tensor in named.items()}
    checkpoints = Checkpoints(run, tensors, optimizer, settings, settings.steps)
    checkpoints.resume()
    if checkpoints.step == 0:
        calibration = asdict(_calibrate(settings, split.train, policies, reward))
        checkpoints.state = {"beta": settings.start_beta, "kl": 0.0, "calibration": calibration}
        checkpoints.state["member_scales"] = reward.scales
        run.resolve(**calibration)
    reward.use_scales(checkpoints.state.get("member_scales", []))
    models = policies.policy, policies.reference
    watch = PeriodicEval(
        run, evaluator, *models, split.watch, EvalSchedule.of(settings), policies.starts_off_reference
    )
    scale = RewardNormalizer(**checkpoints.state["calibration"])
    return Loop(
        settings, run, split.train, policies, critic, reward, scale, optimizer, checkpoints, max_kl, watch
    )


def _calibrate(
    settings: PPOSettings, prompts: Sequence[EncodedPrompt], policies: Policies, reward: Reward
) -> RewardNormalizer:
    count = max(64, min(settings.steps * settings.batch_size // 16, 512))
    note(f"Scoring {count} of the reference's replies, to set the reward's scale.")
    sampler = Sampler(policies.reference, settings.stop)
    samples = sampler.sample(
        cycle_shuffled(prompts, settings.seed, 0, count), (settings.seed, Purpose.CALIBRATION)
    )
    return calibrate(
        samples, reward.score([sample.reply for sample in samples], 0, settings.steps).total, settings
    )


def _finish(loop: Loop, ending: EndedBy, split: Split, evaluator: Evaluator) -> None:
    """Export the policy that the ending calls for, and judge it on prompts that had no say in that."""
    settings, policies = loop.settings, loop.policies
    steps = exported = loop.checkpoints.step
    preface = ""
    if ending == "guard":
        exported = loop.watch.review.best_step
        if exported == 0:
            policies.tuned.reset_to_base(policies.start.network)
        else:
            loop.checkpoints.load_weights(exported)
    elif ending == "max-kl":
        exported = steps - 1
        loop.max_kl.step_back()
        preface = f"Step {steps} went past --max-kl {settings.max_kl:g}, so step {exported} was exported."
    policies.export(loop.run.path, (encoded.prompt for encoded in split.train))

    history = History(
        evaluations=tuple(
            evaluation
            for evaluation in loop.watch.evaluations
            if ending == "guard" or evaluation.step <= exported
        ),
        start=loop.watch.start,
        exported_step=exported,
        stopped=ending == "guard",
        beta=loop.checkpoints.state["beta"],
        target_kl=settings.steered_kl,
    )
    policy, reference = policies.policy, policies.reference
    give_verdict(
        loop.run, evaluator, policy, reference, split, history, preface, steps=steps, ended_by=ending
    )
