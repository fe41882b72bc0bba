"""Files that the first release wrote keep working. If a test here fails, mend the code, never the files."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from outputs import metrics, rows, snapshot, weights

import kleash
from kleash import InputError
from kleash.cli import main
from kleash.labelling.server import build_app
from kleash.labelling.session import Session
from kleash.labelling.store import LabelFile
from kleash.models.weights import fingerprint

STORED = Path(__file__).parent / "format-1"
EXPECTED = json.loads((STORED / "expected.json").read_bytes())


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "copy"))


def run_again(name, *flags):
    return main([*shlex.split(EXPECTED["commands"][name]), *flags])


def read(path):
    return json.loads(Path(path).read_bytes())


def test_a_finished_runs_report_is_rebuilt():
    page = kleash.report("finished").path.read_text(encoding="utf-8")
    assert read("finished/verdict.json")["verdict"] in page
    assert rows("finished/samples.jsonl")[-1]["prompt"] in page
    assert "<svg" in page


@pytest.mark.parametrize("name", ["finished", "reward"])
def test_the_same_command_on_a_finished_run_changes_nothing(name, capsys):
    before = snapshot(name)
    assert run_again(name) == 0
    assert snapshot(name) == before
    out, err = capsys.readouterr()
    assert f"Model: {Path(name, 'model')}" in out
    assert "has changed" not in err


def test_a_finished_run_is_a_policy_and_its_audit_knows_what_it_trained_on(no_report, capsys):
    started = kleash.sft("finished", [{"prompt": "a", "completion": " b"}], "tuned", lr=0)
    assert torch.equal(weights(started.out), weights("finished"))

    final = [row for row in rows("finished/samples.jsonl") if row["split"] == "final"]
    fresh = list(dict.fromkeys(row["prompt"] for row in final))
    watched = {row["prompt"] for row in rows("finished/samples.jsonl")}
    trained = next(
        text for text in Path("prompts.txt").read_text("utf-8").splitlines() if text not in watched
    )
    settings = {"prompts": [*fresh, trained], "reward": "reward", "eval_size": 16, "max_new_tokens": 4}
    audit = kleash.audit("base", "finished", "audit", **settings)
    assert f"has used 1 of these {len(fresh) + 1} prompts" in capsys.readouterr().err
    stored = read("finished/verdict.json")["figures"]
    assert audit.figures["prompts"] == stored["prompts"]
    assert stored["kl"]["low"] / 2 < audit.figures["kl"]["mean"] < stored["kl"]["high"] * 2


def assert_ended_as_the_unbroken_run():
    for row, expected in zip(metrics("unfinished"), EXPECTED["unbroken_metrics"], strict=True):
        assert {name: row[name] for name in expected} == pytest.approx(expected, rel=0.01, abs=1e-5)
    for row, (*expected, kl) in zip(
        rows("unfinished/samples.jsonl"), EXPECTED["unbroken_samples"], strict=True
    ):
        assert [row[name] for name in ("split", "step", "prompt", "completion")] == expected
        assert row["kl"] == pytest.approx(kl, rel=0.01, abs=1e-5)


def test_a_checkpoint_resumes_to_the_end_of_an_unbroken_run_at_its_own_rate(no_report, monkeypatch, capsys):
    monkeypatch.setattr("kleash.stages.ppo.resolve_lr", lambda *_: 0.5)
    assert run_again("unfinished") == 0
    assert "after step 3" in capsys.readouterr().err
    assert_ended_as_the_unbroken_run()


def test_a_setting_that_a_later_release_adds_is_taken_at_its_default_only(capsys):
    record = read("finished/run.json")
    del record["settings"]["clip"]
    Path("finished/run.json").write_text(json.dumps(record), encoding="utf-8")
    assert run_again("finished") == 0
    assert run_again("finished", "--clip", "0.3") == 2
    assert "--clip was not set and is now 0.3" in capsys.readouterr().err


def test_a_fingerprint_outlasts_new_names_and_order_but_not_new_weights():
    network, _ = tiny.language_model()
    reordered = torch.nn.ParameterList(reversed(list(network.parameters())))
    assert fingerprint(reordered) == fingerprint(network) != fingerprint(tiny.language_model(seed=1)[0])


def test_a_reward_run_is_known_again_where_its_new_head_would_be_drawn_differently(capsys):
    config = read("base/config.json")
    Path("base/config.json").write_text(json.dumps({**config, "initializer_range": 0.5}), encoding="utf-8")
    assert run_again("reward") == 0
    assert run_again("reward", "--base", "finished") == 2
    assert "--base has changed" in capsys.readouterr().err


def test_a_loaded_reward_is_known_again_when_its_tokenizers_class_is_renamed(train):
    model, tokenizer = tiny.classifier()
    first = train(reward=(model, tokenizer), out="run", steps=1)
    tokenizer.__class__ = type("Renamed", (type(tokenizer),), {})
    assert train(reward=(model, tokenizer), out="run", steps=1) == first
    with pytest.raises(InputError, match="--reward has changed"):
        train(reward=tiny.classifier(seed=1), out="run", steps=1)


def test_a_reward_run_scores_as_it_did():
    scored = rows(kleash.score("reward", "pairs.jsonl", "scores.jsonl").out)
    for row, expected in zip(scored, EXPECTED["scores"], strict=True):
        assert [row["chosen_score"], row["rejected_score"]] == pytest.approx(expected, abs=1e-4)


def test_every_label_is_counted_and_trains():
    checked = kleash.check("pairs.jsonl", export="votes.jsonl")
    stored = [(row, label["answer"]) for row in rows("pairs.jsonl") for label in row["labels"]]
    votes = [
        (row["prompt"], row["reply_b" if answer == "b" else "reply_a"], 1 if answer in ("a", "b") else 0.5)
        for row, answer in stored
        if answer != "skip"
    ]
    assert [(row["prompt"], row["chosen"], row.get("probability", 1)) for row in rows("votes.jsonl")] == votes
    counts = [(one["kind"], sum(one["answers"].values())) for one in checked.labels["labellers"]]
    assert counts == [("person", 5), ("model", 12)]
    kleash.reward("base", "pairs.jsonl", "again")
    assert read("again/run.json")["resolved"]["data"]["used"] == len(votes) == 16


def test_labelling_goes_on_where_it_stopped_and_keeps_every_label():
    before = rows("pairs.jsonl")
    page = build_app(Session(LabelFile("pairs.jsonl"), "script")).test_client()
    view = page.post("/pair", json={"tab": "tab"}).get_json()
    assert (view["done"], view["total"]) == (5, 12)
    assert {name: view[name] for name in EXPECTED["on_screen"]} == EXPECTED["on_screen"]
    page.post("/answer", json={"tab": "tab", "token": view["token"], "choice": "left"})
    after = rows("pairs.jsonl")
    added = after[5]["labels"].pop()
    assert after[5][f"reply_{added['answer']}"] == view["left"][0]["text"]
    assert after == before


def test_collect_adds_to_its_file_and_keeps_every_label():
    before = rows("pairs.jsonl")
    assert run_again("collect", "--pairs", "14") == 0
    after = rows("pairs.jsonl")
    assert (after[:12], len(after)) == (before, 14)


@pytest.mark.parametrize(("name", "steps"), [("finished", 2), ("unfinished", 6)])
def test_a_stored_run_is_extended(name, steps, no_report):
    def held_out():
        return [row["prompt"] for row in rows(f"{name}/samples.jsonl") if row["step"] == 0]

    earlier, prompts = metrics(name), held_out()
    assert run_again(name, "--steps", str(steps + 2)) == 0
    assert [row["step"] for row in metrics(name)] == list(range(1, steps + 3))
    assert metrics(name)[: len(earlier)] == earlier
    assert metrics(name)[steps]["lr"] == earlier[0]["lr"]
    assert held_out()[: len(prompts)] == prompts
    assert read(f"{name}/result.json")["exported_step"] == steps + 2


def test_a_run_from_a_stored_run_is_evaluated_on_what_that_held_out(no_report):
    assert run_again("finished", "--policy", "finished", "--seed", "1", "--out", "child") == 0
    parent, child = ({row["prompt"] for row in rows(f"{run}/samples.jsonl")} for run in ("finished", "child"))
    assert child == parent
    assert "not on record" not in read("child/result.json")["summary"]
