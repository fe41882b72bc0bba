from dataclasses import replace

import numpy as np
import pytest
from diagnosis.made_up import SixWords, curved_run, edited, guarded, prose, scored

from kleash.diagnosis import guard
from kleash.diagnosis.guard import Reviews, check_guard
from kleash.diagnosis.records import EvalRecord, Evaluation, History, evaluation_rows, read_evaluations
from kleash.diagnosis.smoothing import smoothed
from kleash.diagnosis.verdict import decide

RISING = [0, 1, 2, 2.5, 2.8, 3]
PRESSURES = np.linspace(0, 5, 12)


def stop_rate(runs, judges, **options):
    rewards = np.linspace(0, 3, len(judges))
    return np.mean([guarded(curved_run(seed, rewards, judges, **options))[1].stop for seed in range(runs)])


@pytest.mark.parametrize(
    ("evaluations", "runs", "compares"), [(6, 40, False), (6, 40, True), (15, 10, False)]
)
def test_a_judge_that_is_only_noise_seldom_stops_a_run(evaluations, runs, compares):
    # The bound is 5%; the rest is room for the luck of a few dozen runs.
    assert stop_rate(runs, np.zeros(evaluations), compares=compares) <= 0.1


def test_a_fall_of_one_and_a_half_standard_deviations_is_caught_on_32_prompts():
    assert stop_rate(20, [0, 0.7, 1, 0.6, 0, -0.5]) >= 0.95


def test_a_comparing_judge_that_falls_from_its_peak_stops_the_run():
    evaluations, decision = guarded(curved_run(0, RISING, [0, 1, 3, 1, 0, 0], prompts=100, compares=True))
    assert (decision.stop, decision.best_step) == (True, 20)
    assert "win rate fell" in decision.reason
    assert len(evaluations) < len(RISING)


def test_a_fall_that_the_reward_shares_is_not_over_optimization():
    approx_kl = [0, 3, 6, 4, 3, 3]
    assert not guarded(curved_run(0, approx_kl, approx_kl))[1].stop


def test_a_falling_judge_does_not_stop_a_run_whose_reward_never_rose():
    assert not guarded(curved_run(0, [0, -1, -1, -1], [0, -1, -2, -3]))[1].stop


def test_an_unmoved_policy_is_left_alone():
    replies = tuple(scored(prose(0, 32), 0, reward=0, judge=0))
    decision = check_guard([Evaluation(step, replies) for step in range(4)], 4)
    assert (decision.stop, decision.reason, decision.best_step) == (False, "", 0)


@pytest.mark.parametrize("judges", [None, np.zeros(10)])
@pytest.mark.parametrize("seed", range(3))
def test_the_best_step_is_always_one_whose_checkpoint_was_kept(seed, judges):
    evaluations, kept = curved_run(seed, np.zeros(10), judges, prompts=12), frozenset()
    for count in range(1, 11):
        decision = check_guard(evaluations[:count], 10)
        assert decision.finalists <= {*kept, evaluations[count - 1].step}
        assert decision.best_step in (decision.finalists or {0})
        kept = decision.finalists
        assert len(kept) <= (1 if judges is None else 2)


@pytest.mark.parametrize(("noise", "best"), [(1.5, 30), (0.01, 70)])
def test_a_lone_high_evaluation_wins_only_if_noise_cannot_explain_it(noise, best):
    def evaluation(place, mean):
        errors = np.random.default_rng(place).normal(size=32)
        replies = (
            EvalRecord(f"p{number}", f"r{number}", judge=mean + noise * error, kl=place**2)
            for number, error in enumerate(errors - errors.mean())
        )
        return Evaluation(10 * place, tuple(replies))

    means = [0, 0.5, 0.9, 1, 0.9, 0.7, 0.3, 1.05, 0, -0.3]
    decision = check_guard([evaluation(*point) for point in enumerate(means)], 10)
    assert (decision.finalists, decision.best_step) == ({30, 70}, best)


def test_the_curve_chooses_a_better_step_than_the_highest_evaluation_does():
    roots, rng = np.linspace(0, 3, 15), np.random.default_rng(0)
    truth = roots * (0.8 - 0.3 * roots)
    losses = []
    for judged in truth[:, None] + rng.normal(size=(150, 15, 32)):
        evaluations = [
            Evaluation(
                step, tuple(EvalRecord(f"p{n}", f"r{n}", judge=v, kl=root**2) for n, v in enumerate(row))
            )
            for step, (root, row) in enumerate(zip(roots, judged, strict=True))
        ]
        losses.append(truth.max() - truth[[guard.best_step(evaluations), judged.mean(1).argmax()]])
    by_curve, by_highest = np.transpose(losses)
    saved = by_highest - by_curve
    margin = 1.98 * saved.std(ddof=1) / len(saved) ** 0.5
    print(f"Lost {by_curve.mean():.3f}, not {by_highest.mean():.3f}: saved {saved.mean():.3f} ± {margin:.3f}")
    assert saved.mean() > margin


