"""A recipe's chain: what each stage is given, what is done again, and what is never lost."""

import json
import shlex
import shutil
from pathlib import Path

import pytest
import tiny
import torch
from enumerable import order_reward
from filelock import FileLock
from outputs import metrics, rows, snapshot, weights

import kleash
from kleash import InputError
from kleash.cli import main
from kleash.data.labels import Label
from kleash.data.reader import read_prompts, read_replies
from kleash.data.records import Prompt
from kleash.labelling.store import LabelFile
from kleash.runs.folder import digest
from kleash.settings.recipe import read_recipe, within
from kleash.stages import audit
from kleash.training.checkpoints import Checkpoints
from kleash.workflows.rounds import chain, stage_cache, summary

RECIPE = """
model = "model"
prompts = "prompts.txt"
out = "it's out"
rounds = 2
max-new-tokens = 4
[sft]
data = "examples.jsonl"
batch_size = 4
[collect]
pairs = 16
random_share = 0.5
judge = "taste.py:likes_a"
[reward]
batch_size = 8
lr = 1e-3
[ppo]
steps = 2
batch_size = 4
eval_size = 2
lr = 1e-2
[audit]
judge = "taste.py:likes_a"
eval_size = 8
"""
TASTE = "def likes_a(completions): return [c.count('a') - c.count('b') + len(c) / 99 for c in completions]\n"


def read(path):
    return json.loads(Path(path).read_text(encoding="utf-8"))


def edit(path, old, new):
    text = path.read_text(encoding="utf-8")
    assert old in text
    path.write_text(text.replace(old, new), encoding="utf-8")


def write_project(folder):
    tiny.save(tiny.language_model(), folder / "model")
    examples = [json.dumps({"prompt": prompt, "completion": " c d e"}) for prompt in tiny.prompts()[:10]]
    texts = {
        "prompts.txt": "\n".join(tiny.prompts()),
        "examples.jsonl": "\n".join(examples),
        "taste.py": TASTE,
        "recipe.toml": RECIPE,
    }
    for name, text in texts.items():
        (folder / name).write_text(text, encoding="utf-8")
    return folder / "recipe.toml"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("kleash.evaluation.conclusion.write_run_page", lambda folder, page: [])
        return kleash.run(write_project(tmp_path_factory.mktemp("whole")))


@pytest.fixture
def recipe(tmp_path, no_report):
    return write_project(tmp_path)


@pytest.fixture
def finished(whole, tmp_path, no_report):
    """The recipe of a copy of the finished project, which has thus also moved."""
    return shutil.copytree(whole.out.parent, tmp_path / "moved") / "recipe.toml"


@pytest.fixture
def work(capsys):
    """Run a recipe, and give its result, the stages that were worked on, and what was said."""

    def run(recipe):
        capsys.readouterr()
        result = kleash.run(recipe)
        said = capsys.readouterr().err
        return result, [line.strip("= ") for line in said.splitlines() if line.startswith("== ")], said

    return run


def test_each_round_trains_on_from_the_last_on_a_leash_to_the_sft_model(whole):
    out = whole.out
    first, second = (read(out / f"round-{n}/ppo/run.json") for n in (1, 2))
    assert second["settings"]["policy"] == str(out / "round-1/ppo")
    assert second["settings"]["reward"] == [str(out / "round-2/reward")]
    assert first["inputs"]["reference"] == second["inputs"]["reference"]
    assert metrics(out / "round-1/ppo")[0]["kl"] == pytest.approx(0, abs=1e-6)
    assert metrics(out / "round-2/ppo")[0]["kl"] > 1e-3
    assert {row["source_a"] for row in rows(out / "round-2/collect/pairs.jsonl")} == {
        str(out / "round-1/ppo")
    }
    sizes = [read(out / f"round-{n}/reward/run.json")["resolved"]["data"]["used"] for n in (1, 2)]
    assert sizes == [row["comparisons"] for row in read(out / "rounds.json")["rounds"]]
    assert sizes[0] <= 16 < sizes[1]
    audited = read(out / "audit/run.json")["settings"]
    assert (audited["before"], audited["after"]) == (str(out / "sft"), str(out / "round-2/ppo"))
    assert torch.equal(weights(out), weights(out / "round-2/ppo"))
    assert whole.verdict == read(out / "verdict.json")["verdict"]
    assert kleash.generate(out, ["a b"], out.parent / "replies.jsonl", max_new_tokens=2).out.exists()


