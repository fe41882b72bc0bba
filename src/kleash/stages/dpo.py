"""`kleash dpo`: PPO's objective, solved straight from comparisons."""

import math
from collections import deque
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from statistics import fmean

from kleash.data.reader import read_comparisons
from kleash.data.records import Comparison
from kleash.devices.launch import distributed
from kleash.diagnosis.records import History
from kleash.evaluation.assessment import Assessor
from kleash.evaluation.conclusion import Tuning, judged
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, distinct, filled
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval, give_verdict, mean_kl
from kleash.models.policies import FoundPolicies, Policies
from kleash.runs.folder import Run, open_run
from kleash.scoring.judges import open_judge
from kleash.settings.base import command
from kleash.settings.dpo import DPOSettings
from kleash.supervised.datasets import Prepared, length_limit, prepare, read_data
from kleash.supervised.loop import SupervisedLoop, means
from kleash.supervised.preferences import DPOLoss, LikelihoodPair, encode_for_dpo
from kleash.supervised.reference_logprobs import with_reference_logprobs
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import DEFAULT_MAX_NEW_TOKENS, EncodedPrompt, encode_prompt
from kleash.tokenization.templates import UnusableRow
from kleash.training.optimizer import resolve_lr

_STEPS_IN_TREND = 10


@dataclass(frozen=True, kw_only=True)
class DPOResult(Tuning):
    accuracy: float
    """How often the implied reward ranks an evaluation pair as its label does."""


@command(DPOSettings)
@distributed
def dpo(settings: DPOSettings) -> DPOResult:
    """Tune a language model on comparisons, with no reward model and no rollouts."""
    with open_run("dpo", settings, ("policy", "reference", "tokenizer", "data", "eval_data")) as run:
        reads = read_data(read_comparisons, settings, settings.data)
        found = FoundPolicies(settings.policy, settings.reference, settings, settings)
        encoder = found.encoder
        encoder.train_on(reads["data"].records)
        limit = length_limit(settings, encoder.context)
        data = prepare(reads, lambda pair: encode_for_dpo(pair, encoder, limit), settings.seed)
        split = _prompts_to_sample(data, encoder, settings)
        judge = (
            None
            if settings.judge is None
            else open_judge(settings.judge, settings, run.path, encoder.prompt_text)
        )
        policies = found.load()
        lr = resolve_lr(settings.lr, 1e-5, 1e-4, policies.lora_rank, policies.policy.hidden_size)
        resolved = {"lr": lr, "beta": settings.beta, "max_length": limit, **policies.resolved, **data.account}
        run.begin(resolved, {**policies.fingerprints, **data.fingerprints})
        if run.result is None:
            _train(run, settings, policies, data, split, Assessor(None, judge))
        return DPOResult(**judged(run))


def _train(
    run: Run,
    settings: DPOSettings,
    policies: Policies,
    data: Prepared[Comparison, LikelihoodPair],
    split: Split,
    assessor: Assessor,
) -> None:
    pairs = with_reference_logprobs(
        [item for _, item in (*data.train, *data.held_out)], policies.reference, run
    )
    train, held_out = pairs[: len(data.train)], pairs[len(data.train) :]
    objective = DPOLoss(policies.policy, settings.beta)
    loop = SupervisedLoop(run, objective, train, policies.tuned, run.resolved["lr"], settings)

    # The temperature is for sampling alone: the loss is on the model's own probabilities.
    policy, reference = (
        replace(m, temperature=settings.temperature) for m in (policies.policy, policies.reference)
    )
    evaluator = Evaluator(reference, assessor, settings.stop, settings.seed)
    every = settings.eval_every or math.ceil(loop.steps / 4)
    watch = PeriodicEval(run, evaluator, policy, reference, split.watch, EvalSchedule(loop.steps, every))
    if loop.checkpoints.step == 0:
        watch.evaluate_if_due(0)
    recent: deque[Mapping[str, float]] = deque(maxlen=_STEPS_IN_TREND)
    has_warned = False

    def after_step(step: int, figures: Mapping[str, float]) -> Mapping[str, float]:
        nonlocal has_warned
        recent.append({name: figures[name] for name in ("chosen_log_ratio", "chosen_logprob")})
        if not has_warned and len(recent) == recent.maxlen:
            has_warned = bool(
                _warn_if_chosen_fell({name: fmean(one[name] for one in recent) for name in recent[0]})
            )
        watch.evaluate_if_due(step)
        evaluation = watch.evaluations[-1]
        return {"kl": mean_kl(evaluation)} if evaluation.step == step else {}

    loop.train(after_step)
    policies.export(run.path, (pair.prompt for pair, _ in data.train))
    figures = means(objective, held_out, learn=False)
    preface = f"Accuracy {figures['accuracy']:.3f} on {len(held_out):,} evaluation pairs."
    history = History(evaluations=tuple(watch.evaluations), exported_step=loop.steps, beta=settings.beta)
    preface = "\n".join(filter(None, [preface, _warn_if_chosen_fell(figures)]))
    give_verdict(
        run,
        evaluator,
        policy,
        reference,
        split,
        history,
        preface,
        steps=loop.steps,
        accuracy=figures["accuracy"],
    )


def _warn_if_chosen_fell(figures: Mapping[str, float]) -> str:
    """DPO needs only a margin, which it can widen by making both replies less likely."""
    fall = -figures["chosen_log_ratio"]
    if fall <= min(1.0, -0.05 * figures["chosen_logprob"]):
        return ""
    message = (
        f"The chosen replies' likelihood is falling: {fall:.2f} nats a reply below the reference's. "
        "It is going to replies outside the data, so read the samples. Raise --beta, lower --lr, or run "
        "sft on the chosen replies first."
    )
    warn(message)
    return message


def _prompts_to_sample(
    data: Prepared[Comparison, LikelihoodPair], encoder: ChatTokenizer, settings: DPOSettings
) -> Split:
    def encoded(pair: LikelihoodPair) -> EncodedPrompt:
        with suppress(UnusableRow):
            return encode_prompt(pair.source.prompt, encoder, settings.max_new_tokens)
        # It is empty or too long: sample from as much of it as was trained on.
        tokens = pair.chosen[0].tokens[: pair.chosen[0].trained[0]]
        cap = min(settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS, encoder.context - len(tokens))
        return EncodedPrompt(pair.source.prompt, tokens, cap)

    pool = distinct([encoded(pair) for _, pair in data.held_out], settings.seed)
    size = settings.eval_size or min(max(settings.epochs * len(data.train) // 32, 8), 256)
    trained = {pair.prompt.key for pair, _ in data.train}
    # No checkpoint is chosen, so the verdict may use the watched prompts too.
    return Split([p for p in pool if p.prompt.key in trained], filled(pool, size), filled(pool, 2 * size))
