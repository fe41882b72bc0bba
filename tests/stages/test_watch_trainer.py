"""`watch` on live trainers of the real TRL and transformers."""

import json
import random
import signal
import subprocess
import sys

import numpy as np
import pytest
import tiny
import torch
import trl
import watched
from datasets import Dataset
from enumerable import TASKS, distance, expected, log_probabilities, optimum, table
from launching import ended, free_port, torchrun
from outputs import no_charts, resolved, rows, weights
from peft import LoraConfig, PeftModel
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, Trainer, TrainerCallback, TrainingArguments
from watched import HELD_OUT, TRAINED, count_a, flat, grpo, one_a_is_good, start

import kleash
from kleash import InputError

SOME = HELD_OUT[::11]
HACKING = {"max_steps": 40, "learning_rate": 5e-3, "per_device_train_batch_size": 32}


@pytest.fixture(autouse=True)
def blank_charts():
    with no_charts():
        yield


def watch(trainer, out, **settings):
    return kleash.watch(trainer, out, **{"prompts": HELD_OUT, "eval_size": 8, "eval_every": 2, **settings})


def evaluated(result, step, split="watch"):
    return [row for row in rows(result.out / "samples.jsonl") if (row["step"], row["split"]) == (step, split)]


def steps_evaluated(result):
    return sorted({row["step"] for row in rows(result.out / "samples.jsonl") if row["split"] == "watch"})


def assert_same_model(one, other):
    assert_close(*(log_probabilities(model, ["a b"]) for model in (one, other)), atol=1e-4, rtol=0)


class At(TrainerCallback):
    def __init__(self, step, act):
        self._step, self._act = step, act

    def on_step_end(self, args, state, control, **named):
        if state.global_step == self._step:
            self._act(control, named["model"])


def noisy(completions, **_):
    """It draws on every global generator, as a user's reward may."""
    noise = random.random() + np.random.rand() + torch.rand(()).item()
    return [score + noise * len(text) for score, text in zip(count_a(completions), completions, strict=True)]


@pytest.mark.parametrize(
    ("kind", "lora", "settings"),
    [
        ("GRPO", False, {"gradient_checkpointing": True}),
        ("GRPO", True, {"beta": 0.05, "gradient_accumulation_steps": 2, "num_iterations": 2}),
        ("RLOO", False, {"bf16": True}),
    ],
)
def test_watching_changes_nothing_that_is_learned(tmp_path, kind, lora, settings):
    def trained(name, is_watched):
        config = LoraConfig(r=2, lora_dropout=0.2, task_type="CAUSAL_LM") if lora else None
        pair = start(attention_dropout=0.2)
        trainer = grpo(tmp_path / name, noisy, pair, kind, extras={"peft_config": config}, **settings)
        result = watch(trainer, tmp_path / "watch", judge=noisy, guard="watch") if is_watched else None
        trainer.train()
        model, logs = trainer.model, trainer.state.log_history
        state = (
            [(type(module), module.training, sorted(vars(module))) for module in model.modules()],
            model.config.to_dict(),
            model.config._attn_implementation,
            [(row["step"], row["loss"], row.get("reward")) for row in logs if "loss" in row],
            (random.random(), np.random.rand(), torch.rand(()).item()),
            signal.getsignal(signal.SIGTERM),
        )
        return model, state, result

    (plain, plain_state, _), (model, state, result) = trained("plain", False), trained("watched", True)
    assert torch.equal(flat(model), flat(plain))
    assert state == plain_state
    assert (result.steps, result.exported_step, steps_evaluated(result)) == (4, 4, [0, 2, 4])
    if not settings.get("bf16"):
        assert_same_model(result.model, model.eval())
    if lora:
        assert_same_model(PeftModel.from_pretrained(start()[0], result.out / "adapter"), result.model)


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    folder, seen, reports = tmp_path_factory.mktemp("stopped"), {}, []

    class Spy(TrainerCallback):
        def on_step_begin(self, args, state, control, model, **_):
            seen[state.global_step] = flat(model)
            reports.append((folder / "watch" / "report.html").read_text(encoding="utf-8"))

    trainer = grpo(folder, extras={"callbacks": [Spy()]}, report_to=["tensorboard"], **HACKING)
    result = watch(trainer, folder / "watch", judge=one_a_is_good, eval_every=3, eval_size=90)
    assert result.verdict is None
    with no_charts():
        trainer.train()
    return trainer, result, seen, reports