def test_no_stage_sees_the_prompts_of_the_verdict(whole):
    held_out = {row["prompt"] for row in rows(whole.out / "samples.jsonl")}
    seen = {row["prompt"] for file in whole.out.glob("round-*/*/samples.jsonl") for row in rows(file)}
    seen |= {row["prompt"] for file in whole.out.rglob("pairs.jsonl") for row in rows(file)}
    assert len(held_out) == 6
    assert held_out.isdisjoint({*seen, *tiny.prompts()[:10]})
    trained = read(whole.out / "trained-prompts.json")["digests"]
    assert {digest([Prompt(text).key]) for text in held_out}.isdisjoint(trained)
    assert digest([Prompt(tiny.prompts()[0]).key]) in trained


def test_accuracy_is_on_random_pairs_that_the_reward_model_did_not_train_on(whole, tmp_path):
    first, second = (row["cells"] for row in read(whole.out / "rounds.json")["accuracy"])
    assert first[0] == second[0] == second[1] == {"missing": "trained on these"}
    assert "mean" in first[2] and "mean" in second[2]
    later = [row for row in rows(whole.out / "round-2/collect/pairs.jsonl") if row["selected"] == "random"]
    decided = [
        row for row in later if row["labels"][0]["answer"] != "tie" and row["reply_a"] and row["reply_b"]
    ]
    scored = kleash.score(reward=whole.out / "round-1/reward", data=decided, out=tmp_path / "scores.jsonl")
    assert (first[1]["pairs"], first[1]["mean"]) == (len(decided), pytest.approx(scored.accuracy))
    assert first[1]["low"] < first[1]["high"]


def test_the_report_names_the_labeller_and_can_be_rebuilt(whole, tmp_path):
    page = whole.report.read_text(encoding="utf-8")
    for text in ("model-labelled, by taste.py:likes_a", "The same source, taste.py:likes_a, judges the"):
        assert text in page and text in str(whole)
    assert "a person" not in page
    assert kleash.report(whole.out, out=tmp_path / "again.html").path.read_text(encoding="utf-8") == page
    assert kleash.report([whole.out, whole.out / "round-1/ppo"], out=tmp_path).path.exists()


def test_a_finished_run_does_no_work_and_raising_rounds_goes_on(finished, work):
    out = finished.parent / "it's out"
    before = snapshot(out / "round-2") | snapshot(out / "model")
    edit(finished, "[sft]", "micro_batch_tokens = 64  # Changes nothing but speed.\n[sft]")
    assert work(finished)[1] == []
    assert snapshot(out / "round-2") | snapshot(out / "model") == before
    assert main(["run", str(finished), "--fail-on", read(out / "verdict.json")["verdict"]]) == 3

    edit(finished, "rounds = 2", "rounds = 3")
    assert work(finished)[1] == ["round-3/collect", "round-3/reward", "round-3/ppo", "final-pairs", "audit"]
    assert torch.equal(weights(out), weights(out / "round-3/ppo"))
    edit(finished, "rounds = 3", "rounds = 2")
    assert work(finished)[1] == []
    assert torch.equal(weights(out), weights(out / "round-2/ppo"))


def test_a_changed_setting_is_named_and_going_back_costs_nothing(finished, whole, work):
    edit(finished, "steps = 2", "steps = 1")
    result, done, said = work(finished)
    assert done == ["round-1/ppo", "round-2/collect", "round-2/reward", "round-2/ppo", "final-pairs", "audit"]
    assert "round-1/ppo is stale: steps was 2 and is now 1" in said
    assert "round-2/collect is stale: policy has changed" in said
    assert not torch.equal(weights(result.out), weights(whole.out))
    edit(finished, "steps = 1", "steps = 2")
    assert work(finished)[1] == []
    assert torch.equal(weights(result.out), weights(whole.out))


