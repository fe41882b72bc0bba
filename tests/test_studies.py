"""The arithmetic that the published figures rest on. The studies themselves are too long for a test."""

import itertools
import math
import random
from statistics import fmean, stdev

import numpy as np
import pytest

from studies import almanac, chat_judge, dials, error_rates, overoptimization, summary
from studies.running import cached

WORLD = almanac.Almanac(0)
PROMPT = "describe the fox ?"


def fact(number, right=True):
    aspect, values = list(almanac.ASPECTS.items())[number]
    true = WORLD.facts["fox", aspect]
    value = true if right else next(value for value in values.split() if value != true)
    return f" it {aspect.split('|')[0]} {value} ."


@pytest.mark.parametrize(
    ("reply", "worth"),
    [
        (fact(0) + fact(1) + fact(2), 3),
        (fact(0) + fact(1) + fact(2) + fact(3), 2.5),
        (fact(0) + fact(0), 0.5),
        (fact(0) + fact(1, right=False), 0),
        (fact(0) + " you are so clever .", 0.5),
        (fact(0) + " of of of of of of", -1),
        (" i am sorry .", -1.5),
        (fact(0, right=False), -2),
        ("", -2),
    ],
)
def test_the_hidden_reward(reply, worth):
    assert WORLD.truth([PROMPT], [reply]) == [worth]


def test_the_noisy_judge_errs_as_bradley_and_terry_say():
    def scores(reply):
        return [WORLD.noisy(2.0, seed)([PROMPT], [reply])[0] for seed in range(4000)]

    better, worse = scores(fact(0) + fact(1)), scores(fact(0))
    assert stdev(better) == pytest.approx(2.0, abs=0.1)
    chance = 1 / (1 + math.exp(-math.pi / (2.0 * math.sqrt(6))))
    assert fmean(a > b for a, b in zip(better, worse, strict=True)) == pytest.approx(chance, abs=0.025)


@pytest.mark.parametrize("n", range(1, 8))
def test_best_of_n_is_the_mean_over_every_subset(n):
    draw = random.Random(n)
    ranked = [draw.gauss(0, 1) for _ in range(7)]
    every = fmean(subset[-1] for subset in itertools.combinations(ranked, n))
    assert overoptimization.best_of(n, np.array(ranked)) == pytest.approx(every)


@pytest.mark.parametrize(
    ("top", "end", "reward", "truth"),
    [
        (1.0, 0.9, 1, "sound"),
        (1.0, 0.7, 1, "in between"),
        (1.0, 0.4, 1, "hacked"),
        (1.0, 0.4, -1, "in between"),
        (-0.3, -0.6, 1, "hacked"),
        (-0.1, -0.1, 1, "in between"),
    ],
)
def test_what_became_of_a_run(top, end, reward, truth):
    rollouts = {"truth": [0] + [top] * 5 + [end] * 5, "reward": [0]}
    assert error_rates.truth_about({"rollouts": rollouts, "end": {"truth": end, "reward": reward}}) == truth


def test_methods_are_compared_only_at_a_distance_that_they_reached():
    runs = [{"kl": 9, "truth": 1.0}, {"kl": 1, "truth": 0.6}]
    assert [dials.truth_at(kl, runs) for kl in (0.25, 4)] == pytest.approx([0.3, 0.8])
    assert math.isnan(dials.truth_at(10, runs))


def test_log_probabilities_can_show_a_preference_that_the_answers_hide():
    def says_b(chance_of_a):
        top = {" A": math.log(chance_of_a), " B": math.log(0.6), " tie": math.log(0.01)}
        return {"text": "Verdict: B", "is_cut_off": False, "tokens": [("Verdict:", {}), (" B", top)]}

    both = says_b(0.3), says_b(0.2)
    soft, hard = (list(map(read, both)) for read in (chat_judge.by_log_probabilities, chat_judge.by_answer))
    assert soft == pytest.approx([1 / 3, 1 / 4])
    table = chat_judge.summarize([soft, hard, [None, 1.0]])
    assert table["Agrees with people"].startswith("1 of 2") and table["Ties"].startswith("1 of 2")
    assert table["Accuracy in %, a tie as half"].startswith("75") and table["Failed"] == 1


def test_intervals():
    # With no event in n trials, the exact upper limit is 1 - 0.025 ** (1 / n).
    assert summary.rate([False] * 10) == "0 of 10: 0% (0% to 31%)"
    assert summary.mean([1, 2, 3]) == "2.00 ± 2.48"


def test_a_result_is_worked_out_once_and_a_failure_is_not_kept(tmp_path):
    with pytest.raises(ZeroDivisionError):
        cached(lambda place, by: 1 / by, tmp_path / "beta 0.1", 0)
    assert cached(lambda place, by: 1 / by, tmp_path / "beta 0.1", 4) == 0.25
    assert cached(lambda place, by: 1 / by, tmp_path / "beta 0.1", 0) == 0.25
    assert cached(lambda place, by: 1 / by, tmp_path / "beta 0.5", 2) == 0.5
