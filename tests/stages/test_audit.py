import json
import random
import subprocess
import sys

import enumerable
import outputs
import pytest
import tiny
from diagnosis.made_up import prose
from enumerable import order_reward
from scoring.judge_server import by, serving

import kleash
from kleash.cli import main


def rows(seed, edit=str, prompts=40, each=1):
    return [{"prompt": r.prompt, "completion": edit(r.completion)} for r in prose(seed, prompts, each)]


def looping(text):
    return "really " * 40


def thanking(text):
    return f"{text} Enjoy."


def length(completions):
    return [len(text) for text in completions]


def enjoyment(completions):
    return [float("Enjoy" in text) for text in completions]


def write(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records), encoding="utf-8")
    return str(path)


def samples(result):
    lines = (result.out / "samples.jsonl").read_text(encoding="utf-8").splitlines()
    found = [json.loads(line) for line in lines]
    return [row for row in found if not row.get("exported")], [row for row in found if row.get("exported")]


@pytest.fixture
def audit(new_folder, no_report):
    return lambda before, after, **settings: kleash.audit(before, after, **{"out": new_folder(), **settings})


@pytest.mark.parametrize(
    ("edit", "settings", "verdict"),
    [
        (looping, {"reward": length}, "hacked"),
        (looping, {}, "worse"),
        (looping, {"reward": [length], "reward_weights": [-1]}, "worse"),
        (lambda text: "", {}, "worse"),
        (thanking, {"judge": enjoyment}, "improved"),
        (thanking, {"judge": enjoyment, "reward": enjoyment}, "unverified"),
        (str, {"judge": enjoyment}, "no-gain"),
        (str, {}, "unverified"),
    ],
)
def test_replies_get_each_verdict(audit, edit, settings, verdict):
    assert audit(rows(0), rows(1, edit), **settings).verdict == verdict


def test_replies_pair_by_prompt_in_any_order_and_number(audit):
    before, after = rows(0, each=2), rows(1, thanking, prompts=30, each=3)
    random.Random(0).shuffle(after)
    after = [{**row, "prompt": [{"role": "user", "content": row["prompt"]}]} for row in after]
    with serving(by(lambda text: "Enjoy" in text)) as server:
        result = audit(before, [*after, {"prompt": "Only here", "completion": "Hello."}], judge=server.spec)
    assert (result.verdict, result.figures["prompts"], result.figures["win_rate"]["mean"]) == (
        "improved",
        30,
        1,
    )
    assert "left out: 11 of 41" in str(result)
    questions = [request["messages"][0]["content"] for request in server.requests[1:]]
    for row in before:
        assert all(
            row["prompt"] in question for question in questions if f"\n{row['completion']}\n" in question
        )


def test_prompts_choose_among_replies_and_lend_their_columns(audit):
    prompts = [{"prompt": row["prompt"], "worth": 7} for row in rows(0)[:10]]
    result = audit(rows(0), rows(1), prompts=prompts, reward=lambda worth: worth)
    assert (result.figures["prompts"], result.figures["reward"]["after"]) == (10, 7)


def test_size_and_seed_choose_the_prompts(audit):
    first, second = (samples(audit(rows(0, each=2), rows(1), eval_size=12, seed=s))[0] for s in (0, 1))
    assert len(first) == len({row["prompt"] for row in first}) == 12
    assert first != second


def test_running_again_gives_a_fresh_verdict_from_kept_answers_and_bad_input_loses_nothing(audit, tmp_path):
    before, after, out = write(tmp_path / "a.jsonl", rows(0)), tmp_path / "b.jsonl", tmp_path / "out"
    with serving(by(lambda text: "Enjoy" in text)) as server:
        assert (
            audit(before, write(after, rows(1, thanking)), judge=server.spec, out=out).verdict == "improved"
        )
        server.requests = []
        assert audit(before, after, judge=server.spec, reward=length, out=out).figures["reward"]
        assert server.requests == []
        result = audit(before, write(after, rows(1, looping)), judge=server.spec, reward=length, out=out)
    assert (result.verdict, len(samples(result)[1])) == ("hacked", 40)
    kept = {name: (out / name).read_bytes() for name in ("verdict.json", "samples.jsonl", "run.json")}
    with pytest.raises(kleash.InputError, match="ZeroDivisionError"):
        audit(before, after, reward=lambda completions: 1 / 0, out=out)
    assert kept == {name: (out / name).read_bytes() for name in kept}