class Killed(BaseException):
    """Nothing catches it to save its work, as nothing can after a kill."""


def kill(*_, **__):
    raise Killed


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda at: edit(at / "examples.jsonl", "c d e", "c d f"), "sft is stale: data has changed"),
        (lambda at: tiny.save(tiny.language_model(seed=1), at / "model"), "sft is stale: policy has changed"),
        (lambda at: edit(at / "taste.py", "99", "98"), "round-1/collect is stale: judge has changed"),
        (
            lambda at: edit(at / "prompts.txt", "a b\n", "a b c\n"),
            "round-1/collect is stale: prompts has changed",
        ),
    ],
    ids=["data", "model", "judge", "prompts"],
)
def test_changed_content_is_named_and_nothing_stale_stands_for_the_run(
    finished, monkeypatch, capsys, change, message
):
    change(finished.parent)
    monkeypatch.setitem(chain._TRAINERS, "sft", kill)
    monkeypatch.setattr(chain, "collect", kill)
    with pytest.raises(Killed):
        kleash.run(finished)
    assert message in capsys.readouterr().err
    out = finished.parent / "it's out"
    assert not any((out / name).exists() for name in ("model", "verdict.json", "result.json"))
    assert "no verdict yet" in kleash.report(out).path.read_text(encoding="utf-8")


def test_a_chain_killed_in_each_stage_ends_as_an_unbroken_one(recipe, whole, monkeypatch):
    killed = []

    def once(owner, name, place):
        original = getattr(owner, name)

        def dying(*args, **values):
            result = original(*args, **values)
            if (where := place(*args)) not in killed:
                killed.append(where)
                kill()
            return result

        monkeypatch.setattr(owner, name, dying)

    once(Checkpoints, "save", lambda self, *_: self._run.path.name)
    once(LabelFile, "add", lambda *_: "collect")
    once(stage_cache.StageCache, "enter", lambda *_: "cache")
    once(audit, "claim", lambda *_: "audit")
    once(summary, "_link_or_copy", lambda *_: "export")
    for _ in range(7):
        with pytest.raises(Killed):
            kleash.run(recipe)
    assert killed == ["cache", "sft", "collect", "reward", "ppo", "audit", "export"]
    result = kleash.run(recipe)
    assert torch.equal(weights(result.out), weights(whole.out))
    for name in ("rounds.json", "verdict.json"):
        assert read(result.out / name) == read(whole.out / name)


def answer(path, count=None, by="<ann>"):
    file = LabelFile(path)
    waiting = [pair for pair in file.pairs() if pair.is_waiting][:count]
    file.record((p.id, Label(by, "person", "a" if p.reply_a < p.reply_b else "b")) for p in waiting)


def test_it_waits_for_people_and_never_loses_their_labels(recipe, work, capsys):
    edit(recipe, 'judge = "taste.py:likes_a"\n[reward]', "[reward]")
    edit(recipe, "[sft]", "enough_labels = 12\n[sft]")
    out = recipe.parent / "it's out"
    assert main(["run", str(recipe)]) == 0
    command = capsys.readouterr().out.splitlines()[1]
    assert shlex.split(command) == ["kleash", "label", str(out / "round-1/collect/pairs.jsonl")]
    assert main(["run", str(recipe), "--fail-on", "hacked"]) == 1
    assert command in capsys.readouterr().err

    answer(out / "round-1/collect/pairs.jsonl", 11)
    result, done, _ = work(recipe)
    assert (done, result.verdict) == ([], None)
    assert "label 1 more pair." in str(result)
    answer(result.waiting)
    result = kleash.run(recipe)
    assert result.waiting == out / "round-2/collect/pairs.jsonl"
    answer(result.waiting)
    given = result.waiting.read_bytes()

    edit(recipe, "random_share = 0.5", "random_share = 0.75")
    edit(recipe, "enough_labels = 12", "")
    result = kleash.run(recipe)
    (kept,) = out.glob("replaced/round-2/collect-*/pairs.jsonl")
    assert kept.read_bytes() == given
    again = {pair.id for pair in LabelFile(kept).pairs()} & {
        pair.id for pair in LabelFile(result.waiting).pairs()
    }
    assert 0 < len(again) < 16
    assert {pair.id for pair in LabelFile(result.waiting).pairs() if not pair.is_waiting} == again
    answer(result.waiting)
    result = kleash.run(recipe)
    stored = read(out / "rounds.json")
    assert [source["labels"] for source in stored["labels"]] == [16, 16, 16 - len(again)]
    assert stored["rounds"][1]["comparisons"] > 32
    page = result.report.read_text(encoding="utf-8")
    for text in ("given by people (&lt;ann&gt;)", "Another source, taste.py", "accuracy on them is known"):
        assert text in page


