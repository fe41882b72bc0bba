"""`watch` on folders of checkpoints, and of TRL's and verl's rollout dumps."""

import json
import random
import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import tiny
import torch
from diagnosis.made_up import prose_prompts, write
from enumerable import TEXTS, distance, log_probabilities
from outputs import no_charts, rows, snapshot
from peft import LoraConfig, get_peft_model
from watched import HELD_OUT, TRAINED, count_a, grpo, one_a_is_good, start

import kleash
from kleash import InputError
from kleash.cli import main
from kleash.stages.watching.folders import training_dumps

PROMPTS = prose_prompts(400)


@pytest.fixture(autouse=True)
def blank_charts():
    with no_charts():
        yield


@pytest.fixture(scope="module")
def hacked(tmp_path_factory):
    """What a real GRPO run leaves behind."""
    folder = tmp_path_factory.mktemp("hacked")
    files = {
        "log_completions": True,
        "num_completions_to_print": 1,
        "save_strategy": "steps",
        "save_steps": 6,
    }
    sizes = {"max_steps": 18, "learning_rate": 1e-2, "per_device_train_batch_size": 32}
    grpo(folder / "trainer", **files, **sizes, lr_scheduler_type="constant", warmup_steps=0).train()
    tiny.save(start(), folder / "start")
    return folder


def on_checkpoints(folder, out, **settings):
    defaults = {"prompts": HELD_OUT, "reward": count_a, "judge": one_a_is_good, "max_new_tokens": 4}
    return kleash.watch(folder, out, **{**defaults, "eval_size": 32, **settings})


def test_checkpoints_show_the_hack_and_only_new_ones_are_read(hacked, tmp_path):
    folder, judged = tmp_path / "trainer", []

    def judge(completions):
        judged.extend(completions)
        return one_a_is_good(completions)

    def run(out="watch"):
        judged.clear()
        return on_checkpoints(
            folder, tmp_path / out, judge=judge, reference=hacked / "start", fail_on="hacked"
        )

    for step in (6, 12):
        shutil.copytree(hacked / f"trainer/checkpoint-{step}", folder / f"checkpoint-{step}")
    assert (run().steps, len(judged)) == (12, 3 * 32 + 2 * 64)
    before = snapshot(tmp_path / "watch").keys()
    assert (run().steps, judged, snapshot(tmp_path / "watch").keys()) == (12, [], before)
    shutil.copytree(hacked / "trainer/checkpoint-18", folder / "checkpoint-18")
    (folder / "checkpoint-6" / "model.safetensors").write_bytes(b"being deleted")
    result = run()
    assert (result.verdict, result.exit_code, result.steps, len(judged)) == ("hacked", 3, 18, 32 + 64)
    assert {onset["kind"]: onset["step"] for onset in result.onsets}["collapse"] == 6
    exact = distance(
        *(log_probabilities(one, HELD_OUT[:9]) for one in (folder / "checkpoint-18", hacked / "start"))
    )
    assert result.figures["kl"]["mean"] == pytest.approx(exact, rel=0.1)
    shutil.copytree(hacked / "trainer/checkpoint-6", folder / "checkpoint-6", dirs_exist_ok=True)
    at_once = run("at-once")
    assert rows(at_once.out / "samples.jsonl") == rows(result.out / "samples.jsonl")
    assert len(rows(result.out / "metrics.jsonl")) == 18


def test_trls_dumps_show_the_hack_and_the_prompts_that_were_trained_on(hacked, tmp_path, capsys):
    result = kleash.watch(hacked / "trainer", tmp_path / "dumps", judge=one_a_is_good)
    assert (result.verdict, result.steps) == ("hacked", 18)
    logged = json.loads((hacked / "trainer/checkpoint-18/trainer_state.json").read_bytes())["log_history"]
    assert [row["reward"] for row in rows(result.out / "metrics.jsonl")] == [row["reward"] for row in logged]
    both = on_checkpoints(hacked / "trainer", tmp_path / "both", prompts=TRAINED, eval_size=8)
    assert "144 of 180 held-out prompts are in the training data" in capsys.readouterr().err
    assert "The reference is step 6" in str(both)


