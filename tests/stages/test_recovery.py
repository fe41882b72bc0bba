"""Damaged files, changed or moved inputs, and other threads never give a wrong result in silence."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor, wait
from functools import partial

import pytest
import tiny
import torch
from enumerable import order_reward
from outputs import metrics, snapshot, weights

import kleash
from kleash import InputError, KleashError
from kleash.scoring.versions import function_fingerprint

NEWEST = "checkpoints/step-000003"


def interrupting(prompts, completions, trainer_state):
    if trainer_state.global_step == 3 and interrupting.is_armed:
        signal.raise_signal(signal.SIGINT)
    return order_reward(prompts, completions)


def counting(word):
    return lambda completions: [text.count(word) for text in completions]


def tune(out, stop=False, **settings):
    interrupting.is_armed = stop
    defaults = {"reward": interrupting, "judge": counting("a"), "steps": 5, "batch_size": 8}
    defaults |= {
        "max_new_tokens": 4,
        "checkpoint_every": 1,
        "eval_every": 2,
        "eval_size": 4,
        "guard": "watch",
    }
    return kleash.ppo(tiny.language_model(), tiny.prompts(), out=out, **defaults | settings)


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    tune(folder / "finished")
    with pytest.raises(KeyboardInterrupt):
        tune(folder / "unfinished", stop=True)
    return folder


@pytest.fixture
def copy_of(runs, tmp_path, no_report):
    return lambda name: shutil.copytree(runs / name, tmp_path / name)


def zero_the_middle(path):
    content = path.read_bytes()
    half = len(content) // 2
    path.write_bytes(content[:half] + bytes(64) + content[half + 64 :])


def change_beta(path):
    record = json.loads(path.read_bytes())
    record["state"]["beta"] *= 2
    path.write_text(json.dumps(record), encoding="utf-8")


def truncate(path):
    path.write_bytes(path.read_bytes()[:50])


def delete(path):
    shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize(
    ("run", "name", "damage"),
    [
        ("unfinished", f"{NEWEST}/tensors.safetensors", zero_the_middle),
        ("unfinished", f"{NEWEST}/tensors.safetensors", delete),
        ("unfinished", f"{NEWEST}/state.json", truncate),
        ("unfinished", f"{NEWEST}/state.json", change_beta),
        ("unfinished", "metrics.jsonl", zero_the_middle),
        ("finished", "model", delete),
        ("finished", "model/model.safetensors", zero_the_middle),
        ("finished", "verdict.json", truncate),
        ("finished", "result.json", truncate),
    ],
)
def test_damage_is_reported_and_the_last_whole_state_is_used(runs, copy_of, capsys, run, name, damage):
    folder = copy_of(run)
    damage(folder / name)
    result = tune(folder)
    assert name.rpartition("/")[2] in "".join(capsys.readouterr().err.split())
    assert torch.equal(weights(folder), weights(runs / "finished"))
    assert result.figures == json.loads((runs / "finished" / "verdict.json").read_bytes())["figures"]
    assert metrics(folder)[-1] == metrics(runs / "finished")[-1]


@pytest.mark.parametrize(
    ("name", "damage", "message"),
    [
        ("samples.jsonl", delete, "samples.jsonl, which is damaged or missing"),
        ("run.json", delete, "lost its run.json"),
        ("run.json", truncate, "run.json is damaged"),
    ],
)
def test_what_cannot_be_rebuilt_is_refused_and_nothing_is_lost(copy_of, name, damage, message):
    folder = copy_of("unfinished")
    damage(folder / name)
    before = snapshot(folder / "checkpoints")
    with pytest.raises(InputError, match=message):
        tune(folder)
    assert snapshot(folder / "checkpoints") == before


def test_a_judge_whose_closure_changed_is_refused(copy_of):
    with pytest.raises(InputError, match="--judge has changed"):
        tune(copy_of("unfinished"), judge=counting("b"))


def test_a_fingerprint_follows_what_a_function_holds_but_not_its_state():
    def scaled(completions, by):
        return [by * len(text) for text in completions]

    class Counter:
        def __init__(self, word):
            self.word, self.calls = word, 0

        def __call__(self, completions):
            self.calls += 1
            return counting(self.word)(completions)

    for make, values in ((counting, "aab"), (Counter, "aab"), (lambda by: partial(scaled, by=by), (1, 1, 2))):
        first, same, other = map(make, values)
        same(completions=["a"])
        assert function_fingerprint(first) == function_fingerprint(same) != function_fingerprint(other)


def test_a_reward_model_may_move(train, tmp_path):
    first = train(reward=tiny.save(tiny.classifier(), tmp_path / "here"), steps=1, out=tmp_path / "run")
    moved = (tmp_path / "here").rename(tmp_path / "there")
    assert train(reward=moved, steps=1, out=tmp_path / "run") == first


def test_a_failed_audit_leaves_the_earlier_one_whole(tmp_path, monkeypatch, no_report):
    def replies(text):
        return [{"prompt": prompt, "completion": f"{text} {prompt}"} for prompt in tiny.prompts()]

    def full(folder, page):
        raise OSError("No space left on device")

    kleash.audit(replies("one"), replies("two"), tmp_path / "audit")
    before = snapshot(tmp_path / "audit")
    monkeypatch.setattr("kleash.evaluation.conclusion.write_run_page", full)
    with pytest.raises(KleashError, match="No space left"):
        kleash.audit(replies("one"), replies("three"), tmp_path / "audit")
    assert snapshot(tmp_path / "audit") == before


def test_a_full_disk_while_saving_the_tokenizer_is_explained(train, monkeypatch):
    def full(*_, **__):
        raise Exception("No space left on device (os error 28)")

    monkeypatch.setattr(type(tiny.word_tokenizer()), "save_pretrained", full)
    with pytest.raises(KleashError, match=r"could not be written.*Free some disk space"):
        train(steps=1)


def test_runs_in_two_threads_do_not_disturb_each_other(train, tmp_path):
    policy = tiny.save(tiny.language_model(), tmp_path / "policy")

    def run(name):
        return weights(train(policy=policy, lora_rank=2, steps=2, out=tmp_path / name).out)

    alone = run("alone")
    with ThreadPoolExecutor(2) as pool:
        together = [pool.submit(run, name) for name in "ab"]
        while wait(together, timeout=0.002).not_done:
            torch.manual_seed(torch.randint(100, ()).item())
    assert all(torch.equal(one.result(), alone) for one in together)
