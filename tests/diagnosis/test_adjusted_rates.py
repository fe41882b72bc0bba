import numpy as np
import pytest
from scipy.special import expit

from kleash.diagnosis.adjusted_rates import prediction_powered_rate, style_controlled_rate
from kleash.diagnosis.pairing import pair
from kleash.diagnosis.records import EvalRecord
from kleash.diagnosis.statistics import estimate_share

TRIALS = 300


def styled(rng, prompts, length, bold):
    lengths, bolds = rng.lognormal(np.log(length), 0.5, prompts).astype(int) + 1, rng.poisson(bold, prompts)
    replies = [EvalRecord(f"p{i}", "**x** " * bolds[i], length=lengths[i]) for i in range(prompts)]
    return replies, lengths, bolds


def style_trial(rng, prompts, merit, chance):
    """The new replies are longer and bolder, and the judge likes both."""
    (before, old_length, old_bold), (after, length, bold) = (
        styled(rng, prompts, 100, 0.5),
        styled(rng, prompts, 150, 1.5),
    )
    wins = (rng.random(prompts) < chance(merit, np.log(length / old_length), bold - old_bold)).astype(float)
    return wins, style_controlled_rate(pair(before, after), wins)


def smooth(merit, longer, bolder):
    return expit(merit + 1.5 * longer + 0.5 * bolder)


def stepwise(merit, longer, bolder):
    return 0.5 + 0.25 * np.sign(longer) + 0.2 * np.sign(bolder)


@pytest.mark.parametrize(("prompts", "chance"), [(60, smooth), (200, smooth), (100, stepwise)])
def test_a_lead_that_is_only_style_is_removed(prompts, chance):
    rng = np.random.default_rng(0)
    trials = [style_trial(rng, prompts, 0, chance) for _ in range(TRIALS)]
    rates = [rate for _, rate in trials if rate]
    assert np.mean([wins.mean() for wins, _ in trials]) > 0.65
    assert len(rates) > 0.95 * TRIALS
    assert np.mean([rate.mean for rate in rates]) == pytest.approx(0.5, abs=0.02)
    assert np.mean([rate.low < 0.5 < rate.high for rate in rates]) > 0.93


def test_a_lead_on_merit_remains():
    rng = np.random.default_rng(0)
    assert np.mean([style_trial(rng, 200, 1.5, smooth)[1].low > 0.5 for _ in range(30)]) > 0.9


@pytest.mark.parametrize("marks", ["- {}", "## {}", "**{}**"])
def test_style_cannot_be_told_from_merit_if_every_new_reply_has_it(marks):
    def rate(form):
        before, after = (
            [EvalRecord(f"p{i}", one.format("x"), length=5) for i in range(40)] for one in ("{}", form)
        )
        return style_controlled_rate(pair(before, after), np.arange(40) % 4 / 2 // 1)

    assert rate(marks) is None
    assert rate(f"```\n{marks}\n```").mean == pytest.approx(0.5)


def people_and_judge(rng, labelled, truth, agreement, prompts=400):
    """Where the judge does not copy people, it nearly always prefers the new reply."""
    people = (rng.random(prompts) < truth).astype(float)
    judge = np.where(rng.random(prompts) < agreement, people, rng.random(prompts) < 0.9)
    return np.where(np.arange(prompts) < labelled, people, np.nan), judge


@pytest.mark.parametrize("agreement", [0, 0.6, 0.9])
@pytest.mark.parametrize(("labelled", "truth"), [(20, 0.5), (60, 0.5), (60, 0.7)])
def test_the_combined_interval_covers_peoples_rate_however_biased_the_judge(labelled, truth, agreement):
    rng = np.random.default_rng(0)
    trials = [people_and_judge(rng, labelled, truth, agreement) for _ in range(TRIALS)]
    rates = [prediction_powered_rate(*trial) or estimate_share(trial[0]) for trial in trials]
    assert np.mean([rate.low < truth < rate.high for rate in rates]) > 0.92
    alone = estimate_share(trials[0][0])
    width = np.mean([rate.high - rate.low for rate in rates]) / (alone.high - alone.low)
    assert width < (0.85 if agreement == 0.9 else 1.15)


def test_the_combined_rate_matches_a_worked_example():
    # The judge wrongly prefers 5 of 20: the slope is 2/3, and its rate on all 100 is 0.2 above theirs.
    labels = np.array([1.0] * 10 + [0.0] * 10 + [np.nan] * 80)
    judge = np.array([1.0] * 15 + [0.0] * 5 + [1.0] * 80)
    assert prediction_powered_rate(labels, judge).mean == pytest.approx(0.5 + 2 / 3 * 0.2)
    assert prediction_powered_rate(labels, 1 - judge) is None
    assert prediction_powered_rate(labels[1:], judge[1:]) is None
    assert prediction_powered_rate(labels[:20], judge[:20]) is None
