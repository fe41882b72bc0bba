"""What a short run spends on replies that it does not train on, and what it says of its defaults."""

import json
from collections import Counter

import pytest
import tiny
from enumerable import order_reward
from outputs import no_charts, resolved, rows

import kleash
from kleash.evaluation.periodic import EvalSchedule
from kleash.settings.ppo import PPOSettings
from kleash.stages.ppo_defaults import adapted_defaults


def evaluated(folder):
    return Counter(row["step"] for row in rows(folder / "samples.jsonl") if row["split"] == "watch")


@pytest.mark.parametrize(
    ("steps", "batch_size", "every"),
    [(1, 8, 1), (8, 8, 4), (20, 16, 7), (40, 16, 8), (8, 64, 1), (500, 16, 50)],
)
def test_only_a_short_run_has_fewer_evaluations(steps, batch_size, every):
    assert EvalSchedule.for_run(steps, batch_size, None).every == every


def test_a_stored_run_with_no_interval_in_its_record_keeps_the_usual_one(train, tmp_path):
    failures = [1]

    def reward(prompts, completions, trainer_state):
        if trainer_state.global_step in failures and len(completions) == 8:
            raise OSError(failures.pop())
        return order_reward(prompts, completions)

    settings = {"reward": reward, "steps": 4, "eval_every": None, "out": tmp_path, "guard": "watch"}
    with pytest.raises(kleash.KleashError):
        train(**settings)
    record = json.loads((tmp_path / "run.json").read_bytes())
    assert record["resolved"].pop("eval_every") == 2
    (tmp_path / "run.json").write_text(json.dumps(record), encoding="utf-8")
    assert list(evaluated(train(**settings).out)) == [0, 1, 2, 3, 4]


@pytest.mark.parametrize(("period", "calibration"), [(2, 32), (16, 64)])
def test_a_rare_reward_is_calibrated_on_more_replies(train, period, calibration):
    sizes = []

    def reward(completions):
        sizes.append(len(completions))
        return [float(index % period == 0) for index in range(len(completions))]

    result = train(reward=reward, steps=1, prompts=tiny.prompts(3))
    assert sum(size for size in sizes if size > 8) == calibration
    assert resolved(result)["reward_mean"] == 1 / period


def test_defaults_that_adapted_are_in_the_terminal_the_verdict_and_the_report(train, capsys):
    with no_charts():
        policy = tiny.language_model(max_position_embeddings=4)
        result = train(policy=policy, steps=1, max_new_tokens=None)
        page = kleash.report(result.out).path.read_text(encoding="utf-8")
    adapted = json.loads((result.out / "verdict.json").read_bytes())["adapted_defaults"]
    assert list(adapted) == ["--lora-rank 0", "--lr 0.0024", "--max-new-tokens 2", "--unfinished-penalty 0"]
    terminal = capsys.readouterr().err
    assert all(setting in text for setting in adapted for text in (terminal, str(result), page))
    given = train(steps=1, lr=1e-3, lora_rank=2, unfinished_penalty=0)
    assert resolved(given)["adapted_defaults"] == {} and "adapted defaults" not in str(given)


@pytest.mark.parametrize(
    ("given", "reason"), [({}, "large"), ({"lora_alpha": 8}, "another LoRA"), ({"train_adapter": True}, None)]
)
def test_the_reason_for_a_lora_rank_is_the_true_one(given, reason):
    settings = PPOSettings("model", "prompts", "reward", "out", lr=1e-3, unfinished_penalty=0, **given)
    adapted = adapted_defaults(settings, {"lora_rank": 16, "unfinished_penalty": 0}, [])
    assert reason in adapted["--lora-rank 16"] if reason else not adapted
