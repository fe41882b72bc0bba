import json
import math
from functools import partial

import pytest

from kleash.objectives.kl_controller import (
    IntegralController,
    PIDController,
    controller_from_dict,
    controller_to_dict,
)

KINDS = [partial(PIDController.for_run, score_std=1), IntegralController.for_run]


def step(controller, beta, kl):
    return controller.next_beta(beta, kl, [kl])


def kls(controller, steps, speed):
    """A policy that climbs reward - beta * KL with momentum, where the reward is sqrt(2 KL)."""
    beta, distance, momentum, history = controller.start_beta, 0.0, 0.0, []
    for done in range(steps):
        history.append(distance**2)
        pull = math.sqrt(2) * beta * distance
        momentum += ((1 - pull) / math.hypot(1, pull) - momentum) / 3
        beta = step(controller, beta, distance**2)
        distance += speed * (1 - done / steps) * momentum
    return history


def test_worked_steps():
    controller = PIDController(target=4, start_beta=0.1, gain=0.2, approach_gain=2)
    assert step(controller, 1, kl=0) == pytest.approx(math.exp(0.2 * -0.35))
    # The distance is 0.5 and its trend 0.25, so the forecast is 1.25. Up to 1, that is the first approach.
    assert step(controller, 1, kl=1) == pytest.approx(math.exp(2 * 1 + 1.5 * 0.25 + 0.2 * 0.25))
    # The trend halves, so the forecast falls to 0.875.
    assert step(controller, 1, kl=1) == pytest.approx(math.exp(1.5 * -0.375 + 0.2 * -0.125))


def test_an_outlying_reply_moves_beta_only_through_the_integral_term():
    controller = PIDController(target=4, start_beta=0.1, gain=0.2, approach_gain=2)
    assert step(controller, 1, kl=4) == 1
    assert controller.next_beta(1, 9, [4] * 7 + [44]) == pytest.approx(math.exp(0.2 * 0.5))


@pytest.mark.parametrize(("std", "start", "ratio"), [(1, 0.1, 5), (10, 0.1, 50), (1, 2, 1), (0, 0.1, 1)])
def test_the_approach_raises_beta_to_what_the_scores_need_and_never_lowers_it(std, start, ratio):
    assert math.exp(PIDController.for_run(8, start, 100, std).approach_gain) == pytest.approx(ratio)


@pytest.mark.parametrize("steps", [40, 100, 1000])
@pytest.mark.parametrize("target", [1, 6, 30])
@pytest.mark.parametrize("steps_to_target", [5, 10])
def test_kl_reaches_the_target_without_overshooting(steps, target, steps_to_target):
    history = kls(PIDController.for_run(target, 0.1, steps, 1), steps, math.sqrt(target) / steps_to_target)
    assert history[-1] == pytest.approx(target, rel=0.2)
    assert max(history) < 1.4 * target


def test_the_integral_controller_overshoots():
    assert max(kls(IntegralController.for_run(6, 0.1, 100), 100, math.sqrt(6) / 10)) > 2 * 6


@pytest.mark.parametrize("kind", KINDS)
def test_beta_stays_put_at_the_target(kind):
    controller = kind(6, 0.1, 100)
    assert [step(controller, 0.3, kl=6) for _ in range(3)] == [0.3] * 3


@pytest.mark.parametrize("kind", KINDS)
def test_a_target_out_of_reach_cannot_wind_beta_to_nothing(kind):
    beta, controller = 0.1, kind(6, 0.1, 100)
    for _ in range(5000):
        beta = step(controller, beta, kl=0.0)
    assert beta == pytest.approx(0.001)


@pytest.mark.parametrize("kind", KINDS)
def test_a_stored_controller_goes_on_as_it_would_have(kind):
    controller = kind(6, 0.1, 100)
    for kl in (0, 1, 3):
        step(controller, 0.1, kl)
    restored = controller_from_dict(json.loads(json.dumps(controller_to_dict(controller))))
    assert step(restored, 0.1, 5) == step(controller, 0.1, 5)
