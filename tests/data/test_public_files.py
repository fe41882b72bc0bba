"""Public data sets, read with no flags."""

import gzip
import json
from pathlib import Path

import pytest

from kleash.data.reader import read_comparisons, read_prompts, read_replies
from kleash.errors import InputError
from kleash.settings.reading import Reading
from kleash.stages.check import check

DATA = Path(__file__).parents[3] / "shared" / "data"
PLAIN = Reading()

pytestmark = pytest.mark.skipif(not DATA.is_dir(), reason="the public data in ../shared/data is absent")


@pytest.mark.parametrize(
    ("name", "kind", "rows", "skipped"),
    [
        ("hh-helpful/base.jsonl.gz", "pairs", 2354, {"empty reply": 4, "identical replies": 2}),
        ("hh-helpful/online.jsonl.gz", "pairs", 1137, {"empty reply": 3, "identical replies": 2}),
        ("hh-helpful/chat-prompts.jsonl", "prompts", 512, {}),
        ("arguments/train.jsonl", "pairs", 1600, {}),
        ("arguments/test.jsonl", "pairs", 878, {}),
        ("reviews/train.csv", "prompts", 6920, {}),
        ("reviews/test.csv", "prompts", 872, {}),
        ("llmbar/natural.json", "pairs", 100, {}),
        ("llmbar/mt-bench.json", "pairs", 200, {}),
        ("instructions/self-instruct-seed.jsonl", "replies", 175, {}),
        ("instructions/gsm8k.jsonl", "replies", 300, {}),
        ("formats/alpaca.json", "replies", 40, {}),
        ("formats/sharegpt-pairs.json", "pairs", 40, {}),
        ("formats/sharegpt-tools.json", "replies", 20, {}),
        ("formats/unpaired.json", "replies", 40, {"disliked": 15}),
        ("formats/openai-pairs.jsonl", "pairs", 40, {}),
    ],
)
def test_each_file_is_read_or_refused(name, kind, rows, skipped):
    result = check(DATA / name)
    assert (result.kind, result.rows, result.skipped) == (kind, rows, skipped)
    assert len(read_prompts(DATA / name, PLAIN).records) == rows
    if kind != "pairs":
        with pytest.raises(InputError, match="not pairs"):
            read_comparisons(DATA / name, PLAIN)
    if kind == "prompts":
        with pytest.raises(InputError, match="not replies"):
            read_replies(DATA / name, PLAIN)


@pytest.mark.parametrize("name", ["base", "online"])
def test_transcripts_lose_nothing_but_space(name):
    path = DATA / "hh-helpful" / f"{name}.jsonl.gz"
    rows = [json.loads(line) for line in gzip.decompress(path.read_bytes()).splitlines()]
    written = [row[side] for row in rows for side in ("chosen", "rejected")]
    speakers = {"user": "Human:", "assistant": "Assistant:"}
    for reply, text in zip(read_replies(path, PLAIN, for_training=False).records, written, strict=True):
        turns = [*reply.prompt.messages, *reply.turns]
        assert [turn["role"] for turn in turns] == ["user", "assistant"] * (len(turns) // 2)
        rebuilt = "".join(speakers[turn["role"]] + turn["content"] for turn in turns)
        assert "".join(rebuilt.split()) == "".join(text.split())


def test_llmbar_labels_count_from_1():
    path = DATA / "llmbar" / "natural.json"
    winners = [row[f"output_{row['label']}"] for row in json.loads(path.read_bytes())]
    assert [pair.chosen for pair in read_comparisons(path, PLAIN).records] == winners


def test_gsm8k_answers_reach_reward_functions():
    prompts = read_prompts(DATA / "instructions" / "gsm8k.jsonl", PLAIN).records
    assert all("####" in prompt.columns["answer"] for prompt in prompts)


def test_the_longer_argument_usually_wins():
    assert check(DATA / "arguments" / "test.jsonl").longer_wins == pytest.approx(0.772, abs=0.001)
