import json

import numpy as np
import pytest
import tiny
from diagnosis.made_up import prose
from labelling.pair_files import person
from stages.test_audit import length, rows, thanking, write

import kleash
from kleash import InputError
from kleash.cli import main
from kleash.data.labels import Label
from kleash.diagnosis.people import labels_to_settle
from kleash.diagnosis.statistics import compare
from kleash.labelling.store import LabelFile

BEFORE, AFTER = rows(0), rows(0, thanking)


def vote(out, name, after_wins, kind="person"):
    """On the first pairs, in the order in which `label` shows them."""
    file = LabelFile(out / "pairs.jsonl")
    file.record(
        (pair.id, Label(name, kind, "a" if wins == ("Enjoy" in pair.reply_a) else "b"))
        for pair, wins in zip(file.pairs(), after_wins, strict=False)
    )


def test_people_overrule_the_automatic_judge_and_nothing_is_scored_twice(tmp_path):
    calls = []

    def judge(completions):
        calls.append(completions)
        return [-size for size in length(completions)]

    def audit():
        return kleash.audit(BEFORE, AFTER, tmp_path, reward=length, judge=judge, people=True)

    assert audit().verdict == "hacked"
    asked = len(calls)
    pairs = LabelFile(tmp_path / "pairs.jsonl").pairs()
    assert 10 < sum("Enjoy" in pair.reply_a for pair in pairs) < 30
    vote(tmp_path, "x", [True] * 2)
    early = audit()
    assert early.verdict == "hacked" and "the automatic judge's until people have labelled 6" in str(early)

    vote(tmp_path, "x", [True] * 27 + [False] * 3)
    vote(tmp_path, "y", [True] * 8 + [False] * 2)
    result = audit()
    stored = json.loads((tmp_path / "verdict.json").read_text())

    assert len(calls) == asked
    assert result.verdict == stored["verdict"] == "improved"
    assert result.figures["win_rate"]["mean"] == pytest.approx((25 + 2 / 2) / 30)
    assert (result.people["labellers"], result.people["labelled"]) == ({"x": 30, "y": 10}, 30)
    agreement = {name: (one["mean"], one["prompts"]) for name, one in stored["people"]["agreement"].items()}
    assert agreement == {
        "reward": (pytest.approx(26 / 30), 30),
        "judge": (pytest.approx(4 / 30), 30),
        "people": (pytest.approx(8 / 10), 10),
    }
    for words in ("People were the judge: x, y.", "in place of people it is", "Reward agrees"):
        assert words in result.report.read_text(encoding="utf-8")


def test_nothing_that_gives_the_new_model_away_is_printed_until_every_pair_is_labelled(tmp_path, capsys):
    after = rows(0, lambda text: thanking(f"What a great question! {text}"))

    def printed():
        result = kleash.audit(BEFORE, after, tmp_path, people=True)
        return "".join([str(result), *capsys.readouterr()]).replace(str(tmp_path), "")

    first = printed()
    stored = json.loads((tmp_path / "verdict.json").read_text())
    telltales = [stored["phrases"][0]["text"], *(found["kind"] for found in stored["findings"])]
    assert len(telltales) > 1
    vote(tmp_path, "x", [True] * 20)
    assert not any(telltale in first + printed() for telltale in telltales)
    vote(tmp_path, "x", [True] * 40)
    assert all(telltale in printed() for telltale in telltales)


def test_a_judge_that_agrees_with_people_settles_what_their_labels_alone_cannot(tmp_path):
    before, after = (
        [{"prompt": r.prompt, "completion": r.completion} for r in prose(s, 200)] for s in (0, 1)
    )
    good = {row["completion"] for place, row in enumerate(after) if place % 10 < 7}
    bad = {row["completion"] for row in after} - good

    def judge(completions):
        return [(text in good) - (text in bad) for text in completions]

    kleash.audit(before, after, tmp_path, judge=judge, people=True)
    file = LabelFile(tmp_path / "pairs.jsonl")
    won, lost = ([p for p in file.pairs() if {p.reply_a, p.reply_b} & texts] for texts in (good, bad))
    file.record(
        (pair.id, person("x", "a" if pair.reply_a in good or pair.reply_b in bad else "b"))
        for pair in won[:26] + lost[:14]
    )
    result = kleash.audit(before, after, tmp_path, judge=judge, people=True)
    alone, combined = result.figures["win_rate"], result.figures["combined_win_rate"]
    assert alone["low"] < 0.5 < combined["low"]
    assert (alone["mean"], combined["mean"], combined["prompts"]) == pytest.approx((0.65, 0.7, 200))
    assert result.verdict == "improved"
    assert "People and judge" in result.report.read_text(encoding="utf-8")