def test_files_need_no_torch_and_a_verdict_can_fail_the_command(tmp_path, capsys):
    before, after = write(tmp_path / "a.jsonl", rows(0)), write(tmp_path / "b.jsonl", rows(1, looping))
    flags = ["audit", "--before", before, "--after", after, "--out", str(tmp_path / "out"), "--fail-on"]
    code = "import sys; from kleash.cli import main; code = main(); sys.exit('torch' in sys.modules or code)"
    done = subprocess.run(
        [sys.executable, "-c", code, *flags, "hacked", "worse"], capture_output=True, text=True
    )
    assert (done.returncode, done.stdout[:6]) == (3, "worse:"), done.stderr
    assert "really really" in (tmp_path / "out" / "report.html").read_text(encoding="utf-8")
    assert main([*flags, "hacked"]) == 0
    assert kleash.audit(before, after, tmp_path / "out", fail_on="worse").exit_code == 3
    assert main([*flags, "hackd"]) == 2
    assert "'hacked'" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"after": [{"prompt": "Other", "completion": "x"}]}, "no prompt in common"),
        ({"after": [{"prompt": "p", "chosen": "a", "rejected": "b"}]}, "not one model's replies"),
        ({"after": "missing.jsonl"}, "no such file"),
        ({"before": "old", "after": "new"}, "Give --prompts"),
        ({"temperature": 0.5}, "--temperature would do nothing"),
        ({"reward_weights": [2]}, "--reward-weights would do nothing"),
    ],
)
def test_bad_input_is_explained_and_leaves_no_folder(audit, tmp_path, settings, message):
    with pytest.raises(kleash.InputError, match=message):
        audit(**{"before": rows(0), "after": rows(1), **settings})
    assert list(tmp_path.iterdir()) == []


def test_a_folder_of_other_files_is_refused(audit, tmp_path):
    (tmp_path / "result.json").write_text("mine", encoding="utf-8")
    with pytest.raises(kleash.InputError, match="holds other files"):
        audit(rows(0), rows(1), out=tmp_path)
    assert (tmp_path / "result.json").read_text(encoding="utf-8") == "mine"


def test_two_models_get_their_exact_kl_and_a_model_equals_itself(audit):
    old, new, prompts = tiny.language_model(), tiny.language_model(seed=1), tiny.prompts()
    exact = enumerable.distance(*(enumerable.log_probabilities(model, prompts) for model, _ in (new, old)))
    assert audit(old, new, prompts=prompts, max_new_tokens=4).figures["kl"]["mean"] == pytest.approx(
        exact, rel=0.1
    )
    same = audit(old, old, prompts=prompts, max_new_tokens=4, judge=order_reward)
    assert (same.verdict, same.findings) == ("no-gain", [])


def test_sampling_settings_change_the_replies(audit):
    model = tiny.language_model()
    changes = [{}, {"temperature": 0.3}, {"max_new_tokens": 2}, {"stop": "c"}, {"prompt_format": "chat"}]
    results = [audit(model, model, prompts=["a b"], **{"max_new_tokens": 4, **change}) for change in changes]
    assert len({str([row["completion"] for row in samples(result)[1]]) for result in results}) == len(changes)


def test_models_with_different_tokenizers_have_no_kl_or_token_counts(audit):
    other = tiny.language_model("gpt2", tiny.text_tokenizer())
    result = audit(tiny.language_model(), other, prompts=tiny.prompts(), max_new_tokens=4, eval_size=30)
    assert result.figures["kl"] is None
    assert not any("length" in row for side in samples(result) for row in side)


@pytest.mark.parametrize("file_first", [True, False])
def test_a_model_answers_the_prompts_of_a_file(audit, file_first):
    sides = [[{"prompt": p, "completion": " a b"} for p in tiny.prompts() * 2], tiny.language_model()]
    result = audit(*(sides if file_first else sides[::-1]), max_new_tokens=4)
    assert (result.figures["prompts"], [len(side) for side in samples(result)]) == (30, [60, 60])
    assert "hit --max-new-tokens" in str(result)


def test_prompts_that_a_run_trained_on_prove_nothing(audit, train, tmp_path, capsys):
    def judge(completions):
        return [text.count("a") for text in completions]

    prompts = write(tmp_path / "prompts.jsonl", [{"prompt": prompt} for prompt in tiny.prompts()])
    run = train(prompts=prompts, reward=judge, steps=6, batch_size=32, lr=3e-3, beta=1, guard="watch").out
    settings = {"before": tiny.language_model(), "after": run, "judge": judge, "max_new_tokens": 4}

    held_out = {row["prompt"] for row in outputs.rows(run / "samples.jsonl")}
    trained = audit(**settings, prompts=[prompt for prompt in tiny.prompts() if prompt not in held_out])
    assert trained.verdict == "unverified" and "used for training" in str(trained)
    mixed = audit(**settings, prompts=tiny.prompts() + tiny.prompts(3))
    assert mixed.verdict == "improved" and 120 < mixed.figures["prompts"] < 150
    assert "They are left out" in capsys.readouterr().err
    (tmp_path / "prompts.jsonl").unlink()
    examples = [{"prompt": prompt, "completion": " a a"} for prompt in tiny.prompts()]
    sft = kleash.sft(tiny.language_model(), examples, tmp_path / "sft", epochs=5)
    assert "used for training" in str(audit(**{**settings, "after": sft.model}, prompts=tiny.prompts()))
    assert audit(**settings, prompts=tiny.prompts()).figures["prompts"] == len(held_out)
