"""Each reward model, server and function gets its input in the form that it was made for."""

import subprocess
import sys

import pytest
import tiny
import torch
from tokenization.shapes import SHAPES, tokenizer_for
from tokenizers import processors

import kleash
from kleash import InputError
from kleash.data.records import Prompt, Reply
from kleash.runs.folder import Conventions, Rules
from kleash.scoring.specs import open_reward
from kleash.settings.shared import Prompting, Scoring
from kleash.tokenization.chat import ChatTokenizer

ANSWER = Reply(Prompt("name a film", columns={"answer": "7"}, place="p.csv, row 2"), "the film ab")
CHAT = Reply(Prompt(({"role": "user", "content": "name a film"},)), "the film ab")
TRANSCRIPT = "\n\nHuman: name a film\n\nAssistant: the film ab"
OPENED = "<|im_start|>user\nname a film<|im_end|>\n<|im_start|>assistant\n"


def score(spec, replies=(ANSWER,), policy=None, **settings):
    return open_reward([spec], Scoring(**settings), policy).score(replies)


def policy(shape="no thinking", rules=Rules.CURRENT):
    return ChatTokenizer(tokenizer_for(SHAPES[shape]), Prompting(), [], 512, conventions=Conventions(rules))


def pair_model():
    """Like BERT's, its tokenizer separates two texts and gives each its own token type."""
    tokenizer = tiny.text_tokenizer(encoder=True)
    tokenizer.sep_token = "<eos>"
    tokenizer.model_input_names = ["input_ids", "token_type_ids", "attention_mask"]
    tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<bos> $A <eos>",
        pair="<bos> $A <eos> $B:1 <eos>:1",
        special_tokens=[("<bos>", 2), ("<eos>", 0)],
    )
    return tiny.classifier("bert", tokenizer)


@torch.no_grad()
def plain_score(pair, *texts):
    return pytest.approx(pair[0](**pair[1](*texts, return_tensors="pt")).logits.item(), abs=1e-5)


@pytest.mark.parametrize(
    ("format_", "texts"),
    [
        ("pair", ("name a film", "the film ab")),
        ("transcript", (TRANSCRIPT,)),
        ("plain", ("name a filmthe film ab",)),
    ],
)
def test_a_classifier_reads_the_format_that_is_named(format_, texts, capsys):
    model = pair_model()
    assert score(model, reward_format=format_).total[0] == plain_score(model, *texts)
    assert "--reward-format" not in capsys.readouterr().err


@pytest.mark.parametrize(
    ("model", "reply", "chosen", "texts"),
    [
        (pair_model, ANSWER, "pair", ("name a film", "the film ab")),
        (pair_model, CHAT, "pair", ("name a film", "the film ab")),
        (lambda: tiny.classifier("gpt2"), CHAT, "transcript", (TRANSCRIPT,)),
        (pair_model, Reply(Prompt("the film"), " was good"), "plain", ("the film was good",)),
    ],
)
def test_a_guess_is_announced_once_with_the_first_input(model, reply, chosen, texts, capsys):
    model = model()
    reward = open_reward([model], Scoring())
    assert [reward.score([reply]).total[0] for _ in range(2)] == [plain_score(model, *texts)] * 2
    said = " ".join(capsys.readouterr().err.split())
    assert (said.count(f"in the {chosen} format"), said.count("--reward-format")) == (1, 1)
    assert reply.text.strip() in said


def test_a_pair_that_is_too_long_loses_the_start_of_its_prompt():
    model = pair_model()
    model[0].config.max_position_embeddings = 12
    long = Reply(Prompt("ab" + " the film" * 8), " was good")
    kept = model[1].decode(model[1].encode(long.prompt.text, add_special_tokens=False)[-7:])
    assert score(model, [long], reward_format="pair").total[0] == plain_score(model, kept, " was good")


@pytest.mark.parametrize("format_", ["pair", "plain"])
def test_a_model_made_by_kleash_keeps_its_training_format(format_, tmp_path, no_report, capsys):
    pairs = [{"prompt": "name a film", "chosen": "the film ab", "rejected": "cd"}] * 2
    made = kleash.reward(pair_model(), pairs, tmp_path / "run", reward_format=format_, eval_data=pairs)
    moved = (made.out / "model").rename(tmp_path / "moved")
    capsys.readouterr()
    assert score(moved, policy=policy()).total == score(moved, reward_format=format_).total
    assert score(moved).total != score(moved, reward_format="transcript").total
    assert "--reward-format" not in capsys.readouterr().err


def test_a_format_that_cannot_apply_is_refused():
    for spec, format_, message in [
        (pair_model(), "template", "has no chat template"),
        (lambda completions: [0], "pair", "would do nothing"),
        ("http://127.0.0.1:1/get_reward", "pair", "needs a classifier's tokenizer"),
        ("http://127.0.0.1:1/get_reward", "template", "needs a policy's chat template"),
    ]:
        with pytest.raises(InputError, match=message):
            score(spec, reward_format=format_)


