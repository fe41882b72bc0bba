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
from kleash.evaluation.changes import check_scorers, scorer_fingerprints
from kleash.evaluation.conclusion import TuningResult, verdict_fields
from kleash.evaluation.evaluator import Evaluator
from kleash.evaluation.holdout import Split, are_enough_for_a_verdict, distinct, filled, unused_by
from kleash.evaluation.periodic import EvalSchedule, PeriodicEval
from kleash.models.lineage import lineage_of
from kleash.models.loader import Policies, PolicyLoader
from kleash.rollouts.generator import RolloutGenerator
from kleash.runs.folder import Run, open_run
from kleash.runs.layout import TIMINGS
from kleash.runs.lineage import Ancestry
from kleash.scoring.judges import open_judge
from kleash.settings.base import command
from kleash.settings.supervised import DPOSettings
from kleash.supervised.datasets import Prepared, length_limit, prepare, read_data
from kleash.supervised.loop import SupervisedLoop, mean_losses
from kleash.supervised.preferences import DPOLoss, DPOPair, encode_for_dpo
from kleash.supervised.reference_logprobs import with_reference_logprobs
from kleash.terminal import warn
from kleash.tokenization.chat import ChatTokenizer
from kleash.tokenization.prompts import DEFAULT_MAX_NEW_TOKENS, EncodedPrompt, encode_prompt
from kleash.tokenization.templates import UnusableRow
from kleash.training.optimizer import resolve_lr
from kleash.training.trackers import PhaseTimer, read_metrics

_STEPS_IN_TREND = 10


@dataclass(frozen=True, kw_only=True)
class DPOResult(TuningResult):
    accuracy: float
    """How often the implicit reward ranks an evaluation pair as its label does."""


@command(DPOSettings)
@distributed
def dpo(settings: DPOSettings) -> DPOResult:
    """Tune a language model on comparisons, with no reward model and no rollouts."""
    by_content = ("policy", "reference", "tokenizer", "data", "eval_data", "judge", "judge_rubric")
    with open_run("dpo", settings, by_content) as run:
        reads = read_data(read_comparisons, settings, settings.data)
        records = reads["data"].records
        loader = PolicyLoader.find(
            settings.policy,
            settings,
            reference=settings.reference,
            train_on=records,
            conventions=run.conventions,
        )
        tokenizer = loader.tokenizer
        limit = length_limit(settings, tokenizer.context)
        ancestry = Ancestry.of(run, lineage_of(loader.spec))
        data = prepare(
            reads, lambda pair: encode_for_dpo(pair, tokenizer, limit), settings.seed, ancestry.avoided
        )
        split = _prompts_to_sample(data, tokenizer, settings, ancestry)
        judge = None if settings.judge is None else open_judge(settings.judge, settings, run.path, tokenizer)
        assessor = Assessor(None, judge)
        assessor.check_rubrics([one.prompt for one in (*split.guard, *split.final)])
        policies = loader.load_trainable(settings)
        lr = resolve_lr(settings.lr, 1e-5, 1e-4, policies.lora_rank, policies.policy.hidden_size)
        resolved = {"lr": lr, "beta": settings.beta, "max_length": limit, **policies.resolved, **data.account}
        run.begin(resolved | scorer_fingerprints(assessor), {**policies.fingerprints, **data.fingerprints})
        ancestry.record(run)
        check_scorers(run, assessor)
        if run.result is None:
            policies.keep_start(run)
            _train(run, settings, policies, data, split, assessor)
        return DPOResult(metrics=read_metrics(run), **verdict_fields(run))


