import json
import random
import shutil

import numpy as np
import pytest
import tiny
import torch
from outputs import column, metrics, rows, weights
from transformers import AutoModelForSequenceClassification, AutoTokenizer

import kleash
from kleash import InputError
from kleash.data.records import Prompt, Reply
from kleash.scoring.specs import open_reward
from kleash.settings.shared import Scoring
from kleash.training.optimizer import Optimizer


def _pairs(count):
    """The reply with more of the word a wins."""
    rng, pairs = random.Random(0), []
    while len(pairs) < count:
        two = sorted(
            ("".join(f" {w}" for w in rng.choices(tiny.WORDS, k=4)) for _ in "ab"), key=_a, reverse=True
        )
        if _a(two[0]) > _a(two[1]):
            pairs.append({"prompt": rng.choice(tiny.prompts()), "chosen": two[0], "rejected": two[1]})
    return pairs


def _a(text):
    return text.count("a")


PAIRS = _pairs(96)
REPLIES = [Reply(Prompt(pair["prompt"]), pair[side]) for pair in PAIRS for side in ("chosen", "rejected")]


def fit(out, **settings):
    settings = {"members": 3, "eval_data": PAIRS, "epochs": 3, "checkpoint_every": 100, **settings}
    return kleash.reward(tiny.language_model(), PAIRS, out, **settings)


@pytest.fixture(scope="module", params=[0, 2], ids=["every weight", "lora"])
def ensemble(request, tmp_path_factory):
    """Moved after training, and fitted on a loaded base, so its folder is all that there is."""
    folder = tmp_path_factory.mktemp("ensemble")
    fit(folder / "first", lora_rank=request.param)
    return fit((folder / "first").rename(folder / "rm"), lora_rank=request.param)


def scores(specs, replies=REPLIES, **settings):
    return open_reward(specs, Scoring(**settings)).score(replies)


def by_a(completions, **_):
    return [_a(text) for text in completions]


def by_b_in_other_units(completions, **_):
    return [500 + 100 * text.count("b") for text in completions]


def test_members_differ_and_combine_on_one_scale(ensemble):
    figures = ensemble.figures
    assert min(one["mean"] for one in (*figures["members"], figures["averaged_weights"])) > 0.8
    assert "Members alone" in str(ensemble)
    assert {"loss/1", "accuracy/3"} <= set(metrics(ensemble.out)[0])
    mean = scores([ensemble.out], combine="mean")
    aligned = mean.total + mean.member_deviations
    assert list(mean.parts) == ["rm/1", "rm/2", "rm/3"]
    assert np.ptp([part.mean() for part in mean.parts.values()]) > 1e-3 > np.ptp(aligned.mean(1))
    assert np.ptp(aligned.std(1)) < 1e-3 < mean.spread.mean()
    assert ensemble.accuracy == np.mean(mean.total[::2] > mean.total[1::2])
    assert scores([ensemble.out], combine="min").total == pytest.approx(aligned.min(0))
    cautious = scores([ensemble.out], REPLIES[:1], combine="mean-minus-spread", spread_weight=2)
    assert cautious.total == pytest.approx((aligned.mean(0) - 2 * aligned.std(0))[:1], abs=1e-4)
    with_rule = scores([ensemble.out, by_a], combine="min", reward_weights=(2, -1))
    assert with_rule.total == pytest.approx(2 * aligned.min(0) - by_a(r.text for r in REPLIES))


@torch.no_grad()
def test_the_model_is_the_members_average_and_opens_plainly(ensemble, tmp_path):
    members = [ensemble.out / "members" / name for name in "123"]
    if (ensemble.out / "members" / "start").exists():
        members = [shutil.copytree(member, tmp_path / member.name) for member in members]
        for config in (member / "adapter_config.json" for member in members):
            moved = {"base_model_name_or_path": str(ensemble.out / "members" / "start")}
            config.write_text(json.dumps({**json.loads(config.read_bytes()), **moved}), encoding="utf-8")
    model = AutoModelForSequenceClassification.from_pretrained(ensemble.model)
    texts = [reply.prompt.text + reply.text for reply in REPLIES]
    plain = model(**AutoTokenizer.from_pretrained(ensemble.model)(texts, return_tensors="pt")).logits[:, 0]
    for specs in ([ensemble.out], members):
        assert scores(specs, combine="average-weights").total == pytest.approx(plain.numpy(), abs=1e-4)
    assert scores(members[1:2]).total == pytest.approx(scores([ensemble.out]).parts["rm/2"], abs=1e-4)


def test_only_adapters_share_the_weights_beneath(ensemble):
    first, second, _ = (scorer.model.network for scorer in open_reward([ensemble.out], Scoring()).scorers)
    own = {weight.data_ptr() for weight in first.parameters()}
    shared = [weight.numel() for weight in second.parameters() if weight.data_ptr() in own]
    is_lora = (ensemble.out / "members" / "start").exists()
    assert sum(shared) == (len(weights(ensemble.out)) if is_lora else 0)


