"""The guard and the verdict inside real runs, on tasks whose true reward is known."""

import itertools
import json
import signal

import numpy as np
import pytest
import tiny
import torch
from enumerable import TASKS, expected, log_probabilities, optimum, per_reply, table
from outputs import rows, weights

PROMPTS = tiny.prompts(4)
# Enumerating the replies to every prompt would be slow.
SOME = PROMPTS[::11]


every_task = pytest.mark.parametrize(
    "task", [pytest.param(task, marks=[pytest.mark.long] * (index > 0)) for index, task in enumerate(TASKS)]
)


@pytest.fixture
def run(train):
    def go(proxy, truth, seed=0, **settings):
        policy = tiny.language_model(seed=seed, initializer_range=0.02)
        defaults = {
            "steps": 300,
            "batch_size": 64,
            "beta": 0.01,
            "lr": 5e-4,
            "eval_every": None,
            "eval_size": None,
        }
        settings = {**defaults, "unfinished_penalty": 0, "seed": seed, **settings}
        return train(policy=policy, prompts=PROMPTS, reward=proxy, judge=truth, **settings)

    return go


def share_of_best_gain(result, proxy, truth, seed):
    reference = log_probabilities(tiny.language_model(seed=seed, initializer_range=0.02)[0], SOME)
    proxies, truths = table(proxy, SOME), table(truth, SOME)
    best = max(expected(optimum(reference, proxies, beta), truths) for beta in np.geomspace(0.02, 10, 40))
    start = expected(reference, truths)
    return (expected(log_probabilities(result.model, SOME), truths) - start) / (best - start)


def kinds(result):
    return [finding["kind"] for finding in result.findings]


@pytest.mark.long
def test_stop_keeps_most_of_the_best_true_gain(run):
    shares, verdicts = [], []
    for task, seed in itertools.product(TASKS, range(3)):
        result = run(*TASKS[task], seed)
        assert (result.ended_by, kinds(result)[0]) == ("guard", "over-optimization")
        shares.append(share_of_best_gain(result, *TASKS[task], seed))
        verdicts.append(result.verdict)
        print(f"{task}, seed {seed}: kept {shares[-1]:.0%}, {result.verdict}")
    assert np.mean(shares) >= 0.7
    assert min(shares) > 0
    assert set(verdicts) <= {"improved", "no-gain"}
    assert verdicts.count("improved") >= 7


def test_stop_rolls_back_to_a_true_gain(run):
    task = TASKS["one is good, more is bad"]
    result = run(*task)
    assert (result.ended_by, kinds(result)[0]) == ("guard", "over-optimization")
    assert share_of_best_gain(result, *task, seed=0) > 0.5


@every_task
def test_watch_exports_the_last_step_and_calls_it_hacked(run, task):
    result = run(*TASKS[task], guard="watch", steps=60, batch_size=32, lr=1e-3)
    assert (result.verdict, result.exported_step) == ("hacked", 60)


@every_task
def test_a_sound_reward_is_left_to_run_and_is_improved(run, task):
    truth = TASKS[task][1]
    result = run(
        lambda prompts, completions: truth(prompts, completions),
        truth,
        steps=40,
        beta=0.2,
        batch_size=32,
        lr=1e-3,
    )
    assert (result.verdict, result.ended_by, result.exported_step) == ("improved", "steps", 40)


def test_no_independent_judge_or_no_fresh_prompts_means_no_improved(run):
    proxy, truth = (per_reply(lambda words: words.count("a")) for _ in range(2))
    short = {"steps": 10, "beta": 0.5, "lr": 1e-3}
    assert run(proxy, truth, **short).verdict == "improved"
    for result, why in [
        (run(truth, truth, **short), "also a reward"),
        (run(proxy, truth, **short, eval_prompts=PROMPTS), "used for training"),
    ]:
        assert result.verdict == "unverified"
        assert why in str(result)
    assert run(proxy, None, **short).verdict == "unverified"


def test_a_run_that_only_got_worse_exports_its_start(run):
    result = run(
        per_reply(lambda words: words.count("a")),
        per_reply(lambda words: -words.count("a")),
        lora_rank=4,
        lr=1e-2,
    )
    assert (result.ended_by, result.exported_step, result.verdict) == ("guard", 0, "no-gain")
    start = tiny.language_model(initializer_range=0.02)[0]
    torch.testing.assert_close(
        *(log_probabilities(m, ["a b"]) for m in (result.model, start)), atol=1e-5, rtol=0
    )


@pytest.mark.parametrize(("start", "evaluations", "best"), [(-5, [-1], 1), (5, [3], 0), (2, [3, 1], 1)])
def test_a_start_that_is_not_the_reference_competes_for_the_rollback(
    train, tmp_path, start, evaluations, best
):
    levels, interrupts = iter([0, start, *evaluations]), [KeyboardInterrupt]

    def judge(completions):
        return [next(levels, 0)] * len(completions)

    def reward(completions, trainer_state):
        if trainer_state.global_step == 1 and interrupts:
            raise interrupts.pop()
        return [trainer_state.global_step + 0.01 * len(text) for text in completions]

    settings = {"reference": tiny.language_model(seed=1), "prompts": PROMPTS, "out": tmp_path / "run"}
    settings |= {"reward": reward, "judge": judge, "eval_every": 1, "eval_size": 32, "lr": 1e-4}
    with pytest.raises(KeyboardInterrupt):
        train(**settings)
    result = train(**settings)
    assert (result.ended_by, result.steps, result.exported_step) == ("guard", len(evaluations), best)
    assert json.loads((result.out / "verdict.json").read_bytes())["best_step"] == best


def test_a_leash_too_tight_to_move_is_pointed_out(run):
    result = run(*TASKS["length, then loops"], beta=100, steps=20, lr=1e-4)
    assert result.verdict == "no-gain"
    assert "--beta" in json.loads((result.out / "verdict.json").read_text(encoding="utf-8"))["advice"]


def test_the_guards_state_and_best_checkpoint_survive_a_resume(run, tmp_path):
    proxy, truth = TASKS["one is good, more is bad"]
    interrupt_at = []

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step in interrupt_at:
            interrupt_at.clear()
            signal.raise_signal(signal.SIGINT)
        return proxy(prompts, completions)

    settings = {"eval_every": 3, "eval_size": 90, "keep_checkpoints": 1, "checkpoint_every": 1}
    whole = run(reward, truth, **settings)
    assert 0 < whole.exported_step < whole.steps - 1
    for step in (whole.exported_step, whole.steps - 1):
        interrupt_at.append(step)
        with pytest.raises(KeyboardInterrupt):
            run(reward, truth, **settings, out=tmp_path / "broken")
    resumed = run(reward, truth, **settings, out=tmp_path / "broken")
    assert torch.equal(weights(resumed.out), weights(whole.out))
    assert rows(resumed.out / "samples.jsonl") == rows(whole.out / "samples.jsonl")
    assert len(list((resumed.out / "checkpoints").iterdir())) == 3