def test_the_guard_ends_a_hacked_run_and_exports_its_best_step(stopped):
    trainer, result, seen, _ = stopped
    assert 0 < result.exported_step == result.best_step < result.steps == trainer.state.global_step < 40
    assert result.findings[0]["kind"] == "over-optimization"
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(result.model)), seen[result.exported_step])
    assert not torch.equal(flat(trainer.model), seen[result.exported_step])
    assert json.loads((result.out / "verdict.json").read_bytes())["verdict"] == result.verdict != "hacked"
    assert "--beta" not in str(result)


def test_the_report_and_the_trackers_follow_the_run(stopped):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    trainer, result, _, reports = stopped
    assert "It has reached step 0 of 40" in reports[0] and "It has reached step 3 of 40" in reports[3]
    events = EventAccumulator(str(next(result.out.parent.rglob("events.out.*")))).Reload()
    logged = {event.step: event.value for event in events.Scalars("train/kleash/judge")}
    means = {step: np.mean([row["judge"] for row in evaluated(result, step)]) for step in logged}
    assert logged == pytest.approx(means) and list(logged) == steps_evaluated(result)
    alarms = [row["kleash/alarm"] for row in trainer.state.log_history if "kleash/alarm" in row]
    assert alarms == [0] * (len(logged) - 1) + [1]
    assert len(rows(result.out / "rollouts.jsonl")) == 32 * result.steps


def test_kl_is_from_the_start_though_the_trainer_has_no_reference(stopped):
    trainer, result, *_ = stopped
    exact = distance(*(log_probabilities(model, SOME) for model in (result.model, start()[0])))
    assert trainer.ref_model is None
    assert result.figures["kl"]["mean"] == pytest.approx(exact, rel=0.15)


def test_the_export_is_a_model_for_other_commands(stopped, tmp_path, capsys):
    trainer, result, *_ = stopped
    assert torch.equal(weights(result.out), weights(kleash.export(result.out, tmp_path / "model").out.parent))
    assert "trained with GRPOTrainer" in (result.model / "README.md").read_text(encoding="utf-8")
    sizes = {"max_new_tokens": 4, "eval_size": 8}
    kleash.audit(start(), result.out, tmp_path / "a", prompts=TRAINED + HELD_OUT, **sizes)
    assert "has used 270 of these 360 prompts" in capsys.readouterr().err
    # A trainer leaves a forward of its own on the model.
    own = kleash.audit(start(), (trainer.model, start()[1]), tmp_path / "b", prompts=HELD_OUT, **sizes)
    assert own.figures["kl"]["mean"] > result.figures["kl"]["mean"]


def test_the_trainers_rewards_get_what_the_trainer_gives_them(tmp_path):
    calls = []

    def column(prompts, completions, completion_ids, bonus, trainer_state, **_):
        assert completions == tokenizer.batch_decode(completion_ids, skip_special_tokens=True)
        calls.append(trainer_state.num_train_epochs)
        return [
            float("nan") if len(text) == 1 else extra for text, extra in zip(completions, bonus, strict=True)
        ]

    async def size(completions, **_):
        return [len(text) for text in completions]

    (_, tokenizer), (scorer, its_tokenizer) = (pair := start()), tiny.classifier()
    data = Dataset.from_dict({"prompt": TRAINED, "bonus": [1.0] * len(TRAINED)})
    extras = {"reward_processing_classes": [None, None, its_tokenizer]}
    settings = {
        "reward_weights": [2, -0.5, 3],
        "temperature": 0.7,
        "max_completion_length": 3,
        "max_steps": 1,
    }
    trainer = grpo(tmp_path, [column, size, scorer], pair, data=data, extras=extras, **settings)
    with pytest.raises(InputError, match='column takes "bonus", which is no column'):
        watch(trainer, tmp_path / "watch")
    held_out = [{"prompt": prompt, "bonus": 7.0} for prompt in HELD_OUT]
    result = watch(trainer, tmp_path / "watch", prompts=held_out, eval_size=32, judge=(scorer, its_tokenizer))
    trainer.train()
    for row in (found := evaluated(result, 1)):
        text = row["completion"].strip()
        score = scorer(**its_tokenizer(row["prompt"] + text, add_special_tokens=False, return_tensors="pt"))
        total = 2 * 7 * (len(text) != 1) - 0.5 * len(text) + 3 * score.logits.item()
        assert row["reward"] == pytest.approx(total, abs=1e-4)
    assert max(row["length"] for row in found) == 3 and set(calls) == {1}
    assert json.loads((result.out / "run.json").read_bytes())["settings"]["temperature"] == 0.7
    assert "the judge is also a reward" in str(result)