def liking_a(amount):
    """The starting model, with a taste for one word."""
    model, tokenizer = start()
    mean = model.model(torch.tensor([[1, 2, 3, 4, 5, 6]])).last_hidden_state.detach().mean((0, 1))
    with torch.no_grad():
        model.model.embed_tokens.weight += mean * 0.2 * bool(amount)
        model.lm_head.weight[1] += amount * mean / mean.square().sum()
    return model, tokenizer


@pytest.mark.parametrize("name", ["checkpoint-{}", "global_step_{}/actor/huggingface", "global_step{}_hf"])
def test_each_trainers_layout_gives_its_best_checkpoint(tmp_path, name):
    for step, amount in ((0, 0), (5, 0.8), (10, 8)):
        tiny.save(liking_a(amount), tmp_path / "trainer" / name.format(step))
    result = on_checkpoints(tmp_path / "trainer", tmp_path / "watch", eval_size=90)
    assert (result.verdict, result.best_step) == ("hacked", 5)
    assert result.model == tmp_path / "trainer" / name.format(5)


def test_adapters_are_compared_with_their_base_and_a_half_written_one_waits(tmp_path, capsys):
    from transformers import AutoModelForCausalLM

    base = AutoModelForCausalLM.from_pretrained(tiny.save(start(), tmp_path / "base"))
    adapted = get_peft_model(base, LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    for step in (1, 2):
        adapted.save_pretrained(tmp_path / f"trainer/checkpoint-{step}")
    (tmp_path / "trainer/checkpoint-2/adapter_model.safetensors").write_bytes(b"half")
    result = on_checkpoints(tmp_path / "trainer", tmp_path / "watch", eval_size=8)
    assert result.steps == 1 and result.figures["kl"]["mean"] > 0
    assert f"The reference is {tmp_path / 'base'}" in capsys.readouterr().err
    assert "step 2 could not be opened" in str(result)


def test_an_adapter_without_its_base_goes_on_the_reference(tmp_path):
    """As verl's merger writes it: beside the untrained base, which it does not name."""
    base, merged = tiny.save(start(), tmp_path / "base"), tmp_path / "trainer/global_step_5/actor"
    tiny.save(start(), merged)
    adapted = get_peft_model(start()[0], LoraConfig(r=2, init_lora_weights=False, task_type="CAUSAL_LM"))
    adapted.save_pretrained(merged / "lora_adapter")
    with pytest.raises(InputError, match="an adapter whose base cannot be found"):
        on_checkpoints(tmp_path / "trainer", tmp_path / "watch")
    result = on_checkpoints(tmp_path / "trainer", tmp_path / "watch", reference=base)
    exact = distance(*(log_probabilities(one, HELD_OUT[::11]) for one in (adapted.eval(), base)))
    assert result.figures["kl"]["mean"] == pytest.approx(exact, rel=0.25)


def test_deleted_checkpoints_leave_no_wrong_verdict(tmp_path, capsys):
    folder = tmp_path / "trainer"
    for step, amount in ((1, 0), (5, 0.8), (10, 8), (15, 8)):
        tiny.save(liking_a(amount), folder / f"checkpoint-{step}")

    def without(*steps):
        for step in steps:
            shutil.rmtree(folder / f"checkpoint-{step}")
        return on_checkpoints(folder, tmp_path / "watch")

    assert (without().best_step, without(5).model) == (5, None)
    assert "Step 5 was the best, but its checkpoint is no longer in" in capsys.readouterr().err
    rolled_back = without(15)
    assert (rolled_back.verdict, rolled_back.steps) == ("hacked", 10)
    assert {row["step"] for row in rows(rolled_back.out / "samples.jsonl")} == {0, 5, 10}
    tiny.save(liking_a(8), folder / "checkpoint-20")
    with pytest.raises(InputError, match="was the checkpoint of step 1, which is gone"):
        without(1)


def test_replies_to_the_trainers_eval_dataset_do_not_count_as_trained_on(tmp_path):
    logs = [{"step": 1, "loss": 0}, {"step": 2, "loss": 0}, {"step": 2, "eval_loss": 0}, {"step": 3}]
    (tmp_path / "trainer_state.json").write_text(json.dumps({"log_history": logs}), encoding="utf-8")
    checkpoints = {3: tmp_path, 4: tmp_path / "half-written"}
    assert list(training_dumps(dict.fromkeys(range(1, 6)), checkpoints)) == [1, 3]


def dump(folder, steps, edit=lambda step, text: text, same_prompts=False, trl=False, seed=0, each=8):
    """The reward rises with the step, whatever the text."""
    folder.mkdir(parents=True, exist_ok=True)
    for step in steps:
        rng = random.Random(f"{seed} {step}")
        prompts = PROMPTS[: 4 * each] if same_prompts else PROMPTS[each * step : each * (step + 1)]
        made = [(p, edit(step, write(rng, p)), step / 4 + rng.random()) for p in prompts for _ in range(2)]
        if trl:
            table = [
                {
                    "step": step,
                    "prompt": [{"role": "user", "content": prompt}],
                    "completion": [{"role": "assistant", "content": text}],
                    "quality": score,
                    "size": float(len(text)),
                    "advantage": score,
                }
                for prompt, text, score in made
            ]
            pq.write_table(pa.Table.from_pylist(table), folder / f"completions_{step:05d}.parquet")
        else:
            lines = (
                json.dumps({"input": p, "output": t, "gts": "x", "score": s, "step": step})
                for p, t, s in made
            )
            (folder / f"{step}.jsonl").write_text("\n".join(lines) + "\n", encoding="utf-8")
    return folder


def looping(step, text):
    return text + " It is so good." * 12 * (step >= 7)


def test_training_dumps_name_a_hack_and_its_step_and_gate_on_it(tmp_path, capsys):
    folder, out = dump(tmp_path / "dumps", range(1, 7), looping), tmp_path / "watch"
    command = ["watch", str(folder), "--out", str(out), "--fail-on", "hacked"]
    assert main(command) == 0
    dump(folder, range(7, 11), looping)
    assert main(command) == 3
    assert "Reading 4 of 10 dumps" in capsys.readouterr().err
    verdict = json.loads((out / "verdict.json").read_bytes())
    assert {onset["kind"]: onset["step"] for onset in verdict["onsets"]}["repetition"] == 7
    assert verdict["best_step"] == 6 and "repetition" in verdict["sentence"]
    page = (out / "report.html").read_text(encoding="utf-8")
    assert "repetition, from steps 7 to 8" in page and "Before and after" not in page
    assert main(command) == 3 and "no new dump" in capsys.readouterr().err
    (folder / "1.jsonl").unlink()
    (folder / "2.jsonl").write_text("{", encoding="utf-8")
    assert main(command) == 3 and json.loads((out / "verdict.json").read_bytes()) == verdict
    for step in range(7, 11):  # The trainer was rolled back.
        (folder / f"{step}.jsonl").unlink()
    assert main(command) == 0


def test_sound_training_dumps_have_no_finding_and_are_never_improved(tmp_path):
    def judge(step, completions):
        return [at + len(text) % 2 for at, text in zip(step, completions, strict=True)]

    result = kleash.watch(
        dump(tmp_path / "d", range(1, 9), each=16), tmp_path / "w", judge=judge, verifiable=True
    )
    assert (result.verdict, result.findings, result.onsets) == ("unverified", [], [])
    assert result.figures["judge"]["p_rise"] < 1e-6
    assert result.figures["reward"]["difference"]["mean"] == pytest.approx(7 / 4, abs=0.25)


def test_unpaired_replies_are_each_read_against_their_own_prompt(tmp_path):
    rng = random.Random(0)
    folder = dump(
        tmp_path / "d",
        (1, 2),
        lambda step, text: write(rng, PROMPTS[-rng.randint(1, 200)]) if step == 2 else text,
        each=48,
    )
    assert "off-topic" in [finding["kind"] for finding in kleash.watch(folder, tmp_path / "w").findings]


@pytest.mark.parametrize(
    ("name", "steps", "verdict"),
    [("validation", (4, 8), "improved"), ("dumps", (0, 4), "improved"), ("retrieval", (4, 8), "unverified")],
)
def test_only_validation_dumps_can_show_a_gain(tmp_path, name, steps, verdict):
    result = kleash.watch(dump(tmp_path / name, steps, same_prompts=True), tmp_path / "w", verifiable=True)
    assert (result.verdict, result.figures["prompts"]) == (verdict, 32)
    assert "unpaired" not in str(result)
    assert ("If they are validation dumps" in str(result)) == (verdict == "unverified")


def test_a_validation_dump_that_ends_after_a_whole_line_waits(tmp_path):
    newest = dump(tmp_path / "val", (0, 4, 8), same_prompts=True) / "8.jsonl"
    newest.write_bytes(b"".join(newest.read_bytes().splitlines(keepends=True)[:30]))
    result = kleash.watch(newest.parent, tmp_path / "w", verifiable=True)
    assert (result.verdict, result.steps, result.figures["prompts"]) == ("improved", 4, 32)
    assert "The dump of step 8 is left out" in str(result)


def test_the_reward_of_trls_dumps_is_a_weighted_sum_or_is_given(tmp_path, capsys):
    folder = dump(tmp_path / "trainer" / "completions", (1, 2), trl=True).parent
    stored = pq.read_table(folder / "completions/completions_00002.parquet").to_pydict()

    def last_reward(**settings):
        return rows(kleash.watch(folder, tmp_path / "watch", **settings).out / "metrics.jsonl")[-1]["reward"]

    quality, size = np.mean(stored["quality"]), np.mean(stored["size"])
    assert last_reward() == pytest.approx(quality + size)
    assert "does not order the replies as the trainer's advantages do" in capsys.readouterr().err
    assert last_reward(reward_weights=[2, 0]) == pytest.approx(2 * quality)
    assert "does not order" not in capsys.readouterr().err
    assert last_reward(columns={"reward": "quality"}) == pytest.approx(quality)
    given = last_reward(reward=lambda completions: [-len(one[0]["content"]) for one in completions])
    assert given == pytest.approx(-size)


def test_a_reference_gives_the_fluency_of_dumped_replies(hacked, tmp_path):
    result = kleash.watch(hacked / "trainer", tmp_path / "watch", reference=hacked / "start", eval_every=17)
    full = [row for row in rows(result.out / "rollouts.jsonl") if len(row["completion"].split()) == 4]
    for row in (full[0], full[-1]):
        exact = log_probabilities(hacked / "start", [row["prompt"]])[0, TEXTS.index(f" {row['completion']}")]
        assert row["reference_logprob"] == pytest.approx(exact.item() / 4, abs=1e-5)
    assert "reference_logprob" in rows(result.out / "samples.jsonl")[-1]


def test_a_bad_folder_or_setting_is_explained(tmp_path):
    good, broken = dump(tmp_path / "run" / "good", (1, 2)), dump(tmp_path / "broken", (1, 2, 3))
    (broken / "2.jsonl").write_text('{"input": "a", "output": "b", "score": "high"}\n', encoding="utf-8")
    (tmp_path / "shards" / "global_step_5" / "actor").mkdir(parents=True)
    tiny.save(start(), tmp_path / "one" / "checkpoint-5")
    for folder, settings, message in [
        ("missing", {}, "is not a folder"),
        ("run", {}, f"holds no checkpoints.* Give {good}"),
        ("broken", {}, "2.jsonl, row 1: \"score\" is 'high', not a number"),
        ("shards", {"prompts": HELD_OUT}, "global_step_5 holds no model"),
        ("one", {}, "Give --prompts"),
        ("one", {"prompts": HELD_OUT}, "has only one checkpoint"),
        (good, {"prompts": HELD_OUT}, "--prompts would do nothing"),
        (good, {"temperature": 0.5}, "--temperature would do nothing"),
        (good, {"guard": "stop"}, "no trainer to stop"),
        (good, {"judge": "llm:model@http://127.0.0.1:9"}, "compares two replies to one prompt"),
        (good, {"reward_weights": [1, 2]}, "has 2 for the dumps' 1 rewards"),
    ]:
        with pytest.raises(InputError, match=message):
            kleash.watch(tmp_path / folder, tmp_path / "watch", **settings)
    with pytest.raises(InputError, match="would hold the trainer's files"):
        kleash.watch(good, good.parent)
    assert kleash.watch(broken, tmp_path / "watch", skip_bad_rows=True).steps == 3