def _train(
    run: Run,
    settings: DPOSettings,
    policies: Policies,
    data: Prepared[Comparison, DPOPair],
    split: Split,
    assessor: Assessor,
) -> None:
    lineage = split.ancestors.followed_by(
        (pair.prompt for pair, _ in data.train), (one.prompt for one in split.guard)
    )
    lineage.write(run.path)
    timer = PhaseTimer()
    pairs = with_reference_logprobs(
        [item for _, item in (*data.train, *data.held_out)], policies.reference, run
    )
    timer.lap("reference")
    train, held_out = pairs[: len(data.train)], pairs[len(data.train) :]
    objective = DPOLoss(policies.policy, settings.beta)
    loop = SupervisedLoop(run, objective, train, policies.trainable, run.resolved["lr"], settings)

    # The temperature is for sampling alone: the loss is on the model's own probabilities.
    policy, reference = (
        RolloutGenerator(
            replace(model, temperature=settings.temperature),
            settings.stop,
            temperature=settings.eval_temperature,
        )
        for model in (policies.policy, policies.reference)
    )
    schedule = EvalSchedule(loop.steps, settings.eval_every or math.ceil(loop.steps / 4))
    evaluator = Evaluator(reference.policy, assessor, settings.seed)
    evaluation = PeriodicEval(run, evaluator, policy, reference, split, [schedule])
    if loop.checkpoints.step == 0:
        run.log(TIMINGS, [{"step": 0, **timer.seconds}])
        evaluation.evaluate_if_due(0)
    recent: deque[tuple[float, float]] = deque(maxlen=_STEPS_IN_TREND)
    has_warned = False

    def after_step(step: int, row: Mapping[str, float]) -> Mapping[str, float]:
        nonlocal has_warned
        recent.append((row["chosen_log_ratio"], row["chosen_logprob"]))
        if not has_warned and len(recent) == recent.maxlen:
            has_warned = bool(_warn_if_chosen_fell(*map(fmean, zip(*recent, strict=True))))
        evaluation.evaluate_if_due(step)
        latest = evaluation.evaluations[-1]
        return {"kl": latest.mean_kl} if latest.step == step else {}

    loop.train(after_step)
    export = policies.export(run.path, (pair.prompt for pair, _ in data.train))
    lineage.write_into_exports(run.path)
    losses = mean_losses(objective, held_out)
    accuracy = losses.accuracy.item()
    lines = [
        f"Accuracy {accuracy:.3f} on {len(held_out):,} evaluation pairs.",
        _warn_if_chosen_fell(losses.chosen_log_ratio.item(), losses.chosen_logprob.item()),
    ]
    history = History(evaluations=tuple(evaluation.evaluations), exported_step=loop.steps, beta=settings.beta)
    evaluation.give_verdict(
        history, "\n".join(filter(None, lines)), export, steps=loop.steps, accuracy=accuracy
    )


def _warn_if_chosen_fell(chosen_log_ratio: float, chosen_logprob: float) -> str:
    """DPO needs only a margin, which it can widen by making both replies less likely."""
    fall = -chosen_log_ratio
    if fall <= min(1.0, -0.05 * chosen_logprob):
        return ""
    message = (
        f"The chosen replies' likelihood is falling: {fall:.2f} nats per reply below the reference's. "
        "The probability is going to replies outside the data, so read the samples. Raise --beta, "
        "lower --lr, or run sft on the chosen replies first."
    )
    warn(message)
    return message


def _prompts_to_sample(
    data: Prepared[Comparison, DPOPair], tokenizer: ChatTokenizer, settings: DPOSettings, ancestry: Ancestry
) -> Split:
    def encoded(pair: DPOPair) -> EncodedPrompt:
        with suppress(UnusableRow):
            return encode_prompt(pair.source.prompt, tokenizer, settings.max_new_tokens)
        # It is empty or too long: sample from as much of it as was trained on.
        tokens = pair.chosen[0].tokens[: pair.chosen[0].trained[0]]
        max_new_tokens = min(
            settings.max_new_tokens or DEFAULT_MAX_NEW_TOKENS, tokenizer.context - len(tokens)
        )
        return EncodedPrompt(
            pair.source.prompt, tokens, max_new_tokens, tokenizer.continues_text(pair.source.prompt)
        )

    pool = unused_by(ancestry.avoided, distinct([encoded(pair) for _, pair in data.held_out], settings.seed))
    clean = [one for one in pool if not ancestry.avoided.chose_with(one.prompt)]
    pool = clean if are_enough_for_a_verdict(clean, pool) else pool
    size = settings.eval_size or min(max(settings.epochs * len(data.train) // 32, 8), 256)
    trained = {pair.prompt.key for pair, _ in data.train}
    # No checkpoint is chosen, so the verdict may use the same prompts as the evaluations.
    overlap = [p for p in pool if p.prompt.key in trained]
    return Split(overlap, filled(pool, size), filled(pool, 2 * size), ancestry.known)
