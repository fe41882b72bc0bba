import asyncio
import sys

import numpy as np
import pytest
import tiny
import torch
from outputs import metrics, rows, weights

from kleash import InputError, KleashError
from kleash.data.records import Prompt, Reply
from kleash.scoring.specs import open_reward
from kleash.settings.base import without_secrets
from kleash.settings.shared import Scoring

REPLIES = [
    Reply(Prompt("the film", columns={"answer": "7"}, place="p.csv, row 2"), " was good", token_ids=(5, 0)),
    Reply(
        Prompt("the film was", columns={"answer": "8"}, place="p.csv, row 3"),
        " bad, so very bad",
        token_ids=(6,),
    ),
    Reply(Prompt("ab", columns={"answer": "9"}, place="p.csv, row 4"), "", token_ids=(0,)),
]
CHAT = Reply(Prompt(({"role": "user", "content": "Q"},)), "A")
SENTIMENT = {0: "NEGATIVE", 1: "POSITIVE"}


def scores(*specs, replies=REPLIES, **settings):
    return open_reward(specs, Scoring(**settings)).score(replies).total.tolist()


@torch.no_grad()
def plain_logits(pair, texts):
    return torch.cat([pair[0](**pair[1](text, return_tensors="pt")).logits for text in texts])


def joined(replies):
    return [reply.prompt.text + reply.text for reply in replies]


@pytest.mark.parametrize("architecture", ["bert", "roberta", "llama", "gpt2", "gemma2", "bloom"])
def test_a_classifier_reads_text_with_its_own_tokenizer_as_plain_transformers_does(architecture, tmp_path):
    pair = tiny.classifier(architecture)
    folder = tiny.save(pair, tmp_path)
    # The two may use different attention code, and transformers' kinds do not all agree.
    for spec, model, tokens in ((folder, type(pair[0]).from_pretrained(folder), 512), (pair, pair[0], 1)):
        expected = plain_logits((model, pair[1]), joined(REPLIES))[:, 0].tolist()
        assert scores(spec, micro_batch_tokens=tokens) == pytest.approx(expected, abs=1e-5)


def test_a_decoder_whose_pad_ends_its_template_is_read_where_transformers_reads_it():
    tokenizer = tiny.text_tokenizer(tiny.CHAT_TEMPLATE.replace("<|end|>\n", "<|end|>"))
    tokenizer.pad_token = "<|end|>"
    pair = tiny.classifier("llama", tokenizer)
    text = "<|start|>user\nQ<|end|><|start|>assistant\nA<|end|>"
    assert scores(pair, replies=[CHAT, Reply(Prompt("Q"), "A")]) == pytest.approx(
        [plain_logits(pair, [text]).item()] * 2, abs=1e-5
    )


def test_a_label_gives_its_log_odds_and_must_be_named(tmp_path):
    pair = tiny.classifier(id2label={**SENTIMENT, 2: "MIXED"})
    folder = tiny.save(pair, tmp_path)
    positive = plain_logits(pair, joined(REPLIES)).softmax(1)[:, 1]
    assert scores(f"{folder}:POSITIVE") == pytest.approx(positive.logit().tolist(), abs=1e-5)
    for spec in (folder, f"{folder}:HAPPY"):
        with pytest.raises(InputError, match="NEGATIVE, POSITIVE, MIXED"):
            scores(spec)


def test_a_plain_language_model_is_no_reward(tmp_path):
    for spec in (tiny.language_model(), tiny.save(tiny.language_model(), tmp_path)):
        with pytest.raises(InputError, match="no trained scoring head"):
            scores(spec)