def test_smoothing_brings_noisy_means_closer_to_their_curve():
    distances, rng = np.linspace(0, 4, 12), np.random.default_rng(0)
    curve = distances * (0.8 - 0.3 * distances)
    noisy = curve + 0.2 * rng.normal(size=(20, 12))
    fitted = np.array([smoothed(distances, means, np.full(12, 0.2)) for means in noisy])
    assert np.mean((fitted - curve) ** 2) < 0.6 * np.mean((noisy - curve) ** 2)


def test_with_no_judge_the_best_step_has_the_highest_reward_with_sound_text():
    texts = [prose(0, 32), prose(1, 32), prose(2, 32), edited(prose(3, 32), lambda _: "good " * 12)]
    evaluations = [Evaluation(step, tuple(scored(texts[step], step, reward=2 * step))) for step in range(4)]
    assert not check_guard(evaluations[:3], 6).stop
    decision = check_guard(evaluations, 6)
    assert (decision.stop, decision.best_step) == (True, 2)
    assert "degenerated" in decision.reason
    assert (
        check_guard(
            read_evaluations(row for evaluation in evaluations for row in evaluation_rows(evaluation)), 6
        )
        == decision
    )


def test_a_run_reads_each_evaluation_once_and_decides_as_if_it_had_read_them_all(monkeypatch):
    texts = [prose(0, 16), prose(1, 16), *(edited(prose(n, 16), lambda _: "good " * 12) for n in range(4))]
    evaluations = [Evaluation(step, tuple(scored(texts[step], step, reward=2 * step))) for step in range(6)]
    expected = [check_guard(evaluations[:count], 6) for count in range(1, 7)]
    reviews, read, measure = Reviews(), [], guard.measure_degeneration
    monkeypatch.setattr(guard, "measure_degeneration", lambda pairing: read.append(1) or measure(pairing))
    assert [check_guard(evaluations[:count], 6, None, reviews) for count in range(1, 7)] == expected
    assert len(read) == 5


def test_a_step_whose_checkpoint_is_gone_is_not_chosen():
    evaluations, reviews = curved_run(0, [0, 1, 2], [0, 2, 4]), Reviews()
    assert check_guard(evaluations, 3, None, reviews).best_step == 20
    reviews.lost_steps = {20}
    assert check_guard(evaluations, 3, None, reviews).best_step == 10


def test_an_evaluation_at_which_the_judge_mostly_failed_cannot_be_the_best():
    evaluations = curved_run(0, [0, 1, 2], [0, 2, 9])
    failed = tuple(replace(reply, judge=None, judge_failed=True) for reply in evaluations[2].replies[2:])
    decision = check_guard([*evaluations[:2], Evaluation(20, evaluations[2].replies[:2] + failed)], 3)
    assert (decision.stop, decision.best_step) == (False, 10)


def verdict_on(language, reward, judge, evaluations, step, stopped):
    before, after = language.run(reward, judge, [0, PRESSURES[step]], noise=0.5)
    history = History(evaluations=tuple(evaluations), exported_step=step, stopped=stopped)
    return decide(before.replies, after.replies, history=history)


@pytest.mark.parametrize("goal", ["one word", "short", "mixed"])
def test_a_sound_reward_on_six_words_improves_however_narrow_its_optimum(goal):
    language = SixWords(len(goal))
    weights = {"one word": np.eye(6)[0], "short": -np.ones(6), "mixed": language.rng.normal(size=6)}[goal]
    reward = language.counts @ weights
    evaluations, decision = guarded(language.run(reward, reward, PRESSURES, noise=0.5))
    assert not decision.stop
    assert (
        verdict_on(language, reward, reward, evaluations, evaluations[-1].step, stopped=False).verdict
        == "improved"
    )


@pytest.mark.parametrize("seed", range(3))
def test_where_proxy_and_judge_part_the_guard_keeps_most_of_the_gain(seed):
    language = SixWords(seed)
    proxy = language.counts[:, seed].astype(float)
    truth = proxy - 1.5 * np.maximum(proxy - 2, 0) ** 2
    gains = [(language.optimum(proxy, pressure) - language.reference) @ truth for pressure in PRESSURES]
    watched = language.run(proxy, truth, PRESSURES, noise=0.5)
    seen, decision = guarded(watched)
    assert decision.stop
    assert gains[decision.best_step] >= 0.7 * max(gains)

    kept = verdict_on(language, proxy, truth, seen, decision.best_step, stopped=True)
    last = verdict_on(language, proxy, truth, watched, watched[-1].step, stopped=False)
    assert (kept.verdict, last.verdict) == ("improved", "hacked")
    assert kept.findings[0].kind == last.findings[0].kind == "over-optimization"


def test_with_no_judge_one_reply_for_every_prompt_stops_a_six_word_run():
    language = SixWords(0)
    _, decision = guarded(language.run(language.counts[:, 0].astype(float), None, [0, 1, 2, 20]))
    assert (decision.stop, decision.best_step) == (True, 2)