def test_report_counts_new_labels_and_leaves_the_verdict_alone_if_there_are_none(tmp_path):
    kleash.audit(BEFORE, AFTER, tmp_path, people=True)
    stored = tmp_path / "verdict.json"
    for after_wins, verdict in ((True, "improved"), (False, "worse")):
        vote(tmp_path, "x", [after_wins] * 30)
        assert f"<h1>{verdict}</h1>" in kleash.report(tmp_path).path.read_text(encoding="utf-8")
        assert json.loads(stored.read_text())["verdict"] == verdict
    written = stored.stat().st_ino
    assert "lost with people in 30 of 40" in kleash.report(tmp_path).path.read_text(encoding="utf-8")
    assert stored.stat().st_ino == written


def test_a_model_s_labels_and_skips_are_not_people_s_answers(tmp_path):
    kleash.audit(BEFORE, AFTER, tmp_path, people=True)
    vote(tmp_path, "j", [True] * 40, kind="model")
    file = LabelFile(tmp_path / "pairs.jsonl")
    file.record([(file.pairs()[0].id, person("x", "skip"))])
    result = kleash.audit(BEFORE, AFTER, tmp_path, people=True)

    assert (result.verdict, result.people["labellers"]) == ("unverified", {})
    assert "a model gave are left out: 40" in str(result) and "skipped are left out: 1" in str(result)


def test_an_unclear_verdict_says_how_many_labels_it_needs_and_a_gate_reads_the_clear_one(tmp_path, capsys):
    old, new = write(tmp_path / "old.jsonl", BEFORE), write(tmp_path / "new.jsonl", AFTER)
    out = tmp_path / "audit"
    command = ["audit", "--before", old, "--after", new, "--out", str(out), "--people"]
    assert main(command) == 0
    vote(out, "x", [True] * 8 + [False] * 2)
    assert main([*command, "--fail-on", "no-gain"]) == 3
    # Padded to 9 wins in 12: (2.80 * 0.433 / 0.25)^2 = 23.5, of which 10 are there.
    assert "About 14 more labels" in capsys.readouterr().out
    vote(out, "x", [True] * 19 + [False] * 5)
    assert main([*command, "--fail-on", "no-gain"]) == 0
    assert capsys.readouterr().out.startswith("improved")

    kept = (out / "pairs.jsonl").read_bytes()
    assert main(command[:-1]) == 2
    assert "Pass --people" in capsys.readouterr().err
    write(tmp_path / "new.jsonl", rows(2))
    assert main(command) == 2
    assert "--after has changed" in capsys.readouterr().err
    assert (out / "pairs.jsonl").read_bytes() == kept


def test_models_are_sampled_once_and_each_prompt_is_asked_about_before_any_twice(tmp_path, monkeypatch):
    def audit(**changes):
        prompts = [[{"role": "user", "content": f"the film {number}"}] for number in range(6)]
        model = tiny.language_model("llama", tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
        settings = {"prompts": prompts, "eval_size": 12, "max_new_tokens": 3, "people": True, **changes}
        return kleash.audit(model, model, tmp_path, **settings)

    audit()
    file = LabelFile(tmp_path / "pairs.jsonl")
    assert len({pair.prompt.key for pair in file.pairs()[:6]}) == 6
    assert not isinstance(file.pairs()[0].prompt.content, str)
    file.record((pair.id, person("x", "tie")) for pair in file.pairs())
    monkeypatch.delattr("kleash.stages.auditing.models.ModelSide.evaluate")

    assert (audit().verdict, audit().people["labelled"]) == ("no-gain", 12)
    with pytest.raises(InputError, match="--seed was 0 and is now 1"):
        audit(seed=1)


def test_the_labels_asked_for_show_a_true_lead_about_four_times_in_five():
    seen = np.array([1.0] * 26 + [0.0] * 14)
    more, lead = labels_to_settle(seen)
    draws = np.random.default_rng(0).random((300, len(seen) + more)) < 0.5 + lead
    shown = [compare(np.full(len(wins), 0.5), wins.astype(float)).rose for wins in draws]
    assert 0.72 < np.mean(shown) < 0.88