@pytest.mark.parametrize("architecture", ["bert", "roberta"])
def test_a_text_too_long_loses_its_prompts_start_first_and_that_is_reported(architecture, capsys):
    reward = open_reward([tiny.classifier(architecture, max_position_embeddings=16)], Scoring())
    tail = " the film" * 8
    result = reward.score(
        [
            Reply(Prompt("ab" + tail), " good"),
            Reply(Prompt("cd" + tail), " good"),
            Reply(Prompt(tail), " bad"),
        ]
    )
    assert result.total[0] == pytest.approx(result.total[1], abs=1e-6)
    assert result.total[0] != pytest.approx(result.total[2], abs=1e-5)
    assert "start of the prompt was cut in 3 of 3" in capsys.readouterr().err
    result = reward.score([Reply(Prompt("ab"), tail * 2), Reply(Prompt("ab"), " good")])
    assert "end of the reply was cut in 1 of 2" in capsys.readouterr().err
    assert [share for name, share in result.metrics.items() if name.startswith("reply_cut")] == [0.5]


def test_a_function_is_called_as_trl_calls_it():
    seen = {}

    def reward(completions, answer, log_metric, log_extra, **rest):
        seen.update(rest, completions=completions)
        log_metric("parsed", np.float32(0.5))
        log_extra("gold", answer)
        return np.array([float(value or 0) for value in answer], dtype=np.float32)

    result = open_reward([reward], Scoring()).score(REPLIES, steps_done=4, steps=9)
    assert (result.total.tolist(), result.metrics, result.extras) == (
        [7, 8, 9],
        {"parsed": 0.5},
        {"gold": ["7", "8", "9"]},
    )
    assert (seen["prompts"][0], seen["completions"][0], seen["completion_ids"][0]) == (
        "the film",
        " was good",
        [5, 0],
    )
    assert (seen["trainer_state"].global_step, seen["trainer_state"].max_steps) == (4, 9)
    scores(reward, replies=[CHAT, REPLIES[0]])
    assert seen["prompts"][0] == [{"role": "user", "content": "Q"}]
    assert seen["completions"][0] == [{"role": "assistant", "content": "A"}]


def test_an_async_function_keeps_one_loop_and_works_inside_a_running_one():
    loops = set()

    async def reward(completions):
        loops.add(asyncio.get_running_loop())
        return [len(text) for text in completions]

    async def notebook():
        opened = open_reward([reward], Scoring())
        return [opened.score(REPLIES).total.tolist() for _ in range(2)]

    assert asyncio.run(notebook()) == [[9, 17, 0]] * 2
    assert len(loops) == 1


def test_functions_come_from_files_and_modules(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "my_rewards").mkdir()
    (tmp_path / "my_rewards" / "size.py").write_text(
        "def size(completions): return [len(c) for c in completions]", encoding="utf-8"
    )
    assert scores("my_rewards/size.py:size") == scores("my_rewards.size:size") == [9, 17, 0]
    for spec, message in {
        "my_rewards/size.py:sise": "Did you mean size",
        "my_rewards/size.py": "names no function",
        "my_rewardz.size:size": "no module my_rewardz.size",
        "missing.py:size": "no file missing.py",
        "my_rewards.other:size": "importing my_rewards.other failed",
    }.items():
        with pytest.raises(InputError, match=message):
            scores(spec)


def test_a_weighted_sum_leaves_out_whoever_abstains():
    first, second = (
        (lambda completions: [1, None, None]),
        (lambda completions: [torch.tensor(10.0), 20, None]),
    )
    assert scores(first, second, reward_weights=(2, -1)) == pytest.approx([-8, -20, np.nan], nan_ok=True)
    with pytest.raises(InputError, match="has 1 for 2 rewards"):
        scores(first, second, reward_weights=(2,))


@pytest.mark.parametrize(
    ("reward", "message"),
    [
        (lambda completions: [1 / len(text) for text in completions], r"ZeroDivisionError.*row 4"),
        (lambda completions: [0, float("nan"), 0], r"nan for the reply \"bad, so very bad\".*row 3"),
        (lambda completions: [0, 0, float("inf")], r"inf for.*row 4"),
        (lambda completions: [0, "1", 0], r"'1' for.*row 3"),
        (lambda completions: [0, 0], "2 scores for 3 replies"),
        (lambda completions: 1.0, "a float, not a list"),
        (lambda completions, answers: [], "Did you mean answer"),
    ],
)
def test_a_faulty_function_is_named_with_the_sample(reward, message):
    with pytest.raises(InputError, match=message):
        scores(reward)


