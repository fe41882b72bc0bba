"""When the reward did not rise, the headline says so, and the advice names the cause and no other."""

import random
from dataclasses import replace

import pytest
from diagnosis.made_up import prose

from kleash.diagnosis.records import History, TrainingRecord
from kleash.diagnosis.verdict import decide

CAUSES = {
    "cap": "Raise --max-new-tokens to about 48",
    "sparse": "sparse",
    "ceiling": "little room to rise",
    "leash": "leash is too tight",
    "steps": "too few steps",
    "lr": "learning rate is too low",
    "climbing": "needs more steps",
    "memorized": "did not carry over",
    "noise": "mostly noise",
}


def dense(index, finished):
    return random.Random(index).gauss(0, 1)


def verdict(reward=dense, cut=0.0, kl=1.0, beta=0.1, target=None, steps=50, climb=0.0, equal=None, **other):
    """Both sides get the same rewards, in reverse order, so the mean is unchanged."""
    finished = [index >= 40 * cut for index in range(40)]
    marks = [
        {"finished": done, "reward": reward(index, done), "length": 12} for index, done in enumerate(finished)
    ]
    before = [replace(reply, **mark) for reply, mark in zip(prose(1, 40), marks, strict=True)]
    after = [replace(reply, **mark, kl=kl) for reply, mark in zip(prose(2, 40), marks[::-1], strict=True)]
    if "judge" in other:
        before, gain = [replace(reply, judge=0.0) for reply in before], other.pop("judge")
        after = [replace(reply, judge=gain + (-1) ** index) for index, reply in enumerate(after)]
    rows = [
        {"reward": climb * step / steps + 0.01 * (-1) ** step, "beta": beta, "equal_groups": equal}
        for step in range(steps)
    ]
    verifiable = other.pop("verifiable", False)
    training = TrainingRecord(metrics=rows, steps=steps, batch_size=16, **{"lr": 1e-4, **other})
    history = History(exported_step=steps, beta=beta, target_kl=target, training=training)
    return decide(before, after, history=history, verifiable=verifiable)


def rare(index, finished):
    return float(index % 20 == 3)


@pytest.mark.parametrize(
    ("run", "causes", "flag"),
    [
        ({"reward": rare}, "sparse", "--batch-size 64"),
        ({"reward": rare, "cut": 1.0, "steps": 4}, "sparse", "--reward"),
        ({"reward": lambda *_: 0.0, "kl": 0.0}, "sparse", "--reward"),
        ({"equal": 0.9, "group_size": 4}, "sparse", "--samples-per-prompt 16"),
        ({"reward": lambda *of: 1 - rare(*of)}, "ceiling", "--prompts"),
        ({"reward": lambda index, done: index % 2 * done, "cut": 0.85}, "cap", "cap of 12"),
        ({"reward": lambda *of: dense(*of) + 3 * of[1], "cut": 0.6, "steps": 4}, "cap", "60%"),
        ({"reward": lambda *_: 0.0, "cut": 1.0}, "cap sparse", "100%"),
        ({"cut": 1.0, "steps": 4, "kl": 0.1}, "steps", "--steps 40"),
        ({"equal": 0.2, "steps": 20, "target": 6.0}, "steps", "--steps 80"),
        ({"beta": 1.0, "steps": 2, "kl": 0.001}, "steps", "--lr 0.0003"),
        ({"beta": 5.0, "reward_scale": 0.01, "kl": 0.005}, "lr", "--lr 0.001"),
        ({"beta": 5.0, "kl": 0.02, "steps": 4}, "leash", "Lower --beta from 5"),
        ({"reward": lambda *of: dense(*of) / 100, "kl": 0.01}, "leash", "to about 0.001"),
        ({"target": 0.3, "kl": 0.25}, "leash", "Raise --target-kl from 0.3"),
        ({"ended_by_max_kl": 0.2, "kl": 0.15}, "leash", "--max-kl 0.2"),
        ({"reward": rare, "target": 0.01, "kl": 0.01}, "sparse leash", "--target-kl"),
        ({"target": 0.01, "kl": 0.7}, "leash", "Raise --target-kl from 0.01"),
        ({"target": 0.01, "kl": 8.0}, "noise", "higher --beta"),
        ({"lr": 0.0, "kl": 0.0}, "lr", "an --lr above 0"),
        ({"climb": 0.3}, "climbing", "--steps 200"),
        ({"climb": 5.0, "kl": 6.0}, "memorized", "--prompts"),
        ({"kl": 6.0, "target": 6.0}, "noise", "--lr 3.3e-05"),
        ({"kl": 30.0, "steps": 4}, "noise", "--lr"),
    ],
)
def test_the_cause_is_named_and_no_other(run, causes, flag):
    found = verdict(**run)
    assert {cause for cause, words in CAUSES.items() if words in found.advice} == set(causes.split())
    assert flag in found.advice
    assert "leash" not in causes or "higher --beta" not in found.advice
    assert found.sentence.startswith("The reward did not rise")


@pytest.mark.parametrize(
    ("run", "outcome"),
    [({"judge": 0}, "no-gain"), ({"verifiable": True}, "no-gain"), ({"judge": 2}, "improved")],
)
def test_every_headline_says_so(run, outcome):
    found = verdict(reward=rare, **run)
    assert (found.verdict, "reward did not rise" in found.sentence) == (outcome, True)
    assert ("sparse" in found.advice) == (outcome != "improved")
