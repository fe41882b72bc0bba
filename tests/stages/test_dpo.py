import json
import math

import pytest
import tiny
import torch
from enumerable import CAP, REPLIES, TEXTS, distance, log_probabilities, optimum, order_reward, table
from outputs import column, metrics, rows, weights

import kleash
from kleash.supervised import reference_logprobs

PROMPTS = ["a b", "c d", "e f", "b a"]
# A pair can hold neither a reply that was cut off nor an empty one.
FINISHED = [index for index, reply in enumerate(REPLIES) if reply[-1] == 0 and len(reply) > 1]
PAIRS = [{"prompt": prompt, "chosen": " a b", "rejected": " c"} for prompt in tiny.prompts()]


@pytest.fixture
def dpo(new_folder, no_report):
    def run(data=PAIRS, **settings):
        return kleash.dpo(
            **{
                "policy": tiny.language_model(),
                "data": data,
                "out": new_folder(),
                "max_new_tokens": CAP,
                **settings,
            }
        )

    return run


@pytest.mark.long
def test_it_closes_most_of_the_distance_to_the_known_optimum(dpo):
    beta, pair = 0.3, tiny.language_model(initializer_range=0.02)
    reference = log_probabilities(pair[0], PROMPTS)[:, FINISHED].log_softmax(1)
    rewards = table(order_reward, PROMPTS)[:, FINISHED]
    generator = torch.Generator().manual_seed(0)
    data = []
    for prompt, logprobs, reward in zip(PROMPTS, reference, rewards, strict=True):
        drawn = torch.multinomial(logprobs.exp(), 2 * 7500, replacement=True, generator=generator).view(-1, 2)
        first_wins = (
            torch.rand(7500, generator=generator) < (reward[drawn[:, 0]] - reward[drawn[:, 1]]).sigmoid()
        )
        ranked = torch.where(first_wins[:, None], drawn, drawn.flip(1)).tolist()
        data += [
            {"prompt": prompt, "chosen": TEXTS[FINISHED[a]], "rejected": TEXTS[FINISHED[b]]}
            for a, b in ranked
        ]
    result = dpo(data, policy=pair, beta=beta, batch_size=128, epochs=3, lr=3e-3)
    best = optimum(reference, rewards, beta)
    closed = 1 - distance(
        log_probabilities(result.model, PROMPTS)[:, FINISHED].log_softmax(1), best
    ) / distance(reference, best)
    print(f"{closed:.1%} of the distance")
    assert closed > 0.85


def test_the_loss_sums_log_probabilities_over_the_reply_and_its_terminator(dpo):
    other = tiny.language_model(seed=1)
    policy, reference = (log_probabilities(pair[0], ["a b"])[0] for pair in (tiny.language_model(), other))
    chosen, rejected = TEXTS.index(" a b"), TEXTS.index(" c")
    margin = 0.3 * ((policy - reference)[chosen] - (policy - reference)[rejected]).item()
    (row,) = metrics(dpo(PAIRS[:1], reference=other, beta=0.3, temperature=0.5).out)
    assert row["loss"] == pytest.approx(math.log1p(math.exp(-margin)), abs=1e-5)
    assert row["chosen_logprob"] == pytest.approx(policy[chosen].item(), abs=1e-5)
    assert column(dpo(PAIRS[:1], lora_rank=2), "loss") == pytest.approx([math.log(2)])


def test_the_reference_is_read_once_whatever_the_epochs(dpo, monkeypatch):
    read, logprobs = [], reference_logprobs.reply_logprobs
    monkeypatch.setattr(
        reference_logprobs,
        "reply_logprobs",
        lambda model, pairs: (read.extend(pairs), logprobs(model, pairs))[1],
    )
    dpo(epochs=3)
    assert len(read) == len(PAIRS)


def test_kl_is_sampled_as_ppo_samples_it(dpo):
    result = dpo(
        eval_data=[{**PAIRS[0], "prompt": p} for p in tiny.prompts(3)[:50]],
        epochs=4,
        lr=3e-3,
        eval_size=400,
        eval_every=3,
    )
    policy, reference = (
        log_probabilities(m, tiny.prompts(3)[:50]) for m in (result.model, tiny.language_model()[0])
    )
    assert result.figures["kl"]["mean"] == pytest.approx(distance(policy, reference), rel=0.1)
    assert [row["step"] for row in metrics(result.out) if "kl" in row] == [3, 6, 8]
    assert metrics(result.out)[-1]["kl"] == pytest.approx(result.figures["kl"]["mean"], rel=0.15)


def test_it_warns_when_the_chosen_replies_grow_less_likely(dpo, capsys):
    dpo(epochs=10, lr=1e-3)
    assert "likelihood is falling" not in capsys.readouterr().err
    # The one way to widen this margin without end is to give up the words that both share.
    data = [
        {"prompt": p, "chosen": " a a a b", "rejected": " a a a b a a a b a a a b"} for p in tiny.prompts()
    ]
    result = dpo(data, epochs=20, lr=1e-2, beta=0.01)
    assert column(result, "chosen_logprob")[-1] < column(result, "chosen_logprob")[0] - 1
    assert "likelihood is falling" in capsys.readouterr().err
    assert "likelihood is falling" in str(result)


def test_equivalent_layouts_train_the_same_model(dpo):
    policy = tiny.language_model(tokenizer=tiny.text_tokenizer(tiny.CHAT_TEMPLATE))
    user, good, bad = (
        {"role": r, "content": c} for r, c in (("user", "Q"), ("assistant", "ab"), ("assistant", "ab cd"))
    )
    layouts = [
        {"prompt": "Q", "chosen": "ab", "rejected": "ab cd"},
        {"prompt": [user], "chosen": [good], "rejected": [bad]},
        {"chosen": [user, good], "rejected": [user, bad]},
        {"prompt": "Q", "chosen": [user, good], "rejected": [user, bad]},
        {"chosen": "\n\nHuman: Q\n\nAssistant: ab", "rejected": "\n\nHuman: Q\n\nAssistant: ab cd"},
    ]
    first, *others = (weights(dpo([row], policy=policy).out) for row in layouts)
    assert all(torch.equal(first, other) for other in others)


def test_a_judge_gives_a_verdict_and_a_report(new_folder):
    data = [{**PAIRS[0], "prompt": prompt} for prompt in tiny.prompts(4)]

    def judge(completions):
        return [text.count("a") - text.count("c") for text in completions]

    result = kleash.dpo(
        tiny.language_model(),
        data,
        new_folder(),
        judge=judge,
        max_new_tokens=CAP,
        eval_size=64,
        stop="f",
        lr=3e-4,
    )
    assert (
        result.verdict
        == json.loads((result.out / "verdict.json").read_text(encoding="utf-8"))["verdict"]
        == "improved"
    )
    assert "improved" in result.report.read_text(encoding="utf-8").lower()
    assert not any("f" in row["completion"] for row in rows(result.out / "samples.jsonl"))