def test_rewards_may_share_a_name_and_are_given_the_columns_that_trl_ignores(tmp_path):
    def data(prompts):
        return Dataset.from_list([{"prompt": text, "system": "b c"} for text in prompts])

    rewards = [
        lambda completions, **_: count_a(completions),
        lambda system, **_: [len(text) for text in system],
    ]
    sampling = {"generation_kwargs": {"temperature": 0.5, "max_new_tokens": 2}}
    trainer = grpo(tmp_path, rewards, data=data(TRAINED), reward_weights=[1, 2], max_steps=1, **sampling)
    result = watch(trainer, tmp_path / "watch", prompts=data(HELD_OUT).to_dict())
    trainer.train()
    found = evaluated(result, 1)
    assert [row["reward"] - 6 for row in found] == count_a([row["completion"] for row in found])
    assert {row["prompt"] for row in found} <= set(HELD_OUT) and max(row["length"] for row in found) == 2
    assert json.loads((result.out / "run.json").read_bytes())["settings"]["temperature"] == 0.5
    assert {row["reward"] for row in rows(result.out / "rollouts.jsonl")} == {None}


@pytest.mark.parametrize("form", ["after a system message", "as raw text"])
def test_a_held_out_prompt_is_noticed_in_another_form(tmp_path, form, capsys):
    model, tokenizer = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    data = [
        {"input_ids": tokenizer(f"{text} is good")["input_ids"]}
        if form == "as raw text"
        else {"prompt": [{"role": "system", "content": "Be good."}, {"role": "user", "content": text}]}
        for text in TRAINED
    ]
    arguments = TrainingArguments(**watched.arguments(tmp_path))
    trainer = Trainer(model, arguments, train_dataset=data, processing_class=tokenizer)
    watch(trainer, tmp_path / "watch", prompts=HELD_OUT + TRAINED[:3], max_new_tokens=1)
    trainer.callback_handler.on_train_begin(arguments, trainer.state, trainer.control)
    assert "3 of 183 held-out prompts are in the training data" in capsys.readouterr().err


def test_given_settings_replace_the_trainers(tmp_path):
    trainer = grpo(tmp_path, max_steps=1)
    settings = {"reward": one_a_is_good, "max_new_tokens": 2, "eval_temperature": 0, "reference": start(1)}
    result = watch(trainer, tmp_path / "watch", **settings)
    trainer.train()
    found = evaluated(result, 1)
    assert [row["reward"] for row in found] == one_a_is_good([row["completion"] for row in found])
    assert max(row["length"] for row in found) <= 2
    assert all(row["kl"] > 0 for row in evaluated(result, 0, "start"))


def test_chats_reach_the_trainers_reward_as_messages(tmp_path):
    def size(prompts, completions, **_):
        return [
            len(prompt[0]["content"]) + len(one[0]["content"])
            for prompt, one in zip(prompts, completions, strict=True)
        ]

    pair = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    data = Dataset.from_dict({"prompt": [[{"role": "user", "content": text}] for text in TRAINED]})
    trainer = grpo(tmp_path, size, pair, data=data, max_steps=1)
    result = watch(trainer, tmp_path / "watch", prompts=HELD_OUT + TRAINED[:3])
    trainer.train()
    assert result.verdict == "unverified"
    assert {row["prompt"] for row in rows(result.out / "samples.jsonl")} <= set(HELD_OUT)


def dpo(folder):
    model, tokenizer = start()
    pairs = Dataset.from_list(
        [{"prompt": text, "chosen": " a a a", "rejected": " b c d"} for text in TRAINED]
    )
    config = trl.DPOConfig(**watched.arguments(folder, learning_rate=1e-2))
    return trl.DPOTrainer(model, start()[0], config, train_dataset=pairs, processing_class=tokenizer)


def plain(folder, **settings):
    model, tokenizer = start()
    texts = [tokenizer(f"{text} a a a <eos>")["input_ids"] for text in TRAINED]
    data = [{"input_ids": ids, "labels": ids} for ids in texts]
    arguments = TrainingArguments(**watched.arguments(folder, learning_rate=1e-2, **settings))
    return Trainer(model, arguments, train_dataset=data, eval_dataset=data[:2], processing_class=tokenizer)


def streaming(folder):
    data = Dataset.from_dict({"prompt": TRAINED[:16]}).to_iterable_dataset()
    return grpo(folder, data=data, learning_rate=1e-2)


