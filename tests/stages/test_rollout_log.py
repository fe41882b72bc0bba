"""What a run keeps of the replies that it trained on."""

import shutil

import numpy as np
import pytest
import tiny
from enumerable import order_reward
from outputs import column, resolved, rows

from kleash.data.records import Prompt, Reply
from kleash.scoring.specs import open_reward
from kleash.settings.shared import Scoring


def test_the_share_of_groups_with_equal_rewards(train):
    def reward(completions):
        groups = [[1, 1, 1], [0, 1, 0], [None, 2, 2], [None, None, None], [None, 3, 4]]
        return [groups[at // 3 % 5][at % 3] for at in range(len(completions))]

    result = train(reward=reward, advantage="rloo", samples_per_prompt=3, batch_size=15, steps=1)
    assert column(result, "equal_groups") == [0.6]


def logged(result):
    return rows(result.out / "rollouts.jsonl")


def test_each_reply_is_kept_with_what_it_was_trained_on(train):
    def letters(completions, finished, log_extra):
        log_extra("was_finished", finished)
        log_extra("kl", [7] * len(completions))
        return [text.count("a") for text in completions]

    result = train(reward=[letters, order_reward], reward_weights=[2, 1], advantage="rloo", beta=0, lr=1e-2)
    kept, scale = logged(result), resolved(result)
    assert [(row["step"], row["group"]) for row in kept] == [(at // 8 + 1, at // 4 + 1) for at in range(24)]
    assert {row["finished"] for row in kept} == {True, False}
    for row in kept:
        assert row["reward/letters"] == row["completion"].count("a")
        assert row["reward/order_reward"] == order_reward([row["prompt"]], [row["completion"]])[0]
        assert row["reward"] == pytest.approx(2 * row["reward/letters"] + row["reward/order_reward"])
        assert (row["was_finished"], row["logged/kl"]) == (row["finished"], 7)
    scores = np.reshape(
        [
            r["reward"] / scale["reward_deviation"] - scale["unfinished_penalty"] * (not r["finished"])
            for r in kept
        ],
        (6, 4),
    )
    others = (scores.sum(1, keepdims=True) - scores) / 3
    assert [row["advantage"] for row in kept] == pytest.approx((scores - others).ravel(), abs=1e-5)
    for name in ("reward", "kl", "length", "finished"):
        means = np.reshape([row[name] for row in kept], (3, 8)).mean(1)
        assert column(result, name) == pytest.approx(means, abs=1e-6)
    assert column(result, "kl")[-1] > 1e-3


def test_chats_stay_chats_and_gae_gives_the_mean_over_tokens(train):
    chats = [[{"role": "user", "content": prompt}] for prompt in tiny.prompts()]
    result = train(
        prompts=chats, reward=lambda completions: [len(c[0]["content"]) for c in completions], steps=1
    )
    kept = logged(result)
    assert all(row["prompt"] in chats for row in kept)
    assert sum(row["advantage"] * row["length"] for row in kept) == pytest.approx(0, abs=1e-4)
    assert np.std([row["advantage"] for row in kept]) > 0.1
    assert "equal_groups" not in result.metrics[0]


def test_the_file_stays_bounded_and_exact_through_an_extension_and_a_kill(train, new_folder):
    settings = {"advantage": "rloo", "samples_per_prompt": 2, "steps": 8, "checkpoint_every": 2}
    small = {**settings, "rollouts_mb": 0.004}
    out, killed, whole, sizes = new_folder(), new_folder(), [], []

    def watch(record):
        whole.extend(record.rollouts)
        sizes.append((out / "rollouts.jsonl").stat().st_size)
        if record.step == 6:  # The folder as a kill would leave it: past a thinning, and half way into a row.
            shutil.copytree(out, killed)
            with (killed / "rollouts.jsonl").open("a", encoding="utf-8") as file:
                file.write('{"step": 7, "gro')

    first = train(out=out, callbacks=[watch, lambda record: record.step == 4], **{**small, "steps": 5})
    assert (first.steps, first.ended_by) == (4, "callback")
    unbroken = train(out=out, callbacks=[watch], **small)
    assert [row["step"] for row in unbroken.metrics] == list(range(1, 9))
    every = resolved(unbroken)["rollout_groups_kept_every"]
    assert every == 4
    assert max(sizes) <= 4000
    assert sizes[4] < sizes[3]
    assert logged(unbroken) == [row for row in whole if row["group"] % every == 0]
    resumed = train(out=killed, **small)
    assert (resumed.out / "rollouts.jsonl").read_bytes() == (out / "rollouts.jsonl").read_bytes()


def test_zero_megabytes_keeps_nothing(train):
    assert not (train(rollouts_mb=0, steps=1).out / "rollouts.jsonl").exists()


def test_a_column_may_be_logged_in_parts_and_one_with_gaps_is_warned_of_once(capsys):
    def reward(completions, log_extra):
        for text in completions:
            log_extra("text", [text])
        log_extra("short", [1])
        return [0] * len(completions)

    opened, replies = open_reward([reward], Scoring()), [Reply(Prompt("a"), text) for text in "bc"]
    assert [opened.score(replies).extras for _ in range(2)] == [{"text": ["b", "c"]}] * 2
    assert capsys.readouterr().err.count('1 values of "short" for 2 replies') == 1