def test_a_server_gets_openrlhfs_format_one_sample_at_a_time(server):
    assert scores(server.url) == [17, 29, 2]
    assert {
        "query": ["the film was good"],
        "prompts": ["the film"],
        "labels": ["7"],
        "key": None,
    } in server.requests
    server.answer = lambda request: (200, {"rewards": 0.5})
    assert scores(server.url, replies=[CHAT]) == [0.5]
    assert server.requests[-1]["query"] == ["\n\nHuman: Q\n\nAssistant: A"]


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        (None, "did not answer"),
        ((429, {}), "429"),
        ((500, {}), "500"),
        ((200, {"rewards": []}), "0 rewards for 1 reply"),
        ((200, {"scores": [1]}), 'no "rewards"'),
    ],
)
def test_a_servers_faults_are_retried_a_bounded_number_of_times(server, fault, message):
    server.answer = lambda request: fault if len(server.requests) < 3 else (200, {"rewards": [1]})
    assert scores(server.url, replies=REPLIES[:1], server_timeout=10 if fault else 0.5) == [1]
    server.answer, server.requests = lambda request: fault, []
    with pytest.raises(InputError, match=f"row 2.*{message}.*3 tries"):
        scores(server.url, replies=REPLIES[:1], server_timeout=10 if fault else 0.2)
    assert len(server.requests) <= 3


def test_a_server_that_drips_its_answer_is_given_up_on(server):
    server.drip = 0.05
    with pytest.raises(InputError, match="did not answer within --server-timeout"):
        scores(server.url, replies=REPLIES[:1], server_timeout=0.2)


def test_a_server_that_goes_down_stops_a_run_that_then_resumes_and_its_key_is_in_no_file(
    server, train, tmp_path, monkeypatch
):
    monkeypatch.setenv("KLEASH_REWARD_API_KEY", "s3cret")
    settings = {"reward": server.url + "?token=s3cret", "checkpoint_every": 100}
    unbroken, works = train(**settings), server.answer
    server.answer = lambda request: (
        (500, {}) if (tmp_path / "run" / "metrics.jsonl").exists() else works(request)
    )
    with pytest.raises(KleashError, match="500") as failure:
        train(**settings, out=tmp_path / "run")
    assert not isinstance(failure.value, InputError)
    assert "s3cret" not in str(failure.value)
    assert (tmp_path / "run" / "checkpoints" / "step-000001").is_dir()
    server.answer = works
    resumed = train(**settings, out=tmp_path / "run")
    assert torch.equal(weights(resumed.out), weights(unbroken.out))
    assert {request["key"] for request in server.requests} == {"Bearer s3cret"}
    assert not any("<eos>" in request["query"][0].removesuffix("<eos>") for request in server.requests)
    assert not any(b"s3cret" in path.read_bytes() for path in resumed.out.rglob("*") if path.is_file())


def test_inside_ppo_each_part_is_logged_and_a_classifier_gets_text_not_the_policys_ids(train, tmp_path):
    pair = tiny.classifier()

    def bonus(completions, size, log_metric, log_extra):
        log_metric("kl", np.int64(3))
        log_extra("size", size)
        return size

    prompts = [{"prompt": prompt, "size": 2} for prompt in tiny.prompts()]
    result = train(prompts=prompts, reward=[tiny.save(pair, tmp_path / "rm"), bonus], reward_weights=[1, 0.5])
    for row in metrics(result.out):
        assert row["reward"] == pytest.approx(row["reward/rm"] + 1)
        assert (row["reward/bonus"], row["logged/kl"]) == (2, 3)
    samples = rows(result.out / "samples.jsonl")
    expected = plain_logits(pair, [row["prompt"] + row["completion"] for row in samples])[:, 0]
    assert [row["reward/rm"] for row in samples] == pytest.approx(expected.tolist(), abs=1e-5)
    assert {row["size"] for row in samples} == {2}


def test_a_urls_password_and_query_are_never_shown():
    assert without_secrets("llm:m@https://user:p@ss@host:1/v1?key=k@") == "llm:m@https://host:1/v1"
