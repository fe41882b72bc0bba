"""What a message may carry beside its text: a loss mask, reasoning, Arrow's padding, or a prefill's mark."""

import json

import pyarrow.parquet
import pytest

from kleash.data.reader import read_comparisons, read_prompts, read_replies
from kleash.data.records import Prompt, as_fingerprinted
from kleash.errors import InputError
from kleash.settings.reading import Reading
from kleash.tokenization.turns import prefill

PLAIN = Reading()


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def trained(row):
    return [(reply.text, reply.whole_conversation) for reply in read_replies([row], PLAIN).records]


def chat(**mask):
    return [user("p"), assistant("wrong", **mask), user("again"), assistant("right")]


@pytest.mark.parametrize(
    "row",
    [
        *({"messages": chat(**{key: False})} for key in ("loss", "train", "training", "trainable")),
        *({"messages": chat(**{key: 0.0})} for key in ("weight", "loss_weight", "step_loss_mask")),
        *({"messages": chat(**{key: True})} for key in ("masked", "mask")),
        {"messages": chat(loss="false")},
        {"messages": chat(train_detail=[{"begin_offset": 0, "end_offset": 2, "train": False}])},
        {"messages": chat(), "loss_mask": [0, 0, 0, 1]},
        {"messages": chat(), "train_on_turn": [False, True]},
        {"prompt": [user("p")], "completion": chat(loss=False)[1:]},
    ],
    ids=lambda row: json.dumps(row).replace('"role"', "")[60:130],
)
def test_a_masked_turn_is_context_only(row):
    assert trained(row) == [("right", False)]


@pytest.mark.parametrize("mask", [{"loss": True}, {"loss": None}, {"masked": False}, {"weight": 1}])
def test_a_mask_that_is_off_changes_nothing(mask):
    assert trained({"messages": chat(**mask)}) == [("right", True)]


def test_a_number_under_mask_is_not_guessed():
    with pytest.raises(InputError, match=r"row 1: .*may mean trained or masked"):
        trained({"messages": chat(mask=1)})


def tool_row(name):
    schema = {"name": name, "parameters": {"type": "object", "properties": {name: {"type": "string"}}}}
    call = {"type": "function", "function": {"name": name, "arguments": {name: "v"}}}
    return {"messages": [user("p"), assistant("", tool_calls=[call])], "tools": [schema]}


def test_arrows_null_padding_is_not_trained_on(tmp_path):
    rows = [tool_row("city"), tool_row("stock")]
    table = pyarrow.Table.from_pylist(rows)
    pyarrow.parquet.write_table(table, tmp_path / "t.parquet")
    assert table.to_pylist() != rows
    for source in (tmp_path / "t.parquet", table, table.to_pylist()):
        assert read_replies(source, PLAIN).records == read_replies(rows, PLAIN).records


def test_a_null_argument_that_was_written_is_kept():
    call = {"function": {"name": "f", "arguments": {"limit": None}}}
    [reply] = read_replies([[user("p"), assistant("", tool_calls=[call])]], PLAIN).records
    assert reply.turns[0]["tool_calls"][0]["function"]["arguments"] == {"limit": None}


@pytest.mark.parametrize(
    "row",
    [
        *(
            [user("p"), assistant("4", **{k: "Two twos."})]
            for k in ("reasoning_content", "thinking", "reasoning")
        ),
        [
            user("p"),
            assistant([{"type": "thinking", "thinking": "Two twos."}, {"type": "text", "text": "4"}]),
        ],
        [user("p"), assistant([{"type": "reasoning", "value": "Two twos."}, {"type": "text", "value": "4"}])],
        [user("p"), {"role": "model", "parts": [{"text": "Two twos.", "thought": True}, {"text": "4"}]}],
        [user("p"), assistant({"thought": "Two twos.", "answer": "4"})],
        {"prompt": "p", "response": "4", "reasoning_content": "Two twos."},
    ],
)
def test_reasoning_is_kept_apart_and_shown_before_the_answer(row):
    [reply] = read_replies([row], PLAIN).records
    [turn] = reply.turns
    assert (turn["reasoning_content"], turn["content"]) == ("Two twos.", "4")
    assert reply.text == "<think>\nTwo twos.\n</think>\n\n4"


def test_the_copy_of_thinking_leaves_stored_fingerprints_as_they_are():
    written = (user("p"), assistant("4", thinking="Two twos."), user("q"))
    [prompt] = read_prompts([list(written)], PLAIN).records
    assert as_fingerprinted(prompt.content) == written
    assert prompt.key == json.dumps([written, []], sort_keys=True)


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": [user("p"), assistant("Well,")]},
        {"messages": [user("p"), assistant("Well,", prefix=True)]},
        {"messages": [user("p"), assistant("Well,", partial=True)]},
    ],
)
def test_a_prefill_is_kept(row):
    [prompt] = read_prompts([row], PLAIN).records
    assert prompt == Prompt((user("p"), assistant("Well,")))
    assert prefill(prompt) == "Well,"


def test_a_split_between_two_assistant_turns_leaves_no_prefill():
    start = [user("p"), assistant("One moment.", weight=0)]
    row = {"chosen": [*start, assistant("x")], "rejected": [*start, assistant("y")]}
    [pair] = read_comparisons([row], PLAIN).records
    [reply] = read_replies([row["chosen"]], PLAIN).records
    assert (pair.prompt.messages[-1]["content"], pair.chosen, reply.text) == ("One moment.", "x", "x")
    assert prefill(pair.prompt) is prefill(reply.prompt) is None