@pytest.mark.parametrize(
    ("reply", "tokenizer", "format_", "query"),
    [
        (ANSWER, policy, "auto", OPENED + "the film ab<|im_end|>"),
        (Reply(ANSWER.prompt, "the fi", finished=False), policy, "auto", OPENED + "the fi"),
        (Reply(ANSWER.prompt, "a<|im_end|>b"), policy, "auto", OPENED + "a<\u200b|im_end|>b<|im_end|>"),
        (
            Reply(ANSWER.prompt, "<think>\nHm</think>ab"),
            lambda: policy("opens the block, and strips finished thinking"),
            "auto",
            OPENED + "<think>\nHm</think>ab<|im_end|>",
        ),
        (ANSWER, policy, "transcript", TRANSCRIPT),
        (ANSWER, policy, "plain", "name a filmthe film ab"),
        (CHAT, policy, "plain", OPENED + "the film ab"),
        (ANSWER, lambda: policy(rules=Rules.FIRST), "auto", "name a filmthe film ab"),
    ],
)
def test_what_a_server_gets(server, reply, tokenizer, format_, query):
    score(server.url, [reply], tokenizer(), reward_format=format_)
    (request,) = server.requests
    assert request["query"] == [query]
    assert query.startswith(request["prompts"][0])


def test_a_server_gets_verls_ground_truth_as_its_label(server):
    score(server.url, [Reply(Prompt("Q", columns={"reward_model": {"ground_truth": "72"}}), " A")])
    assert server.requests[0]["labels"] == ["72"]


def test_verls_functions_work_unchanged():
    def compute_score(data_source, solution_str, ground_truth, extra_info=None):
        return {
            "score": float(solution_str == ground_truth),
            "index": extra_info["index"],
            "set": data_source,
        }

    def batched(data_sources, solution_strs, ground_truths, extra_infos):
        return [float(text == truth) for text, truth in zip(solution_strs, ground_truths, strict=True)]

    columns = {"data_source": "sums", "reward_model": {"ground_truth": "7"}, "extra_info": {"index": 3}}
    replies = [Reply(Prompt(CHAT.prompt.content, columns=columns), text) for text in "78"]
    scores = score(compute_score, replies)
    assert (scores.total.tolist(), scores.metrics) == ([1, 0], {"index": 3})
    assert score(batched, replies).total.tolist() == [1, 0]
    with pytest.raises(InputError, match="has no ground truth"):
        score(compute_score, [CHAT])


def test_openrlhfs_functions_work_unchanged():
    calls = []

    def reward_func(queries, prompts, labels, **kwargs):
        calls.append((queries, prompts, labels))
        rewards = torch.tensor([2.0] * len(queries))
        return {"rewards": rewards, "scores": rewards, "extra_logs": {"parsed": rewards / 2}}

    scores = score(reward_func, policy=policy())
    assert (scores.total.tolist(), scores.metrics) == ([2], {"parsed": 1})
    assert calls == [([OPENED + "the film ab<|im_end|>"], [OPENED], ["7"])]


def test_a_function_that_wants_messages_is_told_how_to_get_them():
    def reward(completions):
        return [len(completion[0]["content"]) for completion in completions]

    with pytest.raises(InputError, match=r"TypeError.*--reward-format template"):
        score(reward)
    assert score(reward, reward_format="template").total.tolist() == [11]


def test_in_ppo_a_function_sees_the_thinking_tags(train):
    tokenizer = tokenizer_for(SHAPES["opens the block, and strips finished thinking"])
    model, _ = tiny.language_model(tokenizer=tokenizer)
    closer = tokenizer.convert_tokens_to_ids("</think>")
    closed = []

    def reward(completions, completion_ids):
        assert all(text.startswith("<think>\n") for text in completions)
        assert [text.count("</think>") for text in completions] == [
            ids.count(closer) for ids in completion_ids
        ]
        closed.extend(closer in ids for ids in completion_ids)
        return [len(text) for text in completions]

    train(policy=(model, tokenizer), reward=reward, steps=1, max_new_tokens=24)
    assert any(closed)


def test_a_reward_file_can_use_spawned_processes(tmp_path, monkeypatch):
    monkeypatch.setattr("sys.path", [*sys.path])
    (tmp_path / "my rewards").mkdir()
    (file := tmp_path / "my rewards" / "my reward.py").write_text(
        "from concurrent.futures import ProcessPoolExecutor\nfrom multiprocessing import get_context\n"
        "def size(text): return len(text)\n"
        "def reward(completions):\n"
        "    with ProcessPoolExecutor(1, get_context('spawn')) as pool:\n"
        "        return list(pool.map(size, completions))\n",
        encoding="utf-8",
    )
    assert score(f"{file}:reward").total.tolist() == [11]


@pytest.mark.parametrize("is_async", [False, True])
def test_a_function_that_exits_has_failed(is_async):
    def exits(completions):
        sys.exit(0)

    async def exits_later(completions):
        sys.exit(0)

    with pytest.raises(InputError, match=r"SystemExit.*row 2"):
        score(exits_later if is_async else exits)


def test_a_stuck_async_function_does_not_outlive_a_signal(tmp_path):
    (tmp_path / "stuck.py").write_text(
        "import asyncio, os, signal, time\n"
        "async def reward(completions):\n"
        "    stuck = asyncio.ensure_future(asyncio.to_thread(time.sleep, 600))\n"
        "    await asyncio.sleep(0.1)\n"
        "    os.kill(os.getpid(), signal.SIGTERM)\n"
        "    await stuck\n",
        encoding="utf-8",
    )
    (tmp_path / "data.jsonl").write_text('{"prompt": "Q", "completion": " A"}\n', encoding="utf-8")
    command = "-m kleash score --reward stuck.py:reward --data data.jsonl --out out.jsonl"
    ended = subprocess.run([sys.executable, *command.split()], cwd=tmp_path, timeout=120, check=False)
    assert ended.returncode == 130