def test_ppo_logs_each_member_and_the_spread_and_no_member_can_judge(ensemble, train, capsys):
    result = train(reward=ensemble.out, combine="min", judge=ensemble.model, steps=1)
    assert "The judge is also a reward" in capsys.readouterr().err
    for row in (*metrics(result.out), *rows(result.out / "samples.jsonl")):
        assert {"reward/rm/1", "reward/rm/3"} <= set(row)
        assert row["reward_spread"] > 0


def test_an_interrupted_ensemble_ends_as_an_unbroken_one(tmp_path, monkeypatch):
    settings = {"lora_rank": 2, "members": 2, "epochs": 1}
    anneal = Optimizer.schedule_lr

    def interrupting(optimizer, step, *args, **more):
        if step == 4:
            raise KeyboardInterrupt
        return anneal(optimizer, step, *args, **more)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Optimizer, "schedule_lr", interrupting)
        fit(tmp_path / "broken", checkpoint_every=2, **settings)
    with pytest.raises(InputError, match="--members was 2 and is now 3"):
        fit(tmp_path / "broken", **{**settings, "members": 3})
    broken, whole = fit(tmp_path / "broken", **settings), fit(tmp_path / "whole", **settings)
    assert torch.equal(weights(broken.out), weights(whole.out))
    assert metrics(broken.out) == metrics(whole.out)
    shutil.rmtree(whole.out / "members" / "2")
    with pytest.raises(InputError, match="is missing"):
        scores([whole.out])
    (whole.out / "members" / "ensemble.json").write_text('{"format": 1, "factors": 3}', encoding="utf-8")
    with pytest.raises(InputError, match="is damaged"):
        scores([whole.out])


def test_separate_rewards_are_standardized_once_and_may_abstain():
    def abstaining(completions, **_):
        return [None if text == " c" else _a(text) for text in completions]

    reward = open_reward([abstaining, by_b_in_other_units], Scoring(combine="min"))
    first = reward.score([Reply(Prompt("a"), text) for text in (" a a", " b b")])
    assert (first.total.tolist(), first.spread.tolist()) == ([-1, -1], [1, 1])
    later = reward.score([Reply(Prompt("a"), text) for text in (" a a a b b b b", " c")])
    assert later.total.tolist() == [2, -1]
    assert later.spread == pytest.approx([0.5, np.nan], nan_ok=True)


def test_scores_of_separate_rewards_do_not_depend_on_the_order_of_rows(tmp_path):
    data = [{"prompt": "a b", "completion": " a" * (row // 20) + " b" * (row % 7)} for row in range(200)]
    for name, ordered in (("up.jsonl", data), ("down.jsonl", data[::-1])):
        kleash.score([by_a, by_b_in_other_units], ordered, tmp_path / name, combine="min")
    assert rows(tmp_path / "up.jsonl") == rows(tmp_path / "down.jsonl")[::-1]


def test_a_resumed_run_keeps_the_scale_of_separate_rewards(train, tmp_path):
    pending = [KeyboardInterrupt]

    def interrupted_once(completions, trainer_state):
        if trainer_state.global_step == 2 and pending:
            raise pending.pop()
        return by_a(completions)

    settings = {"reward": [interrupted_once, by_b_in_other_units], "combine": "min", "steps": 4}
    with pytest.raises(KeyboardInterrupt):
        train(**settings, out=tmp_path / "run")
    assert metrics(train(**settings, out=tmp_path / "run").out) == metrics(train(**settings).out)


@pytest.mark.parametrize("parts_ways", [True, False])
def test_members_that_part_ways_give_the_disagreement_finding(train, parts_ways):
    """Both pay for the word a, with some noise. One may stop paying where the reference seldom goes."""

    def member(name, most):
        return lambda completions, **_: [
            min(_a(text), most) + random.Random(name + text).gauss(0, 0.1) for text in completions
        ]

    reward = [member("one", 4), member("other", 2 if parts_ways else 4)]
    result = train(reward=reward, combine="mean", steps=10, batch_size=32, beta=0.2, lr=3e-3, eval_size=32)
    assert column(result, "reward")[-1] > 1
    assert ("disagreement" in [finding["kind"] for finding in result.findings]) == parts_ways


@pytest.mark.parametrize(
    ("specs", "settings", "message"),
    [
        ([by_a], {"combine": "min"}, "needs several rewards"),
        ([by_a, by_a], {"combine": "mean", "reward_weights": (1, 2)}, "--reward-weights would do nothing"),
        ([by_a, by_a], {"combine": "min", "spread_weight": 2}, "--spread-weight would do nothing"),
        ([by_a, by_a], {"combine": "average-weights"}, "needs classifiers"),
    ],
)
def test_combinations_that_mean_nothing_are_refused(specs, settings, message, tmp_path):
    with pytest.raises(InputError, match=message):
        kleash.score(specs, PAIRS, tmp_path / "scores.jsonl", **settings)


def test_averaging_models_with_no_shared_start_warns(capsys):
    scores([tiny.classifier(seed=0), tiny.classifier(seed=1)], REPLIES[:1], combine="average-weights")
    assert "seem not to share a start" in capsys.readouterr().err