@pytest.mark.parametrize(
    ("old", "new", "cure"),
    [
        ('judge = "taste.py:likes_a"\n[reward]', 'judge = "people"\n[reward]', "people label"),
        ("[ppo]", '[ppo]\nreference = "sft"', "it is the SFT model"),
    ],
)
def test_a_word_that_is_no_model_is_not_looked_up(recipe, old, new, cure):
    edit(recipe, old, new)
    with pytest.raises(InputError, match=cure):
        read_recipe(recipe)


def test_pairs_are_picked_only_when_the_recipe_asks(whole, finished):
    edit(finished, "random_share = 0.5", "")
    asked, unasked = (rows(run.out / "round-2/collect/pairs.jsonl") for run in (whole, kleash.run(finished)))
    assert {row["selected"] for row in unasked} == {"random"} != {row["selected"] for row in asked}


def test_a_round_of_ties_alone_trains_nothing(recipe):
    (recipe.parent / "taste.py").write_text(
        "def likes_a(completions): return [1] * len(completions)", "utf-8"
    )
    with pytest.raises(InputError, match="every pair is a tie"):
        kleash.run(recipe)


def test_people_can_give_the_verdict(finished, work):
    edit(finished, 'judge = "taste.py:likes_a"\neval_size = 8', "people = true\neval_size = 8")
    result, done, _ = work(finished)
    assert (done, result.verdict, result.waiting) == (["audit"], None, result.out / "audit/pairs.jsonl")
    file = LabelFile(result.waiting)
    file.record((p.id, Label("bo", "person", "a" if p.source_a == "after" else "b")) for p in file.pairs())
    result, done, _ = work(finished)
    assert (done, result.figures["win_rate"]["mean"]) == ([], 1)
    assert "People (bo) judge the result. They gave no labels for training." in str(result)


def test_a_dict_runs_dpo_from_a_file_and_fresh_pairs_with_a_moving_leash(tmp_path, work, no_report):
    votes = [{"topic": prompt, "good": " a b", "bad": " f e"} for prompt in tiny.prompts()]
    dpo = {"columns": {"prompt": "topic", "chosen": "good", "rejected": "bad"}, "reference": "previous"}
    recipe = {
        "model": tiny.language_model(),
        "prompts": iter(tiny.prompts()),
        "out": tmp_path / "out",
        "rounds": 2,
        "first_pairs": 4,
        "collect": {"pairs": 8, "judge": order_reward, "against": "start"},
        "dpo": {**dpo, "data": iter(votes), "lr": 1e-2, "max_new_tokens": 4, "eval_size": 2, "eval_every": 9},
        "audit": {"prompts": tiny.prompts()[:3], "eval_size": 3},
    }
    result, done, said = work(recipe)
    assert done == ["round-1/collect", "round-1/dpo", "round-2/collect", "round-2/dpo", "audit"]
    assert "3 pairs of data are on the verdict's prompts" in said
    first, second = (read(result.out / f"round-{n}/dpo/run.json") for n in (1, 2))
    assert 27 < first["resolved"]["data"]["used"] <= 31
    assert first["inputs"]["reference"] != second["inputs"]["reference"]
    learned = set(read(result.out / "round-1/dpo/trained-prompts.json")["digests"])
    evaluated = {
        digest([Prompt(row["prompt"]).key]) for row in rows(result.out / "round-2/dpo/samples.jsonl")
    }
    assert evaluated
    assert not evaluated & learned
    assert "Nothing will judge the result" in said
    audited = read(result.out / "audit/run.json")["settings"]
    assert (audited["after"], audited["max_new_tokens"]) == (str(result.out / "round-2/dpo"), 4)
    assert "does not say who gave them" in str(result)
    assert "Nothing judges the result" in str(result)
    assert work({**recipe, "prompts": tiny.prompts(), "dpo": {**recipe["dpo"], "data": votes}})[1] == []