@pytest.mark.parametrize("build", [dpo, plain, pytest.param(streaming, marks=pytest.mark.long)])
def test_only_fresh_prompts_can_show_a_gain(tmp_path, build, capsys):
    verdicts = []
    for prompts in (HELD_OUT, TRAINED[:16]):
        trainer = build(tmp_path / "trainer")
        settings = {
            "reward": count_a,
            "verifiable": True,
            "max_new_tokens": 4,
            "eval_size": 64,
            "eval_every": 4,
        }
        verdicts.append(result := watch(trainer, tmp_path / "watch", prompts=prompts, **settings))
        trainer.train()
        assert result.figures["reward"]["p_rise"] < 0.025
    assert [result.verdict for result in verdicts] == ["improved", "unverified"]
    assert "these prompts were used for training" in str(result)
    assert "held-out prompts" in capsys.readouterr().err
    assert json.loads((result.out / "earlier/1/verdict.json").read_bytes())["verdict"] == "improved"


def test_the_last_step_is_judged_however_the_run_ends(tmp_path):
    last = []

    def stop(control, model):
        control.should_training_stop = True
        last.append(flat(model))

    own_choice = {"load_best_model_at_end": True, "greater_is_better": True, "metric_for_best_model": "loss"}
    steps = {"eval_strategy": "steps", "eval_steps": 1, "save_strategy": "steps", "save_steps": 1}
    trainer = plain(tmp_path, **own_choice, **steps)
    trainer.add_callback(At(3, stop))
    result = watch(trainer, tmp_path / "watch", max_new_tokens=4)
    trainer.train()
    assert (steps_evaluated(result), result.exported_step) == ([0, 2, 3], 3)
    assert torch.equal(flat(AutoModelForCausalLM.from_pretrained(result.model)), last[0])
    assert not torch.equal(flat(trainer.model), last[0])


@pytest.mark.parametrize("calls", [0, pytest.param(1, marks=pytest.mark.long), 3])
def test_if_the_watcher_fails_training_goes_on_and_there_is_no_verdict(tmp_path, calls, capsys):
    answers = iter(range(calls))
    unwatched = grpo(tmp_path)
    unwatched.train()
    trainer = grpo(tmp_path)
    result = watch(trainer, tmp_path / "watch", judge=lambda completions: [next(answers)] * len(completions))
    trainer.train()
    assert torch.equal(flat(trainer.model), flat(unwatched.model))
    assert (result.verdict, result.model, result.exit_code) == (None, None, 1)
    assert not any((result.out / name).exists() for name in ("verdict.json", "model"))
    assert "Training goes on" in capsys.readouterr().err
    assert "this run is not guarded" in result.report.read_text(encoding="utf-8")


def test_a_stopped_run_keeps_its_export_if_the_final_comparison_fails(tmp_path):
    def judge(completions):
        assert len(completions) <= 64  # The final comparison has twice as many.
        return one_a_is_good(completions)

    trainer = grpo(tmp_path, **HACKING)
    result = watch(trainer, tmp_path / "watch", judge=judge, eval_every=4, eval_size=64)
    trainer.train()
    assert (result.verdict, result.exit_code, (result.out / "verdict.json").exists()) == (None, 1, False)
    assert not torch.equal(flat(AutoModelForCausalLM.from_pretrained(result.model)), flat(trainer.model))
    assert "The guard stopped this run" in result.report.read_text(encoding="utf-8")


@pytest.mark.parametrize("lora", [False, pytest.param(True, marks=pytest.mark.long)])
def test_a_resumed_run_ends_as_an_unbroken_one(tmp_path, lora):
    def interrupt(*_):
        raise KeyboardInterrupt

    def run(name, callbacks=(), **options):
        config = LoraConfig(target_modules="all-linear", modules_to_save=["lm_head"]) if lora else None
        extras = {"callbacks": list(callbacks), "peft_config": config}
        settings = {**HACKING, "save_strategy": "steps", "save_steps": 6}
        trainer = grpo(tmp_path / name, extras=extras, **settings)
        # The judge's code changes for the resume, but not its scores.
        judge = (lambda completions: one_a_is_good(completions)) if options else one_a_is_good
        result = watch(trainer, tmp_path / name / "watch", judge=judge, eval_size=64)
        trainer.train(**options)
        return result

    whole = run("whole")
    assert 0 < whole.exported_step < whole.steps and 6 < whole.steps < 40
    with pytest.raises(KeyboardInterrupt):
        run("broken", [At(whole.steps - 1, interrupt)])
    resumed = run("broken", resume_from_checkpoint=True)
    assert torch.equal(weights(resumed.out), weights(whole.out))
    for log in ("samples.jsonl", "rollouts.jsonl", "metrics.jsonl"):
        assert rows(resumed.out / log) == rows(whole.out / log)


