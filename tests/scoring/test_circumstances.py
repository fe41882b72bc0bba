"""Reward functions and judges can tell what a score is for, and whether a reply finished."""

from functools import partial

import pytest
import tiny
from outputs import rows

import kleash
from kleash.data.records import Prompt, Reply
from kleash.scoring.formats import Formatting
from kleash.scoring.functions import FunctionScorer
from kleash.scoring.reward import Reward


def test_a_run_tells_its_phases_apart(train):
    calls, judged = [], set()

    def reward(completion_ids, finished, phase):
        calls.append(phase)
        assert finished == [ids[-1] == tiny.word_tokenizer().eos_token_id for ids in completion_ids]
        return finished

    def judge(finished, phase):
        judged.add(phase)
        return finished

    result = train(reward=reward, judge=judge, steps=2)
    assert calls == ["calibration", "eval", "train", "train", "eval", "eval", "eval"]
    assert judged == {"eval"}
    assert all(row["judge"] == row["finished"] for row in rows(result.out / "samples.jsonl"))


def test_the_judge_of_collected_pairs_knows_which_finished(tmp_path):
    out = tmp_path / "pairs.jsonl"
    kleash.collect(
        tiny.language_model(), tiny.prompts(), 16, out, judge=lambda finished: finished, max_new_tokens=4
    )
    kleash.check(out, export=tmp_path / "read.jsonl")
    unequal = [row for row in rows(tmp_path / "read.jsonl") if row.get("probability", 1) == 1]
    assert unequal
    assert all(len(row["chosen"].split()) < 4 == len(row["rejected"].split()) for row in unequal)


def trl(completions, finished, phase):
    return [told.append((one, phase if isinstance(phase, str) else phase[0])) or 0 for one in finished]


def verl(solution_str, finished, phase):
    return trl(None, [finished], phase)[0]


def verl_batched(solution_strs, finished, phase):
    return trl(None, finished, phase)


def openrlhf(queries, prompts, labels, finished, phase):
    return trl(None, finished, phase)


told = []


def score(function, **columns):
    told.clear()
    prompt = Prompt("a", columns={"answer": "b", **columns})
    replies = [Reply(prompt, "b"), Reply(prompt, "c", finished=False)]
    Reward([FunctionScorer(function, Formatting("--reward", "auto", None))], [1]).score(
        replies, phase="train"
    )
    return told


@pytest.mark.parametrize("function", [trl, verl, verl_batched, openrlhf])
def test_every_style_of_function_is_told_unless_the_name_is_taken(function):
    assert score(function) == [(True, "train"), (False, "train")]
    assert score(function, finished="yes", phase="liquid") == [("yes", "liquid")] * 2
    assert score(partial(function, phase="own")) == [(True, "own"), (False, "own")]


def test_a_failure_in_one_phase_is_traced_to_its_reply():
    def fails(completions, phase):
        return [1 / (phase != "train" or text != "c") for text in completions]

    with pytest.raises(kleash.InputError, match='on the reply "c"'):
        score(fails)