def test_a_second_run_in_the_folder_is_refused(finished):
    out = finished.parent / "it's out"
    with FileLock(out / ".lock"), pytest.raises(InputError, match="Another run is using"):
        kleash.run(finished)
    assert (out / "result.json").exists()


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("steps = 2", "stpes = 2", 'recipe.toml, [ppo]: unknown key "stpes". Did you mean steps?'),
        ("rounds = 2", "round = 2", 'recipe.toml: unknown key "round". Did you mean rounds?'),
        ("[sft]", "[stf]", "no table [stf]. Did you mean sft?"),
        ("[sft]", "[[sft]]", "sft must be one table"),
        ("[sft]", "[sft", "cannot be read"),
        ("[sft]", "beta = 1\n[sft]", "Put it under [ppo] or [dpo]"),
        ("steps = 2", "rounds = 3", "Move it above the first table"),
        ("steps = 2", "steps = 0", "[ppo]: steps is 0"),
        ("steps = 2", 'reward = "x"', '"reward" cannot be set here, as it is the newest reward model'),
        ("steps = 2", 'combine = "min"', "needs an ensemble"),
        ("steps = 2", 'columns = {prompt = "q"}', "[ppo] names no file"),
        ("steps = 2", 'reference = "./absent"', "absent is not a folder"),
        ("[audit]", "[dpo]\n[audit]", "either a [ppo] table or a [dpo] table"),
        ("[sft]", "first_pairs = 0\n[sft]", "round 1 has no comparisons"),
        ("[sft]", "enough_labels = 3\n[sft]", "enough_labels would do nothing"),
        ("pairs = 16", "", "[collect]: pairs is required"),
        ('"examples.jsonl"', '"example.jsonl"', "examples.jsonl?"),
        ('"examples.jsonl"', '"it\'s out/a.jsonl"', "is inside out"),
        ("[reward]", '[reward]\ndata = "examples.jsonl"', "[reward]: examples.jsonl holds"),
        ("[reward]", "[reward]\nmax_length = 999", "beyond the model's context"),
        ('likes_a"\neval', 'like_a"\neval', 'has no function "like_a". Did you mean likes_a?'),
        ('"taste.py:likes_a"\neval', '"model"\neval', "Give a sequence classifier"),
        ("eval_size = 8", "max_new_tokens = 999", "[audit]: prompts.txt, row"),
        ("eval_size = 8", 'prompts = "prompts.txt"', "no prompt left"),
    ],
)
def test_a_fault_anywhere_is_found_before_any_work(whole, tmp_path, capsys, old, new, message):
    project = shutil.copytree(whole.out.parent, tmp_path / "copy", ignore=shutil.ignore_patterns("it's out"))
    edit(project / "recipe.toml", old, new)
    assert main(["run", str(project / "recipe.toml")]) == 2
    assert message in capsys.readouterr().err
    assert not (project / "it's out").exists()


def test_a_complaint_spells_flags_as_keys_except_in_a_command():
    with pytest.raises(InputError, match=r"max_length, or run kleash collect --judge\."), within("here"):
        raise InputError("Lower --max-length, or run kleash collect --judge.")


def test_the_example_is_a_valid_recipe():
    recipe = read_recipe(Path(__file__).parents[2] / "examples/reviews/recipe.toml")
    assert len(read_prompts(recipe.plan.prompts, recipe.plan).records) == 250
    assert len(read_replies(recipe.tables["sft"]["data"], recipe.settings("sft")).records) == 80
    assert recipe.plan.model == "distilbert/distilgpt2"
    assert recipe.tables["collect"]["judge"].startswith("distilbert/")