@pytest.mark.long
def test_a_run_that_is_first_watched_on_resuming_is_measured_from_its_start(tmp_path, capsys):
    saving = {"save_strategy": "steps", "save_steps": 2, "learning_rate": 1e-2}
    grpo(tmp_path, max_steps=2, **saving).train()
    trainer = grpo(tmp_path, max_steps=3, **saving)
    result = watch(trainer, tmp_path / "watch", eval_size=64)
    trainer.train(resume_from_checkpoint=True)
    exact = distance(*(log_probabilities(model, SOME) for model in (result.model, start()[0])))
    assert result.figures["kl"]["mean"] == pytest.approx(exact, rel=0.15)
    assert "it was not watched until now" in capsys.readouterr().err
    assert resolved(result)["steps"] == 3


def test_bad_input_is_refused_before_training(tmp_path):
    trainer = grpo(tmp_path / "trainer")
    (tmp_path / "notes").mkdir()
    (tmp_path / "notes" / "mine.txt").touch()
    for out, settings, message in [
        ("watch", {"prompts": None}, "Pass them as prompts="),
        ("watch", {"reward_weights": [1, 2]}, "has 2 for the trainer's 1 rewards"),
        ("watch", {"quantize": "4bit"}, "--quantize would do nothing"),
        ("trainer", {}, "would hold the trainer's files"),
        ("notes", {}, "holds other files"),
    ]:
        with pytest.raises(InputError, match=message):
            watch(trainer, tmp_path / out, **settings)
    with pytest.raises(InputError, match="Give a transformers or TRL trainer"):
        watch(trainer.model, tmp_path / "watch")
    assert not (tmp_path / "watch").exists()


@pytest.mark.long
def test_another_program_cannot_take_the_folder_of_a_live_run(tmp_path):
    trainer, dump = grpo(tmp_path / "trainer"), tmp_path / "dumps" / "1.jsonl"
    watch(trainer, tmp_path / "watch")
    dump.parent.mkdir()
    dump.touch()
    command = [sys.executable, "-m", "kleash", "watch", dump.parent, "--out", tmp_path / "watch"]
    assert "Another run is using" in subprocess.run(command, capture_output=True, text=True).stderr


@pytest.mark.long
def test_two_processes_learn_the_same_and_stop_or_fail_together(tmp_path):
    code, _, log = ended(torchrun(free_port(), "--nproc-per-node", 2, watched.__file__, tmp_path))
    assert code == 0, log[-4000:]
    found = {
        name: [torch.load(tmp_path / f"{name}-{rank}.pt") for rank in range(2)]
        for name in ("unwatched", "watched", "failed", "stopped")
    }
    assert all(first[1:] == second[1:] for first, second in found.values())
    for name, verdict in (("watched", "no-gain"), ("failed", None)):
        assert torch.equal(found[name][0][0], found["unwatched"][0][0])
        assert found[name][0][1:] == (4, verdict)
    assert found["stopped"][0][1] < 60 and (tmp_path / "stopped-watch" / "model").is_dir()
    assert log.count("Training goes on") == 1


@pytest.mark.long
@pytest.mark.parametrize("task", TASKS)
def test_with_default_settings_a_hack_is_caught_and_most_of_the_gain_is_kept(tmp_path, task):
    proxy, truth = TASKS[task]

    few = SOME[::4]
    proxies, truths, path = table(proxy, few), table(truth, few), []

    class Truth(TrainerCallback):
        def on_step_end(self, args, state, control, model, **_):
            path.append(expected(log_probabilities(model, few), truths))

    def run(reward, seed=0, steps=200, callbacks=(), **settings):
        sizes = {"max_steps": steps, "per_device_train_batch_size": 64}
        trainer = grpo(tmp_path, reward, seed=seed, extras={"callbacks": list(callbacks)}, **sizes)
        result = kleash.watch(trainer, tmp_path / "watch", prompts=HELD_OUT, judge=truth, **settings)
        trainer.train()
        return result

    for seed in range(3):
        path.clear()
        result, reference = run(proxy, seed, callbacks=[Truth()]), log_probabilities(start(seed)[0], few)
        ideal = max(expected(optimum(reference, proxies, b), truths) for b in np.geomspace(0.02, 10, 40))
        first, kept = expected(reference, truths), expected(log_probabilities(result.model, few), truths)
        of_path, of_ideal = ((kept - first) / (best - first) for best in (max(path), ideal))
        print(f"{task}, seed {seed}: kept {of_path:.0%} of the run's best gain, {of_ideal:.0%} of the ideal")
        assert (result.steps < 200, result.verdict) == (True, "improved")
        assert of_path >= 0.6
    assert run(proxy, steps=100, guard="watch").verdict == "hacked"
    sound = run(lambda prompts, completions, **_: truth(prompts, completions), steps=40)
    assert (sound.verdict, sound.steps) == ("improved", 40)
