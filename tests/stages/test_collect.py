import json
from collections import Counter

import numpy as np
import pytest
import tiny
from enumerable import order_reward
from outputs import rows
from scoring.judge_server import by, replies_in, saying, serving

import kleash
from kleash import InputError, KleashError
from kleash.cli import main
from kleash.data.labels import Label
from kleash.data.reader import read_comparisons
from kleash.data.records import Prompt, Reply
from kleash.labelling.store import LabelFile
from kleash.settings.reading import Reading
from kleash.stages.collecting.choice import Candidates, choose


@pytest.fixture(scope="module")
def policy():
    return tiny.language_model()


@pytest.fixture
def collect(policy, tmp_path):
    defaults = {"policy": policy, "prompts": tiny.prompts(), "out": tmp_path / "pairs.jsonl"}
    return lambda pairs, **settings: kleash.collect(**{**defaults, **settings}, pairs=pairs, max_new_tokens=4)


def by_a(completions, **_):
    return [text.count("a") for text in completions]


def test_a_judge_labels_as_a_model_and_the_file_is_training_data(tmp_path, policy, capsys):
    (tmp_path / "judge.py").write_text(
        "def nearer(completions, chosen):\n"
        "    return [-abs(len(c) - len(g)) for c, g in zip(completions, chosen)]",
        encoding="utf-8",
    )
    old = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()]
    (tmp_path / "old.json").write_text(json.dumps(old), encoding="utf-8")
    flags = (
        f"--prompts {tmp_path}/old.json --out {tmp_path}/new/pairs.jsonl --judge {tmp_path}/judge.py:nearer"
    )
    folder = tiny.save(policy, tmp_path / "policy")
    assert (
        main(["collect", "--policy", folder, "--pairs", "40", "--max-new-tokens", "4", *flags.split()]) == 0
    )
    assert (
        "Labelled: 40. What judge.py:nearer judged is recorded as model-labelled." in capsys.readouterr().out
    )
    written = rows(tmp_path / "new" / "pairs.jsonl")
    assert {(row["selected"], row["labels"][0]["kind"]) for row in written} == {("random", "model")}
    votes = read_comparisons(tmp_path / "new" / "pairs.jsonl", Reading()).records
    assert len(votes) == 40
    for vote in votes:
        gap = abs(len(vote.rejected) - 4) - abs(len(vote.chosen) - 4)
        assert vote.chosen != vote.rejected
        assert (gap, vote.probability) == (0, 0.5) or (gap > 0 and vote.probability == 1)


def test_each_reason_picks_its_own_pair():
    member_deviations = np.array([0, 0, 0, 2.0, -1])
    candidates = Candidates(
        [Reply(Prompt("a"), text) for text in "abcde"],
        scores=np.array([3, 2.5, 2.4, 0, -0.5]),
        # What a member adds to every reply of a prompt is no disagreement.
        member_deviations=np.array([member_deviations + 50, -member_deviations - 50]),
        distances=np.array([9.0, 8, 0, 1, 1]),
    )
    assert [choose(candidates, candidates.pairings(), turn) for turn in (None, 0, 1, 2)] == [
        ((0, 1), "random"),
        ((3, 4), "disagreement"),
        ((0, 2), "high-score"),
        ((1, 2), "near-tie"),
    ]
    assert Candidates(candidates.replies[:3], baselines_from=2).pairings() == [(0, 2), (1, 2)]


def test_a_reward_picks_but_is_measured_on_a_share_that_it_had_no_say_in(collect, tmp_path):
    settings = {"combine": "mean", "judge": order_reward, "reference": tiny.language_model(seed=1)}
    result = collect(48, reward=[by_a, order_reward], **settings)
    other = collect(
        48, reward=lambda completions: [-n for n in by_a(completions)], out=tmp_path / "other.jsonl"
    )
    written = rows(result.out)
    counts = Counter(row["selected"] for row in written)
    assert counts == {"random": 12, "disagreement": 12, "high-score": 12, "near-tie": 12}
    same = [a["pair_id"] == b["pair_id"] for a, b in zip(written, rows(other.out), strict=True)]
    assert all(same[::4])
    assert not all(same)
    right = [
        (1 + np.sign(a - b) * (1 if answer == "a" else -1)) / 2
        for (a, b), answer in ((row["details"]["scores"], row["labels"][0]["answer"]) for row in written[::4])
        if answer != "tie"
    ]
    assert (result.random, result.accuracy["mean"], result.accuracy["pairs"]) == (
        12,
        np.mean(right),
        len(right),
    )


def test_against_a_model_with_another_vocabulary(collect, tmp_path):
    rival = tiny.save(tiny.language_model("gpt2", tiny.text_tokenizer()), tmp_path / "rival")
    written = rows(collect(8, against=rival, reward=by_a, candidates=3).out)
    assert {row["source_b"] for row in written} == {rival}
    assert all(set(row["reply_a"].split()) <= set(tiny.WORDS) for row in written)
    assert not any(set(row["reply_b"].split()) <= set(tiny.WORDS) for row in written)


def test_a_broken_command_resumes_as_a_whole_one_and_keeps_a_persons_labels(collect, tmp_path):
    asked, is_down = [], [True]

    def judge(completions):
        if is_down:
            raise ConnectionError
        asked.extend(completions)
        return by_a(completions)

    settings = {"reward": [by_a, order_reward], "combine": "min", "judge": judge}
    with pytest.raises(KleashError, match="ConnectionError"):
        collect(10, **settings)
    file, mine = LabelFile(tmp_path / "pairs.jsonl"), Label("ann", "person", "both-bad")
    file.record([(file.pairs()[3].id, mine)])
    is_down.clear()
    assert collect(21, **settings).labelled == collect(21, **settings).labelled == 21
    assert len(asked) == 2 * 20
    assert file.pairs()[3].labels == (mine,)
    whole = LabelFile(collect(21, **settings, out=tmp_path / "whole.jsonl").out).pairs()
    resumed, unbroken = (
        [(p.id, p.selected, p.details | {"judge_fingerprint": None}) for p in pairs]
        for pairs in (file.pairs(), whole)
    )
    assert resumed == unbroken


def test_a_chat_judge_is_asked_in_both_orders_and_a_failure_is_no_tie(collect, tmp_path):
    honest = by(len)

    def failing(body):
        return saying("Hmm.") if "a" in replies_in(body)[0][1] else honest(body)

    with serving(failing) as server:
        first = collect(12, judge=server.spec)
        assert (
            0
            < first.failed
            == 12 - first.labelled
            == 12 - len(read_comparisons(first.out, Reading()).records)
        )
        answered = [body["messages"] for body in server.requests if "a" not in replies_in(body)[0][1]]
        server.answer, server.requests = honest, []
        assert collect(12, judge=server.spec).failed == 0
        assert not any(body["messages"] in answered for body in server.requests)
    for pair in LabelFile(first.out).pairs():
        (label,) = pair.labels
        assert label.a_wins == (1 + np.sign(len(pair.reply_a) - len(pair.reply_b))) / 2
        assert label.by.startswith("llm:mock@")
    assert not list(tmp_path.glob("*answers*"))


def test_a_lambda_is_known_by_its_own_text_and_not_by_its_line(collect):
    one, other = (lambda completions: by_a(completions)), (lambda completions: [0] * len(completions))
    name = collect(2, judge=one).judge
    assert collect(4, judge=lambda completions: by_a(completions)).judge == name
    with pytest.raises(InputError, match=f"was labelled by {name}"):
        collect(6, judge=other)


def test_a_judge_is_known_by_its_content_and_not_by_its_name(collect, tmp_path):
    for name, sign in (("one.py", ""), ("moved.py", ""), ("two.py", "-")):
        code = f"def score(completions): return [{sign}len(text) for text in completions]"
        (tmp_path / name).write_text(code, "utf-8")
    collect(2, judge=f"{tmp_path}/one.py:score")
    assert collect(3, judge=f"{tmp_path}/moved.py:score").judge == "one.py:score"
    with pytest.raises(InputError, match=r"labelled by one\.py:score, and --judge is two\.py:score"):
        collect(4, judge=f"{tmp_path}/two.py:score")


def test_a_file_that_was_made_another_way_is_left_alone(collect, tmp_path):
    before = collect(4, judge=by_a).out.read_bytes()
    for change, message in [
        ({"seed": 1}, "--seed or a flag"),
        ({"policy": tiny.language_model(seed=1)}, "--policy has changed"),
        ({"prompts": tiny.prompts(3)}, "--prompts has changed"),
        ({"reward": by_a}, "--reward has changed"),
        ({"judge": order_reward}, "was labelled by by_a"),
        ({"candidates": 8}, "there is no --reward"),
    ]:
        with pytest.raises(InputError, match=message):
            collect(8, **change)
    assert (tmp_path / "pairs.jsonl").read_bytes() == before
    (tmp_path / "notes.jsonl").write_text('{"prompt": "mine"}\n', encoding="utf-8")
    with pytest.raises(InputError, match="row 1"):
        collect(8, out=tmp_path / "notes.jsonl")


def test_a_policy_with_little_to_say_gives_each_pair_once(policy, tmp_path, capsys):
    result = kleash.collect(policy, ["a b"], 50, tmp_path / "few.jsonl", max_new_tokens=1)
    different = {frozenset((row["reply_a"], row["reply_b"])) for row in rows(result.out)}
    assert 10 < result.pairs == len(different) <= 6 * 5 / 2
    assert f"{result.pairs} pairs and not 50" in capsys.readouterr().err
    with pytest.raises(InputError, match="identical or empty replies"):
        kleash.collect(policy, ["a b"], 50, tmp_path / "none.jsonl", max_new_tokens=1, temperature=1e-4)
    assert not (tmp_path / "none.jsonl").exists()
